package middleware

import (
	"fmt"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/bucket"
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
//
// A request pays each bucket once, at its highest price, however often it meets it: on both the router and a group, or
// after a handler has forwarded it with HandleContext. A forwarded request is known by its context. So it pays again if
// a handler has replaced that with an unrelated context, and so does a multipart upload, whose context is left alone. A
// subrequest through ServeHTTP is a request of its own.
func (g *Guard) Limit(rule Rule) gin.HandlerFunc { return g.register(rule).handle }

// enforcer applies one Rule.
type enforcer struct {
	Rule
	guard   *Guard
	state   *ruleState
	fixed   *bucket.Quota // the quota of Rule.Limits, or nil if there are none
	strikes bool          // the rule's refusals count towards a ban
}

// handle is the rule's middleware.
func (e *enforcer) handle(c *gin.Context) {
	g := e.guard
	user := e.userOf(c)
	if !e.Shadow {
		if g.refuseBanned(c, user) {
			return
		}
	}
	if e.Skip != nil && e.Skip(c) {
		return
	}
	addr := g.ClientIP(c)
	if e.strikes && user == (blacklist.Subject{}) { // this rule can ban the address, so it enforces that ban too
		if g.refuseBanned(c, blacklist.IP(addr)) {
			return
		}
	}
	limits, err := e.limitsFor(c)
	if err != nil {
		const detail = "The limit for this request is misconfigured."
		e.fail(c, err, Refusal{Status: http.StatusInternalServerError, Detail: detail})
		return
	}
	method := noMethod
	if e.LimitsFor != nil {
		method = methodOf(c.Request)
		e.state.noteLimits(limits, method)
	}
	q := e.quotaOf(g.ownerOf(c, &e.Rule, user, addr), limits, method)
	v := e.admit(c, q)
	if v == overLimit && e.strikes {
		g.strike(user, addr, e.state.strikeReason)
	}
}

// userOf returns the signed-in user if the rule limits by user, and otherwise the zero Subject.
func (e *enforcer) userOf(c *gin.Context) blacklist.Subject {
	if e.By != ByUser {
		return blacklist.Subject{}
	}
	return e.guard.userOf(c)
}

func (e *enforcer) limitsFor(c *gin.Context) ([]ratelimit.Limit, error) {
	if e.LimitsFor == nil {
		return e.Limits, nil
	}
	limits := e.LimitsFor(c)
	return limits, validate(limits)
}

// admit decides a request. It takes a MaxInFlight slot before it takes tokens, since a request that is refused
// after paying does not get its tokens back. If a slot must be released or a final cost settled afterwards, admit
// runs the later handlers itself.
func (e *enforcer) admit(c *gin.Context, q quota) verdict {
	o := findOutcome(c)
	tookSlot := false
	if e.MaxInFlight > 0 {
		release, ok := e.state.slots.Take(c.Request.Context(), q.key.Text, c, e.MaxInFlight)
		if !ok {
			busy := Refusal{Status: http.StatusTooManyRequests, Detail: detailBusy, RetryAfter: time.Second}
			return e.refuse(c, o, busy)
		}
		tookSlot = release != nil
		if tookSlot {
			defer release()
		}
	}
	o, v := e.payOnce(c, o, q)
	if v != admitted && v != exempt {
		return v
	}
	if v == admitted || tookSlot {
		e.state.allowed.Inc()
	}
	settles := e.FinalCost != nil && q.buckets != nil
	if tookSlot || settles {
		c.Next()
	}
	if settles {
		e.settle(o, q, e.FinalCost(c))
	}
	return v
}

// payOnce takes the part of a request's cost that the request has not paid yet; see rule_receipt.go. It returns the
// request's outcome, which is new if o was nil and tokens were taken.
func (e *enforcer) payOnce(c *gin.Context, o *outcome, q quota) (*outcome, verdict) {
	cost := e.costOf(c)
	if q.buckets == nil || cost == 0 {
		return o, exempt
	}
	if err := q.buckets.CheckCost(cost); err != nil {
		detail := fmt.Sprintf("A cost of %d can never be paid under this limit.", cost)
		return o, e.fail(c, err, Refusal{Status: http.StatusTooManyRequests, Detail: detail})
	}
	v := exempt
	for part, paid := range o.payments(q) {
		if paid.tokens < cost {
			o, v = e.pay(c, o, part, cost-paid.tokens)
			if v != admitted {
				break
			}
			paid.tokens = cost
		}
		if e.FinalCost == nil {
			paid.final = max(paid.final, cost)
		}
		o.setPayments(part, paid)
	}
	return o, v
}

func (e *enforcer) costOf(c *gin.Context) int {
	cost := 1
	if e.Cost != nil {
		cost = e.Cost(c)
	}
	if cost == 0 && e.FinalCost != nil {
		return 1 // a free request would pass even while the caller is in debt
	}
	return cost
}

// settle charges or refunds the difference between what a request has paid and its final cost.
func (e *enforcer) settle(o *outcome, q quota, finalCost int) {
	for part, paid := range o.payments(q) {
		price := max(finalCost, paid.final)
		if price != paid.tokens {
			e.guard.add(part, price-paid.tokens)
		}
		o.setPayments(part, payment{tokens: price, final: price})
	}
}
