package lookup

import (
	"context"
	"errors"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
)

// Why a read was passed through, in Counts.Uncached.
const (
	whenOff      = "off"
	whenBypassed = "bypass"
)

// passThrough answers keys by the loader alone, on the caller's goroutine and with its context.
func (rd *reader[V, K]) passThrough(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if who.parent != nil {
		who.parent.Uncacheable.Store(true) // it does not see what is read here
	}
	borrowed, giveBack := borrow(ctx)
	defer giveBack()
	var possible []int // places among the reads, since pointers would move every Get's to the heap
	for i := range reads {
		rd.counts.Uncached.Add(who.passing)
		if _, _, ok := rd.names.text(reads[i].key); ok {
			possible = append(possible, i)
		} else {
			reads[i].fail(FromDatabase, gorm.ErrRecordNotFound)
		}
	}
	for part := range slices.Chunk(possible, rd.source.MaxBatch) {
		keys := make([]K, len(part))
		for i, place := range part {
			keys[i] = reads[place].key
		}
		watched := &gormwatch.Load{Secret: rd.source.Secret}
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
