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

func (g *Guard) refuseBannedCaller(c *gin.Context) bool {
	return g.refuseBanned(c, blacklist.IP(g.ClientIP(c))) || g.refuseBanned(c, g.userOf(c))
}

func (g *Guard) refuseBanned(c *gin.Context, s blacklist.Subject) bool {
	if s == (blacklist.Subject{}) {
		return false
	}
	ban, banned := g.bans.Check(s)
	// Another instance may have seen only a proxy's health checks, and so have taken it for a client.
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

// Strike counts one offence against the caller: the signed-in user, or else
// the address. It needs Options.AutoBan, and never falls on a proxy.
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

// refill runs on every instance when a ban is lifted. With its buckets still
// empty the caller would be refused again, and soon banned again.
func (g *Guard) refill(s blacklist.Subject) {
	for _, rule := range g.ruleStates() {
		// Without Redis the buckets here are refilled, which is all that decides then.
		_ = g.reset(rule, g.ownerNamed(s, ""))
	}
}
