package load

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Aside loads one key within the bound on loads, and neither shares nor stores the result.
// It gives up when ctx ends, which must hold no caller's values.
func (l *Loader[K]) Aside(ctx context.Context, caller Caller, key K) Result {
	release, err := l.TakeSlot(ctx, caller)
	if err != nil {
		return Result{Err: err}
	}
	defer release()
	ctx, cancel := l.contextFor(ctx, caller)
	defer cancel()
	return l.queryOrRecover(ctx, nil, []Request[K]{{Key: key}})[0]
}

// Inline loads one batch on the caller's goroutine, with no slot and no lock. It keeps the entries in memory alone.
func (l *Loader[K]) Inline(ctx context.Context, view depend.View, requests []Request[K]) []Outcome {
	outcomes, lock := make([]Outcome, len(requests)), store.Lock{Owner: keytext.Random()}
	for i, result := range l.countedQuery(ctx, view, requests) {
		f := &Flight[K]{request: requests[i]}
		l.take(f, result, &lock, nil)
		outcomes[i] = f.Outcome
	}
	return outcomes
}

// query asks the database. It calls timedOut if the query outlasts its context.
func (l *Loader[K]) query(caller Caller, flights []*Flight[K], timedOut func()) []Result {
	ctx, cancel := l.contextOf(flights, caller)
	defer cancel()
	defer context.AfterFunc(ctx, timedOut)()

	requests, asked := make([]Request[K], len(flights)), l.flights.now()
	for i, f := range flights {
		requests[i], f.asOf = f.request, asked
	}
	return l.countedQuery(ctx, caller.View, requests)
}

func (l *Loader[K]) countedQuery(ctx context.Context, view depend.View, requests []Request[K]) []Result {
	l.source.Counts.Loads.Add(1)
	began := time.Now()
	results := l.queryOrRecover(ctx, view, requests)
	l.source.Counts.Nanoseconds.Add(int64(time.Since(began)))
	if slices.ContainsFunc(results, func(r Result) bool { return r.Err != nil && !errors.Is(r.Err, ErrDeclined) }) {
		l.source.Counts.Errors.Add(1)
	}
	return results
}

func (l *Loader[K]) queryOrRecover(ctx context.Context, view depend.View, requests []Request[K]) (results []Result) {
	defer func() {
		if cause := recover(); cause != nil {
			l.NotePanic(cause)
			results = slices.Repeat([]Result{{Err: fmt.Errorf("the loader panicked: %v", cause)}}, len(requests))
		}
	}()
	return l.source.Query(ctx, view, requests)
}

// NotePanic counts a loader's panic, and logs the first. Call it from the function that has recovered it.
func (l *Loader[K]) NotePanic(cause any) {
	if l.source.Counts.Panics.Add(1) == 1 {
		const message = "ginshield: a loader panicked"
		l.env.Logger.Error(message, "lookup", l.source.Name, "panic", cause, "stack", string(debug.Stack()))
	}
}

// TakeSlot waits for a slot, for work that is no flight. The function that it returns may be called more than once.
func (l *Loader[K]) TakeSlot(ctx context.Context, caller Caller) (release func(), err error) {
	if caller.Nested {
		return func() {}, nil
	}
	return l.env.Slots.acquire(ctx, caller.Tables, l.env.LoadWait, nil)
}
