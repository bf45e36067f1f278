package cacheaside_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// tripsWaitedFor returns the round trips that work waits for. It returns only when the calls that work has
// left to the background have ended too.
func tripsWaitedFor(link *testutil.Link, work func()) int {
	const roundTrip = time.Millisecond
	link.Delay(roundTrip)
	defer link.Delay(0)
	defer time.Sleep(10 * roundTrip)
	began := time.Now()
	work()
	return int(time.Since(began) / roundTrip)
}

func TestMissWaitsForOneRoundTripAndAHitForNone(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
			n := w.nodeOf(declare, defaults, cacheaside.Policy{TTL: time.Minute})
			n.stock(1)
			time.Sleep(1234 * time.Millisecond) // so that no heartbeat comes between
			want(t, "a hit on a quiet instance", tripsWaitedFor(link, func() { n.stock(1) }), 1)
			n.stock(1)
			want(t, "a hit under the lease", tripsWaitedFor(link, func() { n.stock(1) }), 0)
			n.stock(1)
			want(t, "a miss under the lease", tripsWaitedFor(link, func() { want(t, "stock", n.stock(2), 2) }), 1)
			want(t, "hits and queries", [2]int64{n.Stats().Hits, w.queries.Load()}, [2]int64{4, 2})
		})
	})
}

func TestBusyInstanceRenewsItsLeaseInTheBackground(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 1, func(t *testing.T, w *world, link *testutil.Link) {
		n := w.node(defaults, plain)
		n.stock(1)
		link.Delay(feed.Lease / 10)
		for range 1000 {
			began := time.Now()
			n.stock(1)
			want(t, "the wait of a hit", time.Since(began), 0)
			time.Sleep(feed.Lease / 20)
		}
	})
}

func TestWriteWaitsForOneRoundTrip(t *testing.T) {
	t.Parallel()
	for name, declare := range map[string]func(*world) node{
		"ByID":     func(w *world) node { return w.node(defaults, plain) },
		"a filter": func(w *world) node { return w.node(defaults, filtered) },
		"a Query":  func(w *world) node { return w.nodeOf(byQuery, defaults, plain) },
		"Near":     func(w *world) node { return w.node(defaults, cacheaside.Policy{Near: cacheaside.NearAll}) },
	} {
		onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
			check(t, link.Client.Do(t.Context(), "config", "set", "maxmemory", "1gb").Err())
			check(t, link.Client.Do(t.Context(), "config", "set", "maxmemory-policy", "allkeys-lru").Err())
			n := declare(w)
			n.stock(1)
			time.Sleep(1234 * time.Millisecond)
			n.stock(1)
			want(t, name+": an update", tripsWaitedFor(link, func() { n.setStock(1, 50) }), 1)
			insert := func() { check(t, n.db.Create(&item{SKU: "new"}).Error) }
			want(t, name+": an insert", tripsWaitedFor(link, insert), 1)
			want(t, "stock", n.stock(1), 50)
		})
	}
}

func TestWriterWaitsOutTheLeaseOnlyIfAnotherInstanceHasRead(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		writer, reader := w.node(defaults, plain), w.node(defaults, plain)
		wait := func() time.Duration {
			began := time.Now()
			writer.setStock(2, 0)
			return time.Since(began)
		}
		reader.stock(1)
		want(t, "beside a reader", wait(), feed.Lease)
		want(t, "once that has stopped", wait(), 0)
		writer.stock(1)
		want(t, "after a read of its own", wait(), 0)
	})
}

func TestWriteByKeyHoldsNoLockOverItsRoundTrip(t *testing.T) {
	t.Parallel()
	const roundTrip = time.Millisecond
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		var lockedAt time.Time
		var held time.Duration
		db := cachetest.OverSQLite(t, w.handle(), &cachetest.HookedPool{
			Statement: func(sql string) {
				if strings.HasPrefix(sql, "UPDATE") {
					lockedAt = time.Now()
				}
				if strings.HasPrefix(sql, "INSERT") {
					time.Sleep(roundTrip) // the database is as far away as Redis
				}
			},
			AfterCommit: func() { held = time.Since(lockedAt) },
		})
		cache := cachetest.Open(t, db, w.redis, defaults)
		n := node{must(cacheaside.ByID[item, int64](cache, filtered)), db, cache}
		must(cacheaside.ByColumn[item, string](cache, "sku", plain))
		check(t, cache.Scope(plain).On(db).Take(&item{}, 2).Error)
		time.Sleep(1234 * time.Millisecond)
		link.Delay(roundTrip)

		n.setStock(1, 50)
		want(t, "one update", held, 0)
		check(t, db.Transaction(func(tx *gorm.DB) error {
			node{db: tx}.setStock(1, 49)
			return tx.Create(&item{ID: 9, SKU: "order"}).Error
		}))
		want(t, "an update and an insert", held, roundTrip)
	})
}

func TestCloseWaitsForTheEndOfAWritesIntent(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		open := func() int {
			return strings.Count(fmt.Sprint(w.redis.HKeys(t.Context(), "ginshield:{cache}:state").Val()), "intent:")
		}
		job := w.node(defaults, plain)
		link.Delay(10 * time.Millisecond)
		job.setStock(1, 50)
		synctest.Wait()
		link.Delay(0)
		want(t, "intents when the write returns", open(), 1)
		check(t, job.cache.Close())
		want(t, "intents after Close", open(), 0)
	})
}

func TestHitOfAFlatRowAllocatesNothing(t *testing.T) {
	type stock struct{ ID, Stock int64 }
	onSimulatedClock(t, 1, func(t *testing.T, w *world, _ *testutil.Link) {
		_, cache := w.open(defaults)
		flat := must(cacheaside.Query(cache, "flat", func(*gorm.DB, int64) (stock, error) {
			return stock{}, nil
		}, onItems))
		get := func() { must(flat.Get(t.Context(), 1)) }
		testutil.Eventually(t, "it hits", func() bool { get(); return flat.Stats().Hits > 0 })
		want(t, "allocations", testing.AllocsPerRun(1000, get), 0)
	})
}
