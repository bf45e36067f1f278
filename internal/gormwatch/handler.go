package gormwatch

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Handler is the part of a Load that only a request's handler has. That was not written to be a
// loader, so none of its statements fails for the cache's sake, and none is taken on trust: whatever
// its result could not depend on declines the load. Its code runs under Follow, on any goroutine.
type Handler struct {
	// Bypasses reports whether a statement's context asks to go past the cache.
	Bypasses func(context.Context) bool
	// OnModel is given that of each query which has one.
	OnModel func(*schema.Schema)
	// OnPartition is given each context key that the Policy.Partition of one of its lookups has read.
	OnPartition func(key any)
	// Wrote is set when it has sent a statement that is no plain read.
	Wrote atomic.Bool
}

// declineHandler declines the load if it is a handler's. L may be nil.
func (l *Load) declineHandler(obstacle readset.Obstacle) (declined bool) {
	if l == nil || l.Handler == nil {
		return false
	}
	l.Decline(obstacle)
	return true
}

// noteWrite tells a handler's load of a statement that may change something.
func (s *statement) noteWrite(w sqlscan.Write, r reach) {
	changesSomething := s.kind == writes || len(w.Tables)+len(r.Changes) > 0
	if changesSomething && s.load.declineHandler(readset.Wrote) {
		s.load.Handler.Wrote.Store(true)
	}
}

// screenForHandler follows a statement, whether a scope or the database has answered it.
func (c *call) screenForHandler() {
	l, stmt := c.load, c.db.Statement
	if l.Handler == nil || c.kind == writes {
		return
	}
	if stmt.Schema != nil {
		l.Handler.OnModel(stmt.Schema)
	}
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
	hasMonotonicReading := t != t.Round(0) //nolint:staticcheck // Equal would ignore that
	return isTime && (hasMonotonicReading || t.Nanosecond()%1000 != 0 || time.Since(t).Abs() < time.Second)
}
