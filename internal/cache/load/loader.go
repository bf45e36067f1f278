// Package load handles a miss. It looks for a key that memory lacks in the store, then asks the database, and puts
// the result in memory and in the store. It keeps that traffic small in four ways:
//
//   - Callers on one instance share a key's load, which is called a flight: flights.go.
//   - Keys that wait for a slot go out as one query: batch.go.
//   - An instance runs a bounded number of loads at once, each in a slot: slots.go.
//   - Of all instances, one loads a key while the others wait: lock.go.
//
// Start in loader.go, which runs the four in order:
//
//  1. Loader.Load joins or makes a flight for each key, and returns at once. The caller waits on the flights.
//  2. Loader.start gets the new flights a slot. If none is free, they look in the store before they wait for one.
//  3. Loader.attempt takes each key's entry from the store, or else tries the key's lock.
//  4. For the locks that it gets, it queries the database, keeps the entries in memory, wakes the callers, and
//     fills the store.
//  5. For the locks that other instances hold, Loader.run polls for their fills, without a slot. If a lock comes
//     free with no usable entry, it goes back to step 3.
//
// All of this only saves work. What keeps a stale row from being served is the judgement of each entry; see package
// depend.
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

// These errors reach users as they are, so they carry the public package's name.
var (
	// ErrOverloaded says that a load was given up before the database was asked.
	ErrOverloaded = errors.New("cacheaside: too many loads are waiting")
	// ErrClosed says that the cache has been closed.
	ErrClosed = errors.New("cacheaside: the cache is closed")
)

// ErrDeclined is wrapped by the error of a Source whose query cannot be cached, so that each caller has to run the
// query for itself. It does not count as a failure.
var ErrDeclined = errors.New("the query cannot be cached")

// Error is the failure of a load, with the name of its lookup.
type Error struct {
	Lookup string
	Cause  error
}

func (e *Error) Error() string { return fmt.Sprintf("cacheaside: load %s: %v", e.Lookup, e.Cause) }

func (e *Error) Unwrap() error { return e.Cause }

// Env is what the loaders of one cache share.
type Env struct {
	// Store is the cache's second tier. BackgroundStore is the same store, for the calls that no caller waits for.
	Store, BackgroundStore store.Store
	Slots                  *Slots
	// Tasks runs the loads. Finishing runs their fills, which no caller waits for.
	Tasks, Finishing *background.Group
	Logger           *slog.Logger

	// These limits are as in cacheaside.Options.
	LoadWait, LoadTimeout, LockTTL time.Duration
	MaxValueBytes                  int
}

// Source is the lookup that a Loader works for.
type Source[K comparable] struct {
	Name string
	// Query asks the database for at most MaxBatch keys, and returns a result for each. If view is nil, no result
	// is cacheable.
	Query    func(ctx context.Context, view depend.View, requests []Request[K]) []Result
	MaxBatch int
	// Decodes reports whether a stored value can be decoded as the lookup's type.
	Decodes func(value string) bool
	// Keep puts an entry in memory, or removes the key's entry if e is nil. If this instance holds the key's lock,
	// stored is closed once the fill has been sent to the store. Otherwise stored is nil.
	Keep func(r Request[K], e *entry.Entry, stored <-chan struct{})
	// Kept returns the entry that memory has for a request's key, or nil.
	Kept   func(Request[K]) *entry.Entry
	Counts *Counts
	// OutlastsTimeout lets a load outlast LoadTimeout, for as long as some caller who came before the timeout is still
	// waiting.
	OutlastsTimeout bool
}

// Result is what the database says of one key.
type Result struct {
	entry.Entry // without its Loader and its times, which applyResult sets
	Err         error
	// Uncacheable marks a result that a write might not invalidate.
	Uncacheable bool
	// Obstacle says why the result is Uncacheable, if the reason lies in the query.
	Obstacle readset.Obstacle
	// Ordering says how far two correct results for the key may differ.
	Ordering readset.Ordering
}

// Counts holds the counters of one lookup's loads; see cacheaside.LookupStats.
type Counts struct {
	Loads, Errors, Panics, Shed, Oversized, Corrupt atomic.Int64
	Nanoseconds                                     atomic.Int64 // spent in loads
}

// Caller describes the reader that asks for a load.
type Caller struct {
	// Tenant keeps batches apart: one query serves one tenant.
	Tenant string
	// View knows of every write that had returned when the caller began. If it is nil, nothing is read from the
	// store or cached.
	View depend.View
	// Private makes the load skip the store and the lock. It is for entries that may hold a secret, which are never
	// stored.
	Private bool
	// Tables names the tables that the load is likely to read. Slots are shared out by table.
	Tables []string
	// Context adds to a load's context the values that the load may know of the caller.
	Context func(context.Context) context.Context
	// Nested is true if the caller is itself a load, and so holds a slot. It lends that slot to the batch that it
	// waits for, so it must ask for one batch at a time.
	Nested bool
}

func (c Caller) usesStore() bool { return c.View != nil && !c.Private }

// Request is one key that a reader found missing, or due for a reload.
type Request[K comparable] struct {
	Key      K
	Tenant   string
	EntryKey string // the entry's key in the store
	KeyBytes int    // about what Key takes in memory
	// Known is what the entry is sure to depend on, whatever the load finds.
	Known []depend.Dependency
	// Version is the depend.Start.Version of Known. Requests that differ in it share neither a flight nor a lock.
	Version  uint64
	Lifetime *entry.Lifetime
	// Seen identifies, by its Entry.Loader, an entry that the reader already has and wants replaced. The flight
	// does not accept that entry.
	Seen string
	// Reload is true if the Seen entry can still be served and is only due for a reload. Stale is true if that
	// entry is also past its TTL.
	Reload, Stale bool
	// Optional is true if the reader wants to start a reload, but not to join one that is under way.
	Optional bool
	// After is the flight that the reader has just waited for in vain, or nil.
	After *Flight[K]
	// Durable makes the flight end only once its entry is in the store.
	Durable bool
	// Spent is a counter to which Source.Query adds the entry's Cost. It may be nil.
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
	return &Loader[K]{
		env:     env,
		source:  source,
		flights: flights[K]{byID: map[flightID]*Flight[K]{}, open: map[batchID]*batch[K]{}},
	}
}

// Ticket returns a new ticket, later than all before it. A caller takes one before its first call of Load, and uses
// it to ask whether a flight Serves it.
func (l *Loader[K]) Ticket() Ticket { return Ticket(l.flights.tickets.Add(1)) }

// Load returns, for each request, the flight that will answer it, and starts the new flights in the background. It
// does not wait for them. A flight is nil if too many keys are waiting already, or if the request is Optional and
// its key is being loaded.
func (l *Loader[K]) Load(caller Caller, requests []Request[K]) []*Flight[K] {
	joined, made := l.flights.join(caller, requests)
	if len(made) > 0 {
		l.env.Tasks.Go(func() { l.start(caller, made) })
	}
	return joined
}

// start gets new flights a slot, and runs them.
//
// If they fit in one batch and a slot is free, they run at once, and a single call to the store both looks for
// their entries and takes their locks. Otherwise they look in the store first, since an entry that is there needs
// no slot, and the rest wait for a slot in batches.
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
		flights, _ = l.readStore(flights, false) // if the store has failed, acquire will find that out again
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

// takeSlot waits up to LoadWait for a batch's slot, or until a nested caller lends the batch its own.
func (l *Loader[K]) takeSlot(b *batch[K]) (release func(), err error) {
	return l.env.Slots.acquire(l.env.Tasks.Context(), b.caller.Tables, l.env.LoadWait, b.lent)
}

// run completes the flights of a batch that has a slot. It loads those whose locks it gets, waits for other
// instances to load the rest, and tries again if a lock comes free without a usable entry.
//
// A lock is taken only with a slot in hand, and a batch that waits for a lock has given its slot back. So the
// holder of a lock never waits for a slot behind the batches that wait for its lock.
func (l *Loader[K]) run(b *batch[K], flights []*Flight[K], releaseSlot func()) {
	deadline := time.Now().Add(l.env.LoadWait + l.env.LoadTimeout + l.env.LockTTL)
	for {
		elsewhere := l.attempt(b.caller, flights, releaseSlot)
		var err error
		flights, err = l.awaitOthers(elsewhere, deadline)
		if err == nil && len(flights) > 0 { // a lock has come free without a result, or the store has failed
			releaseSlot, err = l.takeSlot(b)
		}
		if err != nil || len(flights) == 0 {
			l.fail(flights, err)
			return
		}
	}
}

// fail completes flights with an error.
func (l *Loader[K]) fail(flights []*Flight[K], err error) {
	for _, f := range flights {
		f.Err = err
		if errors.Is(err, ErrOverloaded) {
			l.source.Counts.Shed.Add(1)
		}
	}
	l.flights.complete(flights...)
}

// attempt completes the flights whose entries are in the store, and loads those whose locks it gets. It returns the
// flights whose keys another instance is loading. It always releases the slot.
func (l *Loader[K]) attempt(caller Caller, flights []*Flight[K], releaseSlot func()) (elsewhere []*Flight[K]) {
	defer releaseSlot()
	var mine []*Flight[K]
	var locks []store.Lock
	if caller.usesStore() {
		mine, locks, elsewhere = l.acquire(flights)
	} else {
		// These locks are not held. They only give each entry its Entry.Loader, the ID of its load.
		mine = flights
		locks = slices.Repeat([]store.Lock{{Owner: keytext.Random()}}, len(flights))
	}
	noteMisses(mine)
	noteMisses(elsewhere)
	elsewhere = slices.DeleteFunc(elsewhere, func(f *Flight[K]) bool {
		if f.request.Reload { // its callers have a value to serve, and need not wait for the other instance
			l.flights.complete(f)
		}
		return f.request.Reload
	})
	if len(mine) == 0 {
		return elsewhere
	}

	// The locks are renewed while the query runs, but not past its timeout.
	stopRenewal := store.Keep(l.env.Store, held(locks))
	results := l.query(caller, mine, stopRenewal) // calls Source.Query, which is lookup's reader.load
	stopRenewal()
	releaseSlot()

	// Mostly the callers need not wait for the fills, since a later caller finds the entry in memory. But a result
	// without a fill may not be in memory, and a later caller would then find the key still locked.
	stored := make(chan struct{})
	releaseFirst := false
	for i, f := range mine {
		l.applyResult(f, results[i], &locks[i], stored)
		releaseFirst = releaseFirst || f.request.Durable || locks[i].Fill == ""
	}
	release := func(via store.Store) {
		l.release(via, held(locks))
		close(stored)
	}
	if releaseFirst {
		release(l.env.Store)
	} else {
		l.env.Finishing.Go(func() { release(l.env.BackgroundStore) })
	}
	l.flights.complete(mine...)
	return elsewhere
}

// held returns a copy of the locks that this instance holds.
func held(locks []store.Lock) []store.Lock {
	return slices.DeleteFunc(slices.Clone(locks), func(lock store.Lock) bool { return !lock.Held() })
}

// applyResult makes a query's result the flight's Outcome. A cacheable entry is kept in memory, and becomes the
// lock's fill. If a reload of a stale entry gives nothing to cache, the stale entry is dropped, unless the reload
// has failed and the Lifetime keeps entries on errors, or the cache is closing.
func (l *Loader[K]) applyResult(f *Flight[K], result Result, lock *store.Lock, stored <-chan struct{}) {
	if !lock.Held() {
		stored = nil
	}
	e, r := &result.Entry, f.request
	now := time.Now().UnixMilli()
	oversized := len(e.Value) > l.env.MaxValueBytes
	if result.Err != nil {
		f.Err = &Error{Lookup: l.source.Name, Cause: result.Err}
		f.NotCached = errors.Is(result.Err, ErrDeclined)
	} else {
		e.Loader = lock.Owner
		f.Entry = e
		f.Uncacheable, f.Obstacle = result.Uncacheable, result.Obstacle
		f.NotCached = oversized || result.Uncacheable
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
	if r.Stale { // the reload has nothing to replace the stale entry with
		l.source.Keep(r, nil, nil)
		_ = l.env.Store.Write(store.Item{Key: r.EntryKey}) // a delete; if it fails, the next reload tries again
	}
}

// fill attaches a flight's entry to its lock, so that releasing the lock stores the entry. An entry that a write
// has already outdated is stored too, for the instances that wait for it, but does not replace a newer one.
func (l *Loader[K]) fill(lock *store.Lock, f *Flight[K], now int64) {
	if _, isNone := l.env.Store.(store.None); isNone || f.Entry.Secret || !lock.Held() {
		return
	}
	lock.Entry = f.request.EntryKey
	lock.Fill = f.Entry.Seal(f.request.EntryKey)
	lock.FillTTL = time.Duration(f.Entry.ExpiresAt-now) * time.Millisecond
	lock.Yields = !f.id.view.Judge(&f.Entry.Set, nil, depend.AnyChange).Holds()
}
