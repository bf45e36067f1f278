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

// LoadUncached loads one key in a slot, and neither shares nor caches the result. It is for checks of hits and for
// trials. It gives up when ctx ends. The load's context is made from ctx, which must therefore hold no caller's values.
func (l *Loader[K]) LoadUncached(ctx context.Context, caller Caller, key K) Result {
	release, err := l.TakeSlot(ctx, caller)
	if err != nil {
		return Result{Err: err}
	}
	defer release()
	ctx, cancel := l.timedContext(ctx, caller)
	defer cancel()
	return l.queryOrRecover(ctx, nil, []Request[K]{{Key: key}})[0]
}

// Inline loads one batch on the caller's goroutine, with no slot and no lock, and keeps the entries in memory only.
// It is for a dry run.
func (l *Loader[K]) Inline(ctx context.Context, view depend.View, requests []Request[K]) []Outcome {
	outcomes := make([]Outcome, len(requests))
	lock := store.Lock{Owner: keytext.Random()} // not held, so nothing is stored
	for i, result := range l.countedQuery(ctx, view, requests) {
		f := &Flight[K]{request: requests[i]}
		l.applyResult(f, result, &lock, nil)
		outcomes[i] = f.Outcome
	}
	return outcomes
}

// query asks the database for the flights' keys, and marks the flights as serving every caller who has come so far.
// It calls timedOut if the query outlasts its context.
func (l *Loader[K]) query(caller Caller, flights []*Flight[K], timedOut func()) []Result {
	ctx, cancel := l.queryContext(flights, caller)
	defer cancel()
	stop := context.AfterFunc(ctx, timedOut)
	defer stop()

	requests := make([]Request[K], len(flights))
	asked := l.flights.now()
	for i, f := range flights {
		requests[i] = f.request
		f.asOf = asked
	}
	return l.countedQuery(ctx, caller.View, requests)
}

// countedQuery runs the source's query, and counts the load, its time and its failure.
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

// queryOrRecover runs the source's query, and turns a panic into an error for every key.
func (l *Loader[K]) queryOrRecover(ctx context.Context, view depend.View, requests []Request[K]) (results []Result) {
	defer func() {
		if cause := recover(); cause != nil {
			l.NotePanic(cause)
			results = slices.Repeat([]Result{{Err: fmt.Errorf("the loader panicked: %v", cause)}}, len(requests))
		}
	}()
	return l.source.Query(ctx, view, requests)
}

// NotePanic counts a loader's panic, and logs it if it is the lookup's first. Call it from the function that has
// recovered the panic, so that the log has the right stack.
func (l *Loader[K]) NotePanic(cause any) {
	if l.source.Counts.Panics.Add(1) == 1 {
		const message = "ginshield: a loader panicked"
		l.env.Logger.Error(message, "lookup", l.source.Name, "panic", cause, "stack", string(debug.Stack()))
	}
}

// TakeSlot waits for a slot, for work that is not a flight. A Nested caller has a slot already, and gets no second
// one. Release may be called more than once.
func (l *Loader[K]) TakeSlot(ctx context.Context, caller Caller) (release func(), err error) {
	if caller.Nested {
		return func() {}, nil
	}
	return l.env.Slots.acquire(ctx, caller.Tables, l.env.LoadWait, nil)
}
