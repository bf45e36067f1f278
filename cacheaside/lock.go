package cacheaside

import (
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// run takes a batch through: slot, stamp, lock, second check, load, fill. A
// lock is taken only with a slot in hand, so its holder never waits for one,
// and whoever waits for a lock has given its slot back.
func (l *Lookup[V, K]) run(b *batch[K]) {
	opts := l.cache.opts
	deadline := time.Now().Add(opts.LoadWait + opts.LoadTimeout + opts.LockTTL)
	var waiting []*flight[K]
	for first := true; first || len(waiting) > 0; first = false {
		release, err := func() {}, error(nil)
		if b.who.parent == nil {
			release, err = l.cache.slots.acquire(l.keeper.Life, opts.LoadWait)
		}
		if first {
			l.start(b)
			waiting = b.flights
		}
		if err == nil {
			waiting = l.attempt(b.who, waiting, release)
			waiting, err = l.await(waiting, deadline)
		}
		if err != nil {
			l.fail(waiting, err)
			return
		}
	}
}

func (l *Lookup[V, K]) fail(flights []*flight[K], err error) {
	for _, f := range flights {
		if f.err = err; errors.Is(err, ErrOverloaded) {
			l.counts.shed.Add(1)
		}
	}
	l.land(flights...)
}

// attempt loads the flights that it can lock or cannot cache. It returns those
// that another instance is loading.
func (l *Lookup[V, K]) attempt(who caller, flights []*flight[K], release func()) (elsewhere []*flight[K]) {
	defer release()
	l.readStamps(flights)
	flights = l.restamp(flights)
	owner := keytext.Random()
	found := l.takeLocks(flights, owner)

	var mine, answered []*flight[K]
	for i, f := range flights {
		e, ok := l.usable(f, found[i])
		switch {
		// The second check, or the current value while another instance reloads it.
		case ok && (!f.holding || l.fresh(f, e)):
			f.entry, f.stored = e, true
			answered = append(answered, f)
		case f.holding || f.stamp == stamp{}:
			mine = append(mine, f)
		default:
			elsewhere = append(elsewhere, f)
		}
	}
	l.unlock(answered, owner, nil)
	l.land(answered...)
	if len(mine) > 0 {
		stopRenewal := store.Renew(l.keeper.Store, l.renewals(mine, owner), l.cache.opts.LockTTL)
		cacheable := l.load(who, mine, stopRenewal)
		release()
		fills := l.fills(mine, cacheable)
		stopRenewal()
		l.unlock(mine, owner, fills)
		l.land(mine...)
	}
	return elsewhere
}

// readStamps reads the flights' tokens, making those that are missing. A key's
// token lives as long as the lock at first, and as the entry once that is filled.
func (l *Lookup[V, K]) readStamps(flights []*flight[K]) {
	ops := make([]store.Op, 0, len(l.shared)+len(flights))
	for _, key := range l.shared {
		ops = append(ops, store.Op{Verb: store.Add, Key: key, Value: keytext.Random()})
	}
	for _, f := range flights {
		f.stamp, f.holding = stamp{}, false
		ops = append(ops, store.Op{Verb: store.Add, Key: f.tokenKey, Value: keytext.Random(), TTL: l.cache.opts.LockTTL})
	}
	if !l.caching() || l.keeper.Store.Apply(ops) != nil {
		return
	}
	for i, s := range l.stampsIn(ops) {
		flights[i].stamp = s
	}
}

// stampsIn reads ops on the shared tokens, followed by ops on keys' tokens.
func (l *Lookup[V, K]) stampsIn(ops []store.Op) []stamp {
	tokens := make([]string, len(ops))
	for i, op := range ops {
		tokens[i] = op.Current
	}
	shared, _ := joinTokens(tokens[:len(l.shared)]...)
	stamps := make([]stamp, len(ops)-len(l.shared))
	for i := range stamps {
		token, _ := joinTokens(tokens[len(l.shared)+i])
		stamps[i] = stamp{shared, token}.orNone()
	}
	return stamps
}

// takeLocks tries each flight's lock and then reads its entry. The lock's name
// holds the stamp, so after an invalidation nobody waits for the older load.
func (l *Lookup[V, K]) takeLocks(flights []*flight[K], owner string) (entries []string) {
	lease := l.cache.opts.LockTTL
	var ops []store.Op
	for _, f := range flights {
		if f.stamp != (stamp{}) {
			f.lock = f.entryKey + ":lock:" + keytext.Digest(f.stamp.shared+f.stamp.key)
			ops = append(ops,
				store.Op{Verb: store.Add, Key: f.lock, Value: owner, TTL: lease},
				store.Op{Verb: store.Get, Key: f.entryKey},
				store.Op{Verb: store.Extend, Key: f.tokenKey, Value: f.stamp.key, TTL: lease})
		}
	}
	failed := l.keeper.Store.Apply(ops) != nil || !l.keeper.Trusted()
	if failed {
		l.unlockLater(flights, owner)
	}
	entries = make([]string, len(flights))
	for i, f := range flights {
		if failed {
			f.stamp = stamp{}
		} else if f.stamp != (stamp{}) {
			f.holding, entries[i], ops = ops[0].Current == owner, ops[1].Current, ops[3:]
		}
	}
	return entries
}

// usable returns the stored entry if the flight's callers may be given it.
func (l *Lookup[V, K]) usable(f *flight[K], stored string) (entry, bool) {
	now := time.Now().UnixMilli()
	e, err := openEntry(f.entryKey, stored, f.stamp, now)
	if err == nil && !e.null {
		_, err = l.decode(e)
	}
	return e, err == nil && (now < e.refreshAt || l.refreshFor(f.key) != OnMiss)
}

func (l *Lookup[V, K]) fresh(f *flight[K], e entry) bool {
	return time.Now().UnixMilli() < l.policy.dueAt(e, l.refreshFor(f.key), e.refreshAt == f.replaces)
}

func (l *Lookup[V, K]) renewals(flights []*flight[K], owner string) (ops []store.Op) {
	for _, f := range flights {
		if f.holding {
			ops = append(ops,
				store.Op{Verb: store.Extend, Key: f.lock, Value: owner, TTL: l.cache.opts.LockTTL},
				store.Op{Verb: store.Extend, Key: f.tokenKey, Value: f.stamp.key, TTL: l.cache.opts.LockTTL})
		}
	}
	return ops
}

// unlock applies fills, and then frees the flights' locks.
func (l *Lookup[V, K]) unlock(flights []*flight[K], owner string, fills []store.Op) {
	ops := fills
	for _, f := range flights {
		if f.holding {
			ops = append(ops, store.Op{Verb: store.Remove, Key: f.lock, Value: owner})
		}
	}
	if l.keeper.Store.Apply(ops) != nil {
		for _, f := range flights {
			f.stored = false
		}
		l.unlockLater(flights, owner)
	}
}

// unlockLater frees locks that may have been left in the store, so that a
// short outage does not hold their keys up for a whole lease.
func (l *Lookup[V, K]) unlockLater(flights []*flight[K], owner string) {
	var ops []store.Op
	for _, f := range flights {
		if f.stamp != (stamp{}) {
			ops = append(ops, store.Op{Verb: store.Remove, Key: f.lock, Value: owner})
		}
	}
	if len(ops) == 0 {
		return
	}
	expiry := time.Now().Add(l.cache.opts.LockTTL)
	l.keeper.Go(func(stop <-chan struct{}) {
		for l.keeper.Store.Apply(ops) != nil && time.Now().Before(expiry) {
			select {
			case <-stop:
				return
			case <-time.After(25 * time.Millisecond):
			}
		}
	})
}

// await polls for other instances' loads, until all have landed or a lock is
// free. The pause is a twentieth of the wait so far, so that it adds little to a
// short load and asks little during a long one.
func (l *Lookup[V, K]) await(flights []*flight[K], deadline time.Time) ([]*flight[K], error) {
	for began := time.Now(); len(flights) > 0; {
		select {
		case <-time.After(min(max(time.Since(began)/20, time.Millisecond), 25*time.Millisecond)):
		case <-l.keeper.Life.Done():
			return flights, errClosed
		}
		if time.Now().After(deadline) {
			return flights, ErrOverloaded
		}
		var keys []string
		for _, f := range flights {
			keys = append(keys, f.lock, f.entryKey)
		}
		values := make([]string, len(keys))
		if l.keeper.Store.Read(keys, values) != nil || !l.keeper.Trusted() {
			return flights, nil
		}
		var waiting []*flight[K]
		free := false
		for i, f := range flights {
			var handedOver bool
			if f.entry, f.stored = l.usable(f, values[2*i+1]); !f.stored {
				f.entry, handedOver = l.usable(f, values[2*i])
			}
			if f.stored || handedOver {
				l.land(f)
			} else {
				waiting, free = append(waiting, f), free || values[2*i] == ""
			}
		}
		if flights = waiting; free {
			break
		}
	}
	return flights, nil
}
