package cacheaside

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"
	"gorm.io/gorm"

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
	who, err := l.callerOf(ctx)
	if err != nil {
		return value, err
	}
	own, now := owned[K]{who.tenant, key}, time.Now()
	hot := l.hot != nil && l.hot.Record(own, now)
	if l.nearInUse(who, now) {
		if e := l.fromNear(own, hot, now.UnixMilli()); e != nil {
			return l.nearValue(e)
		}
	}
	reads := []read[V, K]{{target: target[K]{owned: own}, hot: hot}}
	if err := l.resolve(ctx, who, reads, now); err != nil {
		return value, err
	}
	return reads[0].value, reads[0].err
}

// GetMany returns the values of the keys that have one. Hits take one round
// trip. The misses of a ByID or ByColumn lookup take one IN query for each
// 1,000; those of a Query are loaded side by side.
func (l *Lookup[V, K]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	who, err := l.callerOf(ctx)
	if err != nil {
		return nil, err
	}
	values := make(map[K]V, len(keys))
	for part := range slices.Chunk(keys, maxRead) {
		now := time.Now()
		reads := make([]read[V, K], len(part))
		for i, key := range part {
			r := &reads[i]
			r.owned = owned[K]{who.tenant, key}
			r.hot = l.hot != nil && l.hot.Record(r.owned, now)
			if !l.nearInUse(who, now) {
				continue
			}
			if e := l.fromNear(r.owned, r.hot, now.UnixMilli()); e != nil {
				r.answer(l.nearValue(e))
			}
		}
		if err := l.resolve(ctx, who, reads, now); err != nil {
			return nil, err
		}
		for i, r := range reads {
			if r.err == nil {
				values[part[i]] = r.value
			} else if !errors.Is(r.err, gorm.ErrRecordNotFound) {
				return nil, r.err
			}
		}
	}
	return values, nil
}

// nearInUse is false inside a load, whose result would outlast the near cache's lag.
func (l *Lookup[V, K]) nearInUse(who caller, now time.Time) bool {
	return l.near != nil && who.parent == nil && l.declaration.Ready() && l.keeper.Current(now)
}

// read is one key on its way through the layers.
type read[V any, K comparable] struct {
	target[K]
	hot     bool
	warming bool
	suspect bool // the filter does not have the key
	near    *nearEntry[V]

	stamp  stamp  // as seen in the store
	due    *entry // the entry that was found, if it should be reloaded
	flight *flight[K]

	answered bool
	value    V
	err      error
}

func (r *read[V, K]) answer(value V, err error) { r.answered, r.value, r.err = true, value, err }

func (r *read[V, K]) notFound() { r.answered, r.err = true, gorm.ErrRecordNotFound }

// resolve is the read path after the near cache: store, filter, load.
func (l *Lookup[V, K]) resolve(ctx context.Context, who caller, reads []read[V, K], now time.Time) error {
	if l.keeper.Life.Err() != nil {
		return errClosed
	}
	filterAlone := l.nearInUse(who, now) && l.keeper.Announced()
	var open []*read[V, K]
	for i := range reads {
		if r := &reads[i]; !r.answered && l.prepare(r, filterAlone) {
			open = append(open, r)
		}
	}
	if len(open) > 0 && l.caching() {
		l.readStore(open)
	}
	open = slices.DeleteFunc(open, func(r *read[V, K]) bool { return r.answered && r.due == nil })
	if len(open) == 0 {
		return nil
	}
	who.span = trace.SpanFromContext(ctx)
	l.board(who, open)
	for _, r := range open {
		if r.flight == nil {
			continue
		}
		select {
		case <-r.flight.done:
			l.takeLoaded(r)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// prepare names the key, and reports whether the store must be asked.
func (l *Lookup[V, K]) prepare(r *read[V, K], filterAlone bool) bool {
	var possible bool
	if r.target, possible = l.target(r.owned); !possible {
		r.notFound()
		return false
	}
	if r.suspect = l.filter != nil && l.filter.Absent(r.folded); r.suspect && filterAlone {
		l.counts.filtered.Add(1)
		r.notFound()
		return false
	}
	l.prepareNear(r)
	return true
}

// readStore answers what it can in one round trip: tokens, entries, and for the
// filter's sake the head of the feed.
func (l *Lookup[V, K]) readStore(reads []*read[V, K]) {
	n := len(l.shared) + 2*len(reads) + 1
	buffer := make([]string, 2*n)
	keys, values := buffer[:copy(buffer, l.shared):n], buffer[n:]
	suspects := false
	for _, r := range reads {
		keys, suspects = append(keys, r.tokenKey, r.entryKey), suspects || r.suspect
	}
	if head := l.keeper.HeadKey(); suspects && head != "" {
		keys = append(keys, head)
	}
	if l.keeper.Store.Read(keys, values) != nil || !l.keeper.Trusted() {
		return
	}
	shared, sharedMarked := joinTokens(values[:len(l.shared)]...)
	heard := suspects && !sharedMarked && l.keeper.Heard(values[n-1])
	now := time.Now().UnixMilli()
	for i, r := range reads {
		token, marked := joinTokens(values[len(l.shared)+2*i])
		r.stamp = stamp{shared, token}.orNone()
		e, err := openEntry(r.entryKey, values[len(l.shared)+2*i+1], r.stamp, now)
		if err == nil {
			err = l.takeStored(r, e, now)
		}
		if errors.Is(err, sealed.ErrCorrupt) {
			l.counts.corrupt.Add(1)
		}
		// A mark is a commit in progress, whose keys are not announced yet.
		if err != nil && r.suspect && heard && !marked && l.filter.Absent(r.folded) {
			l.counts.filtered.Add(1)
			r.notFound()
		}
	}
}

// takeStored answers from a valid entry, and notes whether it is due for a reload.
func (l *Lookup[V, K]) takeStored(r *read[V, K], e entry, now int64) error {
	refresh := l.refreshFor(r.key)
	stale := now >= e.refreshAt
	if stale && refresh == OnMiss {
		return errOutdated
	}
	value, err := l.decode(e)
	if err != nil && !e.null {
		return err
	}
	r.answer(value, err)
	if now >= l.policy.dueAt(e, refresh, r.hot) {
		due := e
		r.due = &due
	} else {
		l.keepNear(r, e)
	}
	switch {
	case r.warming:
	case e.null:
		l.counts.nullHits.Add(1)
	case stale:
		l.counts.staleHits.Add(1)
	default:
		l.counts.hits.Add(1)
	}
	return nil
}

func (l *Lookup[V, K]) takeLoaded(r *read[V, K]) {
	f := r.flight
	switch {
	case f.err == nil:
		if r.answer(l.decode(f.entry)); f.stored {
			l.keepNear(r, f.entry)
		}
	case r.answered && !r.warming && (l.policy.StaleOnError || errors.Is(f.err, ErrOverloaded)):
	default:
		var zero V
		r.answer(zero, f.err)
	}
}

// decode makes the caller's own copy.
func (l *Lookup[V, K]) decode(e entry) (value V, err error) {
	if e.null {
		return value, gorm.ErrRecordNotFound
	}
	if l.values.Decode(e.value, &value) != nil {
		return *new(V), sealed.ErrCorrupt
	}
	return value, nil
}
