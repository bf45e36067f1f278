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

// maxKeysPerRead is the most keys that GetMany handles at a time.
const maxKeysPerRead = 10_000

// Get returns the key's value, or gorm.ErrRecordNotFound if there is none.
func (l *Lookup[V, K]) Get(ctx context.Context, key K) (value V, err error) {
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return value, err
	}
	reads := [1]keyRead[V, K]{{key: key, lifetime: l.lifetimeOf(key)}} // stays on the stack
	if err := l.read(ctx, who, reads[:]); err != nil {
		return value, err
	}
	return reads[0].value, reads[0].err
}

// GetMany returns the values of the keys that have one. If any key fails, the whole call does.
func (l *Lookup[V, K]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return nil, err
	}
	values := make(map[K]V, len(keys))
	for part := range slices.Chunk(keys, maxKeysPerRead) {
		if err := l.readMany(ctx, who, part, func(key K, value V) { values[key] = value }); err != nil {
			return nil, err
		}
	}
	return values, nil
}

// readMany reads some keys, and calls found for each key that has a value. It stops at the first key that has
// failed, and returns that key's error.
func (l *Lookup[V, K]) readMany(ctx context.Context, who caller, keys []K, found func(K, V)) error {
	reads := make([]keyRead[V, K], len(keys))
	for i, key := range keys {
		reads[i].key = key
		reads[i].lifetime = l.lifetimeOf(key)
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

// keyRead is the state of one key during one read. Each step of the read path fills in more of it.
type keyRead[V any, K comparable] struct {
	key      K
	lifetime *entry.Lifetime
	hot      bool        // the key is among the lookup's most requested
	kept     *kept[V, K] // the entry in memory, which may be expired or outdated; nil if there is none
	// probe is set for a scope's query if some lookup's filter can tell that the query finds no row.
	probe *probe
	// miss is made by missOf when it is first needed. A hit on a key without pointers never needs it.
	miss *miss[K]

	// The rest is the answer.
	layer Layer // the layer that has answered; "" while none has
	value V
	err   error
	entry *entry.Entry // the entry that holds the answer; nil if there is none, as when the filter has answered
	due   bool         // the entry should be reloaded, though it has been served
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

// read answers some keys, by the way that suits the caller: past the cache, on behalf of another load, or, as a
// rule, through readLayers. An error is about the whole call. Each key's own error is in its keyRead.
func (rd *reader[V, K]) read(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if observer := who.observer; observer != nil {
		who.observer = nil // the reads that this read makes in turn are not reported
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

// readLayers is the read path. It finds the keys' entries in memory, and then takes the steps below. Each step
// answers the keys that it can, and leaves the rest to the next. An ordinary hit is answered in step 3.
func (rd *reader[V, K]) readLayers(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if rd.env.DryRun {
		return rd.readDry(ctx, who, reads)
	}
	now := time.Now()
	trusted := rd.trusted()
	rd.findInMemory(who, reads, now)

	// 1. Under Policy.Near, memory and the filter answer by a log that may lag behind other instances' writes. A
	// read for another load skips this, since that load's entry would outlast the lag. So does Warm.
	if rd.policy.Near && trusted && who.parent == nil && !who.warming {
		rd.fromNear(who, reads, now)
	}

	// 2. Get a view: a log that knows of every write that has returned. Within the read lease this takes no round
	// trip. Without a view nothing is served from the cache, and nothing is cached.
	var view depend.View
	if trusted && anyNeedsLoad(reads) {
		view = rd.env.Coordinator.Tracker.Sync(now)
	}

	// 3. Serve the entries in memory that hold by that view, and answer the keys that the filter rules out.
	if view != nil {
		rd.fromMemory(who, view, reads, now)
		rd.fromFilter(who, view, reads)
	}

	// 4. Ask the store and then the database for the misses, and reload the entries that are due; see miss.go.
	if anyNeedsLoad(reads) {
		if err := rd.fromLoader(ctx, who, view, reads); err != nil {
			return err
		}
	}

	// 5. Fail the read if it needs a Policy.Partition and has none, and compare some hits with the database.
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

// anyNeedsLoad reports whether some key has no answer yet, or has an answer that is due for a reload.
func anyNeedsLoad[V any, K comparable](reads []keyRead[V, K]) bool {
	for i := range reads {
		if !reads[i].answered() || reads[i].due {
			return true
		}
	}
	return false
}

// findInMemory looks up each key's entry in memory, without judging it. It also counts the request in the tracker
// of hot keys.
func (rd *reader[V, K]) findInMemory(who caller, reads []keyRead[V, K], now time.Time) {
	for i := range reads {
		r := &reads[i]
		if rd.hot != nil && !who.warming {
			r.hot = rd.hot.Record(tenantKey[K]{who.tenant, r.key}, now)
		}
		rd.findKept(who, r)
	}
}

// findKept sets r.kept. A key with pointers cannot be compared with ==, so it is found by its key in the store.
func (rd *reader[V, K]) findKept(who caller, r *keyRead[V, K]) {
	var entryKey string
	if !rd.names.keys.Flat {
		entryKey = rd.missOf(who, r).entryKey
	}
	r.kept = rd.find(tenantKey[K]{who.tenant, r.key}, entryKey)
}

// fromNear answers keys from memory and the filter without the read lease, by a log that may lag by up to
// feed.NearLag. It serves only fresh entries that are not due, and leaves the others to the later steps.
func (rd *reader[V, K]) fromNear(who caller, reads []keyRead[V, K], now time.Time) {
	view := rd.env.Coordinator.Feed.Lagging(now)
	if view == nil {
		return
	}
	ms := now.UnixMilli()
	for i := range reads {
		r, k := &reads[i], reads[i].kept
		isFresh := k != nil && ms < k.RefreshAt && !r.lifetime.Due(&k.Entry, r.hot, ms)
		mayLag := r.hot || !rd.policy.NearOnlyHot
		if isFresh && mayLag && r.judge(view, ms).Holds() {
			rd.counts.NearHits.Inc()
			rd.answerFromKept(r)
			r.layer = FromNearCache
		}
	}
	if !rd.policy.Filter.NeverLags {
		rd.fromFilter(who, view, reads)
	}
}

// judge says whether a write that the view knows of has outdated the key's entry in memory.
func (r *keyRead[V, K]) judge(view depend.View, now int64) depend.Judgement {
	return r.lifetime.Judge(view, &r.kept.Entry, &r.kept.memo, now)
}

// fromMemory answers each key whose entry in memory is young enough and has not been outdated by a write. For an
// entry that fails, it notes the reason for the statistics.
func (rd *reader[V, K]) fromMemory(who caller, view depend.View, reads []keyRead[V, K], now time.Time) {
	if len(reads) > 1 && rd.env.Coordinator.MemcachedAlone() {
		view = view.Batch(keptSets(reads)) // one round trip for all the judgements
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

// keptSets returns the dependencies of the entries in memory that are still to be judged.
func keptSets[V any, K comparable](reads []keyRead[V, K]) (sets []*depend.Set) {
	for i := range reads {
		if r := &reads[i]; !r.answered() && r.kept != nil {
			sets = append(sets, &r.kept.Set)
		}
	}
	return sets
}

// answerFromKept answers a key from its entry in memory. It skips the decoding if callers can share one decoded
// value.
func (rd *reader[V, K]) answerFromKept(r *keyRead[V, K]) {
	if e := &r.kept.Entry; rd.sharesValues() && e.HasValue() {
		r.entry, r.layer = e, layerOf(e)
		r.value = r.kept.decoded
	} else {
		rd.answerFrom(r, e)
	}
}

// answerFrom answers a key with a newly decoded copy of an entry's value.
func (rd *reader[V, K]) answerFrom(r *keyRead[V, K], e *entry.Entry) {
	r.entry, r.layer = e, layerOf(e)
	r.value, r.err = rd.decode(e)
}

// layerOf returns the layer that a hit on an entry is reported as. FromStore stands for memory too.
func layerOf(e *entry.Entry) Layer {
	if e.Null {
		return FromNullMarker
	}
	return FromStore
}

// decode returns a copy of an entry's value that the caller may change, or gorm.ErrRecordNotFound for a null marker
// without a value.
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

// checkContext fails a read if a value in its caller's context would have changed the answer; see tenancy.go. If an
// entry names context keys that this instance does not know, it learns those first.
func (rd *reader[V, K]) checkContext(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	for i := range reads {
		if e := reads[i].entry; e != nil && e.Asked != "" && !rd.asked.knows(e.Asked) {
			if err := rd.learn(ctx, who, reads[i].key, e.Asked); err != nil {
				return err
			}
		}
	}
	if rd.source.Kind == OfPage { // pages have no trials, and are checked by Pages.TenancyError
		return nil
	}
	return rd.checkTenancy(ctx, who, reads[0].key)
}
