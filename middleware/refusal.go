package middleware

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/ratelimit"
)

// Refusal tells Options.OnRefusal why a request is refused.
type Refusal struct {
	// Status is 429 for a limit, 403 for a ban, 503 for a request that is shed,
	// and 500 for a bad limit from Rule.LimitsFor.
	Status int
	// Detail is a sentence that is safe to show to the client.
	Detail string
	// RetryAfter is 0 if waiting will not help.
	RetryAfter time.Duration

	// Rule is the name of the rule that refused, if a rule did. Decision is set if one of the rule's buckets
	// refused.
	Rule     string
	Decision ratelimit.Decision
	// Ban is set if a ban refused. Its reason is meant for the operator, and the default body does not show it.
	Ban blacklist.Ban
}

const problemType = "application/problem+json"

var problemTypeHeader = []string{problemType}

// refuse aborts a request, sets its headers and writes the refusal. The outcome o may be nil. The body comes from
// Options.OnRefusal if that is set, and otherwise from encoded if that has the refusal's detail.
func (g *Guard) refuse(c *gin.Context, o *outcome, r Refusal, encoded problems) {
	c.Abort()
	h := c.Writer.Header()
	if o != nil {
		o.refused = true
	}
	if r.Decision.Limit.Rate > 0 {
		g.describe(c, o, r.Rule, r.Decision)
	}
	if r.RetryAfter > 0 {
		h["Retry-After"] = numberHeader(seconds(r.RetryAfter))
	}
	c.Status(r.Status)
	if g.onRefusal != nil {
		g.onRefusal(c, r)
		return
	}
	h["Content-Type"] = problemTypeHeader
	body, common := encoded[r.Detail]
	if !common {
		body = problemBody(r.Status, r.Detail, r.Rule)
	}
	_, _ = c.Writer.Write(body) // the client may have gone
}

const (
	detailLimited    = "Too many requests."
	detailBusy       = "Too many requests at once."
	detailBanned     = "You are banned."
	detailOverloaded = "The server is overloaded."
)

// problems holds the bodies of common refusals, by their detail. They are encoded ahead of time, because each
// request of a flood gets one.
type problems map[string][]byte

var guardProblems = problems{
	detailBanned:     problemBody(http.StatusForbidden, detailBanned, ""),
	detailOverloaded: problemBody(http.StatusServiceUnavailable, detailOverloaded, ""),
}

func problemsOf(rule string) problems {
	return problems{
		detailLimited: problemBody(http.StatusTooManyRequests, detailLimited, rule),
		detailBusy:    problemBody(http.StatusTooManyRequests, detailBusy, rule),
	}
}

func problemBody(status int, detail, rule string) []byte {
	body, _ := json.Marshal(struct { // strings and a number always encode
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
		Rule   string `json:"rule,omitempty"`
	}{http.StatusText(status), status, detail, rule})
	return body
}
