package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/hotkeys"
	"github.com/ginshield/ginshield/internal/cache/load"
)

// Lookup reads values of type V by keys of type K, through the cache. The
// callers that miss a key, on any number of instances, share one load, and each
// gets its own copy of the result. Make a Lookup once, with ByID, ByColumn,
// Query, QueryMany or Func. It is safe for concurrent use.
type Lookup[V any, K comparable] struct {
	reader    *reader[V, K]
	partition func(context.Context) string
	pinned    atomic.Pointer[map[K]bool]
}

// Pin makes these keys, and no others, never expire on this instance, as under
// NeverExpire: a flash sale's products, say. Writes invalidate them as ever.
// Pin with no keys ends it.
func (l *Lookup[V, K]) Pin(keys ...K) {
	pinned := make(map[K]bool, len(keys))
	for _, key := range keys {
		pinned[key] = true
	}
	l.pinned.Store(&pinned)
}

// reader holds the layers that a read passes through; get.go takes it through
// them. Lookups that were declared alike share one reader.
type reader[V any, K comparable] struct {
	cache        *Cache
	source       source[V, K]
	policy       Policy
	declaration  *cluster.Declaration
	names        *namer[K]
	values       *codec.Codec[V]
	counts       *counts
	namesChecked *atomic.Bool

	lifetime, pinnedLifetime *entry.Lifetime

	hot       *hotkeys.Tracker[tenantKey[K]] // nil if off, like the next three
	near      *nearCache[V, K]
	filter    *bloom.Filter
	spellings *spellingLimit
	tenants   *boundedmap.Map[uint64, served] // by a hash; nil without a filter and Policy.Partition
	tracker   depend.Tracker                  // nil unless the source has reads
	asked     *askedKeys                      // nil with Policy.Partition
	loader    *load.Loader[K]
}

// newReader checks everything that can be refused, and changes nothing outside
// the reader. It is not usable before start.
func newReader[V any, K comparable](c *Cache, src source[V, K], policy Policy) (*reader[V, K], error) {
	values, err := codec.For[V]()
	if err != nil {
		return nil, err
	}
	keys, err := codec.For[K]()
	if err != nil {
		return nil, fmt.Errorf("key: %w", err)
	}
	switch {
	case c.coordinator.MemcachedAlone() && (policy.Bloom.Keys > 0 || policy.Near != NearOff):
		return nil, errors.New("policy: Bloom and Near need Redis beside memcached, to hear of other instances' writes")
	case c.coordinator.MemcachedAlone() && len(policy.IgnoreColumns) > 0:
		return nil, errors.New("policy: IgnoreColumns needs Redis beside memcached, to hear which columns are written")
	case !keys.Flat && (policy.HotKeys > 0 || policy.Near != NearOff):
		return nil, errors.New("policy: HotKeys and Near need a key without pointers")
	}
	rd := &reader[V, K]{
		cache: c, source: src, policy: policy, values: values, counts: &counts{}, namesChecked: &atomic.Bool{},
		names:          newNamer(c, &src, policy, values.Signature, keys),
		lifetime:       policy.lifetime(policy.Refresh),
		pinnedLifetime: policy.lifetime(NeverExpire),
	}
	return rd, rd.checkNames()
}

// start tells the fleet's writers of the lookup, and sets up its layers.
func (rd *reader[V, K]) start() {
	coordinator, policy := rd.cache.coordinator, rd.policy
	rd.declaration = coordinator.Heartbeat.Declare(rd.items())
	if rd.source.reads != nil {
		rd.tracker = coordinator.Tracker
		coordinator.Feed.AwaitStart()
	}
	if policy.Partition == nil {
		rd.asked = newAskedKeys()
	}
	if policy.HotKeys > 0 {
		rd.hot = hotkeys.New[tenantKey[K]](policy.HotKeys)
	}
	if policy.Near != NearOff {
		rd.near = newNearCache[V, K](&coordinator.Versions, rd.source.sharedVersions(policy), policy.NearBytes)
	}
	if policy.Bloom.Keys > 0 {
		rd.filter = rd.source.column.filter(rd.cache, rd.declaration, policy.Bloom)
		if policy.Partition != nil {
			rd.tenants = boundedmap.New[uint64, served](maxTenants)
		}
		if !rd.source.column.integer() {
			rd.spellings = newSpellingLimit(rd.filter)
		}
	}
	rd.loader = rd.newLoader()
}

func (rd *reader[V, K]) newLoader() *load.Loader[K] {
	env, src := *rd.cache.loads, load.Source[K]{
		Name:           rd.source.name,
		Query:          rd.load,
		MaxBatch:       rd.source.maxBatch,
		Decodes:        func(value string) bool { return rd.values.Decode(value, new(V)) == nil },
		SharedVersions: rd.names.sharedVersions,
		Caching:        rd.caching,
		Tracker:        rd.tracker,
		Counts:         &rd.counts.load,
	}
	switch rd.source.kind {
	case ofScope:
		src.Quota, src.Patient = rd.cache.scopes.quota, rd.cache.patientScopes
	case ofFunc:
		env.Trusted = rd.cache.coordinator.Heartbeat.Trusted
		env.Slots = load.NewSlots(rd.cache.maxLoads) // a slow service must not hold up the database's loads
	}
	return load.New(&env, src)
}

// items tells writers what the lookup needs of them.
func (rd *reader[V, K]) items() (items []cluster.Item) {
	src := &rd.source
	switch {
	case src.kind == ofFunc:
	case src.keyed():
		for _, table := range src.tables {
			items = append(items, cluster.Item{Table: table, Queried: slices.Contains(src.queried, table), Near: rd.policy.Near != NearOff})
		}
	case rd.cache.coordinator.MemcachedAlone(): // an instance cannot hear what the others' queries have read
		items = append(items, cluster.Item{Table: cluster.AnyTable, Queried: true})
	default: // its loads add the rest as they go
		for _, table := range src.tables {
			items = append(items, cluster.ItemFor(depend.Need{Role: depend.ReportWrites, Table: table}))
		}
	}
	if src.keyed() || rd.policy.Bloom.Keys > 0 {
		items = append(items, src.column.items(src.keyed(), rd.policy.Bloom.Keys > 0)...)
	}
	return items
}

func (rd *reader[V, K]) caching() bool {
	return rd.declaration.Ready() && (rd.cache.trusted() || rd.source.kind == ofFunc && rd.cache.coordinator.Heartbeat.Trusted())
}

func (rd *reader[V, K]) ready() bool {
	return rd.declaration.Ready() && (rd.filter == nil || rd.filter.Stats().Built || rd.filter.Stats().Refused)
}
