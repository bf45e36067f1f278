// Package load takes a miss to the database, and its result into the store. It
// keeps that traffic small in four ways, each a type of its own:
//
//   - Callers on one instance share a key's load: flights.go.
//   - Keys that wait go out as one query: batch.go.
//   - An instance runs a bounded number of loads at once: slots.go.
//   - Of all instances, one loads a key while the others wait: lock.go.
//
// This file runs them in order. claim.go takes the version snapshot with the lock, fill.go
// stores the result, and quota.go bounds what is stored. All four only save work. What keeps
// a stale row out of the cache is the version snapshot; see package invalidate.
package load

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// These reach users as they are, so they carry the public package's name.
var (
	// ErrOverloaded says that a load was given up before the database was asked.
	ErrOverloaded = errors.New("cacheaside: too many loads are waiting")
	// ErrClosed says that the cache has been closed.
	ErrClosed = errors.New("cacheaside: the cache is closed")
)

// ErrDeclined is wrapped by the error of a source that leaves a key to its callers. That is no failure.
var ErrDeclined = errors.New("the query cannot be cached")

// Error is a load's failure.
type Error struct {
	Lookup string
	Cause  error
}

func (e *Error) Error() string { return fmt.Sprintf("cacheaside: load %s: %v", e.Lookup, e.Cause) }

func (e *Error) Unwrap() error { return e.Cause }

// Env is what the loaders of one cache share.
type Env struct {
	Store   store.Store
	Trusted func() bool // whether the Store may be believed
	// HeadKey holds the head of the feed. It is "" unless that is in the Store.
	HeadKey string
	Slots   *Slots
	Tasks   *background.Group
	Logger  *slog.Logger

	LoadWait, LoadTimeout, LockTTL time.Duration
	MaxValueBytes                  int
}

// Source is the lookup that a Loader works for.
type Source[K comparable] struct {
	Name string
	// Query asks the database for at most MaxBatch keys, and returns a result for each.
	Query    func(ctx context.Context, keys []K) []Result
	MaxBatch int
	// Decodes reports whether a stored value is one of the lookup's type.
	Decodes func(value string) bool
	// SharedVersions is the keys of the versions that every entry depends on.
	SharedVersions []string
	// Caching reports whether results may be stored now.
	Caching func() bool
	// Tracker judges entries that have dependencies. It is nil if none has.
	Tracker depend.Tracker
	Counts  *Counts
	// Patient lets a load outlast LoadTimeout for as long as some caller from before then is waiting.
	Patient bool
	// Quota bounds what is stored. It may be nil.
	Quota *Quota
}

// Result is what the database says of one key.
type Result struct {
	Value string // encoded
	Null  bool   // there is no such row
	Err   error
	// Uncacheable marks a result that a write might not invalidate.
	Uncacheable  bool
	Dependencies depend.Set
	// Timed and Asked are as in entry.Entry.
	Timed bool
	Asked string
}

// Counts is a lookup's figures.
type Counts struct {
	Loads, Errors, Panics, Shed, Oversized atomic.Int64
	Nanoseconds                            atomic.Int64 // spent in loads
}

// Caller is whom a load is for.
type Caller struct {
	// Tenant keeps batches apart: one query serves one tenant.
	Tenant string
	// Context adds to a load's context what it may know of the caller.
	Context func(context.Context) context.Context
	// Nested is true if the caller is itself a load, and so holds a slot.
	Nested bool
}

// Request is one key that a reader found missing, or due for a reload.
type Request[K comparable] struct {
	Key                  K
	EntryKey, VersionKey string              // in the store
	Seen                 invalidate.Snapshot // what the reader saw there
	SeenEntry            string              // the store.Head of what it saw under EntryKey
	Since                depend.Position     // from the reader's depend.Tracker.Settled
	Lifetime             *entry.Lifetime
	// Replaces is the RefreshAt of the entry that is due, if there is one.
	Replaces int64
	// Optional is true if the reader has its answer, and only starts a reload.
	Optional bool
}

// Loader loads the keys of one lookup. It is safe for concurrent use.
type Loader[K comparable] struct {
	env     *Env
	source  Source[K]
	flights *flights[K]
	filler  *filler[K]
}

// New returns a Loader for a lookup.
func New[K comparable](env *Env, source Source[K]) *Loader[K] {
	l := &Loader[K]{env: env, source: source, filler: &filler[K]{env: env, shared: source.SharedVersions}}
	l.flights = newFlights(source.MaxBatch, func(b *batch[K]) { env.Tasks.Go(func() { l.run(b) }) })
	return l
}

// Load returns the flight that will answer each request. It is nil for an
// Optional one whose reload is in hand already, or must wait.
func (l *Loader[K]) Load(caller Caller, requests []Request[K]) []*Flight[K] {
	if !caller.Nested {
		joined, shed := l.flights.join(caller, requests)
		l.source.Counts.Shed.Add(int64(shed))
		return joined
	}
	// A nested load runs at once, on its caller's slot. If it joined a flight that
	// waits for a slot it could deadlock. The lock still makes it one load.
	own := make([]*Flight[K], len(requests))
	for i, request := range requests {
		own[i] = newFlight(caller, request)
	}
	for part := range slices.Chunk(own, l.source.MaxBatch) {
		l.run(&batch[K]{caller: caller, flights: part})
	}
	return own
}

// run sees a batch through to its results. A lock is taken only with a slot in
// hand, and whoever waits for a lock has given its slot back. So the holder of a
// lock never waits for a slot behind those who wait for it.
func (l *Loader[K]) run(b *batch[K]) {
	deadline := time.Now().Add(l.env.LoadWait + l.env.LoadTimeout + l.env.LockTTL)
	releaseSlot, err := l.takeSlot(l.env.Tasks.Context(), b.caller)
	pending := l.flights.start(b) // keys that came during that wait have joined the batch
	for err == nil {
		pending = l.attempt(b.caller, pending, releaseSlot)
		if pending, err = l.awaitOthers(pending, deadline); err != nil || len(pending) == 0 {
			break
		}
		releaseSlot, err = l.takeSlot(l.env.Tasks.Context(), b.caller) // a lock came free without a result, or a commit may be over
	}
	for _, f := range pending {
		if f.Err = err; errors.Is(err, ErrOverloaded) {
			l.source.Counts.Shed.Add(1)
		}
	}
	l.flights.complete(pending...)
}

func (l *Loader[K]) takeSlot(ctx context.Context, caller Caller) (release func(), err error) {
	if caller.Nested {
		return func() {}, nil
	}
	return l.env.Slots.acquire(ctx, l.env.LoadWait)
}

// attempt completes the flights that it can, and returns those that wait for
// another instance's load, or for a commit.
func (l *Loader[K]) attempt(caller Caller, flights []*Flight[K], releaseSlot func()) (elsewhere []*Flight[K]) {
	defer releaseSlot()

	// The version snapshot comes before the query, so that any write from here on voids the fill.
	// With it come the lock and a second check: the last holder may have just filled the entry.
	locks := newLocks[K](l.env)
	flights = l.claim(flights, locks)
	var answered, postponed, mine []*Flight[K]
	for _, f := range flights {
		e, usable := l.usable(f, f.stored)
		switch {
		case usable && (!f.locked || !f.wantsReload(e)):
			f.Entry, f.Stored = e, true
			answered = append(answered, f)
		case f.waitsForCommit():
			postponed = append(postponed, f)
		case f.locked || !f.snapshot.Cacheable() || f.verdict >= depend.Committing:
			mine = append(mine, f)
		default:
			elsewhere = append(elsewhere, f)
		}
	}
	locks.release(slices.Concat(answered, postponed), nil)
	l.flights.complete(answered...)
	l.flights.postpone(postponed)
	elsewhere = append(elsewhere, postponed...)
	if len(mine) == 0 {
		return elsewhere
	}

	// The database, and the fill.
	stopRenewal := locks.renew(mine)
	l.query(caller, mine, stopRenewal)
	releaseSlot()
	rest := l.filler.fill(mine)
	stopRenewal()
	l.finish(mine, locks, rest)
	return elsewhere
}

// finish applies what is left of a fill, frees the locks, and releases the callers. If every
// entry is stored already, the callers go first: a later reader finds the entry, and needs no lock.
func (l *Loader[K]) finish(flights []*Flight[K], locks locks[K], rest []store.Op) {
	if len(rest) == 0 && !slices.ContainsFunc(flights, func(f *Flight[K]) bool { return !f.Stored }) {
		defer locks.release(flights, nil)
	} else if !locks.release(flights, rest) {
		for _, f := range flights {
			f.Stored = false
		}
	}
	for _, f := range flights {
		if f.Stored && l.source.Quota != nil {
			l.source.Quota.add(f.request.EntryKey, f.request.VersionKey, f.snapshot, f.Entry)
		}
	}
	l.flights.complete(flights...)
}

// usable returns a stored entry if the flight's callers may be given it.
func (l *Loader[K]) usable(f *Flight[K], stored string) (entry.Entry, bool) {
	now := time.Now().UnixMilli()
	e, err := entry.Open(f.request.EntryKey, stored, f.snapshot, now)
	if err == nil && l.source.Tracker != nil && !f.request.Lifetime.Young(e, now) {
		// One that has changed since is still right for callers who came before its load.
		// Without that, they might never get a query that is invalidated all the time.
		f.verdict = l.source.Tracker.Judge(e.Dependencies).Verdict
		if f.verdict != depend.Current && e.Dependencies.Position() < f.since {
			return e, false
		}
	}
	return e, err == nil && e.Logged >= f.snapshot.Logged && f.request.Lifetime.Servable(e, now) && (e.Null || l.source.Decodes(e.Value))
}

// Aside loads one key within the bound on loads, and neither shares nor stores the result.
// It gives up when ctx ends, which must hold no caller's values.
func (l *Loader[K]) Aside(ctx context.Context, caller Caller, key K) Result {
	release, err := l.takeSlot(ctx, caller)
	if err != nil {
		return Result{Err: err}
	}
	defer release()
	ctx, cancel := l.contextFor(ctx, caller)
	defer cancel()
	return l.queryOrRecover(ctx, []K{key})[0]
}

// query asks the database, and sets each flight's entry or error. It calls
// timedOut if the query outlasts its context.
func (l *Loader[K]) query(caller Caller, flights []*Flight[K], timedOut func()) {
	ctx, cancel := l.contextOf(flights, caller)
	defer cancel()
	defer context.AfterFunc(ctx, timedOut)()

	keys := make([]K, len(flights))
	for i, f := range flights {
		keys[i] = f.request.Key
	}
	l.source.Counts.Loads.Add(1)
	began := time.Now()
	results := l.queryOrRecover(ctx, keys)
	l.source.Counts.Nanoseconds.Add(int64(time.Since(began)))
	if slices.ContainsFunc(results, func(r Result) bool { return r.Err != nil && !errors.Is(r.Err, ErrDeclined) }) {
		l.source.Counts.Errors.Add(1)
	}
	now := time.Now().UnixMilli()
	for i, f := range flights {
		result := results[i]
		if result.Err != nil {
			f.Err = &Error{l.source.Name, result.Err}
			continue
		}
		f.Uncacheable = result.Uncacheable
		e := entry.Entry{Null: result.Null, Value: result.Value, Dependencies: result.Dependencies, Timed: result.Timed, Asked: result.Asked}
		f.Entry = f.request.Lifetime.SetTimes(e, now)
		if len(result.Value) > l.env.MaxValueBytes {
			l.source.Counts.Oversized.Add(1)
		} else {
			f.cacheable = f.locked && !result.Uncacheable
		}
	}
}

func (l *Loader[K]) queryOrRecover(ctx context.Context, keys []K) (results []Result) {
	defer func() {
		if cause := recover(); cause != nil {
			if l.source.Counts.Panics.Add(1) == 1 {
				l.env.Logger.Error("ginshield: a loader panicked", "lookup", l.source.Name, "panic", cause, "stack", string(debug.Stack()))
			}
			results = slices.Repeat([]Result{{Err: fmt.Errorf("the loader panicked: %v", cause)}}, len(keys))
		}
	}()
	return l.source.Query(ctx, keys)
}

// awaitOthers polls for other instances' loads, until all are complete or a
// lock is free, and returns the flights that are left. The pause is a twentieth
// of the wait so far, so that it adds little to a short load and asks little
// during a long one. If a flight waits for a commit, all try again after one pause.
func (l *Loader[K]) awaitOthers(flights []*Flight[K], deadline time.Time) ([]*Flight[K], error) {
	for began, free := time.Now(), false; len(flights) > 0 && !free; {
		if !l.env.Tasks.Sleep(min(max(time.Since(began)/20, time.Millisecond), longestPoll)) {
			return flights, ErrClosed
		}
		if time.Now().After(deadline) && !l.goesOn(flights) {
			return flights, ErrOverloaded
		}
		if slices.ContainsFunc(flights, func(f *Flight[K]) bool { return f.postponed }) {
			break
		}
		states, ok := pollLocks(l.env, flights)
		if !ok {
			break
		}
		var waiting []*Flight[K]
		for i, f := range flights {
			var handedOver bool
			if f.Entry, f.Stored = l.usable(f, states[i].entry); !f.Stored {
				f.Entry, handedOver = l.usable(f, states[i].lock)
			}
			if f.Stored || handedOver {
				l.flights.complete(f)
			} else {
				waiting, free = append(waiting, f), free || states[i].lock == ""
			}
		}
		flights = waiting
	}
	return flights, nil
}
