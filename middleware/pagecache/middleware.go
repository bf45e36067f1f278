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

// middleware is one call of Public or Private. It may be on a whole group, so it meets its routes as requests come.
type middleware struct {
	policy *lookup.PagePolicy
	owner  ownerKeys // empty for Public

	routes sync.Map                   // a *route by the address of its middleware in its chain
	engine atomic.Pointer[gin.Engine] // of the first request
}

func (m *middleware) serve(c *gin.Context) {
	ch := chainOf(c)
	if ch.remaining() < 1 || lookup.IsInPage(c.Request.Context()) { // the outer page then depends on what this one reads
		return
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

// newRoute returns nil if a later middleware is to decide for the route, as a Private does in a Public group.
func (m *middleware) newRoute(c *gin.Context, ch chain) (*route, error) {
	ownCode := reflect.ValueOf(m.serve).Pointer()
	isOurs := func(h gin.HandlerFunc) bool { return reflect.ValueOf(h).Pointer() == ownCode }
	if slices.ContainsFunc(ch.handlers[ch.index+1:], isOurs) {
		return nil, nil
	}
	pages, err := lookup.DeclarePages[*response](m.policy, nameOf(c), c.HandlerNames())
	r := &route{pages: pages, owner: m.owner}
	m.engine.CompareAndSwap(nil, ch.engine)
	if m.engine.Load() != ch.engine { // whose route may look the same in all but what its handlers hold
		r.obstacle = secondRouter
	}
	var vary headerNames
	if ch.remaining() > 1 { // gzip and CORS set Vary only once they have been shown their header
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

// The reasons why a response is not stored, besides those that lie in what its handlers have read. Users see them.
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
