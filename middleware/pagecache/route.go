package pagecache

import (
	"errors"
	"net/http"
	"reflect"
	"sync/atomic"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// route decides how each request to one route is answered. It is safe for concurrent use.
type route struct {
	pages    lookup.Pages[*response]
	owner    ownerKeys
	obstacle readset.Obstacle            // "" unless it keeps all requests from being cached
	vary     atomic.Pointer[headerNames] // see vary.go
}

func (r *route) isPrivate() bool { return len(r.owner) > 0 }

func (r *route) serve(c *gin.Context) {
	if method := c.Request.Method; method != http.MethodGet && method != http.MethodHead {
		r.pages.CountUncached(otherMethod)
		noteUnstored(c.Writer.Header(), otherMethod)
		return
	}
	for done := false; !done; { // a further try follows something new that the route has learnt
		done = r.try(&visit{Context: c.Request.Context(), gin: c, route: r, vary: r.vary.Load()})
	}
}

// try reports false if the request is still to be answered.
func (r *route) try(v *visit) (done bool) {
	if obstacle := v.obstacleInRequest(); obstacle != "" {
		r.pages.CountUncached(obstacle)
		v.runAlone(obstacle)
		return true
	}
	page, err := r.pages.Get(v, v.key())
	switch {
	case v.own != nil && (page.Layer == "" || v.own.hasSent() || v.own.hasWritten()):
		return v.serveOwn(page.Obstacle)
	case err != nil:
		v.fail(err)
	case page.Declined:
		v.runAlone(page.Obstacle)
	case page.Obstacle != "":
		v.passOn(page.Obstacle)
	case r.pages.Mistake(v) != nil || !v.isCoveredBy(page.Value.Vary):
		return false
	default:
		v.servePage(page)
	}
	return true
}

// obstacleInRequest returns the reason why a request needs a response of its own, or "".
func (v *visit) obstacleInRequest() readset.Obstacle {
	request := v.gin.Request
	switch {
	case v.route.obstacle != "":
		return v.route.obstacle
	case v.route.isPrivate() && isAbsent(v.Value(v.route.owner[0])):
		return unnamedCaller
	case request.Header["Range"] != nil && !hasOurTag(request.Header): // which the handler could not evaluate
		return hasRange
	case request.Header["Upgrade"] != nil && !isUpgradeToHTTP2(request):
		return hijacked
	case request.ContentLength != 0:
		return hasBody
	case v.vary.isEverything(), !v.route.isPrivate() && v.vary.hasCredentialsOf(request):
		return variesByUser
	}
	return ""
}

func isAbsent(user any) bool {
	content := reflect.Indirect(reflect.ValueOf(user))
	return !content.IsValid() || content.IsZero()
}

// isUpgradeToHTTP2 recognises an offer that some clients make with every request, and that is not for a handler.
func isUpgradeToHTTP2(r *http.Request) bool { return r.Header.Get("Upgrade") == "h2c" }

// passOn runs the handlers as if there were no cache.
func (v *visit) passOn(obstacle readset.Obstacle) {
	noteUnstored(v.gin.Writer.Header(), obstacle)
	v.gin.Next()
}

// runAlone is passOn within the bound on loads. It is for the requests that a client can cause at will.
func (v *visit) runAlone(obstacle readset.Obstacle) {
	err := v.route.pages.Alone(v.Context, func(release func()) {
		client := v.gin.Writer
		defer func() { v.gin.Writer = client }()
		v.gin.Writer = releasingWriter{client, release}
		v.passOn(obstacle)
	})
	if err != nil {
		v.fail(err)
	}
}

// fail answers a request whose handlers have not run, or whose response may not be sent.
func (v *visit) fail(err error) {
	c, status := v.gin, http.StatusInternalServerError
	if errors.Is(err, cacheaside.ErrOverloaded) || v.Err() != nil {
		status = http.StatusServiceUnavailable
		c.Header("Retry-After", "1")
	}
	_ = c.Error(err) // which returns its argument
	c.Header("Content-Type", "application/problem+json")
	c.AbortWithStatusJSON(status, struct {
		Title  string `json:"title"`
		Status int    `json:"status"`
	}{http.StatusText(status), status})
}
