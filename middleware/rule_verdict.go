package middleware

import (
	"fmt"
	"net/http"

	"github.com/gin-gonic/gin"
)

// verdict is what a rule has decided about a request.
type verdict int

const (
	admitted   verdict = iota // paid its cost
	exempt                    // had nothing to pay
	overLimit                 // refused because of what the caller has done, which can earn a strike
	turnedAway                // refused for another reason
	shadowed                  // let through without paying, because the rule is a shadow
)

// pay takes tokens, and writes the headers and any refusal. It returns the request's outcome, which is new if o was
// nil and the request is admitted. It does not use the request's context: a client that hangs up is charged all the
// same.
func (e *enforcer) pay(c *gin.Context, o *outcome, q quota, cost int) (*outcome, verdict) {
	d := decisionOf(e.guard.store.Take(q.buckets, q.key, cost))
	if !d.Allowed {
		r := Refusal{Status: http.StatusTooManyRequests, Detail: detailLimited, RetryAfter: d.RetryAfter, Decision: d}
		return o, e.refuse(c, o, r)
	}
	o = o.orNew(c)
	if !e.Shadow {
		e.guard.describe(c, o, e.Name, d)
	}
	return o, admitted
}

// fail refuses a request for a fault in what the rule's functions have returned.
func (e *enforcer) fail(c *gin.Context, err error, r Refusal) verdict {
	_ = c.Error(fmt.Errorf("middleware: rule %q: %w", e.Name, err))
	return e.refuse(c, findOutcome(c), r)
}

// refuse counts and writes a refusal under the rule. A shadow rule only counts and logs it.
func (e *enforcer) refuse(c *gin.Context, o *outcome, r Refusal) verdict {
	if e.Shadow {
		total := e.state.shadowed.Add(1)
		if e.state.shadowLog.due() {
			e.guard.log.Info("ginshield: a shadow rule would refuse requests", "rule", e.Name, "so_far", total)
		}
		return shadowed
	}
	e.state.refused.Inc()
	r.Rule = e.Name
	e.guard.refuse(c, o, r, e.state.problems)
	deniedByOutage := r.Decision.Degraded && e.guard.denyAll
	if r.RetryAfter == 0 || deniedByOutage {
		return turnedAway
	}
	return overLimit
}
