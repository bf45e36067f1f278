package middleware

import (
	"math"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/middleware/internal/shed"
)

// NeverShed is the priority of a request that Shed neither refuses nor counts.
// It is for health checks, and for streams and WebSockets, whose length says nothing of load.
const NeverShed = math.MaxInt

// Shed protects the handlers after it from more requests than they can serve. It finds
// from their latency how many this instance can serve at once, lets a burst beyond
// that wait briefly, and refuses the rest with 503. All of a Guard's Shed
// middlewares share that limit.
//
// Requests with a higher priority are refused last. A nil function makes all equal.
//
// A request has failed if its context has ended, or its status is 500 or above. The limit falls if most requests time
// out, so answer your own timeouts with such a status.
//
// Shed has these limits:
//   - It needs a few seconds to settle: one or two with queries of 20 ms, and about ten with queries of 500 ms.
//   - Its limit grows about fourfold in each latency. With requests of 2 s or more, part of a sudden rise is refused
//     although the app could serve it.
//   - It can refuse requests below capacity until it has measured again: after a start under high load, or when a
//     service that you call has become several times slower.
//   - It judges a route by its mean latency. If cache hits and queries share a route, it can let in too many or too
//     few.
//   - A rush of long polls looks like a service that hangs. Give them NeverShed.
//   - One client's slow failures can pass for timeouts on an app that is otherwise quiet. Put a rule with MaxInFlight
//     before it.
//   - A route whose requests all fail does not lower the limit while another route answers promptly.
//   - It keeps the bottleneck busy. To hold the database below a load of your choice, use SetMaxOpenConns.
//   - It sees time that is spent before it, as when the CPU is saturated, only in part.
func (g *Guard) Shed(priority func(*gin.Context) int) gin.HandlerFunc {
	g.sheds.Store(true)
	return func(c *gin.Context) {
		rank := 0
		if priority != nil {
			rank = priority(c)
		}
		o := findOutcome(c)
		if rank == NeverShed || o != nil && o.passedShed {
			return
		}
		request := g.gate.Enter(routeOf(c), rank)
		if request == nil {
			g.noteShed()
			r := Refusal{Status: http.StatusServiceUnavailable, Detail: detailOverloaded, RetryAfter: time.Second}
			g.refuse(c, o, r, guardProblems)
			return
		}
		ctx := c.Request.Context() // read before the handlers, which may replace it with a context that they cancel
		defer func() {
			failed := ctx.Err() != nil || c.Writer.Status() >= http.StatusInternalServerError
			g.gate.Leave(request, failed)
		}()
		o.orNew(c).passedShed = true
		c.Next()
	}
}

// routeOf returns a request's route. Requests that match no route share the zero Route, whatever their method,
// since a client could make up any number of methods.
func routeOf(c *gin.Context) shed.Route {
	if c.FullPath() == "" {
		return shed.Route{}
	}
	return shed.Route{Method: c.Request.Method, Path: c.FullPath()}
}

func (g *Guard) noteShed() {
	if g.shedLog.due() {
		s := g.gate.Stats()
		g.log.Warn("ginshield: overloaded, shedding requests", "limit", s.Limit, "so_far", s.Refused)
	}
}
