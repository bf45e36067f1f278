package load

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// ErrAbandoned is the cause of a Patient load's end, once the callers that it went on for have left.
var ErrAbandoned = errors.New("the load has outlasted its callers")

// overtimeCheck is how often a load that is past LoadTimeout looks for its callers.
const overtimeCheck = 100 * time.Millisecond

// Wait returns when the flight's Outcome is set, or with the error of ctx. Meanwhile it calls
// the functions that it gets from work, which may be nil.
func (f *Flight[K]) Wait(ctx context.Context, work <-chan func()) error {
	if !f.overdue.Load() { // or a stream of new callers would keep a load that hangs going for ever
		f.waiting.Add(1)
		leave := func() { f.waiting.Add(-1) }
		if work != nil { // which may keep the caller here after it has given up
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

// goesOn reports whether flights that are past their time are to be waited for all the same.
func (l *Loader[K]) goesOn(flights []*Flight[K]) bool {
	return l.source.Patient && slices.ContainsFunc(flights, (*Flight[K]).isAwaited)
}

func (f *Flight[K]) isAwaited() bool {
	f.overdue.Store(true)
	return f.waiting.Load() > 0
}

func (l *Loader[K]) contextFor(ctx context.Context, caller Caller) (context.Context, context.CancelFunc) {
	return context.WithTimeout(caller.Context(ctx), l.env.LoadTimeout)
}

// contextOf returns the context of a query for some flights.
func (l *Loader[K]) contextOf(flights []*Flight[K], caller Caller) (context.Context, context.CancelFunc) {
	if !l.source.Patient {
		return l.contextFor(l.env.Tasks.Context(), caller)
	}
	ctx, cancel := context.WithCancelCause(caller.Context(l.env.Tasks.Context()))
	timer := time.AfterFunc(l.env.LoadTimeout, func() {
		for l.goesOn(flights) {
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
