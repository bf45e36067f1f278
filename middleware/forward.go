package middleware

import (
	"math"
	"net/http"
	"net/url"
	"reflect"
	"runtime"
	"strings"
	"unsafe"
	"weak"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/boundedmap"
)

// A handler can forward its request to another path with Engine.HandleContext. That clears
// the context's keys and runs the middlewares again, and the request must not pay twice.
//
// A mark in the request's own context would survive, but takes a copy of the http.Request,
// which costs more than the whole limiter. So the latest outcome of each of Gin's pooled
// contexts is kept beside it. It is given back only to a request that is surely the same
// one. In any doubt the request pays again.

// usualContexts is the number of visits from which on those of dropped contexts are looked for.
const usualContexts = 1024

// visits is by the address of a context. All Guards share it, as they share a request's outcome.
var visits = boundedmap.New[uintptr, visit](usualContexts)

// visit is the latest request on one context that has had an outcome.
type visit struct {
	context  weak.Pointer[gin.Context]
	outcome  *outcome
	url      *url.URL
	response http.Header
	target   target // that it had then
}

// target is what a handler changes to forward a request.
type target struct{ method, path, query string }

func targetOf(r *http.Request) target { return target{r.Method, r.URL.Path, r.URL.RawQuery} }

// Worth keeps a visit until Gin's pool has dropped its context.
func (v visit) Worth(int64) float64 {
	if v.context.Value() == nil {
		return 0
	}
	return math.Inf(1)
}

func lockVisit(c *gin.Context) (_ *boundedmap.Shard[uintptr, visit], address uintptr) {
	address = uintptr(unsafe.Pointer(c))
	return visits.Lock(uint64(address / unsafe.Sizeof(*c))), address
}

func hasURL(c *gin.Context) bool { return c.Request != nil && c.Request.URL != nil }

// remember keeps a request's new outcome, in case it is forwarded.
func remember(c *gin.Context, o *outcome) {
	if !hasURL(c) { // as in gin.CreateTestContext
		return
	}
	response := c.Writer.Header()
	shard, address := lockVisit(c)
	defer shard.Unlock()
	last, found := shard.Get(address)
	if last.context.Value() != c {
		last.context = weak.Make(c)
	}
	shard.Put(address, visit{last.context, o, c.Request.URL, response, targetOf(c.Request)}, found, 0)
}

// forwardedOutcome returns the outcome that HandleContext has taken from a context, or nil.
//
// net/http gives each request a URL and a header map of its own. A handler that makes
// subrequests, or a test, may use them again, so the stack must agree.
func forwardedOutcome(c *gin.Context) *outcome {
	shard, address := lockVisit(c)
	last, _ := shard.Get(address)
	shard.Unlock()
	if !hasURL(c) || last.url != c.Request.URL || last.target == targetOf(c.Request) || last.context.Value() != c {
		return nil
	}
	if reflect.ValueOf(last.response).Pointer() != reflect.ValueOf(c.Writer.Header()).Pointer() || !cameByHandleContext() {
		return nil
	}
	return last.outcome
}

// cameByHandleContext reports whether that, and not ServeHTTP, has started the present handlers.
func cameByHandleContext() bool {
	calls := make([]uintptr, 256)
	for frames := runtime.CallersFrames(calls[:runtime.Callers(0, calls)]); ; {
		frame, more := frames.Next()
		if _, method, _ := strings.Cut(frame.Function, "gin.(*Engine)."); method == "HandleContext" || method == "ServeHTTP" || !more {
			return method == "HandleContext"
		}
	}
}
