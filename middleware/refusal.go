package middleware

import (
	"net/http"
	"strconv"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/ratelimit"
)

// Refusal tells Options.OnRefusal why a request is refused.
type Refusal struct {
	// Status is 429 for a limit, 403 for a ban, and 500 for a bad limit from Rule.LimitsFor.
	Status int
	// Detail is a sentence that is safe to show to the client.
	Detail string
	// RetryAfter is 0 if waiting will not help.
	RetryAfter time.Duration

	// Rule and Decision are set for a limit.
	Rule     string
	Decision ratelimit.Decision
	// Ban is set for a ban. Its reason is the operator's, and not shown by default.
	Ban blacklist.Ban
}

const problemType = "application/problem+json"

func (g *Guard) refuse(c *gin.Context, r Refusal) {
	c.Abort()
	o, h := outcomeOf(c), c.Writer.Header()
	o.refused = true
	if r.RetryAfter > 0 {
		o.set(h, 3, "Retry-After", strconv.Itoa(seconds(r.RetryAfter)))
	}
	c.Status(r.Status)
	if g.onRefusal != nil {
		g.onRefusal(c, r)
		return
	}
	o.set(h, 4, "Content-Type", problemType)
	// Written by hand because this is the path that a flood takes. No part of it needs escaping.
	_, _ = c.Writer.WriteString(`{"title":"` + http.StatusText(r.Status) + `","status":` + statusCodes[r.Status] + `,"detail":"` + r.Detail + `"}`)
}

var statusCodes = [...]string{http.StatusForbidden: "403", http.StatusTooManyRequests: "429", http.StatusInternalServerError: "500"}
