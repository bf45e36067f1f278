package load

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// handOverTTL is how long a void result is kept for the instances that wait for it.
const handOverTTL = 250 * time.Millisecond

// filler reads a flight's versions before its load, and again as it stores the result.
// If they have changed the result is void, and no reader will accept it.
type filler[K comparable] struct {
	env    *Env
	shared []string                          // the keys of the versions that every entry depends on
	last   atomic.Pointer[invalidate.Shared] // what they held when last read
}

// guessSnapshots returns the ops that read the flights' versions, and make those that are
// missing. It gives each flight the snapshot that they will probably find, if it can tell.
// A key's version lives as long as a lock at first, and as its entry once filled.
func (fl *filler[K]) guessSnapshots(flights []*Flight[K]) (ops []store.Op) {
	for _, key := range fl.shared {
		ops = append(ops, store.Op{Verb: store.Add, Key: key, Value: keytext.Random()})
	}
	last := fl.last.Load()
	for _, f := range flights {
		fresh := keytext.Random()
		ops = append(ops, store.Op{Verb: store.Add, Key: f.request.VersionKey, Value: fresh, TTL: fl.env.LockTTL})
		likely := cmp.Or(f.snapshot.Key, f.request.Seen.Key, fresh)
		if f.snapshot = (invalidate.Snapshot{}); last != nil && f.verdict != depend.Committing {
			f.snapshot = last.With(likely)
		}
	}
	return ops
}

// takeSnapshots replaces the guesses with what those ops have found.
func (fl *filler[K]) takeSnapshots(flights []*Flight[K], ops []store.Op) {
	shared, own := fl.parse(ops)
	for i, f := range flights {
		if f.snapshot, f.verdict = shared.With(own[i].Current), depend.Current; shared.CommitEndsSoon(own[i].Current) {
			f.verdict = depend.Committing
		}
	}
}

// parse reads the ops on the shared versions, which come first, and returns the rest.
func (fl *filler[K]) parse(ops []store.Op) (shared invalidate.Shared, rest []store.Op) {
	values := make([]string, len(fl.shared))
	for i := range values {
		values[i] = ops[i].Current
	}
	shared = invalidate.ParseShared(values)
	fl.last.Store(&shared)
	return shared, ops[len(values):]
}

// fill stores the loaded entries and reads their versions again, in one round trip. It
// returns the ops that are still needed, which are none unless a write has come between.
//
// It learns only afterwards that a result is void, and that must not displace a newer
// entry. So it stores a result only over what the reader saw, which is older than the snapshot.
func (fl *filler[K]) fill(flights []*Flight[K]) (rest []store.Op) {
	now := time.Now().UnixMilli()
	var loaded []*Flight[K]
	var ops []store.Op
	for _, key := range fl.shared {
		ops = append(ops, store.Op{Verb: store.Get, Key: key})
	}
	for _, f := range flights {
		if key, ttl := f.request.EntryKey, time.Duration(max(f.Entry.ExpiresAt-now, 1))*time.Millisecond; f.cacheable {
			loaded = append(loaded, f)
			ops = append(ops,
				store.Op{Verb: store.Extend, Key: f.request.VersionKey, Value: f.snapshot.Key, TTL: ttl + time.Second},
				store.Op{Verb: store.Swap, Key: key, Old: f.request.SeenEntry, Value: f.Entry.Seal(key, f.snapshot), TTL: ttl})
		} else if fl.dropsStale(f, now) {
			rest = append(rest, store.Op{Verb: store.Remove, Key: key})
		}
	}
	if len(loaded) == 0 || fl.env.Store.Apply(ops) != nil {
		return rest
	}
	shared, own := fl.parse(ops)
	for i, f := range loaded {
		version, swap := own[2*i], own[2*i+1]
		f.Stored = shared.With(version.Current) == f.snapshot
		rest = append(rest, afterSwap(swap, f.Stored, f.lockKey)...)
	}
	return rest
}

// afterSwap corrects a fill that has met a write.
//
// A void result takes its lock's place for a moment. The instances that wait on that lock
// began before the write, so it is right for them, and on a key that is written often
// they would otherwise never get a result.
func afterSwap(swap store.Op, valid bool, lockKey string) []store.Op {
	switch {
	case !valid:
		return []store.Op{
			{Verb: store.Remove, Key: swap.Key, Value: swap.Value},
			{Verb: store.Set, Key: lockKey, Value: swap.Value, TTL: handOverTTL},
		}
	case swap.Current != store.Head(swap.Value): // another has come since, which is void or older
		return []store.Op{{Verb: store.Set, Key: swap.Key, Value: swap.Value, TTL: swap.TTL}}
	}
	return nil
}

// dropsStale reports whether an entry past its TTL must go, now that its reload stored nothing.
func (fl *filler[K]) dropsStale(f *Flight[K], now int64) bool {
	stale := f.request.Replaces != 0 && now >= f.request.Replaces
	kept := f.Err != nil && (f.request.Lifetime.KeepsOnError || fl.env.Tasks.Stopped())
	return f.locked && stale && !kept
}
