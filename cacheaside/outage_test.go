package cacheaside_test

import (
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestWithoutRedisCallersShareOnlyLoadsThatHaveNotStarted(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		n := w.node(cacheaside.Options{Budget: testutil.DefaultBudget}, plain)
		defer link.Freeze()()
		n.stock(2)
		want(t, "degraded", n.cache.Stats().Degraded, true)
		w.queries.Store(0)

		held, release := w.holdNextQuery()
		slow := later(func() int64 { return n.stock(1) })
		<-held
		n.setStock(1, 50)
		together(101, func(i int) {
			if i == 100 {
				synctest.Wait()
				release()
				return
			}
			want(t, "stock", n.stock(1), 50)
		})
		want(t, "the slow reader", <-slow, 1)
		want(t, "queries", w.queries.Load(), 2)
	})
}

func TestFrozenRedisCostsOneBudgetAndThenNothing(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]func(n node){
		"a read":  func(n node) { n.stock(1) },
		"a write": func(n node) { n.setStock(1, 50) },
	} {
		t.Run(name, func(t *testing.T) {
			onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
				n := w.node(cacheaside.Options{Budget: testutil.DefaultBudget}, filtered)
				link.CheckBudget(t, func() { first(n) }, func() {
					n.setStock(2, 60)
					want(t, "stocks", [2]int64{n.stock(2), n.stock(99)}, [2]int64{60, missing})
				})
				want(t, "degraded after Redis is back", n.cache.Stats().Degraded, false)
			})
		})
	}
}

func TestWritesDuringAnOutageAreMadeGood(t *testing.T) {
	t.Parallel()
	w, server := inProcess(t, 3), testutil.Redis(t)
	w.redis = testutil.Client(t, server.Addr)
	opts := cacheaside.Options{Budget: 300 * time.Millisecond}
	writer, reader := w.node(opts, filtered), w.node(opts, filtered)
	read := func() [3]int64 { return [3]int64{reader.stock(1), reader.stock(2), reader.stock(9)} }
	want(t, "before", read(), [3]int64{1, 2, missing})

	server.Freeze()
	writer.setStock(1, 50) // its intent may still arrive; the writes after it send nothing
	writer.setStock(2, 60)
	check(t, writer.db.Create(&item{ID: 9, Stock: 9}).Error)
	want(t, "during", read(), [3]int64{50, 60, 9})
	server.Thaw()

	hits := reader.Stats().Hits
	testutil.Eventually(t, "the cache is in use again", func() bool {
		want(t, "after", read(), [3]int64{50, 60, 9})
		return t.Failed() || reader.Stats().Hits > hits
	})
}

func TestCloseWaitsAMomentForRedisToTakeTheWritesOfAStall(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		w, link := inProcess(t, 2), connect()
		w.redis = connect().Client
		reader := w.node(defaults, plain)
		w.redis = link.Client
		job := w.node(cacheaside.Options{Budget: testutil.DefaultBudget}, plain)
		want(t, "before", reader.stock(1), 1)

		thaw := link.Freeze()
		job.setStock(2, 60) // its intent may still arrive; the next write sends nothing
		job.setStock(1, 50)
		time.AfterFunc(200*time.Millisecond, thaw)
		check(t, job.cache.Close())
		time.Sleep(300 * time.Millisecond)
		want(t, "after", reader.stock(1), 50)
	})
}

func TestIntentThatRedisHasLostIsAnnouncedAgain(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 1, func(t *testing.T, w *world, _ *testutil.Link) {
		writer, reader := w.node(defaults, plain), w.node(defaults, plain)
		check(t, writer.db.Connection(func(conn *gorm.DB) error {
			return conn.Transaction(func(tx *gorm.DB) error {
				node{db: tx}.setStock(1, 50)
				check(t, w.redis.FlushAll(t.Context()).Err())
				time.Sleep(3 * time.Second)
				want(t, "before the commit", reader.stock(1)+reader.stock(1), 2)
				want(t, "degraded", reader.cache.Stats().Degraded, false)
				return nil
			})
		}))
		want(t, "after it", reader.stock(1), 50)
	})
}

func TestWriteOfAnInstanceTooFarForItsBudgetIsHeardWithinASecond(t *testing.T) {
	t.Parallel()
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		w, link, log := inProcess(t, 1), connect(), &testutil.Log{}
		w.redis = connect().Client
		near := w.node(defaults, plain)
		w.redis = link.Client
		link.Delay(150 * time.Millisecond)
		far := w.node(cacheaside.Options{Budget: testutil.DefaultBudget, Logger: log.Logger()}, plain)
		time.Sleep(10 * time.Second)
		for stock := range int64(20) {
			hits := near.Stats().Hits
			near.stock(1)
			near.stock(1)
			want(t, "it is cached", near.Stats().Hits > hits, true)
			began := time.Now()
			far.setStock(1, stock)
			if wait := time.Since(began); wait > feed.Lease { // it may just have heard of a reader's lease
				t.Errorf("the write waited %v", wait)
			}
			time.Sleep(time.Second)
			want(t, "stock", near.stock(1), stock)
			time.Sleep(time.Second + time.Duration(stock)*50*time.Millisecond)
		}
		want(t, "lines that name the budget", log.Count("budget=100ms"), 1)
		want(t, "recoveries", log.Count("server is back"), 0)
	})
}
