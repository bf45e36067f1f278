package gormwatch

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Handler is the part of a Load that only a request's handler has. That was not written to be a
// loader, so none of its statements fails for the cache's sake, and none is taken on trust: whatever
// its result could not depend on declines the load. Its code runs under Follow, on any goroutine.
type Handler struct {
	// Bypasses reports whether a statement's context asks to go past the cache.
	Bypasses func(context.Context) bool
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

// screenForHandler applies to a handler's SELECT what a scope would have made of it.
func (c *loadConn) screenForHandler(ctx context.Context, r *readset.Reading, args []any) {
	l := c.load
	if l.Handler.Bypasses(ctx) {
		l.Decline(readset.Bypassed)
	}
	if c.scope != nil && c.scope.LeavesOut(r.TableNames()) {
		l.Decline(readset.LeftOut)
	}
	if slices.ContainsFunc(args, isFromClock) {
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
