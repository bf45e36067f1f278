package lookup

import (
	"context"
	"errors"
	"math/rand/v2"
	"reflect"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/load"
)

const (
	// maxChecks bounds the sampled checks in progress. A hit that finds no room is not checked.
	maxChecks = 4
	// checkDelay outlasts the time that a near cache or a trigger may take to show a write.
	checkDelay = feed.NearLag + 500*time.Millisecond
)

// sample starts a check for some of the keys that the cache has answered.
func (rd *reader[V, K]) sample(ctx context.Context, who caller, reads []keyRead[V, K]) {
	for i := range reads {
		if reads[i].layer == FromDatabase || rand.Float64() >= rd.policy.CheckRate {
			continue
		}
		select {
		case rd.env.checks <- struct{}{}:
		default:
			return
		}
		hit, caller := reads[i], rd.forLoad(ctx, who, nil)
		caller.Nested = false
		rd.env.Coordinator.Tasks.Go(func() {
			defer func() { <-rd.env.checks }()
			rd.check(caller, hit)
		})
	}
}

// check compares a hit with the database.
//
// The two also differ when a write has come in between, or when the answer changes by
// itself. So a difference counts only if, a moment later, the database says the same
// again and the cache still serves the same entry.
func (rd *reader[V, K]) check(caller load.Caller, hit keyRead[V, K]) {
	var served load.Result
	if hit.entry != nil {
		served.Entry = *hit.entry
	}
	served.Null = errors.Is(hit.err, gorm.ErrRecordNotFound)
	ask := func() load.Result { return rd.loader.Aside(rd.env.Coordinator.Tasks.Context(), caller, hit.key) }
	found := ask()
	if found.Err != nil || hit.err != nil && !served.Null {
		return
	}
	defer rd.counts.Checked.Add(1)
	if rd.sameResult(served, found) || !rd.env.Coordinator.Tasks.Sleep(checkDelay) {
		return
	}
	if rd.sameResult(found, ask()) && rd.stillServes(hit) {
		if n := rd.counts.Differed.Add(1); n&(n-1) == 0 { // the first, second, fourth and so on
			tables := append(served.Set.Tables(), rd.source.Tables...)
			slices.Sort(tables)
			rd.env.Loads.Logger.Error("ginshield: a cached answer differs from the database's; has something written to it unseen?",
				"lookup", rd.source.Name, "tables", slices.Compact(tables),
				"cached_as_missing", served.Null, "missing_in_database", found.Null, "differences", n)
		}
	}
}

// stillServes reports whether the cache would answer as it has, and not only because its policy is lenient.
func (rd *reader[V, K]) stillServes(hit keyRead[V, K]) bool {
	view := rd.env.Coordinator.Tracker.Sync(time.Now())
	if view == nil || !rd.trusted() {
		return false
	}
	if hit.entry == nil {
		p, possible := rd.probeOf(&hit)
		return possible && p.isAbsent(view)
	}
	set := hit.entry.Set
	if len(rd.policy.Ignored) > 0 || rd.policy.Lifetime.MaxStale > 0 {
		for _, table := range set.Tables() {
			set.Dependencies = append(slices.Clip(set.Dependencies), depend.OnWhole(table))
		}
	}
	return hit.lifetime.Servable(hit.entry, time.Now().UnixMilli()) && view.Judge(&set, nil, depend.AnyChange).Holds()
}

// sameResult reports whether two loads have found the same, or have both failed.
func (rd *reader[V, K]) sameResult(a, b load.Result) bool {
	switch {
	case a.Err != nil || b.Err != nil:
		return a.Err != nil && b.Err != nil
	case a.Null || b.Null || a.Value == b.Value:
		return a.Null == b.Null
	}
	var first, second V // a map is encoded in any order
	return rd.values.Decode(a.Value, &first) == nil && rd.values.Decode(b.Value, &second) == nil && reflect.DeepEqual(first, second)
}
