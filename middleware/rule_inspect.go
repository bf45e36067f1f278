package middleware

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/ratelimit"
)

// Peek returns what the caller has left under each limit of a rule, without spending anything, as for a usage page.
// The rule's Key and LimitsFor are called with this request, to find the caller's key and plan. If several rules
// have the name, Peek uses the one that was made first.
func (g *Guard) Peek(c *gin.Context, rule string) ([]ratelimit.Decision, error) {
	state := g.ruleStates()[rule]
	if state == nil {
		return nil, fmt.Errorf("middleware: %w %q", errNoRule, rule)
	}
	e := state.allEnforcers()[0]
	limits, err := e.limitsFor(c)
	if err != nil {
		return nil, err
	}
	who := g.ownerOf(c, &e.Rule, e.userOf(c), g.ClientIP(c))
	return g.peek(e.quotaOf(who, limits, methodOf(c.Request))), nil
}

// fits reports whether the rule can have buckets for an owner. Every rule can have buckets for an address.
func (e *enforcer) fits(who owner) bool {
	return (who.key == "" || e.Key != nil) && (who.by == e.By || who.by == ByIP)
}

// guessQuota returns an owner's quota for the admin routes, which have no request of the owner's to pass to the
// rule's functions. For a rule with LimitsFor it takes the owner's last plan, or else every limit that this
// instance has seen under the rule. In that last case sure is false, as it is if the rule would use a key that the
// owner lacks.
func (e *enforcer) guessQuota(who owner) (q quota, sure bool) {
	own := e.Limits
	if e.LimitsFor != nil && who.by != ByIP {
		own = fromStore(e.guard.store.LastLimits(e.guard.store.Key(who.bucketKey(e.Name))))
	}
	q = e.quotaOf(who, own, noMethod)
	if q.buckets == nil && e.LimitsFor != nil {
		q.buckets = e.guard.quota(bucket.Spec{Limits: e.state.knownLimits()})
		return q, false
	}
	return q, e.Key == nil || who.key != "" && (who.by == ByKey) == (e.By == ByKey)
}

// bucketState is one bucket, as the admin routes show it.
type bucketState struct {
	Rule       string          `json:"rule"`
	Limit      ratelimit.Limit `json:"limit"`
	Overridden bool            `json:"overridden"`
	Remaining  int             `json:"remaining"`
	RetryAfter int             `json:"retry_after"` // in seconds, like ResetAfter
	ResetAfter int             `json:"reset_after"`
	Degraded   bool            `json:"degraded,omitempty"`
}

// bucketsOf returns an owner's buckets under the rules of one name. A bucket that is only a guess is left out if it
// is full.
func (g *Guard) bucketsOf(rule *ruleState, who owner) (buckets []bucketState) {
	byLimit := map[bucket.Limit]ratelimit.Decision{}
	overridden := false
	for _, e := range rule.allEnforcers() {
		if !e.fits(who) {
			continue
		}
		q, sure := e.guessQuota(who)
		overridden = q.overridden
		for _, d := range g.peek(q) {
			if sure || d.ResetAfter > 0 {
				byLimit[bucket.Limit(d.Limit)] = d
			}
		}
	}
	for _, limit := range slices.SortedFunc(maps.Keys(byLimit), bucket.Limit.Compare) {
		d := byLimit[limit]
		buckets = append(buckets, bucketState{
			Rule: rule.name, Limit: d.Limit, Overridden: overridden, Degraded: d.Degraded,
			Remaining: d.Remaining, RetryAfter: seconds(d.RetryAfter), ResetAfter: seconds(d.ResetAfter),
		})
	}
	return buckets
}

// reset refills an owner's buckets under every limit that the owner may have had. Otherwise a later change of
// limits could carry old usage back.
func (g *Guard) reset(rule *ruleState, who owner) error {
	_, inherited := g.overrides.Current().Of(rule.name).Apply(g.overrideName(who))
	limits := append(rule.knownLimits(), forStore(inherited)...)
	err := g.store.ResetAll(g.store.Key(who.bucketKey(rule.name)), limits, rule.hasPlans())
	if who.by == ByIP { // a preflight has no credentials, so its buckets belong to an address
		who.preflight = true
		preflightErr := g.store.ResetAll(g.store.Key(who.bucketKey(rule.name)), limits, rule.hasPlans())
		err = errors.Join(err, preflightErr)
	}
	if err != nil {
		return fmt.Errorf("middleware: %w", err)
	}
	return nil
}
