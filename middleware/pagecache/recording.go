package pagecache

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync/atomic"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
)

// recording is one run of a route's handlers. It is their http.ResponseWriter too; see writer.go.
type recording struct {
	run     *lookup.Run
	visit   *visit             // whose request has ended, unless the run is Attended
	context *gin.Context       // the handlers' own
	writer  gin.ResponseWriter // that of the context, before any handler has wrapped it
	values  *handlerContext

	state  state
	header http.Header
	final  http.Header // as it was at the first write; nil until then
	body   []byte
}

type state int

const (
	buffering  state = iota
	sending          // the load has ended, and the rest goes straight to the client
	discarding       // the load has ended, and the rest goes nowhere
)

func (rec *recording) hasSent() bool { return rec.state == sending }

// handlerContext has the values of the load, and those of the caller once the response is known to be its own.
type handlerContext struct {
	context.Context
	caller atomic.Pointer[context.Context]
}

func (c *handlerContext) Value(key any) any {
	value := c.Context.Value(key)
	if caller := c.caller.Load(); value == nil && caller != nil {
		return (*caller).Value(key)
	}
	return value
}

func newRecording(v *visit, run *lookup.Run, ch chain, request *http.Request) *recording {
	rec := &recording{run: run, visit: v, header: http.Header{}, values: &handlerContext{Context: run.Context}}
	c := ch.newContext(rec)
	rec.context, rec.writer = c, c.Writer
	if run.Dry {
		request = v.gin.Request
		rec.showCaller()
	}
	c.Request = request.Clone(rec.values)
	c.Set(gormwatch.LoadKey, run.Load)
	for key, value := range run.Values {
		setKey(c.Set, key, value)
	}
	return rec
}

// showCaller lets the handlers see the caller's context values from now on.
func (rec *recording) showCaller() {
	rec.values.caller.Store(&rec.visit.Context)
	for key, value := range rec.visit.gin.Keys {
		if _, has := rec.context.Get(key); !has {
			rec.context.Set(key, value)
		}
	}
}

func (rec *recording) render() lookup.Rendered[*response] {
	returned := false
	if rec.run.Attended {
		rec.visit.own = rec
		defer func() {
			if !returned {
				rec.visit.route.pages.CountUncached(readset.Panicked)
				rec.visit.gin.Abort() // or a middleware that recovers the panic might go on to the handlers
			}
		}()
	}
	keysBefore := len(rec.context.Keys)
	rec.context.Next()
	returned = true

	made := lookup.Rendered[*response]{NotFound: rec.writer.Status() == http.StatusNotFound, Secret: rec.ownerLooksSecret()}
	if rec.state == buffering {
		made.Obstacle = rec.obstacle(len(rec.context.Keys) > keysBefore)
	}
	if rec.state == buffering && made.Obstacle == "" {
		made.Value = newResponse(rec.writer, rec.sentHeader(), rec.body)
	}
	return made
}

// obstacle returns the reason why the response may not be stored, or "".
func (rec *recording) obstacle(hasSetKeys bool) readset.Obstacle {
	header, status := rec.sentHeader(), rec.writer.Status()
	switch {
	case rec.hasForwarded():
		return forwarded
	case len(rec.context.Errors) > 0:
		return recordedError
	case status != http.StatusOK && status != http.StatusNotFound:
		return otherStatus
	case header["Set-Cookie"] != nil:
		return setsCookie
	case forbidsStoring(header, rec.visit.route.isPrivate()):
		return forbidsStores
	case varyOf(header).isEverything():
		return variesByUser
	case hasSetKeys && !rec.writer.Written():
		return leftToOthers
	}
	return ""
}

// hasForwarded reports whether a handler has called HandleContext, which clears the keys.
func (rec *recording) hasForwarded() bool {
	_, kept := rec.context.Get(gormwatch.LoadKey)
	return !kept
}

// ownerLooksSecret goes by the names of the context values that the handlers could show, and by those of their fields.
func (rec *recording) ownerLooksSecret() bool {
	for key, value := range rec.run.Values {
		_, signature, _ := codec.AppendCanonical(nil, value)
		if readset.LooksSecret(fmt.Sprintf("%T %[1]v %s", key, signature)) {
			return true
		}
	}
	return false
}

// suitsCaller reports whether the response, though it was made from a part of the request, is right for all of it.
// Handlers that have written must not run again, so theirs has to do unless it may hold another tenant's rows.
func (rec *recording) suitsCaller() bool {
	v := rec.visit
	if rec.run.Dry {
		return true
	}
	if v.route.pages.Mistake(v) != nil {
		return false
	}
	covered := v.isCoveredBy(varyOf(rec.sentHeader()))
	return covered && !rec.hasForwarded() || rec.run.Load.Handler.Wrote.Load()
}

// serveOwn answers with a response that the request has made itself, and that is not stored.
// It reports false if the handlers have to run again.
func (v *visit) serveOwn(obstacle readset.Obstacle) (done bool) {
	rec := v.own
	switch {
	case rec.state == sending:
	case rec.state == buffering && rec.suitsCaller():
		rec.startSending(obstacle)
	case rec.run.Load.Handler.Wrote.Load():
		v.fail(cmp.Or(v.route.pages.Mistake(v), errDiscarded))
		return true
	case rec.hasForwarded():
		v.runAlone(forwarded)
		return true
	default:
		return false
	}
	rec.reportToCaller()
	return true
}

// reportToCaller gives the earlier middlewares what the handlers have left for them, and keeps those from running again.
func (rec *recording) reportToCaller() {
	c := rec.visit.gin
	for key, value := range rec.context.Keys {
		if key != gormwatch.LoadKey {
			c.Set(key, value)
		}
	}
	c.Errors = append(c.Errors, rec.context.Errors...)
	c.Abort()
}
