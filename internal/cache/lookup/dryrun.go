package lookup

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// readDry is the read path of a dry run. It counts what the cache would have done, and sends each key to the
// database once, as if there were no cache. So no read shares a load, waits for a slot, or is shed.
//
// Its entries stay in memory, so that no instance that really caches can be served one of them.
func (rd *reader[V, K]) readDry(ctx context.Context, who caller, reads []keyRead[V, K]) error {
	now := time.Now()
	rd.findInMemory(who, reads, now)
	var view depend.View
	if rd.trusted() {
		view = rd.env.Coordinator.Tracker.Sync(now)
	}
	if view != nil {
		rd.fromMemory(who, view, reads, now)
	}
	if rd.mayBeChecked(now) {
		if err := rd.checkHits(ctx, who, reads); err != nil {
			return err
		}
	}

	// Both lists hold indexes in reads. The misses are loaded and kept, and the plain keys are only queried.
	var plain, misses []int
	for i := range reads {
		r := &reads[i]
		wouldHit := r.answered() && !r.due
		if wouldHit || !rd.missOf(who, r).possible {
			plain = append(plain, i)
		} else {
			misses = append(misses, i)
		}
	}
	rd.loadInline(ctx, who, view, reads, misses)
	if rd.source.Kind.hasOpenKeys() { // after a hit, the caller of a scope or a page runs the query or handler itself
		return ctx.Err()
	}
	for _, index := range misses { // a mistake in the policy must not fail a dry run's read
		if err := reads[index].err; errors.As(err, new(mistake)) {
			who.profile.noteReading(nil, err.Error())
			rd.countUncached(who.profile, readset.Mistake)
			plain = append(plain, index)
		}
	}
	return cmp.Or(rd.askDatabase(ctx, reads, plain), ctx.Err())
}

// loadInline loads the keys at some indexes on the caller's goroutine, answers them, and keeps their entries in
// memory.
func (rd *reader[V, K]) loadInline(
	ctx context.Context, who caller, view depend.View, reads []keyRead[V, K], indexes []int,
) {
	if len(indexes) == 0 {
		return
	}
	if rd.source.Kind != OfPage {
		who.profile.noteCaller()
	}
	defer rd.countReasons(who, reads)
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	for part := range slices.Chunk(indexes, rd.source.MaxBatch) {
		requests := make([]load.Request[K], len(part))
		for i, index := range part {
			r := &reads[index]
			requests[i], _ = rd.request(who, view, r)
			if !r.answered() {
				rd.countMiss(who, r)
			}
		}
		for i, outcome := range rd.loader.Inline(withValues(ctx, who.values), view, requests) {
			r := &reads[part[i]]
			rd.noteOutcome(who, r.miss, &outcome)
			if outcome.Err != nil {
				r.fail(FromDatabase, outcome.Err)
				continue
			}
			rd.answerFrom(r, outcome.Entry)
			r.layer = FromDatabase
			r.uncacheable = outcome.Uncacheable
		}
	}
}
