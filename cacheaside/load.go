package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch"
)

// handOver is how long a refused fill is kept for the instances that wait for it.
const handOver = 250 * time.Millisecond

// load asks the database, sets each flight's entry or error, and reports which
// entries may be cached. It calls timedOut if the loader outlasts its context.
func (l *Lookup[V, K]) load(who caller, flights []*flight[K], timedOut func()) (cacheable []bool) {
	mark := &gormwatch.Load{Owner: l.keeper, Tables: l.source.tables}
	ctx, cancel := context.WithTimeout(who.into(l.keeper.Life), l.cache.opts.LoadTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, timedOut)()

	keys := make([]K, len(flights))
	for i, f := range flights {
		keys[i] = f.key
	}
	l.counts.loads.Add(1)
	results := l.callLoader(mark.Session(ctx, l.cache.db), keys)
	cacheable = make([]bool, len(flights))
	now, failed := time.Now().UnixMilli(), false
	for i, f := range flights {
		if strayed := mark.Err(); strayed != nil {
			results[i].err = strayed
		}
		if f.entry, f.err = l.encode(&results[i]); f.err != nil {
			f.err, failed = fmt.Errorf("cacheaside: load %s: %w", l.source.name, f.err), true
			continue
		}
		f.entry = l.policy.date(f.entry, l.refreshFor(f.key), now)
		if len(f.entry.value) > l.cache.opts.MaxValueBytes {
			l.counts.oversized.Add(1)
		} else {
			cacheable[i] = f.holding && !results[i].unkeyed
		}
	}
	if failed {
		l.counts.loadErrors.Add(1)
	}
	return cacheable
}

func (l *Lookup[V, K]) callLoader(tx *gorm.DB, keys []K) (results []loaded[V]) {
	defer func() {
		if cause := recover(); cause != nil {
			if l.counts.panics.Add(1) == 1 {
				l.keeper.Logger.Error("ginshield: a loader panicked", "lookup", l.source.name, "panic", cause, "stack", string(debug.Stack()))
			}
			results = slices.Repeat([]loaded[V]{{err: fmt.Errorf("the loader panicked: %v", cause)}}, len(keys))
		}
	}()
	return l.source.load(tx, keys)
}

func (l *Lookup[V, K]) encode(result *loaded[V]) (entry, error) {
	if errors.Is(result.err, gorm.ErrRecordNotFound) {
		return entry{null: true}, nil
	}
	if result.err != nil {
		return entry{}, result.err
	}
	encoded, err := l.values.Append(nil, &result.value)
	return entry{value: string(encoded)}, err
}

// fills returns the ops that store the loaded entries. One whose tokens have
// changed is refused: it could not be served, and would displace a newer one.
// It takes its lock's place for a moment instead, for the instances that wait
// under the same stamp. On a key that is written often they would starve.
func (l *Lookup[V, K]) fills(flights []*flight[K], cacheable []bool) (ops []store.Op) {
	now := time.Now().UnixMilli()
	life := func(f *flight[K]) time.Duration {
		return time.Duration(max(f.entry.expiresAt-now, 1)) * time.Millisecond
	}
	var filled []*flight[K]
	var checks []store.Op
	for _, key := range l.shared {
		checks = append(checks, store.Op{Verb: store.Get, Key: key})
	}
	for i, f := range flights {
		if cacheable[i] {
			filled = append(filled, f)
			checks = append(checks, store.Op{Verb: store.Extend, Key: f.tokenKey, Value: f.stamp.key, TTL: life(f) + time.Second})
		} else if l.dropsStale(f, now) {
			ops = append(ops, store.Op{Verb: store.Remove, Key: f.entryKey})
		}
	}
	if len(filled) == 0 || l.keeper.Store.Apply(checks) != nil {
		return ops
	}
	for i, s := range l.stampsIn(checks) {
		f := filled[i]
		fill := store.Op{Verb: store.Set, Key: f.entryKey, Value: f.entry.seal(f.entryKey, f.stamp), TTL: life(f)}
		if f.stored = s == f.stamp; !f.stored {
			fill.Key, fill.TTL = f.lock, handOver
		}
		ops = append(ops, fill)
	}
	return ops
}

// dropsStale reports whether an entry past its TTL must go, now that its reload stored nothing.
func (l *Lookup[V, K]) dropsStale(f *flight[K], now int64) bool {
	keep := f.err != nil && (l.policy.StaleOnError || l.refreshFor(f.key) == NeverExpire || l.keeper.Life.Err() != nil)
	return f.holding && f.replaces != 0 && now >= f.replaces && !keep
}
