package middleware

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// outcome is what the Guards have done to one request. A nil *outcome says that they have done nothing.
//
// It is kept in two places, since a handler can clear either. Forwarding the request with
// Engine.HandleContext clears the keys of the Gin context, and a handler can give the request another
// context. If both happen, the request pays again.
type outcome struct {
	context.Context // the request's own, which the outcome wraps

	decision   ratelimit.Decision // the zero Decision if no limit has applied
	refused    bool
	struck     bool
	passedShed bool
	receipts   []receipt

	gin *gin.Context

	// These spare an allocation each.
	request       http.Request
	firstReceipts [2]receipt
}

// ginKey is a string because Gin takes no other key before version 1.11.
const ginKey = "ginshield.outcome"

type contextKey struct{}

// Value implements context.Context.
func (o *outcome) Value(key any) any {
	if key == (contextKey{}) {
		return o
	}
	return o.Context.Value(key)
}

// String keeps the request's headers out of a printed context.
func (o *outcome) String() string { return fmt.Sprint(o.Context) }

func findOutcome(c *gin.Context) *outcome {
	if stored, found := c.Get(ginKey); found {
		o, _ := stored.(*outcome)
		return o
	}
	if !hasURL(c) {
		return nil
	}
	o, _ := c.Request.Context().Value(contextKey{}).(*outcome)
	if o == nil || !o.isOf(c) {
		return nil
	}
	c.Set(ginKey, o)
	return o
}

// isOf tells the request from others that have inherited its context, and must pay for themselves. A
// subrequest has another Gin context. A later request may have the same, once this one has ended.
func (o *outcome) isOf(c *gin.Context) bool {
	return o.gin == c && o.request.URL == c.Request.URL && o.Err() == nil
}

// hasURL is false for a context from gin.CreateTestContext.
func hasURL(c *gin.Context) bool { return c.Request != nil && c.Request.URL != nil }

// orNew is for a request whose handlers are still to run. A new outcome costs more than a whole refusal.
func (o *outcome) orNew(c *gin.Context) *outcome {
	if o != nil {
		return o
	}
	o = &outcome{gin: c}
	o.receipts = o.firstReceipts[:0]
	c.Set(ginKey, o)
	// An upload is not copied, since net/http would not find a copy's temporary files to remove them.
	if hasURL(c) && !isUpload(c.Request) {
		o.Context = c.Request.Context()
		o.request = *c.Request.WithContext(o)
		c.Request = &o.request
	}
	return o
}

func isUpload(r *http.Request) bool {
	for _, contentType := range r.Header["Content-Type"] {
		if kind, _, _ := strings.Cut(contentType, "/"); strings.EqualFold(strings.TrimSpace(kind), "multipart") {
			return true
		}
	}
	return false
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
