package load

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// maxFlights bounds the keys of one lookup that wait for a load.
const maxFlights = 1 << 16

// Outcome is how a flight ended. With neither an Entry nor an error, it was a reload that another instance has in hand.
type Outcome struct {
	Entry *entry.Entry
	Err   error
	// Uncacheable and Obstacle are as in Result.
	Uncacheable bool
	Obstacle    readset.Obstacle
	// Unkept is true if this instance has loaded the key, and may not cache what it has found.
	Unkept bool

	asOf Ticket // it is right for every caller up to this one
}

// Ticket puts a lookup's callers in order with its loads.
type Ticket uint64

// Flight is one key's way through the store and the database, shared by the callers on this instance.
// Its Outcome may be read once Wait has returned nil.
//
// To give that to every caller would serve stale rows:
//
//  1. A load reads the old row, and is slow to return.
//  2. A writer commits a new row, and returns.
//  3. A new caller joins that load, and gets the old row.
//
// So it Serves only the callers who came before its load. A later one must judge the entry, as it would
// any other. If that fails, it loads again, and is then early.
type Flight[K comparable] struct {
	Outcome
	done chan struct{}
	// missed is closed once the store is known to have no entry that will do, for the reason firstMiss.
	missed    chan struct{}
	firstMiss Miss

	id      flightID
	request Request[K]
	waiting atomic.Int32 // its callers from before it was overdue
	overdue atomic.Bool

	// Guarded by flights.mu.
	batch  *batch[K]  // nil until it has one
	urgent bool       // a caller of it holds a slot
	next   *Flight[K] // shared by the callers whom it has not served

	claim // only the goroutine that runs it uses this
}

// flightID keeps a caller from waiting for a load that a write is known to have outdated.
type flightID struct {
	entryKey string
	version  uint64
	view     depend.View
}

// Serves reports whether the Outcome has every write that had returned when a caller took its ticket.
func (f *Flight[K]) Serves(t Ticket) bool { return t <= f.asOf }

// AwaitStore returns when the store has had the entry, or else why it has not.
func (f *Flight[K]) AwaitStore(ctx context.Context) (why Miss, missed bool, err error) {
	select {
	case <-f.missed:
	case <-f.done:
	case <-ctx.Done():
		return why, false, ctx.Err()
	}
	if !f.hasMissed() {
		return why, false, nil
	}
	return f.firstMiss, true, nil
}

func (f *Flight[K]) hasMissed() bool {
	select {
	case <-f.missed:
		return true
	default:
		return false
	}
}

// noteMisses follows each look in the store.
func noteMisses[K comparable](flights []*Flight[K]) {
	for _, f := range flights {
		if !f.hasMissed() {
			f.firstMiss = f.miss
			close(f.missed)
		}
	}
}

// flights is those of one lookup that have not ended.
type flights[K comparable] struct {
	tickets atomic.Uint64

	mu   sync.Mutex // guards the fields below
	byID map[flightID]*Flight[K]
	open map[batchID]*batch[K]
}

// now returns the last ticket that has been taken.
func (fs *flights[K]) now() Ticket { return Ticket(fs.tickets.Load()) }

// join finds or makes a flight for each request. It is nil for one that must be shed. The caller must run those
// that are made.
func (fs *flights[K]) join(caller Caller, requests []Request[K]) (joined, made []*Flight[K]) {
	joined = make([]*Flight[K], len(requests))
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for i, r := range requests {
		id, after := flightID{r.EntryKey, r.Version, caller.View}, r.After
		f := fs.byID[id]
		if f != nil && r.Optional {
			continue
		}
		if after != nil && after.next != nil {
			f = after.next
		}
		if f == nil && len(fs.byID) < maxFlights {
			r.After = nil
			f = &Flight[K]{done: make(chan struct{}), missed: make(chan struct{}), id: id, request: r, claim: claim{seen: r.Seen}}
			fs.byID[id], made = f, append(made, f)
		}
		if after != nil {
			after.next = f
		}
		if f != nil && caller.Nested {
			f.hurry()
		}
		joined[i] = f
	}
	return joined, made
}

// hurry lets a flight go on without a slot. A load that waited for one which needs a slot could deadlock.
func (f *Flight[K]) hurry() {
	f.urgent = true
	if f.batch != nil {
		f.batch.lend()
	}
}

// complete releases the callers of flights whose Outcome is set.
func (fs *flights[K]) complete(all ...*Flight[K]) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for _, f := range all {
		delete(fs.byID, f.id)
		close(f.done)
	}
}
