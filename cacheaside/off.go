package cacheaside

import (
	"context"
	"errors"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
)

// Why a read was passed through, in LookupStats.Uncached.
const (
	whenOff      = "off"
	whenBypassed = "bypass"
)

// SetOff switches this instance's cache off, or on again. While it is off, every read
// goes to the database as if there were no cache, with no bound on loads. Writes go on
// invalidating, so other instances stay right, and so does this one when it is back on.
func (c *Cache) SetOff(off bool) { c.off.Store(off) }

// Bypass returns a context whose reads go to the database, as they do while the cache is off.
func Bypass(ctx context.Context) context.Context {
	opts := readOptionsOf(ctx)
	opts.bypass = true
	return context.WithValue(ctx, readOptionsKey, opts)
}

// passThrough answers keys by the loader alone, on the caller's goroutine and with its context.
func (rd *reader[V, K]) passThrough(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	if rd.cache.coordinator.Tasks.Stopped() {
		return load.ErrClosed
	}
	if who.parent != nil {
		who.parent.Uncacheable.Store(true) // it does not see what is read here
	}
	borrowed, giveBack := borrow(ctx)
	defer giveBack()
	var possible []int // places among the reads, since pointers would move every Get's to the heap
	for i := range reads {
		rd.counts.uncached.Add(who.passing)
		if _, _, ok := rd.names.of(who.tenant, reads[i].key); ok {
			possible = append(possible, i)
		} else {
			reads[i].fail(gorm.ErrRecordNotFound)
		}
	}
	for part := range slices.Chunk(possible, rd.source.maxBatch) {
		keys := make([]K, len(part))
		for i, place := range part {
			keys[i] = reads[place].key
		}
		watched := &gormwatch.Load{Secret: rd.source.secret}
		for i, answer := range rd.source.query(watched.Session(borrowed, rd.cache.db), keys) {
			switch r := &reads[part[i]]; {
			case answer.err == nil:
				r.answer(answer.value, nil)
			case errors.Is(answer.err, gorm.ErrRecordNotFound):
				r.fail(gorm.ErrRecordNotFound)
			case ctx.Err() != nil:
				return ctx.Err()
			default:
				r.fail(&load.Error{Lookup: rd.source.name, Cause: answer.err})
			}
		}
	}
	return nil
}
