package lookup

import (
	"context"
	"errors"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
)

// passThrough answers keys as if there were no cache.
func (rd *reader[V, K]) passThrough(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if who.parent != nil {
		who.parent.Uncacheable.Store(true) // the parent load does not see what is read here
	}
	who.profile.noteCaller()
	indexes := make([]int, len(reads)) // not pointers, which would move every Get's reads to the heap
	for i := range reads {
		rd.countUncached(who.profile, who.passing)
		indexes[i] = i
	}
	began := time.Now()
	defer func() { who.profile.passing.Add(int64(time.Since(began))) }()
	return rd.askDatabase(ctx, reads, indexes)
}

// askDatabase answers the keys at some indexes by calling the source's Query directly, on the caller's goroutine
// and with the caller's context. Nothing is shared or cached.
func (rd *reader[V, K]) askDatabase(ctx context.Context, reads []keyRead[V, K], indexes []int) error {
	borrowed, giveBack := borrow(ctx)
	defer giveBack()
	indexes = slices.DeleteFunc(indexes, func(index int) bool {
		_, _, possible := rd.names.text(reads[index].key)
		if !possible {
			reads[index].fail(FromDatabase, gorm.ErrRecordNotFound)
		}
		return !possible
	})
	for part := range slices.Chunk(indexes, rd.source.MaxBatch) {
		keys := make([]K, len(part))
		for i, index := range part {
			keys[i] = reads[index].key
		}
		watched := &readpath.Load{SecretColumns: rd.source.SecretColumns, OnSQL: rd.noteSQL}
		for i, answer := range rd.source.Query(watched.Session(borrowed, rd.env.DB), keys) {
			switch r := &reads[part[i]]; {
			case answer.Err == nil:
				r.answer(FromDatabase, answer.Value, nil)
			case errors.Is(answer.Err, gorm.ErrRecordNotFound):
				r.fail(FromDatabase, gorm.ErrRecordNotFound)
			case ctx.Err() != nil:
				return ctx.Err()
			default:
				r.fail(FromDatabase, &load.Error{Lookup: rd.source.Name, Cause: answer.Err})
			}
		}
	}
	return nil
}
