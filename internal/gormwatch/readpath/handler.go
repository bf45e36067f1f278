package readpath

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// Handler is the part of a Load whose loader is a request's handler. A handler was not written to be a loader, so
// none of its statements fails for the cache's sake, and none is taken on trust: anything that the result cannot be
// made to depend on declines the load. The handler runs under FollowHandler, on any goroutine.
type Handler struct {
	// Bypasses reports whether a statement's context asks to go past the cache.
	Bypasses func(context.Context) bool
	// OnRead is called with each of the handler's queries, and OnPartition with each context key that a
	// Policy.Partition has read for the handler.
	OnRead      func(Read)
	OnPartition func(key any)
	// BeforeWrite is called before the callbacks of a write that has the handler's context. It may be nil.
	BeforeWrite func()
	// Wrote is set when the handler has sent a statement that is not a plain read.
	Wrote atomic.Bool
}

// Read describes a query by what decides which of GORM's callbacks it meets, and mostly what those add to it.
type Read struct {
	Model *schema.Schema // may be nil
	Table string         // set only for a query without a model; may be empty
	Rows  bool           // the query is made by Rows, Row or Scan
}

// declineHandler declines the load if it is a handler's, and reports whether it is. The load may be nil.
func (l *Load) declineHandler(obstacle readset.Obstacle) (declined bool) {
	if l == nil || l.Handler == nil {
		return false
	}
	l.Decline(obstacle)
	return true
}

// DeclineDirect is called for SQL that is sent straight to the pool, and so cannot be recorded. If a handler has
// sent the SQL, DeclineDirect declines the handler's load and returns it. Otherwise it returns nil.
func DeclineDirect(ctx context.Context) *Load {
	l := cmp.Or(LoadOf(ctx), Running())
	declined := l.declineHandler(readset.PastCallbacks)
	if !declined {
		return nil
	}
	return l
}

// BeforeWrite tells a handler's load that GORM is about to run the callbacks of a write.
func BeforeWrite(db *gorm.DB) {
	if db.DryRun {
		return
	}
	l := LoadOf(db.Statement.Context)
	declined := l.DeclineWriter(db.Statement.Context)
	if declined && l.Handler.BeforeWrite != nil {
		l.Handler.BeforeWrite()
	}
}

// DeclineWriter is called for a write. If the load is a handler's, it declines the load and reports true. It
// ignores a write whose context has ended, since that never reaches the database. The load may be nil.
func (l *Load) DeclineWriter(ctx context.Context) (declined bool) {
	if l == nil || l.Handler == nil || ctx.Err() != nil {
		return false
	}
	l.Decline(readset.Wrote)
	l.Handler.Wrote.Store(true)
	return true
}

// screenForHandler reports a handler's query to OnRead, and checks whether it bypasses the cache or has the current
// time as an argument. It runs after every query, whether a scope or the database has answered it, or a callback
// has failed it.
func (c *Call) screenForHandler() {
	l, stmt := c.load, c.DB.Statement
	if l.Handler == nil || c.Chain == conns.Writes {
		return
	}
	read := Read{Model: stmt.Schema, Rows: c.Chain == conns.LeavesRowsOpen}
	if read.Model == nil {
		read.Table = stmt.Table
	}
	l.Handler.OnRead(read)
	if l.Handler.Bypasses(stmt.Context) {
		l.Decline(readset.Bypassed)
	}
	if slices.ContainsFunc(stmt.Vars, isFromClock) {
		l.Timed.Store(true)
	}
}

// isFromClock reports whether arg looks like a time that was made from time.Now, and not rounded. A time that comes
// from a URL or a row has no monotonic reading, mostly has no nanoseconds, and is seldom this very second.
func isFromClock(arg any) bool {
	t, isTime := arg.(time.Time)
	if pointer, isPointer := arg.(*time.Time); isPointer && pointer != nil {
		t, isTime = *pointer, true
	}
	hasMonotonicReading := t != t.Round(0) // which Equal would ignore
	return isTime && (hasMonotonicReading || t.Nanosecond()%1000 != 0 || time.Since(t).Abs() < time.Second)
}
