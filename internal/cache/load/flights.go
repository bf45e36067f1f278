package load

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

const (
	// maxFlights bounds the keys of one lookup that wait for a load.
	maxFlights = 1 << 16
	// reloadPause keeps a key that is due from being tried at every read, while
	// another instance reloads it or the database fails.
	reloadPause = 50 * time.Millisecond
	// commitWait is how long a load waits for a commit of its rows to end.
	commitWait = 25 * time.Millisecond
)

// Outcome is how a load ended.
type Outcome struct {
	Entry  entry.Entry
	Stored bool // the Entry is in the store, and valid there
	Err    error
	// Uncacheable is as in Result.
	Uncacheable bool
}

// Flight is one key's load, shared by the callers on this instance. Its Outcome
// may be read once Done is closed.
type Flight[K comparable] struct {
	Outcome
	Done chan struct{}

	request Request[K]
	caller  Caller
	waiting atomic.Int32 // its callers from before it was overdue
	overdue atomic.Bool

	// Guarded by flights.mu.
	id        flightID
	started   bool
	since     depend.Position // its result will have every write up to here
	next      *Flight[K]      // starts when this one gives up its id
	followers []*Flight[K]    // found this one under their snapshot, and share its outcome

	// Only the batch's goroutine uses these.
	snapshot  invalidate.Snapshot
	lockKey   string
	lockedFor invalidate.Snapshot // the one in lockKey
	stored    string              // what the entry's key held just after the lock was tried
	locked    bool                // this flight holds the lock
	cacheable bool                // its result may be stored

	verdict      depend.Verdict // on what the store has for its key
	postponed    bool           // it waits for a commit
	patientUntil time.Time
}

type flightID struct {
	entryKey string
	snapshot invalidate.Snapshot
}

func newFlight[K comparable](caller Caller, r Request[K]) *Flight[K] {
	return &Flight[K]{Done: make(chan struct{}), request: r, caller: caller, id: flightID{r.EntryKey, r.Seen}, since: r.Since}
}

// serves reports whether a caller who needs a load from since on may share the flight.
func (f *Flight[K]) serves(since depend.Position) bool {
	return !f.started || since <= f.since && f.since != depend.Never
}

// waitsForCommit reports whether the flight should try again in a moment. What is
// loaded during a commit cannot be cached or shared, so each instance would load
// it again and again until the commit is over.
func (f *Flight[K]) waitsForCommit() bool {
	if f.verdict != depend.Committing {
		return false
	}
	if f.patientUntil.IsZero() {
		f.patientUntil = time.Now().Add(commitWait)
	}
	return time.Now().Before(f.patientUntil)
}

// wantsReload reports whether a stored entry is due. If it is the very one that
// the reader found due, it is judged as a hot key's, which is due early.
func (f *Flight[K]) wantsReload(e entry.Entry) bool {
	return f.request.Lifetime.Due(e, e.RefreshAt == f.request.Replaces, time.Now().UnixMilli())
}

func (f *Flight[K]) publish(outcome Outcome) {
	f.Outcome = outcome
	close(f.Done)
	for _, follower := range f.followers {
		follower.publish(outcome)
	}
}

// flights lets the callers of one key share a load, which is known as single
// flight. Sharing by key alone would serve stale rows:
//
//  1. A load reads the old row, and is slow to return.
//  2. A writer commits a new row, and returns.
//  3. A new caller joins that load, and gets the old row.
//
// So a flight is known by its key and its version snapshot. A caller joins one
// that has not started, or one under the snapshot that the caller has just seen.
// A caller who has seen none, because the store is down or a commit is in
// progress, waits for the next flight, which all such callers share. So does the
// caller of a query if any write has come since the flight began: which writes
// concern it is known only after its load. The next flight then mostly finds a
// valid entry, and asks nothing of the database.
type flights[K comparable] struct {
	seed  maphash.Seed
	onNew func(*batch[K]) // starts a batch; called without the mutex

	mu          sync.Mutex // guards the fields below
	byID        map[flightID]*Flight[K]
	batches     batcher[K]
	pausedUntil [256]time.Time // by the hash of an entry's key
}

func newFlights[K comparable](batchSize int, onNew func(*batch[K])) *flights[K] {
	return &flights[K]{
		seed:    maphash.MakeSeed(),
		onNew:   onNew,
		byID:    map[flightID]*Flight[K]{},
		batches: batcher[K]{size: batchSize, open: map[string]*batch[K]{}},
	}
}

// unlock releases the mutex, and then starts the batches that were made under it.
func (fs *flights[K]) unlock() {
	unstarted := fs.batches.takeUnstarted()
	fs.mu.Unlock()
	for _, b := range unstarted {
		fs.onNew(b)
	}
}

func (fs *flights[K]) pause(entryKey string) *time.Time {
	return &fs.pausedUntil[maphash.String(fs.seed, entryKey)%uint64(len(fs.pausedUntil))]
}

// join finds or makes a flight for each request, and counts those that it had to shed.
func (fs *flights[K]) join(caller Caller, requests []Request[K]) (joined []*Flight[K], shed int) {
	joined = make([]*Flight[K], len(requests))
	fs.mu.Lock()
	defer fs.unlock()
	for i, r := range requests {
		f, full := fs.byID[flightID{r.EntryKey, r.Seen}], len(fs.byID) >= maxFlights
		switch {
		case r.Optional && (f != nil || full || time.Now().Before(*fs.pause(r.EntryKey))):
			f = nil
		case f == nil && full:
			f, shed = newFlight(caller, r), shed+1
			f.publish(Outcome{Err: ErrOverloaded})
		case f == nil:
			f = newFlight(caller, r)
			fs.add(f)
		case f.started && !r.Seen.Cacheable() || !f.serves(r.Since):
			if f.next == nil {
				f.next = newFlight(caller, r)
			}
			f = f.next
		}
		joined[i] = f
	}
	return joined, shed
}

// start closes a batch to further keys.
func (fs *flights[K]) start(b *batch[K]) []*Flight[K] {
	fs.mu.Lock()
	defer fs.unlock()
	fs.batches.close(b)
	return b.flights
}

// postpone opens flights to all callers again, since they will take new snapshots.
func (fs *flights[K]) postpone(all []*Flight[K]) {
	fs.mu.Lock()
	defer fs.unlock()
	for _, f := range all {
		if f.started, f.postponed = false, true; f.next != nil {
			f.followers, f.next = append(f.followers, f.next), nil
		}
	}
}

// begin closes flights to callers without a snapshot.
func (fs *flights[K]) begin(all []*Flight[K]) {
	fs.mu.Lock()
	defer fs.unlock()
	for _, f := range all {
		f.started, f.postponed = true, false
	}
}

// regroup files flights under the snapshots that they have just taken, where
// later callers look for them. One that finds another flight there follows it, or
// the next after it, unless it holds the lock. The rest are returned.
func (fs *flights[K]) regroup(all []*Flight[K], since depend.Position) (leaders []*Flight[K]) {
	fs.mu.Lock()
	defer fs.unlock()
	for _, f := range all {
		f.since = since
		if id := (flightID{f.request.EntryKey, f.snapshot}); f.snapshot.Cacheable() && id != f.id && !f.caller.Nested {
			fs.remove(f)
			if other := fs.byID[id]; other == nil {
				f.id, fs.byID[id] = id, f
			} else if !f.locked {
				other.lead(f)
				continue
			}
		}
		leaders = append(leaders, f)
	}
	return leaders
}

// lead has a follower share the outcome of this flight, or of the next if this one began too early for it.
func (f *Flight[K]) lead(follower *Flight[K]) {
	if !f.serves(follower.since) {
		if f.next == nil {
			f.next = newFlight(follower.caller, follower.request)
			f.next.id = f.id
		}
		f = f.next
	}
	f.followers = append(f.followers, follower)
}

// complete releases the callers of flights whose Outcome is set.
func (fs *flights[K]) complete(all ...*Flight[K]) {
	fs.mu.Lock()
	defer fs.unlock()
	for _, f := range all {
		fs.remove(f)
		if due := f.request.Replaces; due != 0 && (f.Err != nil || !f.Stored || f.Entry.RefreshAt == due) {
			*fs.pause(f.request.EntryKey) = time.Now().Add(reloadPause)
		}
		f.publish(f.Outcome)
	}
}

func (fs *flights[K]) add(f *Flight[K]) {
	fs.byID[f.id] = f
	fs.batches.add(f)
}

func (fs *flights[K]) remove(f *Flight[K]) {
	if fs.byID[f.id] == f {
		delete(fs.byID, f.id)
	}
	if f.next != nil {
		fs.add(f.next)
		f.next = nil
	}
}
