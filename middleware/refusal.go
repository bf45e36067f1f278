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
	o, h := outcomeOf(c, false), c.Writer.Header()
	o.refused = true
	if r.Decision.Limit.Rate > 0 {
		g.describe(c, o, r.Rule, r.Decision)
	}
	if r.RetryAfter > 0 {
		o.set(h, 3, "Retry-After", itoa(seconds(r.RetryAfter)))
	}
	c.Status(r.Status)
	if g.onRefusal != nil {
		g.onRefusal(c, r)
		return
	}
	o.set(h, 4, "Content-Type", problemType)
	body, common := commonProblems[r.Detail]
	if !common {
		body = problemBody(r.Status, r.Detail)
	}
	_, _ = c.Writer.Write(body) // the client may have gone
}

const (
	detailLimited = "Too many requests."
	detailBanned  = "You are banned."
)

// commonProblems are encoded once, because a flood takes this path.
var commonProblems = map[string][]byte{
	detailLimited: problemBody(http.StatusTooManyRequests, detailLimited),
	detailBanned:  problemBody(http.StatusForbidden, detailBanned),
}

func problemBody(status int, detail string) []byte {
	body, _ := json.Marshal(struct { // strings and a number always encode
		Title  string `json:"title"`
		Status int    `json:"status"`
		Detail string `json:"detail"`
	}{http.StatusText(status), status, detail})
	return body
}
