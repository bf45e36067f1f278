package pagecache

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// When the handlers make a response that cannot be stored, the request that ran them is normally still served
// that response. But the handlers have seen only a part of the request. This file decides whether their
// response will do, or whether they must run again with the whole request.

var errNotRepeatable = errors.New("pagecache: the handler needs the whole request, and has written to the database: " +
	"take the middleware off its route")

// serveOwn answers a request whose own run of the handlers has made a response that is not stored. It reports
// false if the request is still unanswered, and must be tried again.
func (v *visit) serveOwn(obstacle readset.Obstacle) (done bool) {
	rec := v.own
	switch {
	case rec.hasSent(): // the client has the response already
	case rec.state == buffering && rec.suitsCaller():
		rec.startSending(obstacle)
	case rec.wroteToDatabase(): // handlers that have written to the database must not run again
		v.fail(cmp.Or(v.route.pages.TenancyError(v), errNotRepeatable))
		return true
	case v.route.vary.Load() != v.vary || v.route.pages.TenancyError(v) != nil:
		return false // the route has learnt of a header or a context value that matters, which the next try heeds
	default:
		v.runAlone(obstacle)
		return true
	}
	skipHandlers(v.gin, rec.context.IsAborted())
	rec.reportToCaller()
	return true
}

// suitsCaller reports whether the recorded response may go to the request that ran the handlers, though they
// saw only a part of that request. Handlers that have written to the database cannot run again, so their
// response is accepted unless it may hold another tenant's rows.
func (rec *recording) suitsCaller() bool {
	v := rec.visit
	if rec.run.Dry { // the handlers have seen the whole request
		return true
	}
	if v.route.pages.TenancyError(v) != nil {
		return false
	}
	covered := v.isCoveredBy(rec.vary())
	return covered && !rec.needsWholeRequest() || rec.wroteToDatabase()
}

// needsWholeRequest reports whether the response might have been different had the handlers seen the caller's
// credentials. A new session's cookie, for example, must not replace the one that the caller has. It is also
// true after a forward, since the other route may need any part of the request.
func (rec *recording) needsWholeRequest() bool {
	header, status := rec.sentHeader(), rec.writer.Status()
	isFailure := status >= http.StatusInternalServerError
	isRefusal := status >= http.StatusMultipleChoices && status != http.StatusNotFound || len(rec.context.Errors) > 0
	isPersonal := header["Set-Cookie"] != nil || forbidsStoring(header, rec.visit.route.isPrivate())
	hasCredentials := credentials.hasCredentialsOf(rec.visit.gin.Request)
	return rec.hasForwarded() || hasCredentials && (isRefusal && !isFailure || isPersonal)
}

// reportToCaller copies the keys and errors that the handlers have set to the request's own Gin context,
// where the earlier middlewares look for them.
func (rec *recording) reportToCaller() {
	c := rec.visit.gin
	for key, value := range rec.context.Keys {
		if key != readpath.LoadKey {
			c.Set(key, value)
		}
	}
	c.Errors = append(c.Errors, rec.context.Errors...)
}
