package pagecache

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// recording is one run of a route's handlers. It is their http.ResponseWriter too; see writer.go.
type recording struct {
	run         *lookup.Run
	visit       *visit             // started the run; its request may have ended unless run.OnRequestGoroutine is true
	context     *gin.Context       // the handlers' own Gin context
	writer      gin.ResponseWriter // that context's writer, before any handler has wrapped it
	values      *handlerContext    // the context of the handlers' request
	earlierVary headerNames        // the names that earlier middlewares have put in Vary
	// showOnce guards showCaller. attend uses it up when the handlers return, so that a goroutine which
	// outlives them is not shown the values of a request that has ended.
	showOnce sync.Once

	state  state
	header http.Header
	final  http.Header // the header as it was at the first write; nil until then
	body   []byte
}

// state says where a recording puts what its handlers write.
type state int

const (
	buffering  state = iota // the response is kept in the recording, and may yet be stored
	sending                 // the load has ended, and the rest goes straight to the client
	discarding              // the handlers have been cancelled, and the rest goes nowhere
)

func (rec *recording) hasSent() bool { return rec.state == sending }

func (rec *recording) wroteToDatabase() bool { return rec.run.Load.Handler.Wrote.Load() }

// vary returns the request headers that the response varies by.
func (rec *recording) vary() headerNames {
	return slices.Concat(rec.earlierVary, varyOf(rec.sentHeader()))
}

// handlerContext is the context of the handlers' request. It has the values of the load. It has the caller's
// values too once showCaller has run, which is when the response can go to no other caller.
type handlerContext struct {
	context.Context
	caller atomic.Pointer[context.Context]
}

// Deadline hides the caller's deadline, since a handler that saw it might do less, and its response is
// shared. The context still ends at that deadline.
func (*handlerContext) Deadline() (time.Time, bool) { return time.Time{}, false }

func (c *handlerContext) Value(key any) any {
	value := c.Context.Value(key)
	if caller := c.caller.Load(); value == nil && caller != nil {
		return (*caller).Value(key)
	}
	return value
}

// newRecording prepares a run of the chain's remaining handlers on a copy of request. In a dry run they get
// the caller's whole request instead.
func newRecording(v *visit, run *lookup.Run, ch chain, request *http.Request) *recording {
	rec := &recording{run: run, visit: v, header: http.Header{}, values: &handlerContext{Context: run.Context}}
	c := ch.newContext(rec)
	rec.context, rec.writer = c, c.Writer
	if run.Dry {
		request = v.gin.Request
		rec.showCaller()
	}
	c.Request = request.Clone(rec.values)
	c.Set(readpath.LoadKey, run.Load)
	for key, value := range run.Values {
		setKey(c.Set, key, value)
	}
	return rec
}

// showCaller lets the handlers see the caller's context values from now on.
func (rec *recording) showCaller() {
	rec.showOnce.Do(func() {
		rec.values.caller.Store(&rec.visit.Context)
		for key, value := range rec.visit.gin.Keys {
			if _, has := rec.context.Get(key); !has {
				rec.context.Set(key, value)
			}
		}
	})
}

// render runs the handlers, and returns their response or the reason why it cannot be stored.
func (rec *recording) render() (made lookup.Rendered[*response]) {
	keysBefore := len(rec.context.Keys)
	if rec.run.OnRequestGoroutine {
		rec.attend()
	} else {
		rec.context.Next()
	}
	if rec.state != buffering {
		return made // stopBuffering has already given the run its obstacle
	}
	made.Obstacle = rec.obstacle(len(rec.context.Keys) > keysBefore)
	if made.Obstacle == "" {
		made.Value = rec.response()
		made.NotFound = rec.writer.Status() == http.StatusNotFound
	}
	return made
}

// attend runs the handlers on the goroutine of the request that is waiting for them. A panic goes on to that
// request's earlier middlewares.
func (rec *recording) attend() {
	v := rec.visit
	returned := false
	v.own = rec
	rec.run.Load.Handler.BeforeWrite = rec.showCaller // a write's GORM callbacks must see the caller's tenant
	defer func() {
		rec.showOnce.Do(func() {}) // from here on, showCaller does nothing
		if !returned {
			v.route.pages.CountUncached(readset.Panicked)
			v.gin.Abort() // otherwise a middleware that recovers the panic might run the handlers again
		}
	}()
	rec.context.Next()
	returned = true
}

// obstacle returns the reason why the response may not be stored, or "". hasSetKeys is true if the handlers
// have added keys with c.Set.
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

// hasForwarded reports whether a handler has forwarded the request with Engine.HandleContext. That call
// clears the context's keys, which is how it shows.
func (rec *recording) hasForwarded() bool {
	_, kept := rec.context.Get(readpath.LoadKey)
	return !kept
}
