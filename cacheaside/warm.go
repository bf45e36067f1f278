package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"gorm.io/gorm"
)

const warmBatch = 500

// WarmUp says which keys Warm loads: those in Keys, and those of the rows that Scope selects.
type WarmUp[K comparable] struct {
	// Keys are loaded in order. Default: none.
	Keys []K

	// Scope narrows, orders and limits the model's table. It is for ByID and
	// ByColumn. Default: none.
	Scope func(*gorm.DB) *gorm.DB

	// Progress is called after each batch. Default: none.
	Progress func(done, total int)
}

// Warm loads keys ahead of the traffic, in batches of 500, and returns how many
// of them have a value. It takes the same path as a miss, so it skips what is
// fresh, jitters the TTLs, keeps to the bound on loads and is safe beside
// writes. Cancelling ctx stops it, and keeps what it has loaded.
func (l *Lookup[V, K]) Warm(ctx context.Context, what WarmUp[K]) (found int, err error) {
	who, err := l.callerOf(ctx)
	if err != nil {
		return 0, err
	}
	keys, err := l.keysToWarm(ctx, what)
	if err != nil {
		return 0, fmt.Errorf("cacheaside: warm %s: %w", l.source.name, err)
	}
	size, done := warmBatch, 0
	if l.source.maxBatch == 1 { // each key takes a slot, and requests need some too
		size = max(l.cache.opts.MaxLoads/2, 1)
	}
	for part := range slices.Chunk(keys, size) {
		reads := make([]read[V, K], len(part))
		for i, key := range part {
			reads[i].owned, reads[i].warming = owned[K]{who.tenant, key}, true
		}
		if err := ctx.Err(); err != nil {
			return found, err
		}
		if err := l.resolve(ctx, who, reads, time.Now()); err != nil {
			return found, err
		}
		for _, r := range reads {
			if r.err == nil {
				found++
			} else if !errors.Is(r.err, gorm.ErrRecordNotFound) {
				return found, r.err
			}
		}
		if done += len(part); what.Progress != nil {
			what.Progress(done, len(keys))
		}
	}
	return found, nil
}

func (l *Lookup[V, K]) keysToWarm(ctx context.Context, what WarmUp[K]) ([]K, error) {
	if what.Scope == nil {
		return what.Keys, nil
	}
	if !l.source.byColumn {
		return nil, errors.New("a Query has no table to take keys from: give Keys, not Scope")
	}
	var selected []*K // a unique column may hold NULL
	if err := what.Scope(l.cache.db.WithContext(ctx).Model(new(V))).Pluck(l.source.column.field.DBName, &selected).Error; err != nil {
		return nil, err
	}
	keys := slices.Clone(what.Keys)
	for _, key := range selected {
		if key != nil {
			keys = append(keys, *key)
		}
	}
	return keys, nil
}
