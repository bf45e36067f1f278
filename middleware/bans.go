package middleware

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
)

// Blacklist refuses banned addresses with 403. Placed after authentication it
// refuses banned users too.
func (g *Guard) Blacklist() gin.HandlerFunc {
	return func(c *gin.Context) { g.refuseBannedCaller(c) }
}

// refuseBannedCaller refuses the request if its address or its user is banned, and reports whether it did.
func (g *Guard) refuseBannedCaller(c *gin.Context) bool {
	if g.refuseBanned(c, blacklist.IP(g.ClientIP(c))) {
		return true
	}
	return g.refuseBanned(c, g.userOf(c))
}

// refuseBanned refuses the request with 403 if the subject is banned, and reports whether it did.
func (g *Guard) refuseBanned(c *gin.Context, s blacklist.Subject) bool {
	if s == (blacklist.Subject{}) {
		return false
	}
	ban, banned := g.bans.Check(s)
	// An automatic ban of an unlisted proxy is ignored. The instance that made the ban may have seen only the
	// proxy's health checks, and so have taken the proxy for a client.
	if ban.Automatic && g.clients.IsUnlistedProxy(ban.Subject.Network()) {
		return false
	}
	if banned {
		g.banned.Inc()
		refusal := Refusal{Status: http.StatusForbidden, Detail: detailBanned, Ban: ban}
		if !ban.Until.IsZero() {
			refusal.RetryAfter = max(time.Until(ban.Until), 1)
		}
		g.refuse(c, findOutcome(c), refusal, guardProblems)
	}
	return banned
}

// Strike counts one offence against the caller: the signed-in user, or else the address. It needs Options.AutoBan.
// A strike never falls on a proxy.
func (g *Guard) Strike(c *gin.Context, reason string) {
	g.strike(g.userOf(c), g.ClientIP(c), reason)
}

func (g *Guard) strike(user blacklist.Subject, addr netip.Addr, reason string) {
	if user == (blacklist.Subject{}) {
		user = g.clients.Offender(addr)
	}
	g.bans.Strike(user, reason)
}

// StrikeOn counts a strike whenever the handlers after it answer with one of
// the statuses, such as 401 on a login route. The Guard's own refusals are
// not counted again. It refuses callers while they are banned, as Blacklist does.
func (g *Guard) StrikeOn(statuses ...int) gin.HandlerFunc {
	if !g.autoBan {
		panic("middleware: StrikeOn needs Options.AutoBan.Strikes")
	}
	mustBeStatuses("StrikeOn", statuses)
	return func(c *gin.Context) {
		if g.refuseBannedCaller(c) {
			return
		}
		o := findOutcome(c).orNew(c)
		c.Next()
		if status := c.Writer.Status(); slices.Contains(statuses, status) && !o.refused && !o.struck {
			o.struck = true // HandleContext may have brought the request here twice
			g.Strike(c, fmt.Sprintf("repeated %d responses", status))
		}
	}
}

// refill resets a subject's buckets under every rule. It runs on every instance when a ban is lifted: with empty
// buckets the caller would be refused again, and soon banned again.
func (g *Guard) refill(s blacklist.Subject) {
	for _, rule := range g.ruleStates() {
		// If Redis is unavailable, the buckets in process are still refilled, and only they decide during an
		// outage.
		_ = g.reset(rule, g.ownerNamed(s, ""))
	}
}
