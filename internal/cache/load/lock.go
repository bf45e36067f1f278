package load

import (
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// longestPoll is the longest pause between two looks at a lock.
const longestPoll = 25 * time.Millisecond

// locks is the rebuild locks of one attempt at a batch. When a hot key expires,
// every instance misses at once. The one that takes the key's lock loads it, and
// the others poll for its fill, which needs no feed and so works on memcached.
//
// A lock is a key with a TTL that its holder renews, so a load may take any
// time, and a dead holder delays the key by one TTL. A lock that is lost costs a
// second load, never a wrong answer.
//
// A lock on the key alone would hold readers up for nothing:
//
//  1. Instance A takes the lock, and starts a slow load.
//  2. A write invalidates the key.
//  3. A reader on B waits for A's result, which it may not use.
//
// So a lock's name includes the version snapshot.
type locks[K comparable] struct {
	env   *Env
	owner string
}

func newLocks[K comparable](env *Env) locks[K] { return locks[K]{env, keytext.Random()} }

// opsPerTry is the number of ops that try one lock.
const opsPerTry = 3

// try returns the ops that try the lock of each flight that has a snapshot, and read its entry just after.
func (ls locks[K]) try(flights []*Flight[K]) (ops []store.Op) {
	for _, f := range flights {
		if f.lockKey, f.lockedFor, f.locked, f.stored = "", f.snapshot, false, ""; f.snapshot.Cacheable() {
			f.lockKey = f.request.EntryKey + ":lock:" + keytext.Digest(f.snapshot.String())
			ops = append(ops,
				store.Op{Verb: store.Add, Key: f.lockKey, Value: ls.owner, TTL: ls.env.LockTTL},
				store.Op{Verb: store.Get, Key: f.request.EntryKey},
				ls.keepVersion(f))
		}
	}
	return ops
}

// learn notes what those ops have found.
func (ls locks[K]) learn(flights []*Flight[K], ops []store.Op) {
	for _, f := range flights {
		if f.lockKey != "" {
			f.locked, f.stored, ops = ops[0].Current == ls.owner, ops[1].Current, ops[opsPerTry:]
		}
	}
}

// correct frees the locks that were taken for a wrong guess at the snapshot, and tries the right ones.
func (ls locks[K]) correct(flights []*Flight[K]) {
	wrong := slices.DeleteFunc(slices.Clone(flights), func(f *Flight[K]) bool { return f.lockedFor == f.snapshot })
	frees := ls.frees(wrong)
	ops := append(ls.try(wrong), frees...)
	if ls.env.Store.Apply(ops) == nil && ls.env.Trusted() {
		ls.learn(wrong, ops)
	} else {
		ls.giveUp(wrong)
	}
}

// giveUp takes the flights' snapshots away after the store has failed, so they are loaded here and not cached.
func (ls locks[K]) giveUp(flights []*Flight[K]) {
	ls.releaseLater(flights)
	for _, f := range flights {
		f.snapshot, f.verdict, f.lockKey, f.locked, f.stored = invalidate.Snapshot{}, depend.Current, "", false, ""
	}
}

// keepVersion makes a key's version last as long as its lock.
func (ls locks[K]) keepVersion(f *Flight[K]) store.Op {
	return store.Op{Verb: store.Extend, Key: f.request.VersionKey, Value: f.snapshot.Key, TTL: ls.env.LockTTL}
}

// renew keeps the flights' locks until stop is called.
func (ls locks[K]) renew(flights []*Flight[K]) (stop func()) {
	var ops []store.Op
	for _, f := range flights {
		if f.locked {
			ops = append(ops, store.Op{Verb: store.Extend, Key: f.lockKey, Value: ls.owner, TTL: ls.env.LockTTL}, ls.keepVersion(f))
		}
	}
	return store.Renew(ls.env.LockTTL, func() { _ = ls.env.Store.Apply(ops) })
}

// release applies ops and then frees the flights' locks, in one round trip. It reports false if the store has failed.
func (ls locks[K]) release(flights []*Flight[K], ops []store.Op) bool {
	err := ls.env.Store.Apply(append(ops, ls.frees(flights)...))
	if err != nil {
		ls.releaseLater(flights)
	}
	return err == nil
}

func (ls locks[K]) frees(flights []*Flight[K]) (ops []store.Op) {
	for _, f := range flights {
		if f.locked {
			ops = append(ops, ls.free(f))
		}
	}
	return ops
}

func (ls locks[K]) free(f *Flight[K]) store.Op {
	return store.Op{Verb: store.Remove, Key: f.lockKey, Value: ls.owner}
}

// releaseLater frees locks that a failed call may have left in the store, so
// that a short outage does not hold their keys up for a whole TTL.
func (ls locks[K]) releaseLater(flights []*Flight[K]) {
	var ops []store.Op
	for _, f := range flights {
		if f.lockKey != "" {
			ops = append(ops, ls.free(f))
		}
	}
	if len(ops) == 0 {
		return
	}
	expiry := time.Now().Add(ls.env.LockTTL)
	ls.env.Tasks.Go(func() {
		for ls.env.Store.Apply(ops) != nil {
			if time.Now().After(expiry) || !ls.env.Tasks.Sleep(longestPoll) {
				return
			}
		}
	})
}

// lockState is what a waiting flight finds under the keys of its lock and its entry.
type lockState struct{ lock, entry string }

// pollLocks looks at locks that other instances hold. It reports false if the store has failed.
func pollLocks[K comparable](env *Env, flights []*Flight[K]) ([]lockState, bool) {
	var keys []string
	for _, f := range flights {
		keys = append(keys, f.lockKey, f.request.EntryKey)
	}
	values := make([]string, len(keys))
	if env.Store.Read(keys, values) != nil || !env.Trusted() {
		return nil, false
	}
	states := make([]lockState, len(flights))
	for i := range states {
		states[i] = lockState{lock: values[2*i], entry: values[2*i+1]}
	}
	return states, true
}
