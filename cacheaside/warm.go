package cacheaside

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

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
	src := &l.reader.source
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return 0, err
	}
	who.warming = true
	keys, err := l.reader.keysToWarm(ctx, what)
	if err != nil {
		return 0, fmt.Errorf("cacheaside: warm %s: %w", src.name, cmp.Or(ctx.Err(), err))
	}
	size, done := warmBatch, 0
	if src.maxBatch == 1 { // each key takes a slot, and requests need some too
		size = max(l.reader.cache.maxLoads/2, 1)
	}
	for part := range slices.Chunk(keys, size) {
		if err := ctx.Err(); err != nil {
			return found, err
		}
		if err := l.readMany(ctx, who, part, func(K, V) { found++ }); err != nil {
			return found, err
		}
		if done += len(part); what.Progress != nil {
			what.Progress(done, len(keys))
		}
	}
	return found, nil
}

func (rd *reader[V, K]) keysToWarm(ctx context.Context, what WarmUp[K]) ([]K, error) {
	if what.Scope == nil {
		return what.Keys, nil
	}
	if rd.source.kind != ofRows {
		return nil, errors.New("a Query has no table to take keys from: give Keys, not Scope")
	}
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	var selected []*K // a unique column may hold NULL
	if err := what.Scope(rd.cache.db.WithContext(ctx).Model(new(V))).Pluck(rd.source.column.field.DBName, &selected).Error; err != nil {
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
