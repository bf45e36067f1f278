package cacheaside_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestCacheThatIsOffPassesReadsThroughAndGoesOnInvalidating(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		n, other := w.nodeOf(declare, cacheaside.Options{Off: true}, filtered), w.nodeOf(declare, defaults, filtered)
		scope := n.cache.Scope(plain).On(n.db)
		check(t, w.outside.Create(&item{ID: 9, SKU: "unseen", Stock: 9}).Error)
		want(t, "a row that was written unseen", fmt.Sprint(n.stock(9), stockIn(scope, 9), n.stock(10)), "9 9 -404")
		want(t, "GetMany", len(must(n.GetMany(t.Context(), upTo(9)))), 4)
		want(t, "entries", len(testutil.Keys(t, w.redis, "ginshield:e:*")), 0)
		want(t, "counted", n.Stats().Uncached["off"], 11)
		want(t, "in Stats", n.cache.Stats().Off, true)

		n.cache.SetOff(false)
		cachetest.Ready(t, n.cache)
		want(t, "cached", fmt.Sprint(n.stock(1), stockIn(scope, 1), other.stock(1)), "1 1 1")
		n.cache.SetOff(true)
		n.setStock(1, 7)
		want(t, "on the other instance", other.stock(1), 7)
		n.cache.SetOff(false)
		want(t, "back on", fmt.Sprint(n.stock(1), stockIn(scope, 1)), "7 7")
	})
}

func TestBypassReachesTheLookupsThatALoaderCalls(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	n := w.node(defaults, plain)
	outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (item, error) {
		return n.Get(tx.Statement.Context, id)
	}, plain))
	must(outer.Get(t.Context(), 1))
	check(t, w.outside.Exec("UPDATE items SET stock = 7").Error)
	want(t, "bypassed", must(outer.Get(cacheaside.Bypass(t.Context()), 1)).Stock, 7)
	want(t, "the next request", must(outer.Get(t.Context(), 1)).Stock, 1)
}

func TestLoadDuringWhichTheCacheWentOffIsNotCached(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, plain)
	outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (item, error) {
		stockIn(tx, 3)
		n.cache.SetOff(true)
		defer n.cache.SetOff(false)
		return n.Get(tx.Statement.Context, id)
	}, plain))
	must(outer.Get(t.Context(), 1))
	n.setStock(1, 7)
	want(t, "after a write", must(outer.Get(t.Context(), 1)).Stock, 7)
}

func TestFilterIsBuiltOnlyOnceTheCacheIsOn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w := inProcess(t, 3)
		n := w.node(cacheaside.Options{Off: true}, filtered)
		time.Sleep(time.Minute)
		check(t, w.outside.Create(&item{ID: 9, SKU: "by an instance without the library", Stock: 9}).Error)
		n.cache.SetOff(false)
		cachetest.Ready(t, n.cache)
		want(t, "the row", n.stock(9), 9)
		want(t, "built", n.Stats().FilterBuilt, true)
	})
}
