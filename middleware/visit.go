package middleware

import (
	"math"
	"net/http"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"unsafe"
	"weak"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/ratelimit"
)

// visit is what a Guard remembers of the request that one Gin context is serving.
//
// A handler can forward its request to another path with Engine.HandleContext. That clears
// the context's keys and runs the middlewares again, and the request must not pay twice. A
// mark in the request's own context would survive, but takes a copy of the http.Request,
// which costs more than the whole limiter. So each of Gin's pooled contexts has a visit
// beside it, which its requests use one after another.
type visit struct {
	context  weak.Pointer[gin.Context]
	outcome  *outcome // nil until there is something to remember
	receipts []receipt

	// These tell whether a context with no keys is still serving the same request.
	response     http.Header
	method, path string
}

// Worth keeps a visit until Gin's pool has dropped its context.
func (v *visit) Worth(int64) float64 {
	if v.context.Value() == nil {
		return 0
	}
	return math.Inf(1)
}

// visits holds the visit of each context, by its address.
type visits struct {
	byAddress *boundedmap.Map[uintptr, *visit]
}

func newVisits() visits { return visits{boundedmap.New[uintptr, *visit](usualContexts)} }

// usualContexts is the number of visits from which on those of dropped contexts are looked for.
const usualContexts = 1024

func (vs visits) beside(c *gin.Context) *visit {
	address := uintptr(unsafe.Pointer(c))
	shard := vs.byAddress.Lock(uint64(address / unsafe.Sizeof(*c)))
	defer shard.Unlock()
	v, found := shard.Get(address)
	if !found || v.context.Value() != c {
		v = &visit{context: weak.Make(c)}
		shard.Put(address, v, found, 0)
	}
	return v
}

// of returns the visit of the context's present request.
func (vs visits) of(c *gin.Context) *visit {
	v, stored := vs.beside(c), storedOutcome(c)
	switch {
	case v.outcome == stored:
	case stored == nil && v.wasForwarded(c):
		c.Set(ginKey, v.outcome)
	default:
		v.outcome, v.receipts = stored, v.receipts[:0]
	}
	if c.Request != nil { // which it is not in gin.CreateTestContext
		v.response, v.method, v.path = c.Writer.Header(), c.Request.Method, pathOf(c.Request)
	}
	return v
}

// keep returns the outcome of a request whose handlers are still to run. Making it costs more than a whole refusal.
func (v *visit) keep(c *gin.Context) *outcome {
	if v.outcome == nil {
		v.outcome = new(outcome)
		c.Set(ginKey, v.outcome)
	}
	return v.outcome
}

// wasForwarded reports whether the request has been sent on since the Guard last saw it. net/http
// gives each response a new header map. Other servers may reuse theirs, so the stack must agree.
func (v *visit) wasForwarded(c *gin.Context) bool {
	sameResponse := reflect.ValueOf(v.response).Pointer() == reflect.ValueOf(c.Writer.Header()).Pointer()
	return sameResponse && (v.path != pathOf(c.Request) || v.method != c.Request.Method) && isInHandleContext()
}

func isInHandleContext() bool {
	calls := make([]uintptr, 256)
	for frames := runtime.CallersFrames(calls[:runtime.Callers(0, calls)]); ; {
		frame, more := frames.Next()
		if found := strings.HasSuffix(frame.Function, "gin.(*Engine).HandleContext"); found || !more {
			return found
		}
	}
}

func pathOf(r *http.Request) string {
	if r.URL == nil {
		return ""
	}
	return r.URL.Path
}

// receipt is what a request has got from one quota.
type receipt struct {
	key     string
	limits  []ratelimit.Limit
	path    string
	tokens  int
	hasSlot bool
}

// receiptFor returns nil if the request has got nothing from q. The result is good until the next addReceipt.
func (v *visit) receiptFor(q *quota) *receipt {
	for i := range v.receipts {
		if r := &v.receipts[i]; r.key == q.key && slices.Equal(r.limits, q.limits) {
			return r
		}
	}
	return nil
}

func (v *visit) addReceipt(c *gin.Context, q *quota) *receipt {
	v.keep(c)
	v.receipts = append(v.receipts, receipt{key: q.key, limits: q.limits})
	return &v.receipts[len(v.receipts)-1]
}

// stillDue returns the part of a cost that the request has not paid under another path. The receipt may be nil.
func (r *receipt) stillDue(path string, cost int) int {
	if r == nil || r.path == path || cost < 0 {
		return cost
	}
	return max(cost-r.tokens, 0)
}
