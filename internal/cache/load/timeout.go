package load

import (
	"context"
	"errors"
	"sync"
	"time"
)

// ErrAbandoned is the cause with which a load's context is cancelled under OutlastsTimeout, once the load is past
// LoadTimeout and the callers that it went on for have left.
var ErrAbandoned = errors.New("the load has outlasted its callers")

// overtimeCheck is how often a load that is past LoadTimeout checks whether callers are still waiting for it.
const overtimeCheck = 100 * time.Millisecond

// Wait returns nil once the flight's Outcome is set, or the error of ctx if that ends first. Meanwhile it runs the
// functions that it receives from work, which may be nil. That is how a page's load has its handler run on the
// goroutine of a waiting request.
func (f *Flight[K]) Wait(ctx context.Context, work <-chan func()) error {
	// Late callers are not counted, or a stream of them would keep a load that hangs going for ever.
	if !f.overdue.Load() {
		f.waiting.Add(1)
		leave := func() { f.waiting.Add(-1) }
		if work != nil { // work may keep the caller here after ctx has ended, when it must no longer count
			leave = sync.OnceFunc(leave)
			defer context.AfterFunc(ctx, leave)()
		}
		defer leave()
	}
	for {
		select {
		case <-f.done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case do := <-work:
			do()
		}
	}
}

// grantOvertime is called for flights that are past their timeout, and reports whether they may go on. They may if the
// source has OutlastsTimeout and a caller from before the timeout is still waiting. It marks the flights that it looks
// at as overdue, so that later callers do not count.
func (l *Loader[K]) grantOvertime(flights []*Flight[K]) bool {
	if !l.source.OutlastsTimeout {
		return false
	}
	for _, f := range flights {
		f.overdue.Store(true)
		if f.waiting.Load() > 0 {
			return true
		}
	}
	return false
}

// timedContext returns a load's context: ctx with the values that the caller passes on, ending after LoadTimeout.
func (l *Loader[K]) timedContext(ctx context.Context, caller Caller) (context.Context, context.CancelFunc) {
	return context.WithTimeout(caller.Context(ctx), l.env.LoadTimeout)
}

// queryContext returns the context of a query for some flights. It ends when the cache is closed, or after
// LoadTimeout and any overtime. No caller can cancel it, since other callers may be waiting.
func (l *Loader[K]) queryContext(flights []*Flight[K], caller Caller) (context.Context, context.CancelFunc) {
	if !l.source.OutlastsTimeout {
		return l.timedContext(l.env.Tasks.Context(), caller)
	}
	ctx, cancel := context.WithCancelCause(caller.Context(l.env.Tasks.Context()))
	timer := time.AfterFunc(l.env.LoadTimeout, func() {
		for l.grantOvertime(flights) {
			select {
			case <-ctx.Done():
				return
			case <-time.After(overtimeCheck):
			}
		}
		cancel(ErrAbandoned)
	})
	return ctx, func() {
		timer.Stop()
		cancel(nil)
	}
}
