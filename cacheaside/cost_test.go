package cacheaside_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

// tripsWaitedFor returns the round trips that work waits for. What it leaves to the background is over when it returns.
func tripsWaitedFor(link *testutil.Link, work func()) int {
	const roundTrip = time.Millisecond
	link.Delay(roundTrip)
	defer link.Delay(0)
	defer time.Sleep(10 * roundTrip)
	began := time.Now()
	work()
	return int(time.Since(began) / roundTrip)
}

func TestMissWaitsForThreeRoundTrips(t *testing.T) {
	ofEitherKind(t, func(t *testing.T, declare kind) {
		onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
			n := w.nodeOf(declare, defaults, cacheaside.Policy{TTL: time.Minute})
			n.stock(1)
			time.Sleep(1234 * time.Millisecond) // so that no heartbeat comes between
			want(t, "a new key", tripsWaitedFor(link, func() { want(t, "stock", n.stock(2), 2) }), 3)
			n.setStock(2, 50)
			time.Sleep(100 * time.Millisecond)
			want(t, "after a write", tripsWaitedFor(link, func() { want(t, "stock", n.stock(2), 50) }), 3)
			want(t, "the hit after it", tripsWaitedFor(link, func() { want(t, "stock", n.stock(2), 50) }), 1)
			want(t, "queries", w.queries.Load(), 3)
		})
	})
}

func TestWriteWaitsForOneRoundTripUnlessRedisEvicts(t *testing.T) {
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		n := w.node(defaults, plain)
		n.setStock(1, 0) // which also teaches Redis the scripts
		for stock, c := range []struct {
			maxMemory, policy string
			trips             int
		}{{"0", "allkeys-lru", 1}, {"1gb", "noeviction", 1}, {"1gb", "volatile-lru", 2}} {
			check(t, link.Client.Do(t.Context(), "config", "set", "maxmemory", c.maxMemory).Err())
			check(t, link.Client.Do(t.Context(), "config", "set", "maxmemory-policy", c.policy).Err())
			time.Sleep(1234 * time.Millisecond)
			n.setStock(2, 0)
			time.Sleep(100 * time.Millisecond)
			n.stock(1)
			want(t, c.policy, tripsWaitedFor(link, func() { n.setStock(1, int64(50+stock)) }), c.trips)
			want(t, "stock", n.stock(1), int64(50+stock))
		}
	})
}

func TestWriteWaitsForMoreWhereOthersMustHearOfIt(t *testing.T) {
	for trips, declare := range map[int]func(*world) node{
		3: func(w *world) node { return w.nodeOf(byQuery, defaults, plain) },
		4: func(w *world) node { return w.node(defaults, cacheaside.Policy{Near: cacheaside.NearAll}) },
	} {
		onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
			n := declare(w)
			n.stock(1)
			time.Sleep(1234 * time.Millisecond)
			n.setStock(2, 0)
			time.Sleep(100 * time.Millisecond)
			want(t, "round trips", tripsWaitedFor(link, func() { n.setStock(1, 50) }), trips)
		})
	}
}

// slowRemovals is a go-redis hook that holds up the removal of write intents.
type slowRemovals struct{ *testutil.Gate }

func (slowRemovals) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if slices.Contains(cmds[0].Args(), "remove-intent") {
			time.Sleep(10 * time.Millisecond)
		}
		return next(ctx, cmds)
	}
}

func TestCloseWaitsForTheRemovalOfAWritesIntent(t *testing.T) {
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		w.redis.AddHook(slowRemovals{testutil.NewGate("")})
		job := w.node(defaults, plain)
		job.setStock(2, 0)
		time.Sleep(100 * time.Millisecond)
		job.setStock(1, 50)
		want(t, "intents when the write returns", len(testutil.Keys(t, w.redis, "*:k:*")), 1)
		check(t, job.cache.Close())
		want(t, "intents after Close", len(testutil.Keys(t, w.redis, "*:k:*")), 0)
	})
}

func TestNearCacheHitOfAFlatRowAllocatesNothing(t *testing.T) {
	type stock struct{ ID, Stock int64 }
	_, cache := onRedis(t, 1).open(defaults)
	near := must(cacheaside.Query(cache, "flat", func(*gorm.DB, int64) (stock, error) { return stock{}, nil },
		cacheaside.Policy{Near: cacheaside.NearAll, DependsOn: onItems.DependsOn}))
	get := func() { must(near.Get(t.Context(), 1)) }
	testutil.Eventually(t, "the near cache answers", func() bool { get(); return near.Stats().NearHits > 0 })
	want(t, "allocations", testing.AllocsPerRun(1000, get), 0)
}
