package cacheaside

import (
	"context"
	"errors"
	"math/rand/v2"
	"reflect"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache"
	"github.com/ginshield/ginshield/internal/cache/load"
)

const (
	// maxChecks bounds the sampled checks in progress. A hit that finds no room is not checked.
	maxChecks = 4
	// checkDelay outlasts the time that a near cache or a trigger may take to show a write.
	checkDelay = cache.NearLag + 500*time.Millisecond
)

// sample starts a check for some of the keys that the cache has answered.
func (rd *reader[V, K]) sample(ctx context.Context, who caller, reads []keyRead[V, K]) {
	for i := range reads {
		if !reads[i].answered || rand.Float64() >= rd.policy.CheckRate {
			continue
		}
		select {
		case rd.cache.checks <- struct{}{}:
		default:
			return
		}
		hit, caller := reads[i], rd.forLoad(ctx, who)
		caller.Nested = false
		rd.cache.coordinator.Tasks.Go(func() {
			defer func() { <-rd.cache.checks }()
			rd.check(who.tenant, caller, hit)
		})
	}
}

// check compares a hit with the database.
//
// The two also differ when a write has come in between, or when the answer changes by
// itself. So a difference counts only if, a moment later, the database says the same
// again and the cache still serves the same entry.
func (rd *reader[V, K]) check(tenant string, caller load.Caller, hit keyRead[V, K]) {
	served := load.Result{Value: hit.entry.Value, Null: errors.Is(hit.err, gorm.ErrRecordNotFound)}
	ask := func() load.Result { return rd.loader.Aside(rd.cache.coordinator.Tasks.Context(), caller, hit.key) }
	found := ask()
	if found.Err != nil || hit.err != nil && !served.Null {
		return
	}
	defer rd.counts.checked.Add(1)
	if rd.sameResult(served, found) || !rd.cache.coordinator.Tasks.Sleep(checkDelay) {
		return
	}
	if rd.sameResult(found, ask()) && rd.stillServes(tenant, hit) {
		if n := rd.counts.differed.Add(1); n&(n-1) == 0 { // the first, second, fourth and so on
			rd.cache.loads.Logger.Error("ginshield: a cached answer differs from the database's; has something written to it unseen?",
				"lookup", rd.source.name, "tables", sortedSet(append(hit.entry.Dependencies.Tables(), rd.source.tables...)...),
				"cached_as_missing", served.Null, "missing_in_database", found.Null, "differences", n)
		}
	}
}

// stillServes reports whether the cache would answer as it has, and not only because its policy is lenient.
func (rd *reader[V, K]) stillServes(tenant string, hit keyRead[V, K]) bool {
	uncounted := *rd
	uncounted.counts, uncounted.hot = &counts{}, nil
	reads := []keyRead[V, K]{{key: hit.key, lifetime: hit.lifetime}}
	uncounted.fromCache(caller{tenant: tenant}, reads, time.Now())
	same := reads[0].answered && reads[0].entry.RefreshAt == hit.entry.RefreshAt && reads[0].entry.Value == hit.entry.Value
	return same && (!rd.policy.lenient() || hit.entry.Dependencies == "" || rd.tracker.Judge(hit.entry.Dependencies.Widened()).Holds())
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
