package cacheaside

import (
	"context"
	"errors"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/cache/sealed"
)

// maxRead is the most keys that GetMany handles at a time.
const maxRead = 10_000

// Get returns the key's value, or gorm.ErrRecordNotFound if there is none.
// Cancelling ctx ends the wait, not a load that others may share. A
// *gin.Context is safe to pass.
//
// Get reads committed data. Inside a transaction, read through the transaction.
func (l *Lookup[V, K]) Get(ctx context.Context, key K) (value V, err error) {
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return value, err
	}
	reads := [1]keyRead[V, K]{{key: key, lifetime: l.lifetimeOf(key)}}
	if err := l.reader.read(ctx, who, reads[:]); err != nil {
		return value, err
	}
	return reads[0].value, reads[0].err
}

// GetMany returns the values of the keys that have one. Hits take one round
// trip. The misses of a ByID or ByColumn lookup take one IN query for each
// 1,000, and those of a QueryMany one load for each 100. Others are loaded side by side.
func (l *Lookup[V, K]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return nil, err
	}
	values := make(map[K]V, len(keys))
	for part := range slices.Chunk(keys, maxRead) {
		if err := l.readMany(ctx, who, part, func(key K, value V) { values[key] = value }); err != nil {
			return nil, err
		}
	}
	return values, nil
}

// readMany passes on the keys that have a value, until one has failed.
func (l *Lookup[V, K]) readMany(ctx context.Context, who caller, keys []K, found func(K, V)) error {
	reads := make([]keyRead[V, K], len(keys))
	for i, key := range keys {
		reads[i].key, reads[i].lifetime = key, l.lifetimeOf(key)
	}
	if err := l.reader.read(ctx, who, reads); err != nil {
		return err
	}
	for i := range reads {
		if r := &reads[i]; r.err == nil {
			found(keys[i], r.value)
		} else if !errors.Is(r.err, gorm.ErrRecordNotFound) {
			return r.err
		}
	}
	return nil
}

func (l *Lookup[V, K]) lifetimeOf(key K) *entry.Lifetime {
	if pinned := l.pinned.Load(); pinned != nil && (*pinned)[key] {
		return l.reader.pinnedLifetime
	}
	return l.reader.lifetime
}

// keyRead is one key on its way through the layers.
type keyRead[V any, K comparable] struct {
	key      K
	lifetime *entry.Lifetime

	names     keyNames
	hot       bool
	absent    bool                // the filter does not have the key, though it may be behind
	near      *nearEntry[V, K]    // to be filled with the answer, if it is kept in process
	snapshot  invalidate.Snapshot // as seen in the store
	entryHead string              // of the entry that was seen there
	dueAt     int64               // the RefreshAt of the entry that answered, if it should be reloaded
	judged    bool                // as in stored
	miss      miss                // why the store has not answered

	answered bool
	layer    Layer // that has answered, if not the database
	value    V
	err      error
	entry    entry.Entry // that holds the answer, unless the filter has given it
	// uncacheable is true if a load that uses the answer may not be cached.
	uncacheable bool
}

func (r *keyRead[V, K]) answer(value V, err error) { r.answered, r.value, r.err = true, value, err }

func (r *keyRead[V, K]) fail(err error) { r.answer(*new(V), err) }

// ruleOut answers a key that is known not to exist.
func (r *keyRead[V, K]) ruleOut() {
	r.layer = FromFilter
	r.fail(gorm.ErrRecordNotFound)
}

// read answers some keys. An error is about the whole call, and not about one key.
func (rd *reader[V, K]) read(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if observer := who.observer; observer != nil {
		who.observer = nil // for the reads that this one makes
		defer reportLayers(observer, reads)
	}
	switch {
	case who.passing != "":
		return rd.passThrough(ctx, who, reads)
	case who.parent != nil:
		return rd.readForLoad(ctx, who, reads)
	}
	return rd.readLayers(ctx, who, reads)
}

// readLayers is the read path. Each step answers the keys that it can, and leaves the rest to the next.
func (rd *reader[V, K]) readLayers(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	now := rd.cache.coordinator.Feed.Now()
	if rd.cache.coordinator.Tasks.Stopped() {
		return load.ErrClosed
	}
	if rd.fromCache(who, reads, now); rd.policy.CheckRate > 0 && !who.warming {
		rd.sample(ctx, who, reads)
	}

	// 4. The database, for misses and for entries that are due. Package load
	// takes them through: slot, version snapshot, lock, second check, query, fill.
	if anyNeedsLoad(reads) {
		rd.rationSpellings(ctx, who, reads, now)
		if err := rd.fromDatabase(ctx, who, reads, now); err != nil {
			return err
		}
	}
	if rd.asked == nil {
		return nil
	}
	for i := range reads {
		if asked := reads[i].entry.Asked; asked != "" && !rd.asked.knows(asked) {
			if err := rd.learn(ctx, who, reads[i].key, asked); err != nil {
				return err
			}
		}
	}
	return rd.checkTenancy(ctx, who, reads[0].key)
}

func (r *keyRead[V, K]) needsLoad() bool { return !r.answered || r.dueAt != 0 }

func anyNeedsLoad[V any, K comparable](reads []keyRead[V, K]) bool {
	for i := range reads {
		if reads[i].needsLoad() {
			return true
		}
	}
	return false
}

// fromCache is the steps of the read path that do not reach the database.
func (rd *reader[V, K]) fromCache(who caller, reads []keyRead[V, K], now time.Time) {
	coordinator := rd.cache.coordinator

	// 1. The near cache. It may lag by a second, so it is not for a load, whose
	// result would outlast that, nor for a warm-up, which is to fill the store.
	useNear := rd.near != nil && who.parent == nil && !who.warming && rd.caching() && coordinator.Feed.NearCacheFresh(now)
	if rd.fromNearCache(who, reads, useNear, now) {
		return
	}

	// 2. The filter. It too may lag. With a near cache that is accepted by default, and a key
	// that it lacks is answered here. Otherwise step 3 must confirm it.
	rd.askFilter(who, reads, useNear && !rd.policy.Bloom.NeverLags && coordinator.Invalidator.NoUntrackedCommits())

	// 3. The store, in one round trip: a value, a null marker, or the proof that
	// the filter was right.
	if rd.caching() {
		rd.fromStore(who, reads)
	}
}

// fromNearCache also counts the keys towards the hot ones. It reports whether all are answered.
func (rd *reader[V, K]) fromNearCache(who caller, reads []keyRead[V, K], inUse bool, now time.Time) (all bool) {
	all = true
	for i := range reads {
		r, key := &reads[i], tenantKey[K]{who.tenant, reads[i].key}
		r.hot = rd.hot != nil && !who.warming && rd.hot.Record(key, now)
		var e *nearEntry[V, K]
		if inUse {
			e = rd.near.get(key)
		}
		if e == nil || r.lifetime.Due(e.Entry, r.hot, now.UnixMilli()) || !rd.judge(r, e.Entry, now.UnixMilli()).Holds() {
			all = false
			continue
		}
		rd.counts.nearHits.Inc()
		r.layer = FromNearCache
		if r.entry = e.Entry; rd.values.Flat && !e.Null {
			r.answer(e.decoded, nil)
		} else {
			r.answer(rd.decode(e.Entry))
		}
	}
	return all
}

// askFilter names the keys, and notes those that the filter does not have.
func (rd *reader[V, K]) askFilter(who caller, reads []keyRead[V, K], believe bool) {
	for i := range reads {
		r := &reads[i]
		if r.answered {
			continue
		}
		var possible bool
		if r.names, r.key, possible = rd.names.of(who.tenant, r.key); !possible {
			r.ruleOut()
		} else if r.absent = rd.filter != nil && rd.filter.Absent(r.names.filterKey) && rd.filterServes(who); r.absent && believe {
			rd.counts.filtered.Inc()
			r.ruleOut()
		} else if rd.near != nil && (r.hot || rd.policy.Near == NearAll) {
			r.near = rd.near.reserve(invalidate.KeyVersion(rd.source.scope, r.names.folded))
		}
	}
}

// fromDatabase starts the loads, and waits for those that the caller needs.
func (rd *reader[V, K]) fromDatabase(ctx context.Context, who caller, reads []keyRead[V, K], now time.Time) error {
	var requests []load.Request[K]
	var places []int // of each request among the reads
	for i := range reads {
		r := &reads[i]
		if !r.needsLoad() {
			continue
		}
		if !r.answered && !who.warming {
			rd.counts.countMiss(r.miss)
		}
		places, requests = append(places, i), append(requests, load.Request[K]{
			Key: r.key, EntryKey: r.names.entryKey, VersionKey: r.names.versionKey, Seen: r.snapshot, SeenEntry: r.entryHead, Since: rd.settled(r),
			Lifetime: r.lifetime, Replaces: r.dueAt, Optional: r.answered && !who.warming,
		})
	}
	for i, flight := range rd.loader.Load(rd.forLoad(ctx, who), requests) {
		r, optional := &reads[places[i]], requests[i].Optional
		reloadsItself := rd.policy.Refresh == ByOneCaller && !r.lifetime.Endless && now.UnixMilli() >= r.dueAt
		if flight == nil || optional && !reloadsItself {
			continue
		}
		r.layer = FromDatabase
		if err := flight.Wait(ctx); err != nil {
			return err
		}
		switch {
		case flight.Err == nil:
			r.entry, r.uncacheable = flight.Entry, flight.Uncacheable
			if r.answer(rd.decode(flight.Entry)); flight.Stored {
				rd.cache.history.Note(r.names.entryKey, flight.Entry)
				rd.keepNear(who, r, flight.Entry)
			}
		case optional && (rd.policy.StaleOnError || errors.Is(flight.Err, ErrOverloaded)): // the stale value stands
		default:
			r.fail(flight.Err)
		}
	}
	return nil
}

// judge says whether the writes on the feed leave an entry to be served.
func (rd *reader[V, K]) judge(r *keyRead[V, K], e entry.Entry, now int64) depend.Judgement {
	if rd.tracker == nil || r.lifetime.Young(e, now) {
		return depend.Judgement{}
	}
	return rd.tracker.Judge(e.Dependencies)
}

// settled returns the position from which on a load of a Query has every write that the caller must see.
func (rd *reader[V, K]) settled(r *keyRead[V, K]) depend.Position {
	switch {
	case rd.tracker == nil:
		return 0
	case !r.judged:
		return depend.Never
	}
	return rd.tracker.Settled()
}

// decode makes the caller's own copy.
func (rd *reader[V, K]) decode(e entry.Entry) (V, error) {
	var value V
	if e.Null {
		return value, gorm.ErrRecordNotFound
	}
	if rd.values.Decode(e.Value, &value) != nil {
		return *new(V), sealed.ErrCorrupt
	}
	return value, nil
}

func (rd *reader[V, K]) keepNear(who caller, r *keyRead[V, K], e entry.Entry) {
	if r.near == nil {
		return
	}
	r.near.Entry, r.near.bytes = e, len(e.Value)+len(e.Dependencies)+len(r.names.exact)+len(who.tenant)
	if rd.values.Flat {
		r.near.decoded = r.value
	}
	rd.near.put(tenantKey[K]{who.tenant, r.key}, r.near)
}
