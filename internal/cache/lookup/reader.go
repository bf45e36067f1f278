package lookup

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/cache/lookup/hotkeys"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// Policy is cacheaside.Policy with its defaults filled in, in the form that the read path uses.
type Policy struct {
	// PinnedLifetime applies to the keys that were given to Pin, and Lifetime to all others.
	Lifetime, PinnedLifetime entry.Lifetime
	// OneCallerReloads makes the caller who finds an entry stale wait for its reload.
	OneCallerReloads bool
	Filter           FilterPolicy
	HotKeys          int
	// Near lets reads do without the read lease. With NearOnlyHot, that applies only to the reads of hot keys.
	Near, NearOnlyHot bool
	NearBytes         int64
	Partition         func(context.Context) string // may be nil
	Ignored           readset.Columns              // the columns whose updates do not invalidate
	SecretKeys        bool
	// CheckRate is 0 for the default pace, and negative for no checks.
	CheckRate float64

	// Identity is the part of the policy that decides what an entry holds, and goes into the entries' keys.
	// Fingerprint is equal for policies that can share a reader.
	Identity, Fingerprint string
	CheckNames            NamesCheck
}

// NamesCheck returns an error if a policy names a table or a column that the database does not have. It reports
// false if it cannot tell yet.
type NamesCheck func() (checked bool, err error)

// untilPassed returns a function that runs the check at each call, until the names have been found right.
func (check NamesCheck) untilPassed() func() error {
	var passed atomic.Bool
	return func() error {
		if passed.Load() {
			return nil
		}
		checked, err := check()
		passed.Store(checked && err == nil)
		return err
	}
}

// FilterPolicy is cacheaside.Bloom, with the names of bloom.Config. If Keys is 0 there is no filter.
type FilterPolicy struct {
	Keys      int
	Rate      float64
	Every     time.Duration
	NeverLags bool
}

// Lookup is what one declaration returns: a reader, which equal declarations share, with this declaration's own
// Partition function and pinned keys. It is safe for concurrent use.
type Lookup[V any, K comparable] struct {
	*reader[V, K]
	partition func(context.Context) string
	pinned    atomic.Pointer[map[K]bool]
}

// Pin gives these keys, and no others, the PinnedLifetime.
func (l *Lookup[V, K]) Pin(keys []K) {
	pinned := make(map[K]bool, len(keys))
	for _, key := range keys {
		pinned[key] = true
	}
	l.pinned.Store(&pinned)
}

func (l *Lookup[V, K]) lifetimeOf(key K) *entry.Lifetime {
	if pinned := l.pinned.Load(); pinned != nil && (*pinned)[key] {
		return &l.policy.PinnedLifetime
	}
	return &l.policy.Lifetime
}

// reader holds the layers that a read passes through. Lookups that were declared alike share one.
type reader[V any, K comparable] struct {
	env        *Env
	source     Source[V, K]
	policy     Policy
	needs      []depend.Need // what writers must publish, as far as that is known before any load
	names      *namer[K]
	values     *codec.Codec[V]
	counts     *Counts
	profile    profile      // a scope uses one profile for each shape of query instead
	checkNames func() error // called at the declaration, and at each load

	memory *memory
	loader *load.Loader[K]

	hot       *hotkeys.Tracker[tenantKey[K]] // nil without Policy.HotKeys
	filter    *filter                        // nil without Policy.Filter
	spellings *spellingLimit                 // nil without a filter of text keys
	// tenants remembers, by a hash of the tenant, whether the filter serves it; see filterServes. It is nil unless
	// the lookup has both a filter and a Partition.
	tenants *boundedmap.Map[uint64, served]
	// asked catches a missing Partition. It is nil for a lookup that has a Partition, unless that is a page.
	asked *askedKeys
}

// newReader makes every check that can refuse a declaration, and changes nothing outside the reader. The reader is
// not usable before start.
func newReader[V any, K comparable](env *Env, src Source[V, K], policy Policy) (*reader[V, K], error) {
	values, err := codec.For[V]()
	if err != nil {
		return nil, err
	}
	keys, err := codec.For[K]()
	if err != nil {
		return nil, fmt.Errorf("key: %w", err)
	}
	switch {
	case env.Coordinator.MemcachedAlone() && (policy.Filter.Keys > 0 || policy.Near):
		return nil, errors.New("policy: Bloom and Near need Redis beside memcached, to hear of other instances' writes")
	case env.Coordinator.MemcachedAlone() && len(policy.Ignored) > 0:
		return nil, errors.New("policy: IgnoreColumns needs Redis beside memcached, to hear which columns are written")
	case !keys.Flat && (policy.HotKeys > 0 || policy.Near):
		return nil, errors.New("policy: HotKeys and Near need a key without pointers")
	}
	rd := &reader[V, K]{
		env: env, source: src, policy: policy, values: values, counts: &Counts{}, memory: env.memory,
		names:      newNamer(env, &src, policy, values.Signature, keys),
		checkNames: policy.CheckNames.untilPassed(),
	}
	return rd, rd.checkNames()
}

// start tells the fleet's writers what the lookup needs of them, and sets up the reader's layers.
func (rd *reader[V, K]) start() {
	policy := rd.policy
	rd.needs = rd.source.needs(rd.env.Coordinator.MemcachedAlone())
	if policy.Filter.Keys > 0 {
		rd.needs = append(rd.needs, rd.source.Column.need(depend.AnnounceKeys))
	}
	rd.env.Coordinator.Declare(rd.needs)
	if policy.Partition == nil || rd.source.Kind == OfPage {
		rd.asked = newAskedKeys()
	}
	if policy.HotKeys > 0 {
		rd.hot = hotkeys.New[tenantKey[K]](policy.HotKeys)
	}
	if rd.source.Kind.hasOpenKeys() {
		rd.memory = rd.env.scopes.memory()
	} else if policy.Near && !rd.env.Coordinator.InProcess() {
		rd.memory = newMemory(policy.NearBytes, nil)
	}
	if policy.Filter.Keys > 0 {
		rd.startFilter()
	}
	if rd.source.Kind.hasOpenKeys() || len(rd.env.readers.all()) > 0 {
		rd.env.Loads.Slots.Share() // loads of more than one table may come
	}
	rd.loader = rd.newLoader()
}

func (rd *reader[V, K]) newLoader() *load.Loader[K] {
	env := rd.env.Loads
	if rd.source.Kind == OfFunc {
		env.Slots = load.NewSlots(rd.env.MaxLoads) // a slow service must not hold up the database's loads
	}
	return load.New(&env, load.Source[K]{
		Name:            rd.source.Name,
		Query:           rd.load,
		MaxBatch:        rd.source.MaxBatch,
		Decodes:         func(value string) bool { return rd.values.Decode(value, new(V)) == nil },
		Keep:            rd.keep,
		Kept:            rd.keptEntry,
		Counts:          &rd.counts.Load,
		OutlastsTimeout: rd.source.Kind.hasOpenKeys() && rd.env.ScopesOutlastTimeout,
	})
}

// trusted reports whether the lookup's entries may be served. A Func's do not depend on the database's schema.
func (rd *reader[V, K]) trusted() bool {
	if rd.source.Kind == OfFunc {
		return rd.env.Coordinator.Trusted()
	}
	return rd.env.Trusted()
}

// Ready implements Reader.
func (rd *reader[V, K]) Ready() bool {
	if !rd.env.Coordinator.Needs.Met(rd.needs) {
		return false
	}
	return rd.filter == nil || rd.filter.Stats().Built || rd.filter.Stats().Refused
}
