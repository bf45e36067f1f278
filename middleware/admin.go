package middleware

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/duration"
	"github.com/ginshield/ginshield/internal/ipset"
)

const (
	maxAdminBody = 64 << 10
	maxPage      = 1000
)

// MountAdmin adds the operator's routes. They have no authentication of their
// own: mount them on a group that has yours. Do it before router.Use adds
// Blacklist, or a ban of your own address locks you out.
//
//	GET    /bans?limit=&cursor=   {"bans": [...], "next": cursor}
//	POST   /bans                  {"subject", "duration", "reason"}
//	DELETE /bans?subject=         lifts a ban
//	POST   /bans/import?source=   a blocklist as the body
//	DELETE /bans/import?source=   removes an imported list
//	GET    /bans/export?source=
//	POST   /limits/reset          {"rule", "subject", "key"}
//	GET    /limits/stats          see Stats
func (g *Guard) MountAdmin(group gin.IRoutes) {
	group.GET("/bans", g.listBans)
	group.POST("/bans", g.addBan)
	group.DELETE("/bans", g.liftBan)
	group.POST("/bans/import", g.importBans)
	group.DELETE("/bans/import", g.removeList)
	group.GET("/bans/export", g.exportBans)
	group.POST("/limits/reset", g.resetBucket)
	group.GET("/limits/stats", func(c *gin.Context) { c.JSON(http.StatusOK, g.Stats()) })
}

func (g *Guard) listBans(c *gin.Context) {
	limit, limitErr := strconv.Atoi(cmp.Or(c.Query("limit"), "100"))
	skip, cursorErr := strconv.Atoi(cmp.Or(c.Query("cursor"), "0"))
	if limitErr != nil || limit < 1 || limit > maxPage {
		problem(c, http.StatusBadRequest, fmt.Sprintf("limit %.40q is not between 1 and %d", c.Query("limit"), maxPage))
		return
	}
	if cursorErr != nil || skip < 0 {
		problem(c, http.StatusBadRequest, fmt.Sprintf("cursor %.40q did not come from this route", c.Query("cursor")))
		return
	}
	page := struct {
		Bans []blacklist.Ban `json:"bans"`
		Next string          `json:"next,omitempty"`
	}{Bans: []blacklist.Ban{}}
	seen := 0
	for ban := range g.bans.All() {
		if len(page.Bans) == limit {
			page.Next = strconv.Itoa(seen)
			break
		}
		if seen++; seen > skip {
			page.Bans = append(page.Bans, ban)
		}
	}
	c.JSON(http.StatusOK, page)
}

func (g *Guard) addBan(c *gin.Context) {
	body, ok := readBody[struct {
		Subject  blacklist.Subject `json:"subject"`
		Duration string            `json:"duration"`
		Reason   string            `json:"reason"`
	}](c)
	if !ok {
		return
	}
	length := blacklist.Permanent
	if body.Duration != "" {
		var valid bool
		if length, valid = duration.Parse(body.Duration); !valid || length <= 0 {
			problem(c, http.StatusBadRequest, fmt.Sprintf("duration %.40q: want one such as 90s, 15m or 7d, or none for a permanent ban", body.Duration))
			return
		}
	}
	if ban, err := g.bans.Ban(c.Request.Context(), body.Subject, length, body.Reason); !g.failed(c, err) {
		c.JSON(http.StatusCreated, ban)
	}
}

func (g *Guard) liftBan(c *gin.Context) {
	subject, err := blacklist.ParseSubject(c.Query("subject"))
	if g.failed(c, err) {
		return
	}
	err = g.bans.Unban(c.Request.Context(), subject)
	// An automatic ban of an IPv6 client falls on its network.
	if ban, _ := g.bans.Check(subject); ban.Automatic && subject.Network().IsSingleIP() {
		err = cmp.Or(g.bans.Unban(c.Request.Context(), ban.Subject), err)
	}
	if g.failed(c, err) {
		return
	}
	if wider, banned := g.bans.Check(subject); banned {
		c.JSON(http.StatusOK, map[string]blacklist.Ban{"still_banned_by": wider})
		return
	}
	c.Status(http.StatusNoContent)
}

func source(c *gin.Context) string { return cmp.Or(c.Query("source"), "default") }

func (g *Guard) importBans(c *gin.Context) {
	if c.Request.ContentLength > ipset.MaxBytes {
		g.failed(c, blacklist.ErrTooLarge)
	} else if count, err := g.bans.Import(c.Request.Context(), source(c), c.Request.Body); !g.failed(c, err) {
		c.JSON(http.StatusOK, map[string]int{"imported": count})
	}
}

func (g *Guard) removeList(c *gin.Context) {
	if !g.failed(c, g.bans.RemoveSource(c.Request.Context(), source(c))) {
		c.Status(http.StatusNoContent)
	}
}

func (g *Guard) exportBans(c *gin.Context) {
	c.Header("Content-Type", "text/plain; charset=utf-8")
	if err := g.bans.Export(c.Query("source"), c.Writer); err != nil {
		_ = c.Error(err)
	}
}

func (g *Guard) resetBucket(c *gin.Context) {
	body, ok := readBody[struct {
		Rule    string            `json:"rule"`
		Subject blacklist.Subject `json:"subject"`
		Key     string            `json:"key"`
	}](c)
	if !ok {
		return
	}
	switch rule := g.ruleStates()[body.Rule]; {
	case rule == nil:
		problem(c, http.StatusNotFound, fmt.Sprintf("there is no rule %.80q", body.Rule))
	case body.Subject == blacklist.Subject{} && body.Key == "":
		problem(c, http.StatusBadRequest, "give the bucket's subject, its key, or both")
	case g.reset(c.Request.Context(), rule, g.callerKey(rule, body.Subject, body.Key)) != nil:
		problem(c, http.StatusServiceUnavailable, "reset on this instance only: Redis is unavailable")
	default:
		c.Status(http.StatusNoContent)
	}
}

func readBody[T any](c *gin.Context) (body T, ok bool) {
	decoder := json.NewDecoder(http.MaxBytesReader(c.Writer, c.Request.Body, maxAdminBody))
	decoder.DisallowUnknownFields() // a misspelt "duration" would ban for good
	if err := decoder.Decode(&body); err != nil {
		problem(c, http.StatusBadRequest, "body: "+err.Error())
		return body, false
	}
	return body, true
}

// failed answers for a non-nil error of the blacklist.
func (g *Guard) failed(c *gin.Context, err error) bool {
	bodyTooLarge := errors.As(err, new(*http.MaxBytesError))
	switch {
	case err == nil:
		return false
	case errors.Is(err, blacklist.ErrNotStored):
		g.log.Warn("ginshield: a change of bans did not reach Redis", "error", err)
		problem(c, http.StatusServiceUnavailable, blacklist.ErrNotStored.Error())
	case bodyTooLarge || errors.Is(err, blacklist.ErrTooLarge):
		problem(c, http.StatusRequestEntityTooLarge, err.Error())
	default:
		problem(c, http.StatusBadRequest, err.Error())
	}
	return true
}

func problem(c *gin.Context, status int, detail string) {
	c.Abort()
	c.Data(status, problemType, problemBody(status, detail))
}
