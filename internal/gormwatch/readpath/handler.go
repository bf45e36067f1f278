package readpath

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// Handler is the part of a Load that only a request's handler has. That was not written to be a
// loader, so none of its statements fails for the cache's sake, and none is taken on trust: whatever
// its result could not depend on declines the load. Its code runs under FollowHandler, on any goroutine.
type Handler struct {
	// Bypasses reports whether a statement's context asks to go past the cache.
	Bypasses func(context.Context) bool
	// OnRead is given each of its queries, and OnPartition each context key that a Policy.Partition has read for it.
	OnRead      func(Read)
	OnPartition func(key any)
	// BeforeWrite is called before the callbacks of a write that has the handler's context. It may be nil.
	BeforeWrite func()
	// Wrote is set when it has sent a statement that is no plain read.
	Wrote atomic.Bool
}

// Read is what decides which of GORM's callbacks a query meets, and mostly what they add to it.
type Read struct {
	Model *schema.Schema // may be nil
	Table string         // for one without a model; may be empty
	Rows  bool           // it is made by Rows, Row or Scan
}

// declineHandler declines the load if it is a handler's. L may be nil.
func (l *Load) declineHandler(obstacle readset.Obstacle) (declined bool) {
	if l == nil || l.Handler == nil {
		return false
	}
	l.Decline(obstacle)
	return true
}

// DeclineDirect is for SQL that is sent straight to the pool, and so cannot be recorded. If it is a handler's, that
// load is declined and returned. Otherwise the result is nil.
func DeclineDirect(ctx context.Context) *Load {
	l := cmp.Or(LoadOf(ctx), Running())
	if !l.declineHandler(readset.PastCallbacks) {
		return nil
	}
	return l
}

// BeforeWrite tells a handler's load that GORM is about to run the callbacks of a write.
func BeforeWrite(db *gorm.DB) {
	l := LoadOf(db.Statement.Context)
	if !db.DryRun && l.DeclineWriter(db.Statement.Context) && l.Handler.BeforeWrite != nil {
		l.Handler.BeforeWrite()
	}
}

// DeclineWriter declines the load of a handler that writes. It ignores a write whose context has ended, since that
// never reaches the database. L may be nil.
func (l *Load) DeclineWriter(ctx context.Context) (declined bool) {
	declined = l != nil && ctx.Err() == nil && l.declineHandler(readset.Wrote)
	if declined {
		l.Handler.Wrote.Store(true)
	}
	return declined
}

// screenForHandler follows a statement, whether a scope has answered it, or the database, or a callback has failed it.
func (c *Call) screenForHandler() {
	l, stmt := c.load, c.DB.Statement
	if l.Handler == nil || c.Chain == conns.Writes {
		return
	}
	read := Read{Model: stmt.Schema, Rows: c.Chain == conns.HandsOut}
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

// isFromClock recognises a time that has been made from time.Now, and not rounded. One that comes from
// a URL or a row has no monotonic reading, mostly no nanoseconds, and is seldom this very second.
func isFromClock(arg any) bool {
	t, isTime := arg.(time.Time)
	if pointer, isPointer := arg.(*time.Time); isPointer && pointer != nil {
		t, isTime = *pointer, true
	}
	hasMonotonicReading := t != t.Round(0) // which Equal would ignore
	return isTime && (hasMonotonicReading || t.Nanosecond()%1000 != 0 || time.Since(t).Abs() < time.Second)
}
