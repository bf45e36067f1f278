package pagecache

import (
	"net/http"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// middleware is the result of one call of Public or Private. It may be used on a whole group, so it discovers
// its routes as their first requests arrive.
type middleware struct {
	policy *lookup.PagePolicy
	owner  ownerKeys // empty for Public

	routes sync.Map                   // maps the address of this middleware in a route's chain to the *route
	engine atomic.Pointer[gin.Engine] // the router of the first request
}

// serve is the gin.HandlerFunc. If it returns without having answered, Gin runs the remaining handlers as
// usual.
func (m *middleware) serve(c *gin.Context) {
	ch := chainOf(c)
	if ch.remaining() < 1 {
		return
	}
	if lookup.IsInPage(c.Request.Context()) {
		return // the page or loader that has made this request must see the handlers' reads, to depend on them
	}
	known, found := m.routes.Load(&ch.handlers[ch.index])
	if !found {
		r, err := m.newRoute(c, ch)
		if err != nil { // the cache has been closed
			return
		}
		known, _ = m.routes.LoadOrStore(&ch.handlers[ch.index], r)
	}
	if r := known.(*route); r != nil {
		r.serve(c)
	}
}

// newRoute declares the lookup of the request's route. It returns nil if the chain has a later middleware of
// this package, which then decides for the route, as a Private does in a Public group.
func (m *middleware) newRoute(c *gin.Context, ch chain) (*route, error) {
	ownCode := reflect.ValueOf(m.serve).Pointer()
	isOurs := func(h gin.HandlerFunc) bool { return reflect.ValueOf(h).Pointer() == ownCode }
	if slices.ContainsFunc(ch.handlers[ch.index+1:], isOurs) {
		return nil, nil
	}
	pages, err := lookup.DeclarePages[*response](m.policy, nameOf(c), c.HandlerNames())
	r := &route{pages: pages, owner: m.owner}
	m.engine.CompareAndSwap(nil, ch.engine)
	if m.engine.Load() != ch.engine { // two routers' routes may look alike, though their handlers hold other state
		r.obstacle = secondRouter
	}
	var vary headerNames
	if ch.remaining() > 1 {
		// A later middleware may be gzip or CORS. Those set Vary only if they see their request header, so
		// the route would never learn these two names.
		vary = headerNames{"Accept-Encoding", "Origin"}
	}
	r.vary.Store(&vary)
	return r, err
}

// nameOf returns a route's name in Stats. A HEAD is answered by the response to a GET.
func nameOf(c *gin.Context) string {
	switch {
	case c.FullPath() == "":
		return "(no route)"
	case c.Request.Method == http.MethodHead:
		return http.MethodGet + " " + c.FullPath()
	}
	return c.Request.Method + " " + c.FullPath()
}

// The reasons why a response is not stored, besides those that lie in what its handlers have read. Users see
// these texts in Cache-Status and in Stats.
const (
	// In the request.
	otherMethod   readset.Obstacle = "method other than GET or HEAD"
	hasRange      readset.Obstacle = "range"
	hasBody       readset.Obstacle = "request with a body"
	unnamedCaller readset.Obstacle = "caller without a name"
	secondRouter  readset.Obstacle = "middleware of another router"

	// In the response.
	otherStatus   readset.Obstacle = "status other than 200 or 404"
	setsCookie    readset.Obstacle = "Set-Cookie"
	forbidsStores readset.Obstacle = "Cache-Control"
	variesByUser  readset.Obstacle = "Vary"
	recordedError readset.Obstacle = "recorded error"
	leftToOthers  readset.Obstacle = "response left to a middleware"
	forwarded     readset.Obstacle = "forward"
	streamed      readset.Obstacle = "stream"
	hijacked      readset.Obstacle = "hijack"
)
