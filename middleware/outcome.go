package middleware

import (
	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// outcome is what the Guards have done to one request. It is kept among the keys of the Gin context.
type outcome struct {
	decision   ratelimit.Decision // the zero Decision if no limit has applied
	refused    bool
	struck     bool
	passedShed bool
}

// ginKey is a string because Gin takes no other key before version 1.11.
const ginKey = "ginshield.outcome"

func storedOutcome(c *gin.Context) *outcome {
	stored, _ := c.Get(ginKey)
	o, _ := stored.(*outcome)
	return o
}

// DecisionOf gives a handler the tightest decision that admitted its request,
// which is the one that the headers describe. It reports false if no limit
// applied. A decision to refuse goes to Options.OnRefusal instead.
func DecisionOf(c *gin.Context) (ratelimit.Decision, bool) {
	if o := storedOutcome(c); o != nil && o.decision.Allowed {
		return o.decision, true
	}
	return ratelimit.Decision{}, false
}

// record keeps a decision unless an earlier one was tighter, and reports whether it did. The outcome may be nil.
func (o *outcome) record(d ratelimit.Decision) bool {
	if o == nil {
		return true
	}
	if o.decision.Limit.Rate > 0 && !tighter(d, o.decision) {
		return false
	}
	o.decision = d
	return true
}
