package middleware

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/ratelimit"
)

// outcome is what the Guards have done to one request. A nil *outcome means that they have done nothing.
//
// An outcome is kept both in the Gin context's keys and in the request's context, since a handler can clear either.
// Forwarding the request with Engine.HandleContext clears the keys, and a handler can give the request another
// context. If both happen, the request pays again.
type outcome struct {
	context.Context // the request's own context, which the outcome wraps

	decision   ratelimit.Decision // the tightest so far, or the zero Decision if no limit has applied
	refused    bool               // a Guard has refused the request
	struck     bool               // StrikeOn has counted a strike
	passedShed bool               // Shed has admitted the request
	receipts   []receipt

	gin *gin.Context

	// The request's copy and its first receipts are stored inline, which saves an allocation for each.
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

// findOutcome returns the request's outcome, or nil if it has none yet.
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

// isOf reports whether the outcome belongs to this request. Other requests may have inherited its context, and must
// pay for themselves. A subrequest has another Gin context. A later request may reuse the same Gin context, but
// only after the outcome's request has ended.
func (o *outcome) isOf(c *gin.Context) bool {
	return o.gin == c && o.request.URL == c.Request.URL && o.Err() == nil
}

// hasURL reports whether c has a request with a URL. A context from gin.CreateTestContext has none.
func hasURL(c *gin.Context) bool { return c.Request != nil && c.Request.URL != nil }

// orNew returns o, or if o is nil attaches a new outcome to the request. Call it only for a request whose handlers
// are still to run: making an outcome costs more than a whole refusal.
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

// record keeps a decision unless an earlier decision was tighter, and reports whether the headers should describe
// the new decision.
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
