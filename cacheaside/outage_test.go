package cacheaside_test

import (
	"testing"
	"time"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestWithoutRedisCallersShareOnlyLoadsThatHaveNotStarted(t *testing.T) {
	w, server := inProcess(t, 3), testutil.Redis(t)
	w.redis = testutil.Client(t, server.Addr)
	n := w.node(defaults, plain)
	server.Kill()
	testutil.Eventually(t, "the outage is noticed", func() bool { return n.cache.Stats().Degraded })

	held, release := w.holdNextQuery()
	slow := later(func() int64 { return n.stock(1) })
	<-held
	n.setStock(1, 50)
	together(101, func(i int) {
		if i == 100 {
			testutil.Eventually(t, "all callers wait", func() bool { return misses(n) == 101 })
			release()
			return
		}
		want(t, "stock", n.stock(1), 50)
	})
	want(t, "the slow reader", <-slow, 1)
	want(t, "queries", w.queries.Load(), 2)
}

func TestFrozenRedisCostsOneBudgetAndThenNothing(t *testing.T) {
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
