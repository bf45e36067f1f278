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
// database once, as if there were no cache. So no read shares a load, waits for a turn, or is shed.
//
// Its entries stay in memory, where no instance that really caches can be served one.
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

	var plain, misses []int // places among the reads
	for i := range reads {
		if r := &reads[i]; r.answered() && !r.due || !rd.missOf(who, r).possible {
			plain = append(plain, i)
		} else {
			misses = append(misses, i)
		}
	}
	rd.loadInline(ctx, who, view, reads, misses)
	if rd.source.Kind.hasOpenKeys() { // whose caller sends the query, or runs the handler, that would have hit
		return ctx.Err()
	}
	for _, place := range misses {
		if err := reads[place].err; errors.As(err, new(mistake)) {
			who.profile.noteReading(nil, err.Error())
			rd.countUncached(who.profile, readset.Mistake)
			plain = append(plain, place)
		}
	}
	return cmp.Or(rd.askDatabase(ctx, reads, plain), ctx.Err())
}

// loadInline answers the keys at some places, and keeps their entries.
func (rd *reader[V, K]) loadInline(ctx context.Context, who caller, view depend.View, reads []keyRead[V, K], places []int) {
	if len(places) == 0 {
		return
	}
	if rd.source.Kind != OfPage {
		who.profile.noteCaller()
	}
	defer rd.countReasons(who, reads)
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	for part := range slices.Chunk(places, rd.source.MaxBatch) {
		requests := make([]load.Request[K], len(part))
		for i, place := range part {
			r := &reads[place]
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
			r.layer, r.uncacheable = FromDatabase, outcome.Uncacheable
		}
	}
}
