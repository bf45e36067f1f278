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

// When a hot key expires, every instance misses at once. The one that takes the key's lock loads
// it, and the others poll for its fill, which needs no feed and so works on memcached.
//
// An entry that is outdated when it comes is still right for a flight that has seen its loader take the
// lock. Without that, an instance might never get a key that is written all the time.

// longestPoll is the longest pause between two looks at a lock.
const longestPoll = 25 * time.Millisecond

// claim is a flight's dealings with the store.
type claim struct {
	seen   string // the head of the last entry that would not do
	miss   Miss   // what was wrong with that
	holder string // of the lock, at the last look
	// follower is the last owner that has been seen to take the lock from another, after the ticket since was taken.
	follower string
	since    Ticket
}

// Miss is what was wrong with the entry that a flight found in the store.
type Miss struct {
	Reason    Reason
	Judgement depend.Judgement // if it was Invalidated
}

// Reason is the kind of a Miss.
type Reason int

// The reasons.
const (
	NoEntry Reason = iota
	Unavailable
	Corrupt
	Expired
	Invalidated
)

func (f *Flight[K]) lockKey() string {
	return f.request.EntryKey + ":lock:" + strconv.FormatUint(f.request.Version, 36)
}

// completeFromMemory takes the entry of a flight that has ended between the caller's look in memory and this one's start.
func (l *Loader[K]) completeFromMemory(f *Flight[K]) (completed bool) {
	e := l.source.Kept(f.request)
	if e == nil || e.Loader == f.seen || f.isTooOld(e) || !f.accept(e, f.id.view, l.flights.now()) {
		return false
	}
	l.flights.complete(f)
	return true
}

// lookAt completes the flights whose entries are in the store, without a lock, and returns the rest.
func (l *Loader[K]) lookAt(flights []*Flight[K], withLocks bool) (rest []*Flight[K], ok bool) {
	var keys []string
	for _, f := range flights {
		keys = append(keys, f.request.EntryKey)
	}
	for i := 0; withLocks && i < len(flights); i++ {
		keys = append(keys, flights[i].lockKey())
	}
	values, asked := make([]string, len(keys)), l.flights.now()
	if l.env.Store.Read(keys, values) != nil {
		return flights, false
	}
	rest = l.takeEntries(flights, values)
	for i := 0; withLocks && i < len(flights); i++ {
		flights[i].noteHolder(values[len(flights)+i], asked)
	}
	return rest, true
}

func (c *claim) noteHolder(holder string, asked Ticket) {
	switch {
	case c.since == 0:
		c.since = asked
	case holder != c.holder && holder != "":
		c.follower = holder
	}
	c.holder = holder
}

// acquire completes the flights whose entries are in the store, and tries the locks of the others. It returns
// those that are to be loaded here, with a lock for each, and those that another instance is loading.
func (l *Loader[K]) acquire(flights []*Flight[K]) (mine []*Flight[K], locks []store.Lock, elsewhere []*Flight[K]) {
	const maxLooks = 3 // at entries that will not do, before it takes the lock regardless
	owner := keytext.Random()
	for look := 0; len(flights) > 0; look++ {
		tried, asked := make([]store.Lock, len(flights)), l.flights.now()
		for i, f := range flights {
			tried[i] = store.Lock{Key: f.lockKey(), Owner: owner, TTL: l.env.LockTTL, Entry: f.request.EntryKey, Seen: f.seen}
			if look == maxLooks {
				tried[i].Entry = ""
			}
		}
		if l.env.Store.Acquire(tried) != nil {
			return append(mine, flights...), append(locks, l.giveUp(flights, tried)...), elsewhere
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

// giveUp follows a failure of the store. It returns locks that are not held, so that the flights are loaded here
// and not stored.
func (l *Loader[K]) giveUp(flights []*Flight[K], tried []store.Lock) []store.Lock {
	l.releaseLater(tried)
	unheld := make([]store.Lock, len(flights))
	for i, f := range flights {
		f.miss.Reason, unheld[i].Owner = Unavailable, tried[i].Owner
	}
	return unheld
}

// takeEntries completes each flight that the value at its place will do for, and returns the rest.
func (l *Loader[K]) takeEntries(flights []*Flight[K], values []string) (rest []*Flight[K]) {
	entries := make([]*entry.Entry, len(flights))
	var sets []*depend.Set
	for i, f := range flights {
		if values[i] != "" && store.Head(values[i]) != f.seen {
			entries[i] = l.open(f, values[i])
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
		if entries[i] == nil || !f.accept(entries[i], view, asked) {
			rest = append(rest, f)
			continue
		}
		l.source.Keep(f.request, f.Entry, nil)
		l.flights.complete(f)
	}
	return rest
}

// open returns nil for a value that is no entry which the lookup could serve.
func (l *Loader[K]) open(f *Flight[K], value string) *entry.Entry {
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

func (f *Flight[K]) isTooOld(e *entry.Entry) bool {
	now, lifetime := time.Now().UnixMilli(), f.request.Lifetime
	return !lifetime.Servable(e, now) || f.request.Reload && lifetime.Due(e, false, now)
}

// accept makes an entry the flight's Outcome, if its callers may have it.
func (f *Flight[K]) accept(e *entry.Entry, view depend.View, asked Ticket) bool {
	j := f.request.Lifetime.Judge(view, e, nil, time.Now().UnixMilli())
	switch {
	case j.Holds():
		f.asOf = asked
	case e.Loader == f.follower:
		f.asOf, f.Uncacheable = f.since, true // what has ended it may be older than a load that uses it
	default:
		f.miss = Miss{Invalidated, j}
		return false
	}
	f.Entry = e
	return true
}

// awaitOthers polls for other instances' loads, until all are complete or a lock is free, and returns the flights
// that are left. The pause is a twentieth of the wait so far, so that it adds little to a short load and asks
// little during a long one.
func (l *Loader[K]) awaitOthers(flights []*Flight[K], deadline time.Time) ([]*Flight[K], error) {
	isFree := func(f *Flight[K]) bool { return f.holder == "" }
	for began, ok := time.Now(), true; ok && len(flights) > 0 && !slices.ContainsFunc(flights, isFree); {
		if !l.env.Tasks.Sleep(min(max(time.Since(began)/20, time.Millisecond), longestPoll)) {
			return flights, ErrClosed
		}
		if time.Now().After(deadline) && !l.goesOn(flights) {
			return flights, ErrOverloaded
		}
		flights, ok = l.lookAt(flights, true)
	}
	return flights, nil
}

// release stores the fills and frees the locks.
func (l *Loader[K]) release(via store.Store, locks []store.Lock) {
	if len(locks) > 0 && via.Release(locks) != nil {
		l.releaseLater(locks)
	}
}

// releaseLater frees locks that a failed call may have left in the store, so
// that a short outage does not hold their keys up for a whole TTL.
func (l *Loader[K]) releaseLater(failed []store.Lock) {
	bare := make([]store.Lock, len(failed))
	for i := range failed {
		bare[i] = store.Lock{Key: failed[i].Key, Owner: failed[i].Owner}
	}
	expiry := time.Now().Add(l.env.LockTTL)
	l.env.Tasks.Go(func() {
		for l.env.Store.Release(bare) != nil {
			if time.Now().After(expiry) || !l.env.Tasks.Sleep(longestPoll) {
				return
			}
		}
	})
}
