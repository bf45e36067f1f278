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
	// storedOverhead is about what an entry takes in the store, or in memory, besides its bytes. It is the least
	// overhead counted for a scope or a page, whose memory also bounds its entries in the store.
	storedOverhead = 700
	// maxCounted bounds the entries for which otter makes room in advance to count their reads.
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

// anyKept is a *kept[V, K] of any types.
type anyKept interface{ metadata() *keptMeta }

// keptMeta is the part of a kept entry that eviction needs, and that does not depend on the entry's types.
type keptMeta struct {
	weight   uint32 // about the bytes that the entry takes
	entryKey string
	// stored is closed once this instance has sent the entry to the store. It is nil if this instance has not
	// held the key's lock, as when the entry has come from the store.
	stored <-chan struct{}
}

// newMemory returns a memory of at most maxBytes. It calls onEviction, unless that is nil, with each entry that it
// has no room for.
//
//go:noinline // inlining would compile otter in the caller's package too
func newMemory(maxBytes int64, onEviction func(*keptMeta)) *memory {
	opts := &otter.Options[uint64, anyKept]{
		MaximumWeight: uint64(maxBytes),
		Weigher:       func(_ uint64, e anyKept) uint32 { return e.metadata().weight },
	}
	if onEviction != nil {
		// Otherwise otter counts reads only once it is half full, and a flood pushes out what was popular before.
		opts.InitialCapacity = int(min(maxBytes/storedOverhead, maxCounted))
		opts.OnDeletion = func(e otter.DeletionEvent[uint64, anyKept]) {
			if e.Cause == otter.CauseOverflow {
				onEviction(e.Value.metadata())
			}
		}
	}
	return &memory{otter.Must(opts)}
}

// kept is an entry in memory. The fields that every hit needs come first.
type kept[V any, K comparable] struct {
	owner uint64 // see namer.owner
	key   tenantKey[K]
	memo  depend.Memo
	entry.Entry
	decoded V // set only if the reader sharesValues
	// nextReload is the earliest time, in Unix milliseconds, at which a caller may start a reload. Without it,
	// every read of an entry that is due would start one, while another instance reloads the entry or the database
	// fails.
	nextReload atomic.Int64
	meta       keptMeta
}

func (k *kept[V, K]) metadata() *keptMeta { return &k.meta }

// sharesValues reports whether an entry need be decoded only once: a copy of a flat value is the caller's
// own, and a response is never changed.
func (rd *reader[V, K]) sharesValues() bool { return rd.values.Flat || rd.source.Kind == OfPage }

// hash returns the hash under which memory holds a key's entry. A key with pointers is hashed by its entryKey,
// since equal keys may be at different addresses. For any other key, entryKey is not used.
func (rd *reader[V, K]) hash(key tenantKey[K], entryKey string) uint64 {
	if rd.names.keys.Flat {
		return maphash.Comparable(seed, key) ^ rd.names.owner
	}
	return maphash.String(seed, entryKey)
}

// find returns a key's entry in memory, or nil. The entry may be expired or outdated. Memory goes by hashes alone,
// so find makes sure that the entry belongs to this lookup and this key.
func (rd *reader[V, K]) find(key tenantKey[K], entryKey string) *kept[V, K] {
	found, _ := rd.memory.entries.GetIfPresent(rd.hash(key, entryKey))
	k, _ := found.(*kept[V, K])
	if k == nil || k.owner != rd.names.owner {
		return nil
	}
	if flat := rd.names.keys.Flat; flat && k.key == key || !flat && k.meta.entryKey == entryKey {
		return k
	}
	return nil
}

// keptEntry returns the entry that memory has for a request's key, or nil. It is the reader's load.Source.Kept.
func (rd *reader[V, K]) keptEntry(r load.Request[K]) *entry.Entry {
	if k := rd.find(tenantKey[K]{r.Tenant, r.Key}, r.EntryKey); k != nil {
		return &k.Entry
	}
	return nil
}

// keep puts an entry in memory, unless a newer one is there. If e is nil, it removes the key's entry. It is the
// reader's load.Source.Keep.
func (rd *reader[V, K]) keep(r load.Request[K], e *entry.Entry, stored <-chan struct{}) {
	key := tenantKey[K]{r.Tenant, r.Key}
	if e == nil {
		rd.memory.entries.Invalidate(rd.hash(key, r.EntryKey))
		return
	}
	if old := rd.find(key, r.EntryKey); old != nil && isNewer(&old.Entry, e) {
		return
	}
	k := &kept[V, K]{owner: rd.names.owner, key: key, Entry: *e, meta: keptMeta{entryKey: r.EntryKey, stored: stored}}
	if rd.sharesValues() && e.HasValue() {
		k.decoded, _ = rd.decode(e) // the value was encoded here, or package load has seen that it decodes
	}
	overhead := int(unsafe.Sizeof(*k)) + keptOverhead
	if rd.source.Kind.hasOpenKeys() {
		overhead = max(overhead, storedOverhead)
	}
	k.meta.weight = uint32(min(overhead+len(e.Value)+e.Set.Bytes()+len(r.Tenant)+r.KeyBytes, math.MaxUint32))
	rd.memory.entries.Set(rd.hash(key, r.EntryKey), k)
	rd.env.history.Note(r.EntryKey, e)
	if stored == nil {
		// Another instance may have loaded the entry. Declaring its needs here too lets them outlast that instance.
		for i := range e.Set.Needs {
			rd.env.Coordinator.Needs.Want(fleet.MaxNeeds, e.Set.Needs[i].Need)
		}
	}
}

// isNewer reports whether e is from a later load than the other entry, and is still fresh. A slow load that has
// been overtaken must not replace such an entry.
func isNewer(e, than *entry.Entry) bool {
	return e.Set.Position > than.Set.Position && e.Set.Time >= than.Set.Time && time.Now().UnixMilli() < e.RefreshAt
}
