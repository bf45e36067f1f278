package load

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/weighted"
)

// entryOverhead is about what an entry costs besides its bytes: two keys in the store, and its place in a Quota.
const entryOverhead = 700

// Quota bounds the bytes that one instance's loads of some lookups keep in the store.
//
// Refusing fills past a limit would let a flood of new keys shut the useful ones
// out. So the Quota lists the entries that the instance has stored in a cache of its
// own, which evicts those that are read least, and removes each evicted one from the
// store. An entry whose removal fails expires as usual. It is safe for concurrent use.
type Quota struct {
	stored  weighted.Cache[string, charge] // by the entry's key
	Removed atomic.Int64
}

type charge struct {
	versionKey, version string
	bytes               int
	expiresAt           int64
}

// NewQuota returns one that has nothing listed.
func NewQuota(env *Env, maxBytes int64) *Quota {
	q := &Quota{}
	q.stored = otter.Must(&otter.Options[string, charge]{
		MaximumWeight: uint64(maxBytes),
		Weigher:       func(_ string, c charge) uint32 { return uint32(min(c.bytes, math.MaxUint32)) },
		ExpiryCalculator: otter.ExpiryWritingFunc(func(e otter.Entry[string, charge]) time.Duration {
			return max(time.Until(time.UnixMilli(e.Value.expiresAt)), time.Millisecond)
		}),
		OnDeletion: func(e otter.DeletionEvent[string, charge]) {
			if e.Cause != otter.CauseOverflow {
				return
			}
			env.Tasks.Go(func() {
				_ = env.Store.Apply([]store.Op{{Verb: store.Remove, Key: e.Key}, {Verb: store.Remove, Key: e.Value.versionKey, Value: e.Value.version}})
				q.Removed.Add(1)
			})
		},
	})
	return q
}

func (q *Quota) add(key, versionKey string, s invalidate.Snapshot, e entry.Entry) {
	q.stored.Set(key, charge{versionKey, s.Key, len(e.Value) + len(e.Dependencies) + entryOverhead, e.ExpiresAt})
}

// Touch notes that an entry has been read.
func (q *Quota) Touch(key string) { q.stored.GetIfPresent(key) }

// Close stops its goroutine.
func (q *Quota) Close() { q.stored.StopAllGoroutines() }
