package pagecache

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// A request whose load has made a response that cannot be stored is still served that response. But it
// was made from a part of the request, and this file decides whether that will do.

var errNotRepeatable = errors.New(
	"pagecache: the handler needs the whole request, and has written to the database: take the middleware off its route")

// serveOwn reports false if the request is still to be answered.
func (v *visit) serveOwn(obstacle readset.Obstacle) (done bool) {
	rec := v.own
	switch {
	case rec.hasSent():
	case rec.state == buffering && rec.suitsCaller():
		rec.startSending(obstacle)
	case rec.hasWritten(): // and so must not run again
		v.fail(cmp.Or(v.route.pages.Mistake(v), errNotRepeatable))
		return true
	case v.route.vary.Load() != v.vary || v.route.pages.Mistake(v) != nil: // the route has learnt something
		return false
	default:
		v.runAlone(obstacle)
		return true
	}
	skipHandlers(v.gin, rec.context.IsAborted())
	rec.reportToCaller()
	return true
}

// suitsCaller reports whether the response is right for the whole request. That of
// handlers which have written has to do, unless it may hold another tenant's rows.
func (rec *recording) suitsCaller() bool {
	v := rec.visit
	if rec.run.Dry {
		return true
	}
	if v.route.pages.Mistake(v) != nil {
		return false
	}
	covered := v.isCoveredBy(rec.vary())
	return covered && !rec.needsWholeRequest() || rec.hasWritten()
}

// needsWholeRequest recognises a response that may be what it is for lack of the caller's
// credentials. A new session's cookie, say, must not replace the one that the caller has.
func (rec *recording) needsWholeRequest() bool {
	header, status := rec.sentHeader(), rec.writer.Status()
	isFailure := status >= http.StatusInternalServerError
	isRefusal := status >= http.StatusMultipleChoices && status != http.StatusNotFound || len(rec.context.Errors) > 0
	isPersonal := header["Set-Cookie"] != nil || forbidsStoring(header, rec.visit.route.isPrivate())
	hasCredentials := credentials.hasCredentialsOf(rec.visit.gin.Request)
	return rec.hasForwarded() || hasCredentials && (isRefusal && !isFailure || isPersonal)
}

// reportToCaller gives the earlier middlewares what the handlers have left for them.
func (rec *recording) reportToCaller() {
	c := rec.visit.gin
	for key, value := range rec.context.Keys {
		if key != readpath.LoadKey {
			c.Set(key, value)
		}
	}
	c.Errors = append(c.Errors, rec.context.Errors...)
}
