package middleware

import (
	"context"
	"errors"
	"fmt"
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
func (g *Guard) Limit(rule Rule) gin.HandlerFunc {
	state := g.register(rule)
	fixed, reason := state.adopt(rule.Limits), "kept exceeding the limit "+rule.Name
	strikes := g.autoBan && rule.By != ByKey && !rule.Shadow
	return func(c *gin.Context) {
		var user blacklist.Subject
		if rule.By == ByUser {
			if user = g.userOf(c); !rule.Shadow && g.refuseBanned(c, user) {
				return
			}
		}
		if rule.Skip != nil && rule.Skip(c) {
			return
		}
		addr := g.ClientIP(c)
		if strikes && user == (blacklist.Subject{}) && g.refuseBanned(c, blacklist.IP(addr)) {
			return
		}
		ask := request{rule: state, limits: fixed, cost: 1, shadow: rule.Shadow}
		if rule.LimitsFor != nil {
			ask.limits = state.adopt(rule.LimitsFor(c))
		}
		if rule.Cost != nil {
			ask.cost = rule.Cost(c)
		}
		if ask.cost == 0 || len(ask.limits) == 0 {
			return
		}
		ask.key = g.bucketKey(c, &rule, user, addr)
		if g.enforce(c, ask) == overLimit && strikes {
			g.strike(user, addr, reason)
		}
	}
}

// A bucket's key is the rule's name, the owner and any custom key, joined by
// newlines. Names and users hold none, and an address has a fixed length, so no
// two buckets share a key.
func (g *Guard) bucketKey(c *gin.Context, rule *Rule, user blacklist.Subject, addr netip.Addr) string {
	custom := ""
	if rule.Key != nil {
		custom = rule.Key(c)
	}
	switch {
	case rule.By == ByKey && custom != "":
		return joinKey(rule.Name, "", custom)
	case user != blacklist.Subject{}:
		return joinKey(rule.Name, user.String(), custom)
	}
	return g.addressKey(rule.Name, addr, custom)
}

func joinKey(rule, owner, custom string) string { return rule + "\n" + owner + "\n" + custom }

func (g *Guard) addressKey(rule string, addr netip.Addr, custom string) string {
	if addr.Is6() {
		addr = g.clients.network(addr).Addr()
	}
	raw := addr.As16() // formatting it would cost a flood a tenth of its time
	return rule + "\n@" + string(raw[:]) + "\n" + custom
}

func (g *Guard) callerKey(rule *ruleState, s blacklist.Subject, custom string) string {
	if network := s.Network(); network.IsValid() {
		return g.addressKey(rule.name, network.Addr(), custom)
	}
	return joinKey(rule.name, s.String(), custom)
}

// request is what one rule asks of the limiter.
type request struct {
	rule   *ruleState
	key    string
	limits []ratelimit.Limit
	cost   int
	shadow bool
}

type verdict int

const (
	admitted   verdict = iota
	overLimit          // refused because the caller's bucket is empty
	turnedAway         // refused for a reason that is not the caller's doing
)

// enforce asks each limit in turn, and writes the headers and any refusal.
func (g *Guard) enforce(c *gin.Context, ask request) verdict {
	var tightest ratelimit.Decision
	for i, limit := range ask.limits {
		// Not the request's context: a client that hangs up is charged all the same.
		d, err := g.limiter.AllowN(context.Background(), ask.key, limit, ask.cost)
		if err != nil {
			return g.fail(c, ask, err)
		}
		if i == 0 || tighter(d, tightest) {
			tightest = d
		}
		if !d.Allowed {
			break
		}
	}
	if tightest.Allowed {
		if !ask.shadow {
			g.describe(c, outcomeOf(c, true), ask.rule.name, tightest)
		}
		ask.rule.allowed.Add(1)
		return admitted
	}
	v := g.deny(c, ask, Refusal{Status: http.StatusTooManyRequests, Detail: detailLimited, RetryAfter: tightest.RetryAfter, Decision: tightest})
	if v == turnedAway && (!tightest.Degraded || !g.denyAll) {
		return overLimit
	}
	return v
}

func (g *Guard) fail(c *gin.Context, ask request, err error) verdict {
	_ = c.Error(fmt.Errorf("middleware: rule %q: %w", ask.rule.name, err))
	if errors.Is(err, ratelimit.ErrCost) {
		return g.deny(c, ask, Refusal{Status: http.StatusTooManyRequests, Detail: fmt.Sprintf("A cost of %d can never be paid under this limit.", ask.cost)})
	}
	return g.deny(c, ask, Refusal{Status: http.StatusInternalServerError, Detail: "The limit for this request is misconfigured."})
}

func (g *Guard) deny(c *gin.Context, ask request, refusal Refusal) verdict {
	if !ask.shadow {
		ask.rule.refused.Add(1)
		refusal.Rule = ask.rule.name
		g.refuse(c, refusal)
		return turnedAway
	}
	total := ask.rule.shadowed.Add(1)
	now, last := time.Now().Unix(), ask.rule.shadowLogged.Load()
	if now-last >= 60 && ask.rule.shadowLogged.CompareAndSwap(last, now) {
		g.log.Info("ginshield: a shadow rule would refuse requests", "rule", ask.rule.name, "so_far", total)
	}
	return admitted
}

func (g *Guard) reset(ctx context.Context, rule *ruleState, key string) (err error) {
	for _, limit := range rule.knownLimits() {
		err = errors.Join(err, g.limiter.Reset(ctx, key, limit))
	}
	return err
}
