package cacheaside

import (
	"hash/maphash"
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/maypok86/otter/v2"

	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/weighted"
)

// nearCache holds entries in process, so that a hit needs no round trip. It
// hears of other instances' writes from the feed, and so may lag behind them.
//
// An event could arrive while an entry is on its way here:
//
//  1. A reader fetches an entry from the store.
//  2. A write's event arrives, and finds nothing here to drop.
//  3. The reader puts the old entry here.
//
// So events drop nothing, but advance the local counters of their version keys.
// A reader notes those before step 1, and its entry holds while they are unchanged.
type nearCache[V any, K comparable] struct {
	// entries is by the hash of the key, and holds only *nearEntry[V, K]. With those types
	// in its own, all of otter would be compiled again for each lookup of a program.
	entries  weighted.Cache[uint64, weighed]
	seed     maphash.Seed
	versions *invalidate.LocalVersions
	shared   []*atomic.Uint32
}

type weighed interface{ weight() uint32 }

//go:noinline // which would compile otter in the caller's package too
func newNearEntries(maxBytes int64) weighted.Cache[uint64, weighed] {
	return otter.Must(&otter.Options[uint64, weighed]{
		MaximumWeight: uint64(maxBytes),
		Weigher:       func(_ uint64, e weighed) uint32 { return e.weight() },
	})
}

// nearEntry has what every hit checks at its start, which is one line of the processor's cache.
type nearEntry[V any, K comparable] struct {
	key     tenantKey[K]
	version *atomic.Uint32 // its key's counter
	seen    uint32         // the sum of that and the shared ones
	entry.Entry
	decoded V // if V is flat, so that a copy of it is the caller's own
	bytes   int
}

func (e *nearEntry[V, K]) weight() uint32 {
	const overhead = 200 // otter's node, and the snapshot that the value's string keeps alive
	return uint32(min(e.bytes+int(unsafe.Sizeof(*e))+overhead, math.MaxUint32))
}

func newNearCache[V any, K comparable](versions *invalidate.LocalVersions, shared []string, maxBytes int64) *nearCache[V, K] {
	n := &nearCache[V, K]{versions: versions, entries: newNearEntries(maxBytes), seed: maphash.MakeSeed()}
	for _, name := range shared {
		n.shared = append(n.shared, versions.Of(name))
	}
	return n
}

// sum changes whenever one of the counters does, since they only grow.
func (n *nearCache[V, K]) sum(own *atomic.Uint32) uint32 {
	sum := own.Load()
	for _, version := range n.shared {
		sum += version.Load()
	}
	return sum
}

// get returns the key's entry, or nil if there is no valid one.
func (n *nearCache[V, K]) get(key tenantKey[K]) *nearEntry[V, K] {
	found, _ := n.entries.GetIfPresent(maphash.Comparable(n.seed, key))
	if e, ok := found.(*nearEntry[V, K]); ok && e.key == key && e.seen == n.sum(e.version) {
		return e
	}
	return nil
}

// reserve notes the counters in an empty entry. It must come before the read of the store.
func (n *nearCache[V, K]) reserve(versionName string) *nearEntry[V, K] {
	version := n.versions.Of(versionName)
	return &nearEntry[V, K]{version: version, seen: n.sum(version)}
}

func (n *nearCache[V, K]) put(key tenantKey[K], e *nearEntry[V, K]) {
	e.key = key
	n.entries.Set(maphash.Comparable(n.seed, key), e)
}
