package lookup

import (
	"hash/maphash"
	"math"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/maypok86/otter/v2"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/load"
)

const (
	// keptOverhead is about what an entry takes in memory besides its bytes and its struct.
	keptOverhead = 320
	// storedOverhead is about what one takes in the store, or in memory, besides its bytes.
	storedOverhead = 700
	// maxCounted bounds the entries for which room to count reads is made in advance.
	maxCounted = 1 << 17
)

// seed keeps clients from choosing keys with equal hashes.
var seed = maphash.MakeSeed()

// memory is the cache's first tier. It evicts the entries that are read least, so a flood of
// new keys does not push out the useful ones. Nothing here is ever invalidated: each read judges what it finds.
type memory struct {
	entries entriesByHash
}

// entriesByHash is the part of otter's cache that memory uses. It holds only *kept[V, K]. Go compiles a generic
// type again for each type argument, and in each package that can reach it through a field. So with otter's own
// type here, or with V and K in it, a program that imports the cache would compile all of otter many times.
type entriesByHash interface {
	GetIfPresent(hash uint64) (anyKept, bool)
	Set(hash uint64, entry anyKept) (anyKept, bool)
	Invalidate(hash uint64) (anyKept, bool)
}

type anyKept interface{ place() *place }

// place is the part of a kept entry that does not depend on its types.
type place struct {
	weight   uint32
	entryKey string
	// stored is closed when this instance has put the entry in the store. It is nil if another has.
	stored <-chan struct{}
}

// newMemory calls onEviction, unless that is nil, with each entry that it has no room for.
//
//go:noinline // which would compile otter in the caller's package too
func newMemory(maxBytes int64, onEviction func(*place)) *memory {
	opts := &otter.Options[uint64, anyKept]{
		MaximumWeight: uint64(maxBytes),
		Weigher:       func(_ uint64, e anyKept) uint32 { return e.place().weight },
	}
	if onEviction != nil {
		// Otherwise otter counts reads only once it is half full, and a flood pushes out what was popular before.
		opts.InitialCapacity = int(min(maxBytes/storedOverhead, maxCounted))
		opts.OnDeletion = func(e otter.DeletionEvent[uint64, anyKept]) {
			if e.Cause == otter.CauseOverflow {
				onEviction(e.Value.place())
			}
		}
	}
	return &memory{otter.Must(opts)}
}

// kept is an entry in memory. What every hit needs comes first.
type kept[V any, K comparable] struct {
	owner uint64 // see namer.owner
	key   tenantKey[K]
	memo  depend.Memo
	entry.Entry
	decoded V // see sharesValues
	// nextReload keeps an entry that is due from being tried at every read, while another instance
	// reloads it or the database fails. It is in Unix milliseconds.
	nextReload atomic.Int64
	where      place
}

func (k *kept[V, K]) place() *place { return &k.where }

// sharesValues reports whether an entry need be decoded only once: a copy of a flat value is the caller's
// own, and a response is never changed.
func (rd *reader[V, K]) sharesValues() bool { return rd.values.Flat || rd.source.Kind == OfPage }

// hash tells keys with pointers apart by their names in the store.
func (rd *reader[V, K]) hash(key tenantKey[K], entryKey string) uint64 {
	if rd.names.keys.Flat {
		return maphash.Comparable(seed, key) ^ rd.names.owner
	}
	return maphash.String(seed, entryKey)
}

// find returns a key's entry, whether or not that still counts, or nil.
func (rd *reader[V, K]) find(key tenantKey[K], entryKey string) *kept[V, K] {
	found, _ := rd.memory.entries.GetIfPresent(rd.hash(key, entryKey))
	k, _ := found.(*kept[V, K])
	switch {
	case k == nil || k.owner != rd.names.owner:
	case rd.names.keys.Flat && k.key == key, !rd.names.keys.Flat && k.where.entryKey == entryKey:
		return k
	}
	return nil
}

// keptEntry is a load.Source's Kept.
func (rd *reader[V, K]) keptEntry(r load.Request[K]) *entry.Entry {
	if k := rd.find(tenantKey[K]{r.Tenant, r.Key}, r.EntryKey); k != nil {
		return &k.Entry
	}
	return nil
}

// keep is a load.Source's Keep.
func (rd *reader[V, K]) keep(r load.Request[K], e *entry.Entry, stored <-chan struct{}) {
	key := tenantKey[K]{r.Tenant, r.Key}
	if e == nil {
		rd.memory.entries.Invalidate(rd.hash(key, r.EntryKey))
		return
	}
	if old := rd.find(key, r.EntryKey); old != nil && isNewer(&old.Entry, e) {
		return
	}
	k := &kept[V, K]{owner: rd.names.owner, key: key, Entry: *e, where: place{entryKey: r.EntryKey, stored: stored}}
	if rd.sharesValues() && e.HasValue() {
		k.decoded, _ = rd.decode(e) // the loader has made it, or has tried it
	}
	overhead := int(unsafe.Sizeof(*k)) + keptOverhead
	if rd.source.Kind.hasOpenKeys() {
		overhead = max(overhead, storedOverhead)
	}
	k.where.weight = uint32(min(overhead+len(e.Value)+e.Set.Bytes()+len(r.Tenant)+r.KeyBytes, math.MaxUint32))
	rd.memory.entries.Set(rd.hash(key, r.EntryKey), k)
	rd.env.history.Note(r.EntryKey, e)
	for i := 0; stored == nil && i < len(e.Set.Needs); i++ { // so that they outlast the instance which has loaded it
		rd.env.Coordinator.Needs.Want(fleet.MaxNeeds, e.Set.Needs[i].Need)
	}
}

// isNewer reports whether a slow load has been overtaken by one whose entry is still fresh.
func isNewer(e, than *entry.Entry) bool {
	return e.Set.Position > than.Set.Position && e.Set.Time >= than.Set.Time && time.Now().UnixMilli() < e.RefreshAt
}
