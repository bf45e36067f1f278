package middleware

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
)

// nothingMatched answers a request that has changed nothing. The status is 200, so that an operator can safely
// repeat a request.
func nothingMatched(c *gin.Context, detail string) {
	c.JSON(http.StatusOK, struct {
		Matched bool   `json:"matched"`
		Detail  string `json:"detail"`
	}{Detail: detail})
}

func (g *Guard) resetBuckets(c *gin.Context) {
	body, ok := readBody[struct {
		Rule    string            `json:"rule"`
		Subject blacklist.Subject `json:"subject"`
		Key     string            `json:"key"`
	}](c)
	if !ok {
		return
	}
	rule := g.ruleStates()[body.Rule]
	who := g.ownerNamed(body.Subject, body.Key)
	if rule == nil {
		problem(c, http.StatusNotFound, fmt.Sprintf("%v %.80q", errNoRule, body.Rule))
		return
	}
	if who == (owner{by: ByKey}) {
		problem(c, http.StatusBadRequest, "give the bucket's subject, its key, or both")
		return
	}
	before := g.bucketsOf(rule, who)
	err := g.reset(rule, who)
	switch {
	case err != nil:
		problem(c, http.StatusServiceUnavailable, "reset on this instance only: Redis is unavailable")
	case slices.ContainsFunc(before, func(b bucketState) bool { return b.ResetAfter > 0 }):
		c.Status(http.StatusNoContent)
	default:
		nothingMatched(c, fmt.Sprintf("nothing was spent under the rule %q with that subject and key", body.Rule))
	}
}

// explanation is the body of GET /limits/explain: all that the Guard holds against one caller.
type explanation struct {
	Buckets  []bucketState      `json:"buckets"`
	InFlight map[string]int     `json:"in_flight"` // by rule, on this instance
	Strikes  *blacklist.Strikes `json:"strikes,omitempty"`
	Bans     []blacklist.Ban    `json:"bans"`
}

func (g *Guard) explain(c *gin.Context) {
	subject, ok := g.querySubject(c)
	if !ok {
		return
	}
	who := g.ownerNamed(subject, c.Query("key"))
	if who == (owner{by: ByKey}) || keyDigest.MatchString(who.key) {
		problem(c, http.StatusBadRequest, "give a subject, a key, or both; a key's digest does not lead to its buckets")
		return
	}
	explained := explanation{Buckets: []bucketState{}, InFlight: map[string]int{}, Bans: []blacklist.Ban{}}
	rules := g.ruleStates()
	for _, name := range slices.Sorted(maps.Keys(rules)) {
		explained.Buckets = append(explained.Buckets, g.bucketsOf(rules[name], who)...)
		if running := rules[name].slots.Running(who.bucketKey(name)); running > 0 {
			explained.InFlight[name] = running
		}
	}
	if _, banned := g.bans.Check(subject); banned {
		page, _ := g.bans.Search(blacklist.Query{Subject: subject, Limit: maxPage}) // the query is valid
		explained.Bans = page.Bans
	}
	if who.by == ByIP {
		subject = g.clients.Offender(who.addr)
	}
	if who.by != ByKey {
		strikes := g.bans.StrikesOf(subject)
		explained.Strikes = &strikes
	}
	c.JSON(http.StatusOK, explained)
}

// querySubject reads the query's subject, which must be one client or be left out. For any other subject it answers
// with 400 and reports false.
func (g *Guard) querySubject(c *gin.Context) (s blacklist.Subject, ok bool) {
	s, err := optionalSubject(c)
	failed := g.failed(c, cmp.Or(err, g.clients.CheckOneClient(s)))
	return s, !failed
}

func (g *Guard) listOverrides(c *gin.Context) {
	c.JSON(http.StatusOK, map[string][]Override{"overrides": g.Overrides()})
}

func (g *Guard) putOverride(c *gin.Context) {
	o, ok := readBody[Override](c)
	if !ok {
		return
	}
	err := g.SetOverride(c.Request.Context(), o)
	if !g.failed(c, err) {
		c.Status(http.StatusNoContent)
	}
}

func (g *Guard) deleteOverride(c *gin.Context) {
	subject, ok := g.querySubject(c)
	if !ok {
		return
	}
	o := Override{Rule: c.Query("rule"), Subject: subject, Key: c.Query("key"), Everyone: c.Query("everyone") == "true"}
	removed, err := g.RemoveOverride(c.Request.Context(), o)
	if g.failed(c, err) {
		return
	}
	switch {
	case removed:
		c.Status(http.StatusNoContent)
	case g.ruleStates()[o.Rule] == nil: // checked after the removal, since an override can outlive its rule
		problem(c, http.StatusNotFound, fmt.Sprintf("%v %.80q", errNoRule, o.Rule))
	default:
		nothingMatched(c, fmt.Sprintf("the rule %q has no such override", o.Rule))
	}
}
