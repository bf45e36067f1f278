package cacheaside

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/maypok86/otter/v2"

	"github.com/ginshield/ginshield/internal/coherence"
)

// nearCache holds entries in process. Each is valid while the local versions of
// its tokens are as they were before the entry was read from the store.
type nearCache[V any, K comparable] struct {
	entries *otter.Cache[owned[K], *nearEntry[V]]
	shared  []*atomic.Uint32
}

type nearEntry[V any] struct {
	entry
	decoded V // if V is flat
	version *atomic.Uint32
	seen    uint32
	weight  int
}

func newNearCache[V any, K comparable](keeper *coherence.Keeper, tokens []string, maxBytes int64) *nearCache[V, K] {
	n := &nearCache[V, K]{entries: otter.Must(&otter.Options[owned[K], *nearEntry[V]]{
		MaximumWeight: uint64(maxBytes),
		Weigher: func(_ owned[K], e *nearEntry[V]) uint32 {
			const overhead = 200 // otter's node, and the stamp that the value's string keeps alive
			return uint32(min(e.weight+int(unsafe.Sizeof(*e))+overhead, math.MaxUint32))
		},
	})}
	for _, token := range tokens {
		n.shared = append(n.shared, keeper.Version(token))
	}
	return n
}

// sum changes whenever one of the versions does, since they only grow.
func (n *nearCache[V, K]) sum(own *atomic.Uint32) uint32 {
	sum := own.Load()
	for _, version := range n.shared {
		sum += version.Load()
	}
	return sum
}

// fromNear returns the key's entry if it is valid and not due for a reload.
func (l *Lookup[V, K]) fromNear(key owned[K], hot bool, now int64) *nearEntry[V] {
	e, ok := l.near.entries.GetIfPresent(key)
	if !ok || e.seen != l.near.sum(e.version) || now >= l.policy.dueAt(e.entry, l.refreshFor(key.key), hot) {
		return nil
	}
	l.counts.nearHits.Add(1)
	return e
}

func (l *Lookup[V, K]) nearValue(e *nearEntry[V]) (V, error) {
	if l.values.Flat && !e.null {
		return e.decoded, nil
	}
	return l.decode(e.entry)
}

// prepareNear notes the versions. It must come before the read of the store.
func (l *Lookup[V, K]) prepareNear(r *read[V, K]) {
	if l.near != nil && (r.hot || l.policy.Near == NearAll) {
		version := l.keeper.Version(r.tokenKey[len(l.keeper.Prefix)+1:])
		r.near = &nearEntry[V]{version: version, seen: l.near.sum(version)}
	}
}

func (l *Lookup[V, K]) keepNear(r *read[V, K], e entry) {
	if r.near == nil {
		return
	}
	text, _ := l.encodeKey(r.key)
	r.near.entry, r.near.weight = e, len(e.value)+len(text)+len(r.tenant)
	if l.values.Flat {
		r.near.decoded = r.value
	}
	l.near.entries.Set(r.owned, r.near)
}
