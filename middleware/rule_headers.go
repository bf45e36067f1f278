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

// Headers chooses the response headers that describe the tightest limit to the client. Retry-After is set on a
// refusal whatever the choice.
//
// To change one of these headers in a handler, use Header.Set. The slices that hold their values are shared between
// responses.
type Headers int

const (
	// XRateLimit sets X-RateLimit-Limit (the burst), X-RateLimit-Remaining and
	// X-RateLimit-Reset (seconds until the bucket is full).
	XRateLimit Headers = iota
	// IETFDraft10 sets RateLimit-Policy and RateLimit as revision 10 of
	// draft-ietf-httpapi-ratelimit-headers has them.
	IETFDraft10
	// NoHeaders sets no header that describes the limit.
	NoHeaders
	// IETFDraft12 sets RateLimit-Policy and RateLimit as revision 12 of the same draft has them. That revision has
	// other names for RateLimit's parameters.
	IETFDraft12
)

// tighter reports whether a leaves the client less room than b.
func tighter(a, b ratelimit.Decision) bool {
	if a.Allowed != b.Allowed {
		return b.Allowed
	}
	return cmp.Or(cmp.Compare(a.Remaining, b.Remaining), cmp.Compare(b.ResetAfter, a.ResetAfter)) < 0
}

// describe records a decision and sets the headers, unless an earlier rule was tighter.
func (g *Guard) describe(c *gin.Context, o *outcome, rule string, d ratelimit.Decision) {
	if !o.record(d) {
		return
	}
	h := c.Writer.Header()
	switch g.headers {
	case XRateLimit: // the names are in net/http's canonical spelling, which saves converting them
		h["X-Ratelimit-Limit"] = numberHeader(d.Limit.Burst)
		h["X-Ratelimit-Remaining"] = numberHeader(d.Remaining)
		h["X-Ratelimit-Reset"] = numberHeader(seconds(d.ResetAfter))
	case IETFDraft10:
		setIETF(h, "%q;r=%d;t=%d", rule, d)
	case IETFDraft12:
		setIETF(h, "%q;a=%d;w=%d", rule, d)
	case NoHeaders:
	}
}

// setIETF sets the two IETF headers. RateLimit-Policy gives the burst as the quota, and the time in which the whole
// burst refills as the window. RateLimit gives the tokens left and the time until there are more, in format.
func setIETF(h http.Header, format, rule string, d ratelimit.Decision) {
	untilMore := cmp.Or(d.RetryAfter, max(d.ResetAfter-refillTime(d.Limit, d.Limit.Burst-d.Remaining-1), 1))
	window := refillTime(d.Limit, d.Limit.Burst)
	h.Set("Ratelimit-Policy", fmt.Sprintf("%q;q=%d;w=%d", rule, d.Limit.Burst, seconds(window)))
	h.Set("Ratelimit", fmt.Sprintf(format, rule, d.Remaining, seconds(untilMore)))
}

func refillTime(limit ratelimit.Limit, tokens int) time.Duration {
	return time.Duration(float64(limit.Period) * float64(tokens) / float64(limit.Rate))
}

var smallNumbers = func() (text [10_001]string) {
	for i := range text {
		text[i] = strconv.Itoa(i)
	}
	return text
}()

// numberHeader returns a number as a header's value. For a small number it allocates nothing: all responses share
// one slice, as they share Gin's own content types.
func numberHeader(n int) []string {
	if n >= 0 && n < len(smallNumbers) {
		return smallNumbers[n : n+1 : n+1]
	}
	return []string{strconv.Itoa(n)}
}

// seconds returns d in whole seconds. It rounds up, so that a client who waits that long is admitted.
func seconds(d time.Duration) int { return int(d/time.Second + min(d%time.Second, 1)) }
