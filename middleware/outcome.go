package middleware

import (
	"slices"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// outcome is what the Guards have done to one request. It is kept among the keys of the Gin context.
// A nil *outcome says that they have done nothing.
type outcome struct {
	decision   ratelimit.Decision // the zero Decision if no limit has applied
	refused    bool
	struck     bool
	passedShed bool
	receipt    receipt // the first of a list, unless its rule is nil
}

// ginKey is a string because Gin takes no other key before version 1.11.
const ginKey = "ginshield.outcome"

func storedOutcome(c *gin.Context) *outcome {
	stored, _ := c.Get(ginKey)
	o, _ := stored.(*outcome)
	return o
}

func findOutcome(c *gin.Context) *outcome {
	o := storedOutcome(c)
	if o == nil {
		if o = forwardedOutcome(c); o != nil {
			c.Set(ginKey, o)
		}
	}
	return o
}

// orNew is for a request whose handlers are still to run. A new outcome costs more than a whole refusal.
func (o *outcome) orNew(c *gin.Context) *outcome {
	if o == nil {
		o = new(outcome)
		c.Set(ginKey, o)
		remember(c, o)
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

// record keeps a decision, and reports true, unless an earlier one was tighter.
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

// receipt is what a request has got from one quota. A request that a handler
// sends on to another path, with HandleContext, need not pay for that again.
type receipt struct {
	rule    *ruleState
	key     string
	limits  []ratelimit.Limit
	path    string
	tokens  int
	hasSlot bool
	next    *receipt
}

// receiptFor returns nil if the request has got nothing from q.
func (o *outcome) receiptFor(q *quota) *receipt {
	if o == nil {
		return nil
	}
	r := &o.receipt
	for r != nil && (r.rule != q.rule || r.key != q.key || !slices.Equal(r.limits, q.limits)) {
		r = r.next
	}
	return r
}

func (o *outcome) addReceipt(q *quota) *receipt {
	r := &o.receipt
	if r.rule != nil {
		r.next = &receipt{next: r.next}
		r = r.next
	}
	r.rule, r.key, r.limits = q.rule, q.key, q.limits
	return r
}

// stillDue returns the part of a cost that the request has not paid under another path. The receipt may be nil.
func (r *receipt) stillDue(c *gin.Context, cost int) int {
	if r == nil || r.path == pathOf(c) || cost < 0 {
		return cost
	}
	return max(cost-r.tokens, 0)
}

func pathOf(c *gin.Context) string {
	if !hasURL(c) {
		return ""
	}
	return c.Request.URL.Path
}
