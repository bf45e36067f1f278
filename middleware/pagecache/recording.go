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
	visit       *visit             // whose request has ended, unless the run is Attended
	context     *gin.Context       // the handlers' own
	writer      gin.ResponseWriter // that of the context, before any handler has wrapped it
	values      *handlerContext
	earlierVary headerNames
	// showOnce keeps a goroutine that outlives the handlers from being shown a request that has ended.
	showOnce sync.Once

	state  state
	header http.Header
	final  http.Header // as it was at the first write; nil until then
	body   []byte
}

type state int

const (
	buffering  state = iota
	sending          // the load has ended, and the rest goes straight to the client
	discarding       // the handlers have been cancelled, and the rest goes nowhere
)

func (rec *recording) hasSent() bool { return rec.state == sending }

func (rec *recording) hasWritten() bool { return rec.run.Load.Handler.Wrote.Load() }

func (rec *recording) vary() headerNames {
	return slices.Concat(rec.earlierVary, varyOf(rec.sentHeader()))
}

// handlerContext has the values of the load, and those of the caller once the response is known to be its own.
type handlerContext struct {
	context.Context
	caller atomic.Pointer[context.Context]
}

// Deadline hides the caller's, by which a handler might choose to do less. The context still ends then.
func (*handlerContext) Deadline() (time.Time, bool) { return time.Time{}, false }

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

func (rec *recording) render() (made lookup.Rendered[*response]) {
	keysBefore := len(rec.context.Keys)
	if rec.run.Attended {
		rec.attend()
	} else {
		rec.context.Next()
	}
	if rec.state != buffering {
		return made // the run has its obstacle
	}
	made.Obstacle = rec.obstacle(len(rec.context.Keys) > keysBefore)
	if made.Obstacle == "" {
		made.Value, made.NotFound = rec.response(), rec.writer.Status() == http.StatusNotFound
	}
	return made
}

// attend runs the handlers on the goroutine of their request.
func (rec *recording) attend() {
	v, returned := rec.visit, false
	v.own = rec
	rec.run.Load.Handler.BeforeWrite = rec.showCaller // a callback must not write without its tenant
	defer func() {
		rec.showOnce.Do(func() {})
		if !returned {
			v.route.pages.CountUncached(readset.Panicked)
			v.gin.Abort() // or a middleware that recovers the panic might go on to the handlers
		}
	}()
	rec.context.Next()
	returned = true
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
	_, kept := rec.context.Get(readpath.LoadKey)
	return !kept
}
