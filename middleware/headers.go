package middleware

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// Headers is a way to describe the tightest limit to the client. Retry-After
// is set on a refusal under all of them.
type Headers int

const (
	// XRateLimit sets X-RateLimit-Limit (the burst), X-RateLimit-Remaining and
	// X-RateLimit-Reset (seconds until the bucket is full).
	XRateLimit Headers = iota
	// IETFDraft10 sets RateLimit-Policy and RateLimit as revision 10 of
	// draft-ietf-httpapi-ratelimit-headers has them.
	IETFDraft10
	// NoHeaders sets none.
	NoHeaders
)

// outcomeKey is a string because Gin takes no other key before version 1.11.
const outcomeKey = "ginshield.outcome"

// outcome is what the Guard has done to one request. It also holds the header
// values, which saves an allocation for each.
type outcome struct {
	decision ratelimit.Decision
	decided  bool
	refused  bool
	values   [5]string
}

func findOutcome(c *gin.Context) *outcome {
	stored, _ := c.Get(outcomeKey)
	o, _ := stored.(*outcome)
	return o
}

// outcomeOf keeps a new outcome in the request only if handlers are still to
// run. The map behind c.Set is a third of what a refusal would cost.
func outcomeOf(c *gin.Context, keep bool) *outcome {
	o := findOutcome(c)
	if o == nil {
		if o = new(outcome); keep {
			c.Set(outcomeKey, o)
		}
	}
	return o
}

// DecisionOf gives a handler the tightest decision that admitted its request,
// which is the one that the headers describe. It reports false if no limit
// applied. A decision to refuse goes to Options.OnRefusal instead.
func DecisionOf(c *gin.Context) (ratelimit.Decision, bool) {
	if o := findOutcome(c); o != nil && o.decision.Allowed {
		return o.decision, true
	}
	return ratelimit.Decision{}, false
}

// tighter reports whether a leaves the client less room than b.
func tighter(a, b ratelimit.Decision) bool {
	if a.Allowed != b.Allowed {
		return b.Allowed
	}
	return cmp.Or(cmp.Compare(a.Remaining, b.Remaining), cmp.Compare(b.ResetAfter, a.ResetAfter)) < 0
}

// describe records a decision and sets the headers, unless an earlier rule was tighter.
func (g *Guard) describe(c *gin.Context, o *outcome, rule string, d ratelimit.Decision) {
	if o.decided && !tighter(d, o.decision) {
		return
	}
	o.decision, o.decided = d, true
	h := c.Writer.Header()
	switch g.headers {
	case XRateLimit:
		o.set(h, 0, "X-Ratelimit-Limit", itoa(d.Limit.Burst))
		o.set(h, 1, "X-Ratelimit-Remaining", itoa(d.Remaining))
		o.set(h, 2, "X-Ratelimit-Reset", itoa(seconds(d.ResetAfter)))
	case IETFDraft10:
		// The quota is the burst, and the window the time in which all of it returns.
		window := time.Duration(float64(d.Limit.Period) * float64(d.Limit.Burst) / float64(d.Limit.Rate))
		o.set(h, 0, "Ratelimit-Policy", fmt.Sprintf("%q;q=%d;w=%d", rule, d.Limit.Burst, seconds(window)))
		o.set(h, 1, "Ratelimit", fmt.Sprintf("%q;r=%d;t=%d", rule, d.Remaining, seconds(cmp.Or(d.RetryAfter, d.ResetAfter))))
	case NoHeaders:
	}
}

// set needs the name in net/http's canonical spelling.
func (o *outcome) set(h http.Header, slot int, name, value string) {
	o.values[slot] = value
	h[name] = o.values[slot : slot+1 : slot+1]
}

// smallNumbers spares the usual header values their allocation.
var smallNumbers = func() (text [10_001]string) {
	for i := range text {
		text[i] = strconv.Itoa(i)
	}
	return text
}()

func itoa(n int) string {
	if n >= 0 && n < len(smallNumbers) {
		return smallNumbers[n]
	}
	return strconv.Itoa(n)
}

// seconds rounds up, so that a client who waits that long is admitted.
func seconds(d time.Duration) int { return int(d/time.Second + min(d%time.Second, 1)) }
