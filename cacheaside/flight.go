package cacheaside

import (
	"hash/maphash"
	"sync"
	"time"
)

const (
	// maxFlights bounds the keys of one lookup that wait for a load.
	maxFlights = 1 << 16
	// refreshPause keeps a key that is due from being tried at every read, while
	// another instance reloads it or the database fails.
	refreshPause = 50 * time.Millisecond
)

// flight is one key's load, shared by the callers on this instance.
//
// A caller may share only a load that reflects every write before its Get. That
// holds for a flight that has not started, and for one under the stamp that
// the caller has just seen. A caller who has neither waits for the next flight.
type flight[K comparable] struct {
	target[K]
	who      caller
	replaces int64 // the refreshAt of the entry that is due, if there is one

	// Guarded by flights.mu.
	id        flightID
	started   bool
	next      *flight[K]   // queued when this one gives up its id
	followers []*flight[K] // met this one under their stamp, and share its result

	// Only the batch's goroutine uses these.
	stamp   stamp // zero if the result may not be cached
	lock    string
	holding bool // the lock is this flight's

	done   chan struct{}
	entry  entry // set before done closes, like stored and err
	stored bool
	err    error
}

type flightID struct {
	entryKey string
	stamp    stamp
}

// batch is flights that wait for one slot, and go out as one query.
type batch[K comparable] struct {
	who     caller
	flights []*flight[K]
}

type flights[K comparable] struct {
	seed maphash.Seed

	mu      sync.Mutex // guards the fields below
	byID    map[flightID]*flight[K]
	filling map[string]*batch[K] // by tenant
	ready   []*batch[K]          // made under the lock, to be started after it
	paused  [256]time.Time
}

func (fs *flights[K]) init() {
	fs.seed, fs.byID, fs.filling = maphash.MakeSeed(), map[flightID]*flight[K]{}, map[string]*batch[K]{}
}

func (fs *flights[K]) pause(entryKey string) *time.Time {
	return &fs.paused[maphash.String(fs.seed, entryKey)%uint64(len(fs.paused))]
}

// locked runs change under the lock, and then starts the batches that it made.
func (l *Lookup[V, K]) locked(change func()) {
	l.flights.mu.Lock()
	change()
	ready := l.flights.ready
	l.flights.ready = nil
	l.flights.mu.Unlock()
	for _, b := range ready {
		l.keeper.Go(func(<-chan struct{}) { l.run(b) })
	}
}

// board puts each read on a flight. One that has its answer already and only
// starts a reload is left without.
func (l *Lookup[V, K]) board(who caller, reads []*read[V, K]) {
	if who.parent != nil && who.parent.Owner == l.keeper {
		l.boardNested(who, reads)
		return
	}
	who.parent = nil
	l.locked(func() {
		for _, r := range reads {
			l.boardOne(who, r)
		}
	})
}

func (l *Lookup[V, K]) boardOne(who caller, r *read[V, K]) {
	fs := &l.flights
	f, now := fs.byID[flightID{r.entryKey, r.stamp}], time.Now()
	mustWait := !r.answered || r.warming
	if !r.answered && !r.warming {
		l.counts.misses.Add(1)
	}
	switch {
	case !mustWait && (f != nil || now.Before(*fs.pause(r.entryKey)) || len(fs.byID) >= maxFlights):
		return
	case f == nil && len(fs.byID) >= maxFlights:
		l.counts.shed.Add(1)
		r.answered, r.err = true, ErrOverloaded
		return
	case f == nil:
		f = newFlight(who, r)
		l.enqueue(f)
	case f.started && r.stamp == stamp{}:
		if f.next == nil {
			f.next = newFlight(who, r)
		}
		f = f.next
	}
	if mustWait || l.refreshFor(r.key) == ByOneCaller && now.UnixMilli() >= r.due.refreshAt {
		r.flight = f
	}
}

// boardNested loads at once, on the slot of the load that is calling. Sharing a
// flight that waits for a slot could deadlock; the lock still makes it one load.
func (l *Lookup[V, K]) boardNested(who caller, reads []*read[V, K]) {
	b := &batch[K]{who: who}
	for i, r := range reads {
		if !r.answered {
			l.counts.misses.Add(1)
		}
		r.flight = newFlight(who, r)
		if b.flights = append(b.flights, r.flight); len(b.flights) == l.source.maxBatch || i == len(reads)-1 {
			l.run(b)
			b = &batch[K]{who: who}
		}
	}
}

func newFlight[V any, K comparable](who caller, r *read[V, K]) *flight[K] {
	f := &flight[K]{target: r.target, who: who, id: flightID{r.entryKey, r.stamp}, done: make(chan struct{})}
	if r.due != nil {
		f.replaces = r.due.refreshAt
	}
	return f
}

func (l *Lookup[V, K]) enqueue(f *flight[K]) {
	fs := &l.flights
	fs.byID[f.id] = f
	b := fs.filling[f.tenant]
	if b == nil || len(b.flights) == l.source.maxBatch {
		b = &batch[K]{who: f.who}
		fs.filling[f.tenant], fs.ready = b, append(fs.ready, b)
	}
	b.flights = append(b.flights, f)
}

// start closes a batch to further keys, and its flights to callers without a stamp.
func (l *Lookup[V, K]) start(b *batch[K]) {
	l.locked(func() {
		if l.flights.filling[b.who.tenant] == b {
			delete(l.flights.filling, b.who.tenant)
		}
		for _, f := range b.flights {
			f.started = true
		}
	})
}

func (l *Lookup[V, K]) vacate(f *flight[K]) {
	if l.flights.byID[f.id] == f {
		delete(l.flights.byID, f.id)
	}
	if f.next != nil {
		l.enqueue(f.next)
		f.next = nil
	}
}

// restamp files flights under the stamps that they have read. It returns those
// that did not find another flight there to follow.
func (l *Lookup[V, K]) restamp(all []*flight[K]) (leading []*flight[K]) {
	l.locked(func() {
		for _, f := range all {
			if id := (flightID{f.entryKey, f.stamp}); f.stamp != (stamp{}) && id != f.id && f.who.parent == nil {
				l.vacate(f)
				if other := l.flights.byID[id]; other != nil {
					other.followers = append(other.followers, f)
					continue
				}
				f.id, l.flights.byID[id] = id, f
			}
			leading = append(leading, f)
		}
	})
	return leading
}

// land releases the callers of flights whose result is set.
func (l *Lookup[V, K]) land(all ...*flight[K]) {
	l.locked(func() {
		for _, f := range all {
			l.vacate(f)
			if f.replaces != 0 && (f.err != nil || !f.stored || f.entry.refreshAt == f.replaces) {
				*l.flights.pause(f.entryKey) = time.Now().Add(refreshPause)
			}
			f.finish(f)
		}
	})
}

func (f *flight[K]) finish(as *flight[K]) {
	f.entry, f.stored, f.err = as.entry, as.stored, as.err
	close(f.done)
	for _, follower := range f.followers {
		follower.finish(as)
	}
}
