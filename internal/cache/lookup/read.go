package lookup

import (
	"context"
	"errors"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/cache/sealed"
)

// maxRead is the most keys that GetMany handles at a time.
const maxRead = 10_000

// Get returns the key's value, or gorm.ErrRecordNotFound if there is none.
func (l *Lookup[V, K]) Get(ctx context.Context, key K) (value V, err error) {
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return value, err
	}
	reads := [1]keyRead[V, K]{{key: key, lifetime: l.lifetimeOf(key)}}
	if err := l.read(ctx, who, reads[:]); err != nil {
		return value, err
	}
	return reads[0].value, reads[0].err
}

// GetMany returns the values of the keys that have one.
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
	if err := l.read(ctx, who, reads); err != nil {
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

// keyRead is one key on its way through the layers.
type keyRead[V any, K comparable] struct {
	key      K
	lifetime *entry.Lifetime
	hot      bool
	kept     *kept[V, K] // what memory has, whether or not that counts
	// probe is set for a scope whose answer a lookup's filter can rule out.
	probe *probe
	// miss is nil until memory has failed to answer.
	miss *miss[K]

	layer Layer // that has answered; "" while none has
	value V
	err   error
	entry *entry.Entry // that holds the answer, unless the filter has given it
	due   bool         // that should be reloaded
	// uncacheable is true if a load that uses the answer may not be cached.
	uncacheable bool
}

func (r *keyRead[V, K]) answered() bool { return r.layer != "" }

func (r *keyRead[V, K]) answer(layer Layer, value V, err error) {
	r.layer, r.value, r.err = layer, value, err
}

func (r *keyRead[V, K]) fail(layer Layer, err error) { r.answer(layer, *new(V), err) }

func allAnswered[V any, K comparable](reads []keyRead[V, K]) bool {
	for i := range reads {
		if !reads[i].answered() {
			return false
		}
	}
	return true
}

// read answers some keys. An error is about the whole call, and not about one key.
func (rd *reader[V, K]) read(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if observer := who.observer; observer != nil {
		who.observer = nil // for the reads that this one makes
		defer rd.reportLayers(observer, reads)
	}
	if who.parent != nil && who.parent.Handler != nil {
		defer rd.tellHandlerOfTenancy(who)
	}
	switch {
	case rd.env.Coordinator.Tasks.Stopped():
		return load.ErrClosed
	case who.passing != "":
		return rd.passThrough(ctx, who, reads)
	}
	defer tellLoaderOfSecrets(who, reads)
	if who.parent != nil {
		return rd.readForLoad(ctx, who, reads)
	}
	return rd.readLayers(ctx, who, reads)
}

// readLayers is the read path. Each step answers the keys that it can, and leaves the rest to the next.
func (rd *reader[V, K]) readLayers(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if rd.env.DryRun {
		return rd.readDry(ctx, who, reads)
	}
	now, trusted := time.Now(), rd.trusted()
	rd.findInMemory(who, reads, now)

	// 1. Under Near, memory and the filter answer by a log that may lag. That is not for a
	// load, whose result would outlast the lag.
	if rd.policy.Near && trusted && who.parent == nil && !who.warming {
		rd.fromNear(who, reads, now)
	}

	// 2. The log is made current, which mostly takes no round trip. Without a view nothing is served or cached.
	var view depend.View
	if trusted && anyWaits(reads) {
		view = rd.env.Coordinator.Tracker.Sync(now)
	}

	// 3. Memory and the filter.
	if view != nil {
		rd.fromMemory(who, view, reads, now)
		rd.fromFilter(who, view, reads)
	}

	// 4. The store and then the database, for misses and for entries that are due.
	if anyWaits(reads) {
		if err := rd.fromLoader(ctx, who, view, reads); err != nil {
			return err
		}
	}
	if rd.asked != nil {
		if err := rd.checkContext(ctx, who, reads); err != nil {
			return err
		}
	}
	if rd.mayBeChecked(now) {
		return rd.checkHits(ctx, who, reads)
	}
	return nil
}

// anyWaits reports whether some key has no answer, or one that is due for a reload.
func anyWaits[V any, K comparable](reads []keyRead[V, K]) bool {
	for i := range reads {
		if !reads[i].answered() || reads[i].due {
			return true
		}
	}
	return false
}

// findInMemory also counts the keys towards the hot ones.
func (rd *reader[V, K]) findInMemory(who caller, reads []keyRead[V, K], now time.Time) {
	for i := range reads {
		r := &reads[i]
		r.hot = rd.hot != nil && !who.warming && rd.hot.Record(tenantKey[K]{who.tenant, r.key}, now)
		rd.findKept(who, r)
	}
}

func (rd *reader[V, K]) findKept(who caller, r *keyRead[V, K]) {
	var entryKey string
	if !rd.names.keys.Flat {
		entryKey = rd.missOf(who, r).entryKey
	}
	r.kept = rd.find(tenantKey[K]{who.tenant, r.key}, entryKey)
}

func (rd *reader[V, K]) fromNear(who caller, reads []keyRead[V, K], now time.Time) {
	view, ms := rd.env.Coordinator.Feed.Lagging(now), now.UnixMilli()
	if view == nil {
		return
	}
	for i := range reads {
		r, k := &reads[i], reads[i].kept
		isFresh := k != nil && ms < k.RefreshAt && !r.lifetime.Due(&k.Entry, r.hot, ms)
		if isFresh && (r.hot || !rd.policy.NearOnlyHot) && r.judge(view, ms).Holds() {
			rd.counts.NearHits.Inc()
			rd.answerFromKept(r)
			r.layer = FromNearCache
		}
	}
	if !rd.policy.Filter.NeverLags {
		rd.fromFilter(who, view, reads)
	}
}

func (r *keyRead[V, K]) judge(view depend.View, now int64) depend.Judgement {
	return r.lifetime.Judge(view, &r.kept.Entry, &r.kept.memo, now)
}

func (rd *reader[V, K]) fromMemory(who caller, view depend.View, reads []keyRead[V, K], now time.Time) {
	if len(reads) > 1 && rd.env.Coordinator.MemcachedAlone() {
		view = view.Batch(keptSets(reads))
	}
	ms := now.UnixMilli()
	for i := range reads {
		r := &reads[i]
		if r.answered() || r.kept == nil {
			continue
		}
		if !r.lifetime.Servable(&r.kept.Entry, ms) {
			rd.missOf(who, r).explain(load.Miss{Reason: load.Expired})
		} else if j := r.judge(view, ms); !j.Holds() {
			rd.missOf(who, r).explain(load.Miss{Reason: load.Invalidated, Judgement: j})
		} else {
			rd.answerFromKept(r)
			rd.countAnswer(who, r, ms)
		}
	}
}

func keptSets[V any, K comparable](reads []keyRead[V, K]) (sets []*depend.Set) {
	for i := range reads {
		if r := &reads[i]; !r.answered() && r.kept != nil {
			sets = append(sets, &r.kept.Set)
		}
	}
	return sets
}

func (rd *reader[V, K]) answerFromKept(r *keyRead[V, K]) {
	if e := &r.kept.Entry; rd.sharesValues() && e.HasValue() {
		r.entry, r.layer, r.value = e, layerOf(e), r.kept.decoded
	} else {
		rd.answerFrom(r, e)
	}
}

func (rd *reader[V, K]) answerFrom(r *keyRead[V, K], e *entry.Entry) {
	r.entry, r.layer = e, layerOf(e)
	r.value, r.err = rd.decode(e)
}

func layerOf(e *entry.Entry) Layer {
	if e.Null {
		return FromNullMarker
	}
	return FromStore
}

// decode makes the caller's own copy.
func (rd *reader[V, K]) decode(e *entry.Entry) (V, error) {
	var value V
	if !e.HasValue() {
		return value, gorm.ErrRecordNotFound
	}
	if rd.values.Decode(e.Value, &value) != nil {
		return *new(V), sealed.ErrCorrupt
	}
	return value, nil
}

// checkContext fails a read that the values in its caller's context would have changed; see tenancy.go.
func (rd *reader[V, K]) checkContext(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	for i := range reads {
		if e := reads[i].entry; e != nil && e.Asked != "" && !rd.asked.knows(e.Asked) {
			if err := rd.learn(ctx, who, reads[i].key, e.Asked); err != nil {
				return err
			}
		}
	}
	if rd.source.Kind == OfPage { // which has no trials; see Pages.Mistake
		return nil
	}
	return rd.checkTenancy(ctx, who, reads[0].key)
}
