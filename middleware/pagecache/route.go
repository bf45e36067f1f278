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
	obstacle readset.Obstacle            // why no request to the route is cached, or ""
	vary     atomic.Pointer[headerNames] // the request headers in the key; see vary.go
}

func (r *route) isPrivate() bool { return len(r.owner) > 0 }

func (r *route) serve(c *gin.Context) {
	if method := c.Request.Method; method != http.MethodGet && method != http.MethodHead {
		r.pages.CountUncached(otherMethod)
		noteUnstored(c.Writer.Header(), otherMethod)
		return
	}
	// A try leaves the request unanswered only when the route has just learnt of a header or a context
	// value that matters.
	for done := false; !done; {
		done = r.try(&visit{Context: c.Request.Context(), gin: c, route: r, vary: r.vary.Load()})
	}
}

// try answers a request from the cache, from a load, or by running its handlers uncached. It reports false if
// the request is still unanswered, and must be tried again.
func (r *route) try(v *visit) (done bool) {
	if obstacle := v.obstacleInRequest(); obstacle != "" {
		r.pages.CountUncached(obstacle)
		v.runAlone(obstacle)
		return true
	}
	page, err := r.pages.Get(v, v.key())
	switch {
	case v.own != nil && (page.Layer == "" || v.own.hasSent() || v.own.wroteToDatabase()):
		// The handlers ran for this request, and made no page, have begun to send, or must not run again.
		return v.serveOwn(page.Obstacle)
	case err != nil:
		v.fail(err)
	case page.Declined:
		v.runAlone(page.Obstacle)
	case page.Obstacle != "":
		v.passOn(page.Obstacle)
	case r.pages.TenancyError(v) != nil || !v.isCoveredBy(page.Value.Vary):
		return false // the page was made without a context value or a header of this request that matters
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
	case request.Header["Range"] != nil && !hasOurTag(request.Header):
		// The handlers could not evaluate a condition on one of our ETags, so such a request is not
		// passed on, and gets the whole response.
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

// isAbsent reports whether a user is nil, zero, or a pointer to a zero value.
func isAbsent(user any) bool {
	content := reflect.Indirect(reflect.ValueOf(user))
	return !content.IsValid() || content.IsZero()
}

// isUpgradeToHTTP2 reports whether a request only offers to switch to HTTP/2. Some clients offer that with
// every request, and no handler takes over the connection for it.
func isUpgradeToHTTP2(r *http.Request) bool { return r.Header.Get("Upgrade") == "h2c" }

// passOn runs the handlers as if there were no cache.
func (v *visit) passOn(obstacle readset.Obstacle) {
	noteUnstored(v.gin.Writer.Header(), obstacle)
	v.gin.Next()
}

// runAlone is like passOn, but first waits for a load slot. It is for the uncached requests that a client can
// cause at will, which must not get past the bound on loads.
func (v *visit) runAlone(obstacle readset.Obstacle) {
	err := v.route.pages.RunInSlot(v.Context, func(release func()) {
		client := v.gin.Writer
		defer func() { v.gin.Writer = client }()
		v.gin.Writer = releasingWriter{client, release}
		v.passOn(obstacle)
	})
	if err != nil {
		v.fail(err)
	}
}

// fail answers with 503 if the cache is overloaded or the request's context has ended, and otherwise with
// 500. It is for a request whose handlers have not run, or whose response may not be sent.
func (v *visit) fail(err error) {
	c := v.gin
	status := http.StatusInternalServerError
	if errors.Is(err, cacheaside.ErrOverloaded) || v.Err() != nil {
		status = http.StatusServiceUnavailable
		c.Header("Retry-After", "1")
	}
	_ = c.Error(err) // c.Error only returns its argument
	c.Header("Content-Type", "application/problem+json")
	c.AbortWithStatusJSON(status, struct {
		Title  string `json:"title"`
		Status int    `json:"status"`
	}{http.StatusText(status), status})
}
