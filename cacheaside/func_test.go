package cacheaside_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestFuncLastsUntilItsTTLOrInvalidate(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		var calls atomic.Int64
		start := func() (node, *cacheaside.Lookup[int64, string]) {
			n := w.node(defaults, plain)
			return n, must(cacheaside.Func(n.cache, "rate", func(context.Context, string) (int64, error) {
				return calls.Add(1), nil
			}, cacheaside.Policy{TTL: time.Second}))
		}
		n, here := start()
		_, there := start()
		together(20, func(i int) {
			must([]*cacheaside.Lookup[int64, string]{here, there}[i%2].Get(t.Context(), "eur"))
		})
		n.setStock(1, 7)
		want(t, "after a write", must(here.Get(t.Context(), "eur")), 1)

		price := must(cacheaside.Query(n.cache, "price", func(tx *gorm.DB, id int64) (int64, error) {
			rate, err := here.Get(tx.Statement.Context, "eur")
			return rate * stockIn(tx, id), err
		}, onItems))
		must(price.Get(t.Context(), 1))
		time.Sleep(200 * time.Millisecond)
		must(price.Get(t.Context(), 1))
		check(t, there.Invalidate(t.Context(), "eur"))
		want(t, "after Invalidate", must(here.Get(t.Context(), "eur")), 2)
		want(t, "a query that has used it", must(price.Get(t.Context(), 1)), 14)
		time.Sleep(time.Second)
		want(t, "after the TTL", must(there.Get(t.Context(), "eur")), 3)
	})
}

func TestSlowFuncLeavesTheDatabaseItsSlots(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n := inProcess(t, 3).node(cacheaside.Options{MaxLoads: 1}, plain)
		slow := must(cacheaside.Func(n.cache, "slow", func(ctx context.Context, _ int) (int, error) {
			<-ctx.Done()
			return 0, ctx.Err()
		}, plain))
		failure := later(func() error { _, err := slow.Get(t.Context(), 1); return err })
		synctest.Wait()
		want(t, "a row", n.stock(1), 1)
		want(t, "it times out", errors.Is(<-failure, context.DeadlineExceeded), true)

		_, err := cacheaside.Func(n.cache, "filtered", func(context.Context, int) (int, error) {
			return 0, nil
		}, filtered)
		wantError(t, err, "Bloom")
	})
}

func TestLookupsThatAFuncCallsWaitForNoSlot(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n := inProcess(t, 3).node(cacheaside.Options{MaxLoads: 1}, plain)
		var sum *cacheaside.Lookup[int64, int64]
		sum = must(cacheaside.Func(n.cache, "sum", func(ctx context.Context, upTo int64) (rest int64, err error) {
			time.Sleep(time.Second)
			if upTo > 1 {
				rest, err = sum.Get(ctx, upTo-1)
			}
			return n.stock(upTo) + rest, err // stock does not pass the context on
		}, plain))
		outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (int64, error) {
			return sum.Get(tx.Statement.Context, id)
		}, onItems))
		direct := later(func() int64 { return must(sum.Get(t.Context(), 3)) })
		synctest.Wait()
		want(t, "a load that holds the only slot, and waits for the Func", must(outer.Get(t.Context(), 3)), 6)
		want(t, "the Func's own caller", <-direct, 6)
		want(t, "loads", sum.Stats().Loads, 3)
	})
}

func TestInvalidateReachesAFuncsNearCache(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 1, func(t *testing.T, w *world, _ *testutil.Link) {
		var calls atomic.Int64
		start := func() *cacheaside.Lookup[int64, int] {
			_, cache := w.open(defaults)
			return must(cacheaside.Func(cache, "calls", func(context.Context, int) (int64, error) {
				return calls.Add(1), nil
			}, cacheaside.Policy{Near: cacheaside.NearAll}))
		}
		here, there := start(), start()
		for range 5 {
			time.Sleep(time.Second)
			must(here.Get(t.Context(), 1))
		}
		want(t, "it is kept in process", here.Stats().NearHits > 0, true)
		check(t, there.Invalidate(t.Context(), 1))
		time.Sleep(time.Second)
		want(t, "after Invalidate", must(here.Get(t.Context(), 1)), 2)
	})
}

func TestQueryManyRefusesWhatWouldMislead(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 3).open(defaults)
	first := func(tx *gorm.DB, ids []int64) (map[int64]int, error) { return nil, tx.Take(&item{}, ids[0]).Error }
	for cause, columns := range map[string][]string{"name the column": nil, `want "table.column"`: {"id"}} {
		_, err := cacheaside.QueryMany(cache, "many", first, plain, columns...)
		wantError(t, err, cause)
	}
	_, err := must(cacheaside.QueryMany(cache, "many", first, plain, "items.id")).GetMany(t.Context(), []int64{9, 1})
	wantError(t, err, "of a whole batch")
}
