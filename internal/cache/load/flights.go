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

// Outcome is how a flight ended. If it has neither an Entry nor an error, the flight was a reload, and another
// instance is already reloading the key.
type Outcome struct {
	Entry *entry.Entry
	Err   error
	// Uncacheable and Obstacle are as in Result.
	Uncacheable bool
	Obstacle    readset.Obstacle
	// NotCached is true if this instance has loaded the key, and may not cache what it has found.
	NotCached bool

	asOf Ticket // the Outcome is right for every caller whose ticket is no later than this
}

// Ticket is a caller's number in the order of arrival at a Loader. A flight notes the last ticket before it
// queries, and so knows which callers came before its query.
type Ticket uint64

// Flight is one key's way through the store and the database, shared by the callers on this instance. Its Outcome
// may be read once Wait has returned nil.
//
// To give the Outcome to every caller would serve stale rows:
//
//  1. A load reads the old row, and is slow to return.
//  2. A writer commits a new row, and returns.
//  3. A new caller joins that load, and gets the old row.
//
// So a flight Serves only the callers who came before its query. A later caller must judge the entry, as it would
// any other. If the entry fails, that caller joins the next flight, whose query comes after its ticket.
type Flight[K comparable] struct {
	Outcome
	done chan struct{} // closed once the Outcome is set
	// missed is closed once the store is known to have no usable entry. firstMiss then says why.
	missed    chan struct{}
	firstMiss Miss

	id      flightID
	request Request[K]
	waiting atomic.Int32 // counts the callers in Wait who came before the flight was overdue
	overdue atomic.Bool  // the flight has outlasted its timeout; see timeout.go

	// Guarded by flights.mu.
	batch     *batch[K]  // nil until the flight is in a batch
	hasLender bool       // one of its callers holds a slot, and lends that to the batch
	next      *Flight[K] // the flight to be shared by the callers whom this one has not served

	storeState // used only by the goroutine that runs the flight
}

// flightID is equal for the requests that share a flight. The version and the view keep a caller from waiting for a
// load that a write is known to have outdated.
type flightID struct {
	entryKey string
	version  uint64
	view     depend.View
}

// Serves reports whether the Outcome has every write that had returned when a caller took its ticket.
func (f *Flight[K]) Serves(t Ticket) bool { return t <= f.asOf }

// AwaitStore waits until the flight has ended, or is known to need a query, here or on another instance. In the
// second case it reports a miss and its reason, and the caller goes on to Wait. The error is that of ctx.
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

// noteMisses tells the callers in AwaitStore that the store has no usable entry for these flights. Only a flight's
// first miss is reported.
func noteMisses[K comparable](flights []*Flight[K]) {
	for _, f := range flights {
		if !f.hasMissed() {
			f.firstMiss = f.miss
			close(f.missed)
		}
	}
}

// flights holds one lookup's flights that have not ended, and the batches in which they wait for a slot.
type flights[K comparable] struct {
	tickets atomic.Uint64

	mu   sync.Mutex // guards the fields below
	byID map[flightID]*Flight[K]
	open map[batchID]*batch[K] // the batches that still take flights
}

// now returns the last ticket that has been taken.
func (fs *flights[K]) now() Ticket { return Ticket(fs.tickets.Load()) }

// join finds or makes a flight for each request. A request gets nil if it must be shed, or if it is Optional and
// its key has a flight already. The caller must start the flights that are made.
func (fs *flights[K]) join(caller Caller, requests []Request[K]) (joined, made []*Flight[K]) {
	joined = make([]*Flight[K], len(requests))
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for i, r := range requests {
		id := flightID{entryKey: r.EntryKey, version: r.Version, view: caller.View}
		after := r.After
		f := fs.byID[id]
		if f != nil && r.Optional {
			continue
		}
		if after != nil && after.next != nil {
			f = after.next
		}
		if f == nil && len(fs.byID) < maxFlights {
			r.After = nil
			f = &Flight[K]{done: make(chan struct{}), missed: make(chan struct{}), id: id, request: r}
			f.seen = r.Seen
			fs.byID[id] = f
			made = append(made, f)
		}
		if after != nil {
			after.next = f
		}
		if f != nil && caller.Nested {
			f.lendSlot()
		}
		joined[i] = f
	}
	return joined, made
}

// lendSlot lets a flight run on the slot of a nested caller, without one of its own. Otherwise loads could hold
// every slot while they wait for flights that need a slot, and deadlock. The caller holds flights.mu.
func (f *Flight[K]) lendSlot() {
	f.hasLender = true
	if f.batch != nil {
		f.batch.lend()
	}
}

// complete ends flights whose Outcome is set, and wakes their callers.
func (fs *flights[K]) complete(all ...*Flight[K]) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for _, f := range all {
		delete(fs.byID, f.id)
		close(f.done)
	}
}
