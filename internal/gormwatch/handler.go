package gormwatch

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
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

// beforeWrite is the first callback of the chains that write.
func beforeWrite(db *gorm.DB) {
	disguise(db)
	l := LoadOf(db.Statement.Context)
	if !db.DryRun && l.declineWriter(db.Statement.Context) && l.Handler.BeforeWrite != nil {
		l.Handler.BeforeWrite()
	}
}

// declineWriter ignores a write whose context has ended, since that never reaches the database. L may be nil.
func (l *Load) declineWriter(ctx context.Context) (declined bool) {
	declined = l != nil && ctx.Err() == nil && l.declineHandler(readset.Wrote)
	if declined {
		l.Handler.Wrote.Store(true)
	}
	return declined
}

// noteWrite tells a handler's load of a statement that may change something.
func (s *statement) noteWrite(ctx context.Context, w sqlscan.Write, r reach) {
	if s.kind == writes || len(w.Tables)+len(r.Changes) > 0 {
		s.load.declineWriter(ctx)
	}
}

// screenForHandler follows a statement, whether a scope has answered it, or the database, or a callback has failed it.
func (c *call) screenForHandler() {
	l, stmt := c.load, c.db.Statement
	if l.Handler == nil || c.kind == writes {
		return
	}
	read := Read{Model: stmt.Schema, Rows: c.kind == handsOut}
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
