// Package load takes a key that memory lacks to the store, then to the database, and its result
// back into both. It keeps that traffic small in four ways:
//
//   - Callers on one instance share a key's load: flights.go.
//   - Keys that wait go out as one query: batch.go.
//   - An instance runs a bounded number of loads at once: slots.go.
//   - Of all instances, one loads a key while the others wait: lock.go.
//
// This file runs them in order. All four only save work. What keeps a stale row
// from being served is the judgement of each entry; see package depend.
package load

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/keytext"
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
	// BackgroundStore is Store for the calls that no caller waits for.
	Store, BackgroundStore store.Store
	Slots                  *Slots
	// Tasks runs the loads, and Finishing their fills, which no caller waits for.
	Tasks, Finishing *background.Group
	Logger           *slog.Logger

	LoadWait, LoadTimeout, LockTTL time.Duration
	MaxValueBytes                  int
}

// Source is the lookup that a Loader works for.
type Source[K comparable] struct {
	Name string
	// Query asks the database for at most MaxBatch keys, and returns a result for each. Without a view, none is
	// cacheable.
	Query    func(ctx context.Context, view depend.View, requests []Request[K]) []Result
	MaxBatch int
	// Decodes reports whether a stored value is one of the lookup's type.
	Decodes func(value string) bool
	// Keep puts an entry in memory, or with nil takes the key's out. If this instance
	// stores the entry, stored is closed when it has. Otherwise that is nil.
	Keep func(r Request[K], e *entry.Entry, stored <-chan struct{})
	// Kept returns the entry that memory has, or nil.
	Kept   func(Request[K]) *entry.Entry
	Counts *Counts
	// Patient lets a load outlast LoadTimeout for as long as some caller from before then is waiting.
	Patient bool
}

// Result is what the database says of one key.
type Result struct {
	entry.Entry // less its Loader and its times
	Err         error
	// Uncacheable marks a result that a write might not invalidate.
	Uncacheable bool
	// Obstacle says why, if that lies in the query.
	Obstacle readset.Obstacle
	Ordering readset.Ordering
}

// Counts is a lookup's figures.
type Counts struct {
	Loads, Errors, Panics, Shed, Oversized, Corrupt atomic.Int64
	Nanoseconds                                     atomic.Int64 // spent in loads
}

// Caller is whom a load is for.
type Caller struct {
	// Tenant keeps batches apart: one query serves one tenant.
	Tenant string
	// View knows of every write that had returned when the caller began. Without one, nothing is read from the
	// store or cached.
	View depend.View
	// Private keeps the load away from the store, where its entry would not go.
	Private bool
	// Tables are those that the load is likely to read.
	Tables []string
	// Context adds to a load's context what it may know of the caller.
	Context func(context.Context) context.Context
	// Nested is true if the caller is itself a load, and so holds a slot. It must ask for one batch at a time.
	Nested bool
}

func (c Caller) usesStore() bool { return c.View != nil && !c.Private }

// Request is one key that a reader found missing, or due for a reload.
type Request[K comparable] struct {
	Key      K
	Tenant   string
	EntryKey string // in the store
	KeyBytes int    // about what Key takes in memory
	// Known is what its entry is sure to depend on, and Version is that of depend.Start.
	Known    []depend.Dependency
	Version  uint64
	Lifetime *entry.Lifetime
	// Seen is the Loader of an entry that the reader has, and that will not do.
	Seen string
	// Reload is true if that is only due, and Stale if it is past its TTL.
	Reload, Stale bool
	// Optional is true if the reader only starts a reload, and does not join one.
	Optional bool
	// After is a flight that has failed to serve the reader, if there is one.
	After *Flight[K]
	// Durable makes the flight end only once its entry is in the store.
	Durable bool
	// Spent, unless it is nil, is for the source's Query to add the entry's Cost to.
	Spent *atomic.Int64
}

// Loader loads the keys of one lookup. It is safe for concurrent use.
type Loader[K comparable] struct {
	env     *Env
	source  Source[K]
	flights flights[K]
}

// New returns a Loader for a lookup.
func New[K comparable](env *Env, source Source[K]) *Loader[K] {
	return &Loader[K]{env: env, source: source, flights: flights[K]{byID: map[flightID]*Flight[K]{}, open: map[batchID]*batch[K]{}}}
}

// Ticket returns the next. A caller takes one before its first Load.
func (l *Loader[K]) Ticket() Ticket { return Ticket(l.flights.tickets.Add(1)) }

// Load returns the flight that will answer each request, or nil if too many are waiting, or if it is Optional and
// in hand.
func (l *Loader[K]) Load(caller Caller, requests []Request[K]) []*Flight[K] {
	joined, made := l.flights.join(caller, requests)
	if len(made) > 0 {
		l.env.Tasks.Go(func() { l.start(caller, made) })
	}
	return joined
}

// start sends new flights on their way. If they can be loaded at once, one call looks in the store and takes
// their locks. Otherwise they look first, since an entry that is there needs no slot.
func (l *Loader[K]) start(caller Caller, flights []*Flight[K]) {
	if caller.View != nil {
		flights = slices.DeleteFunc(flights, l.completeFromMemory)
	}
	if len(flights) == 0 {
		return
	}
	if len(flights) <= l.source.MaxBatch && !caller.Nested {
		if release := l.env.Slots.try(caller.Tables); release != nil {
			b := newBatch[K](caller)
			l.flights.assign(b, flights)
			l.run(b, flights, release)
			return
		}
	}
	if caller.usesStore() {
		flights, _ = l.lookAt(flights, false) // a failure shows again at the locks
	}
	noteMisses(flights)
	for _, b := range l.flights.enqueue(caller, flights, l.source.MaxBatch) {
		l.env.Tasks.Go(func() {
			release, err := l.takeSlot(b)
			flights := l.flights.close(b) // keys that came during that wait have joined the batch
			if err != nil {
				l.fail(flights, err)
			} else {
				l.run(b, flights, release)
			}
		})
	}
}

func (l *Loader[K]) takeSlot(b *batch[K]) (release func(), err error) {
	return l.env.Slots.acquire(l.env.Tasks.Context(), b.caller.Tables, l.env.LoadWait, b.lent)
}

// run sees a batch that has a slot through to its results. A lock is taken only with a slot in
// hand, and whoever waits for a lock has given its slot back. So the holder of a
// lock never waits for a slot behind those who wait for it.
func (l *Loader[K]) run(b *batch[K], flights []*Flight[K], releaseSlot func()) {
	deadline := time.Now().Add(l.env.LoadWait + l.env.LoadTimeout + l.env.LockTTL)
	for {
		var err error
		flights, err = l.awaitOthers(l.attempt(b.caller, flights, releaseSlot), deadline)
		if err == nil && len(flights) > 0 { // a lock has come free without a result
			releaseSlot, err = l.takeSlot(b)
		}
		if err != nil || len(flights) == 0 {
			l.fail(flights, err)
			return
		}
	}
}

func (l *Loader[K]) fail(flights []*Flight[K], err error) {
	for _, f := range flights {
		f.Err = err
		if errors.Is(err, ErrOverloaded) {
			l.source.Counts.Shed.Add(1)
		}
	}
	l.flights.complete(flights...)
}

// attempt completes the flights that it can, and returns those that wait for another instance's load.
func (l *Loader[K]) attempt(caller Caller, flights []*Flight[K], releaseSlot func()) (elsewhere []*Flight[K]) {
	defer releaseSlot()
	var mine []*Flight[K]
	var locks []store.Lock
	if caller.usesStore() {
		mine, locks, elsewhere = l.acquire(flights)
	} else {
		mine, locks = flights, slices.Repeat([]store.Lock{{Owner: keytext.Random()}}, len(flights))
	}
	noteMisses(mine)
	noteMisses(elsewhere)
	elsewhere = slices.DeleteFunc(elsewhere, func(f *Flight[K]) bool {
		if f.request.Reload { // its callers have the current value
			l.flights.complete(f)
		}
		return f.request.Reload
	})
	if len(mine) == 0 {
		return elsewhere
	}

	stopRenewal := store.Keep(l.env.Store, held(locks))
	results := l.query(caller, mine, stopRenewal)
	stopRenewal()
	releaseSlot()
	stored, durable := make(chan struct{}), false
	for i, f := range mine {
		l.take(f, results[i], &locks[i], stored)
		durable = durable || f.request.Durable || locks[i].Fill == ""
	}
	release := func(via store.Store) {
		l.release(via, held(locks))
		close(stored)
	}
	// The callers need not wait, since a later one finds the entry in memory. One that did not would meet the lock.
	if durable {
		release(l.env.Store)
	} else {
		l.env.Finishing.Go(func() { release(l.env.BackgroundStore) })
	}
	l.flights.complete(mine...)
	return elsewhere
}

func held(locks []store.Lock) []store.Lock {
	return slices.DeleteFunc(slices.Clone(locks), func(lock store.Lock) bool { return !lock.Held() })
}

// take sets a flight's Outcome, keeps its entry in memory, and gives its lock the fill.
func (l *Loader[K]) take(f *Flight[K], result Result, lock *store.Lock, stored <-chan struct{}) {
	if !lock.Held() {
		stored = nil
	}
	e, r, now := &result.Entry, f.request, time.Now().UnixMilli()
	oversized := len(e.Value) > l.env.MaxValueBytes
	if result.Err != nil {
		f.Err, f.Unkept = &Error{l.source.Name, result.Err}, errors.Is(result.Err, ErrDeclined)
	} else {
		e.Loader, f.Entry, f.Uncacheable = lock.Owner, e, result.Uncacheable
		f.Unkept, f.Obstacle = oversized || result.Uncacheable, result.Obstacle
		r.Lifetime.SetTimes(e, now)
	}
	switch {
	case f.Err == nil && oversized:
		l.source.Counts.Oversized.Add(1)
		f.Obstacle = readset.TooLarge
	case f.Err == nil && !result.Uncacheable:
		l.source.Keep(r, e, stored)
		l.fill(lock, f, now)
		return
	case f.Err != nil && (r.Lifetime.KeepsOnError || l.env.Tasks.Stopped()):
		return
	}
	if r.Stale { // its reload has stored nothing
		l.source.Keep(r, nil, nil)
		_ = l.env.Store.Write(store.Item{Key: r.EntryKey}) // otherwise it is dropped after the next reload
	}
}

// fill lets an entry that is outdated already go to those who wait for it, but not replace a newer one.
func (l *Loader[K]) fill(lock *store.Lock, f *Flight[K], now int64) {
	if _, isNone := l.env.Store.(store.None); isNone || f.Entry.Secret || !lock.Held() {
		return
	}
	lock.Entry, lock.Fill = f.request.EntryKey, f.Entry.Seal(f.request.EntryKey)
	lock.FillTTL = time.Duration(f.Entry.ExpiresAt-now) * time.Millisecond
	lock.Yields = !f.id.view.Judge(&f.Entry.Set, nil, depend.AnyChange).Holds()
}
