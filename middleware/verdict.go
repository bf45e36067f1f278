package middleware

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

type verdict int

const (
	admitted   verdict = iota
	overLimit          // refused because of what the caller has done
	turnedAway         // refused for another reason
	shadowed           // let through without paying
)

// pay takes tokens, and writes the headers and any refusal. It returns the request's outcome, which it may have made.
func (e *enforcer) pay(c *gin.Context, o *outcome, q *quota, cost int) (*outcome, verdict) {
	d, err := q.take(cost)
	switch {
	case err != nil:
		return o, e.fail(c, o, cost, err)
	case !d.Allowed:
		return o, e.refuse(c, o, Refusal{Status: http.StatusTooManyRequests, Detail: detailLimited, RetryAfter: d.RetryAfter, Decision: d})
	case !e.Shadow:
		o = o.orNew(c)
		e.guard.describe(c, o, e.Name, d)
	}
	return o, admitted
}

func (e *enforcer) fail(c *gin.Context, o *outcome, cost int, err error) verdict {
	_ = c.Error(fmt.Errorf("middleware: rule %q: %w", e.Name, err))
	if errors.Is(err, ratelimit.ErrCost) {
		return e.refuse(c, o, Refusal{Status: http.StatusTooManyRequests, Detail: fmt.Sprintf("A cost of %d can never be paid under this limit.", cost)})
	}
	return e.refuse(c, o, Refusal{Status: http.StatusInternalServerError, Detail: "The limit for this request is misconfigured."})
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
