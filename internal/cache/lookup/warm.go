package lookup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"gorm.io/gorm"
)

// warmBatch is how many keys Warm reads at a time, if the source loads them in batches.
const warmBatch = 500

// Warm loads keys into the cache, and returns how many of them have a value. If rows is not nil, it also loads the
// keys of the rows that this GORM scope selects. If progress is not nil, it is called after each batch.
func (l *Lookup[V, K]) Warm(
	ctx context.Context, keys []K, rows func(*gorm.DB) *gorm.DB, progress func(done, total int),
) (found int, err error) {
	ctx, who, err := l.callerOf(ctx)
	if err != nil {
		return 0, err
	}
	who.warming = true
	if rows != nil {
		selected, err := l.keysOf(ctx, rows)
		if err != nil {
			return 0, fmt.Errorf("cacheaside: warm %s: %w", l.source.Name, cmp.Or(ctx.Err(), err))
		}
		keys = slices.Concat(keys, selected)
	}
	size, done := warmBatch, 0
	if l.source.MaxBatch == 1 { // each key takes a slot, and requests need some too
		size = max(l.env.MaxLoads/2, 1)
	}
	for part := range slices.Chunk(keys, size) {
		if err := ctx.Err(); err != nil {
			return found, err
		}
		if err := l.readMany(ctx, who, part, func(K, V) { found++ }); err != nil {
			return found, err
		}
		done += len(part)
		if progress != nil {
			progress(done, len(keys))
		}
	}
	return found, nil
}

// keysOf returns the keys of the rows that a GORM scope selects.
func (rd *reader[V, K]) keysOf(ctx context.Context, rows func(*gorm.DB) *gorm.DB) (keys []K, err error) {
	if rd.source.Kind != OfRows {
		return nil, errors.New("a Query has no table to take keys from: give Keys, not Scope")
	}
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	var selected []*K // a unique column may hold NULL
	err = rows(rd.env.DB.WithContext(ctx).Model(new(V))).Pluck(rd.source.Column.field.DBName, &selected).Error
	for _, key := range selected {
		if key != nil {
			keys = append(keys, *key)
		}
	}
	return keys, err
}
