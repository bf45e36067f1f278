package middleware

import (
	"context"
	"net/http"
	"net/netip"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/ratelimit"
)

// PerIP limits each address, or IPv6 network, and refuses with 429.
func (g *Guard) PerIP(name string, limits ...ratelimit.Limit) gin.HandlerFunc {
	return g.Limit(Rule{Name: name, Limits: limits})
}

// PerUser limits each signed-in user and refuses banned ones. Place it after
// authentication. Anonymous requests are limited by address.
func (g *Guard) PerUser(name string, limits ...ratelimit.Limit) gin.HandlerFunc {
	return g.Limit(Rule{Name: name, Limits: limits, By: ByUser})
}

// Limit enforces a rule. PerIP and PerUser are its common cases. Under
// Options.AutoBan, a rule whose refusals can ban an address also refuses that
// address while it is banned, with or without Blacklist before it.
func (g *Guard) Limit(rule Rule) gin.HandlerFunc { return g.register(rule).handle }

// enforcer applies one Rule.
type enforcer struct {
	Rule
	guard   *Guard
	state   *ruleState
	strikes bool
}

func (e *enforcer) handle(c *gin.Context) {
	g, user := e.guard, e.userOf(c)
	if !e.Shadow && g.refuseBanned(c, user) || e.Skip != nil && e.Skip(c) {
		return
	}
	addr := g.ClientIP(c)
	if e.strikes && user == (blacklist.Subject{}) && g.refuseBanned(c, blacklist.IP(addr)) {
		return
	}
	q := e.quotaFor(c, user, addr, methodOf(c.Request))
	if e.admit(c, &q) == overLimit && e.strikes {
		g.strike(user, addr, e.state.strikeReason)
	}
}

func (e *enforcer) userOf(c *gin.Context) blacklist.Subject {
	if e.By != ByUser {
		return blacklist.Subject{}
	}
	return e.guard.userOf(c)
}

func (e *enforcer) quotaFor(c *gin.Context, user blacklist.Subject, addr netip.Addr, method methods) quota {
	limits := e.Limits
	if e.LimitsFor != nil {
		limits = e.state.adopt(e.LimitsFor(c), method)
	}
	q := e.quotaOf(e.guard.ownerOf(c, &e.Rule, user, addr), limits)
	q.method = method
	return q
}

func (e *enforcer) costOf(c *gin.Context, q *quota) int {
	cost := 1
	if e.Cost != nil {
		cost = e.Cost(c)
	}
	switch {
	case len(q.limits) == 0:
		return 0
	case cost == 0 && e.FinalCost != nil:
		return 1 // or a debt would refuse nothing
	}
	return cost
}

// admit takes a slot, and then tokens, since those are lost to a request that is refused
// after all. If it must come back to the request, it runs the handlers itself.
func (e *enforcer) admit(c *gin.Context, q *quota) verdict {
	cost, o := e.costOf(c, q), findOutcome(c)
	r := o.receiptFor(q)
	needsSlot, due := e.MaxInFlight > 0 && (r == nil || !r.hasSlot), r.stillDue(c, cost)
	if !needsSlot && due == 0 && r == nil {
		return admitted
	}
	if needsSlot {
		release, ok := e.state.slots.Take(c.Request.Context(), q.key, e.MaxInFlight)
		if !ok {
			return e.refuse(c, o, Refusal{Status: http.StatusTooManyRequests, Detail: detailBusy, RetryAfter: time.Second})
		}
		defer release()
	}
	if due != 0 {
		var v verdict
		if o, v = e.pay(c, o, q, due); v != admitted {
			return v
		}
	}
	if needsSlot || due != 0 {
		e.state.allowed.Inc()
	}
	if r == nil {
		r = o.orNew(c).addReceipt(q)
	}
	r.path, r.tokens, r.hasSlot = pathOf(c), r.tokens+due, r.hasSlot || needsSlot
	if needsSlot || e.FinalCost != nil {
		c.Next()
		e.settle(c, q, r)
	}
	return admitted
}

// settle charges or refunds the difference between what a request has paid and its final cost.
func (e *enforcer) settle(c *gin.Context, q *quota, r *receipt) {
	if e.FinalCost == nil {
		return
	}
	if final := max(e.FinalCost(c), 0); final != r.tokens {
		_ = q.add(context.Background(), final-r.tokens) // it fails only where the payment would have
		r.tokens = final
	}
}
