package load

import (
	"slices"
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// When a hot key expires, every instance misses at once. The instance that takes the key's lock loads the key, and
// the others poll the store for its fill. Polling needs no feed, and so works on memcached too.
//
// A key that is written all the time has fills that are outdated when they arrive, so a waiting instance might never
// get one that it can accept. But an outdated entry is still right for the callers who came before its query began:
//
//  1. A flight finds the lock held by A, and notes the last ticket that had been taken before it looked.
//  2. At a later poll, B holds the lock. So B's query began after that ticket was taken.
//  3. The flight accepts B's entry, even if it is outdated, for the callers up to that ticket.

// longestPoll is the longest pause between two looks at a lock.
const longestPoll = 25 * time.Millisecond

// storeState is what a flight has learnt from the store about its key's entry and lock.
type storeState struct {
	seen   string // the store.Head of the last entry that the flight has looked at, or that its request has Seen
	miss   Miss   // why the flight has rejected that entry
	holder string // the owner of the lock at the last look, or "" if the lock was free
	// since is the last ticket that was taken before the flight first saw who holds the lock.
	since Ticket
	// successor is the last owner that has been seen to take the lock after that first look.
	successor string
}

// Miss says why the entry in memory or in the store could not answer a key.
type Miss struct {
	Reason    Reason
	Judgement depend.Judgement // set if the Reason is Invalidated
}

// Reason is the kind of a Miss.
type Reason int

// The reasons.
const (
	NoEntry     Reason = iota // the key has no entry
	Unavailable               // the store has failed, or there is no view to judge an entry by
	Corrupt                   // the stored entry cannot be decoded
	Expired                   // the entry is too old
	Invalidated               // a write has, or may have, outdated the entry
)

// lockKey returns the lock's key in the store. It includes the Version, so that a load which follows a write does
// not wait for a load from before the write.
func (f *Flight[K]) lockKey() string {
	return f.request.EntryKey + ":lock:" + strconv.FormatUint(f.request.Version, 36)
}

// completeFromMemory completes a flight if memory has a usable entry for it. Another flight may have put one there
// between the caller's look in memory and this flight's start.
func (l *Loader[K]) completeFromMemory(f *Flight[K]) (completed bool) {
	e := l.source.Kept(f.request)
	if e == nil || e.Loader == f.seen || f.isTooOld(e) {
		return false
	}
	if !f.accept(e, f.id.view, l.flights.now()) {
		return false
	}
	l.flights.complete(f)
	return true
}

// readStore completes the flights that have a usable entry in the store, and returns the rest. It takes no lock,
// but if withLocks is set it notes who holds each flight's lock. It reports false if the store has failed.
func (l *Loader[K]) readStore(flights []*Flight[K], withLocks bool) (rest []*Flight[K], ok bool) {
	var keys []string
	for _, f := range flights {
		keys = append(keys, f.request.EntryKey)
	}
	if withLocks {
		for _, f := range flights {
			keys = append(keys, f.lockKey())
		}
	}
	values := make([]string, len(keys))
	asked := l.flights.now()
	if l.env.Store.Read(keys, values) != nil {
		return flights, false
	}
	rest = l.takeEntries(flights, values)
	if withLocks {
		for i, f := range flights {
			f.noteHolder(values[len(flights)+i], asked)
		}
	}
	return rest, true
}

// noteHolder records who holds the lock. Asked is the last ticket that was taken before the store was asked.
func (s *storeState) noteHolder(holder string, asked Ticket) {
	switch {
	case s.since == 0:
		s.since = asked
	case holder != s.holder && holder != "":
		s.successor = holder
	}
	s.holder = holder
}

// acquire completes the flights that have a usable entry in the store, and tries the locks of the others. It
// returns the flights that are to be loaded here, with a lock for each, and the flights that another instance is
// loading. If the store fails, the remaining flights are loaded here, under locks that are not held.
//
// For each key, the store returns the entry if it has one that the flight has not seen, and otherwise tries the
// lock. So a flight that rejects an entry goes round again.
func (l *Loader[K]) acquire(flights []*Flight[K]) (mine []*Flight[K], locks []store.Lock, elsewhere []*Flight[K]) {
	const maxLooks = 3 // after rejecting this many entries, a flight tries the lock whatever the store holds
	owner := keytext.Random()
	for look := 0; len(flights) > 0; look++ {
		tried := make([]store.Lock, len(flights))
		asked := l.flights.now()
		for i, f := range flights {
			tried[i] = store.Lock{
				Key: f.lockKey(), Owner: owner, TTL: l.env.LockTTL,
				Entry: f.request.EntryKey, Seen: f.seen,
			}
			if look == maxLooks {
				tried[i].Entry = ""
			}
		}
		if l.env.Store.Acquire(tried) != nil {
			unheld := l.abandonLocks(flights, tried)
			return append(mine, flights...), append(locks, unheld...), elsewhere
		}
		var found []*Flight[K]
		var values []string
		for i, f := range flights {
			switch lock := &tried[i]; {
			case lock.Found != "":
				found, values = append(found, f), append(values, lock.Found)
			case lock.Held():
				mine, locks = append(mine, f), append(locks, *lock)
			default:
				f.noteHolder(lock.Holder, asked)
				elsewhere = append(elsewhere, f)
			}
		}
		flights = l.takeEntries(found, values)
	}
	return mine, locks, elsewhere
}

// abandonLocks cleans up after the store has failed to answer for some locks. It returns locks that are not held,
// so that the flights are loaded here and their entries are not stored.
func (l *Loader[K]) abandonLocks(flights []*Flight[K], tried []store.Lock) []store.Lock {
	l.releaseLater(tried)
	unheld := make([]store.Lock, len(flights))
	for i, f := range flights {
		f.miss.Reason = Unavailable
		unheld[i].Owner = tried[i].Owner
	}
	return unheld
}

// takeEntries completes each flight whose value from the store, at the same index, is a usable entry, and keeps
// that entry in memory. It returns the other flights.
func (l *Loader[K]) takeEntries(flights []*Flight[K], values []string) (rest []*Flight[K]) {
	entries := make([]*entry.Entry, len(flights))
	var sets []*depend.Set
	for i, f := range flights {
		if values[i] != "" && store.Head(values[i]) != f.seen {
			entries[i] = l.openEntry(f, values[i])
		}
		if entries[i] != nil {
			sets = append(sets, &entries[i].Set)
		}
	}
	var view depend.View
	asked := l.flights.now()
	if len(sets) > 0 {
		view = flights[0].id.view.Batch(sets)
	}
	for i, f := range flights {
		if entries[i] == nil {
			rest = append(rest, f)
			continue
		}
		if !f.accept(entries[i], view, asked) {
			rest = append(rest, f)
			continue
		}
		l.source.Keep(f.request, f.Entry, nil)
		l.flights.complete(f)
	}
	return rest
}

// openEntry decodes a value from the store, and marks it as seen. If the value is corrupt or too old, openEntry
// notes that as the flight's miss, and returns nil.
func (l *Loader[K]) openEntry(f *Flight[K], value string) *entry.Entry {
	f.seen = store.Head(value)
	e, err := entry.Open(f.request.EntryKey, value)
	if err != nil || e.HasValue() && !l.source.Decodes(e.Value) {
		l.source.Counts.Corrupt.Add(1)
		f.miss = Miss{Reason: Corrupt}
		return nil
	}
	if f.isTooOld(e) {
		f.miss = Miss{Reason: Expired}
		return nil
	}
	return e
}

// isTooOld reports whether an entry is past the age at which it can be served. For a reload, an entry that is
// itself due for a reload is too old as well.
func (f *Flight[K]) isTooOld(e *entry.Entry) bool {
	now, lifetime := time.Now().UnixMilli(), f.request.Lifetime
	return !lifetime.Servable(e, now) || f.request.Reload && lifetime.Due(e, false, now)
}

// accept judges an entry, and makes it the flight's Outcome if some of the flight's callers may have it. Otherwise
// it notes the miss, and reports false. Asked is the last ticket that was taken before the judgement.
func (f *Flight[K]) accept(e *entry.Entry, view depend.View, asked Ticket) bool {
	j := f.request.Lifetime.Judge(view, e, nil, time.Now().UnixMilli())
	switch {
	case j.Holds():
		f.asOf = asked
	case e.Loader == f.successor: // outdated, but right for the early callers; see the top of the file
		f.asOf = f.since
		// A load that uses this entry may have begun after the write that outdated it. That write
		// would not invalidate the load's own entry.
		f.Uncacheable = true
	default:
		f.miss = Miss{Reason: Invalidated, Judgement: j}
		return false
	}
	f.Entry = e
	return true
}

// awaitOthers polls the store for the fills of other instances, until all the flights are complete, one of their
// locks is free, or the store fails. It returns the flights that are left.
//
// The pause between polls is a twentieth of the wait so far, so that it adds little to a short load and makes few
// calls during a long one.
func (l *Loader[K]) awaitOthers(flights []*Flight[K], deadline time.Time) ([]*Flight[K], error) {
	isFree := func(f *Flight[K]) bool { return f.holder == "" }
	began := time.Now()
	for len(flights) > 0 && !slices.ContainsFunc(flights, isFree) {
		pause := min(max(time.Since(began)/20, time.Millisecond), longestPoll)
		if !l.env.Tasks.Sleep(pause) {
			return flights, ErrClosed
		}
		if time.Now().After(deadline) {
			if !l.grantOvertime(flights) {
				return flights, ErrOverloaded
			}
		}
		var ok bool
		flights, ok = l.readStore(flights, true)
		if !ok {
			break
		}
	}
	return flights, nil
}

// release stores the fills and frees the locks.
func (l *Loader[K]) release(via store.Store, locks []store.Lock) {
	if len(locks) == 0 {
		return
	}
	if via.Release(locks) != nil {
		l.releaseLater(locks)
	}
}

// releaseLater frees, in the background, locks that a failed call may have left in the store, so that a short
// outage does not hold their keys up for a whole TTL. It retries until the locks would have expired, and stores no
// fills.
func (l *Loader[K]) releaseLater(failed []store.Lock) {
	bare := make([]store.Lock, len(failed))
	for i := range failed {
		bare[i] = store.Lock{Key: failed[i].Key, Owner: failed[i].Owner}
	}
	expiry := time.Now().Add(l.env.LockTTL)
	l.env.Tasks.Go(func() {
		for l.env.Store.Release(bare) != nil {
			if time.Now().After(expiry) {
				return
			}
			if !l.env.Tasks.Sleep(longestPoll) {
				return
			}
		}
	})
}
