package middleware

import (
	"fmt"
	"net/http"

	"github.com/gin-gonic/gin"
)

type verdict int

const (
	admitted   verdict = iota
	exempt             // had nothing to pay
	overLimit          // refused because of what the caller has done
	turnedAway         // refused for another reason
	shadowed           // let through without paying
)

// pay takes tokens, and writes the headers and any refusal. It returns the request's outcome, which it may have made.
// It does not use the request's context: a client that hangs up is charged all the same.
func (e *enforcer) pay(c *gin.Context, o *outcome, q quota, cost int) (*outcome, verdict) {
	d := decisionOf(e.guard.store.Take(q.buckets, q.key, cost))
	if !d.Allowed {
		return o, e.refuse(c, o, Refusal{Status: http.StatusTooManyRequests, Detail: detailLimited, RetryAfter: d.RetryAfter, Decision: d})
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

func (e *enforcer) refuse(c *gin.Context, o *outcome, r Refusal) verdict {
	if e.Shadow {
		if total := e.state.shadowed.Add(1); e.state.shadowLog.due() {
			e.guard.log.Info("ginshield: a shadow rule would refuse requests", "rule", e.Name, "so_far", total)
		}
		return shadowed
	}
	e.state.refused.Inc()
	r.Rule = e.Name
	e.guard.refuse(c, o, r, e.state.problems)
	if r.RetryAfter == 0 || r.Decision.Degraded && e.guard.denyAll {
		return turnedAway
	}
	return overLimit
}
