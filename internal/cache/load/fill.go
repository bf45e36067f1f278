package load

import (
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// handOverTTL is how long a refused fill is kept for the instances that wait for it.
const handOverTTL = 250 * time.Millisecond

// filler reads a flight's versions before its load, and again after it. If they
// are the same, the result is stored. If not, it could never be served, and
// might displace a newer entry, so the fill is refused.
type filler[K comparable] struct {
	env    *Env
	shared []string // the keys of the versions that every entry depends on
}

// takeSnapshots reads the flights' versions, and makes those that are missing.
// A key's version lives as long as a lock at first, and as its entry once filled.
func (fl filler[K]) takeSnapshots(flights []*Flight[K], caching bool) {
	ops := make([]store.Op, 0, len(fl.shared)+len(flights))
	for _, key := range fl.shared {
		ops = append(ops, store.Op{Verb: store.Add, Key: key, Value: keytext.Random()})
	}
	for _, f := range flights {
		f.snapshot, f.verdict = invalidate.Snapshot{}, depend.Current
		ops = append(ops, store.Op{Verb: store.Add, Key: f.request.VersionKey, Value: keytext.Random(), TTL: fl.env.LockTTL})
	}
	if !caching {
		return
	}
	shared, own := fl.read(ops)
	for i, op := range own {
		if flights[i].snapshot = shared.With(op.Current); shared.CommitEndsSoon(op.Current) {
			flights[i].verdict = depend.Committing
		}
	}
}

// read applies an op on each shared version and then one on each key's version.
// It returns the shared versions and those further ops, or none if the store fails.
func (fl filler[K]) read(ops []store.Op) (shared invalidate.Shared, own []store.Op) {
	if fl.env.Store.Apply(ops) != nil {
		return shared, nil
	}
	values := make([]string, len(fl.shared))
	for i := range values {
		values[i] = ops[i].Current
	}
	return invalidate.ParseShared(values), ops[len(fl.shared):]
}

// fills returns the ops that store the loaded entries.
//
// A refused fill takes its lock's place for a moment instead. The instances that
// wait on that lock began before the write, so it is right for them, and on a
// key that is written often they would otherwise never get a result.
func (fl filler[K]) fills(flights []*Flight[K]) (ops []store.Op) {
	now := time.Now().UnixMilli()
	ttl := func(f *Flight[K]) time.Duration {
		return time.Duration(max(f.Entry.ExpiresAt-now, 1)) * time.Millisecond
	}
	var loaded []*Flight[K]
	var checks []store.Op
	for _, key := range fl.shared {
		checks = append(checks, store.Op{Verb: store.Get, Key: key})
	}
	for _, f := range flights {
		if f.cacheable {
			loaded = append(loaded, f)
			checks = append(checks, store.Op{Verb: store.Extend, Key: f.request.VersionKey, Value: f.snapshot.Key, TTL: ttl(f) + time.Second})
		} else if fl.dropsStale(f, now) {
			ops = append(ops, store.Op{Verb: store.Remove, Key: f.request.EntryKey})
		}
	}
	if len(loaded) == 0 {
		return ops
	}
	shared, own := fl.read(checks)
	for i, op := range own {
		f := loaded[i]
		fill := store.Op{Verb: store.Set, Key: f.request.EntryKey, Value: f.Entry.Seal(f.request.EntryKey, f.snapshot), TTL: ttl(f)}
		if f.Stored = shared.With(op.Current) == f.snapshot; !f.Stored {
			fill.Key, fill.TTL = f.lockKey, handOverTTL
		}
		ops = append(ops, fill)
	}
	return ops
}

// dropsStale reports whether an entry past its TTL must go, now that its reload stored nothing.
func (fl filler[K]) dropsStale(f *Flight[K], now int64) bool {
	stale := f.request.Replaces != 0 && now >= f.request.Replaces
	kept := f.Err != nil && (f.request.Lifetime.KeepsOnError || fl.env.Tasks.Stopped())
	return f.locked && stale && !kept
}
