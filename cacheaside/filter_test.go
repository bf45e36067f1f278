package cacheaside_test

import (
	"database/sql"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestUnknownIDsBarelyReachTheDatabaseOrRedis(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 10_000)
	n := w.node(defaults, filtered)
	together(50, func(worker int) {
		for i := range 2000 {
			if got := n.stock(int64(1_000_000 + worker*2000 + i)); got != missing {
				t.Errorf("got %d", got)
			}
		}
	})
	passed := n.Stats().Misses
	t.Logf("%d queries for 100,000 ids", w.queries.Load())
	if passed > 200 || w.queries.Load() > passed {
		t.Errorf("%d ids passed the filter", passed)
	}
	check(t, n.cache.Close()) // which waits for the fills
	want(t, "entries in Redis", len(testutil.Keys(t, w.redis, "*:e:*")), int(passed))
}

func TestRowIsFoundOnAnotherInstanceAtOnce(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 1)
	a, b := w.node(defaults, filtered), w.node(defaults, filtered)
	for id := int64(2); id < 300; id++ {
		check(t, a.db.Create(&item{ID: id, SKU: cachetest.SKU(id), Stock: id}).Error)
		want(t, "stock", b.stock(id), id)
	}
}

func TestFilterSaysMaybeWhileItsFollowerLags(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 1)
	writer := w.node(defaults, filtered)
	w.redis = testutil.Client(t, w.redis.Options().Addr)
	gate := testutil.NewGate("xread")
	w.redis.AddHook(gate)
	reader := w.node(cacheaside.Options{Budget: time.Second}, filtered)
	defer gate.Shut()()
	check(t, writer.db.Create(&item{ID: 9, Stock: 9}).Error)
	want(t, "stock", reader.stock(9), 9)
}

func TestRowInsertedAroundARebuildIsFound(t *testing.T) {
	t.Parallel()
	onEither(t, 3, func(t *testing.T, w *world) {
		db, cache := w.open(defaults)
		var duringScan atomic.Pointer[func()]
		check(t, db.Callback().Row().After("gorm:row").Register("test:scan", func(tx *gorm.DB) {
			if hook := duringScan.Swap(nil); hook != nil {
				tx.Statement.Dest.(*sql.Rows).Next() // SQLite takes its snapshot at the first row
				(*hook)()
			}
		}))
		n := node{must(cacheaside.ByID[item, int64](cache, filtered)), db, cache}
		cachetest.Ready(t, cache)
		rebuild := func() {
			check(t, n.InvalidateAll(t.Context()))
			cachetest.Ready(t, cache)
		}

		check(t, db.Transaction(func(tx *gorm.DB) error {
			defer rebuild()
			return tx.Create(&item{ID: 8, SKU: "8", Stock: 8}).Error
		}))
		want(t, "committed after the scan", n.stock(8), 8)

		duringScan.Store(testutil.Ptr(func() { check(t, db.Create(&item{ID: 9, SKU: "9", Stock: 9}).Error) }))
		rebuild()
		want(t, "committed during the scan", n.stock(9), 9)
		want(t, "the filter is on", n.stock(1000) == missing && n.Stats().Filtered == 1, true)
	})
}

func TestOtherInstancesLoadTheFilterWithoutAScan(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 25_000) // three pages
	policy := cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 400_000}}
	first := w.node(defaults, policy)
	check(t, first.db.Create(&item{ID: 70_000, Stock: 7}).Error) // after the snapshot
	joins := func(why string) {
		t.Helper()
		n := w.node(defaults, policy)
		want(t, why+": scans", n.Stats().FilterScans, 0)
		want(t, why+": rows", [3]int64{n.stock(25_000), n.stock(70_000), n.stock(80_000)}, [3]int64{25_000, 7, missing})
		want(t, why+": filtered", n.Stats().Filtered, 1)
	}
	joins("snapshot and feed")

	for _, chunk := range testutil.Keys(t, w.redis, "*:filter:*:1") {
		check(t, w.redis.SetRange(t.Context(), chunk, 100, "\x00\x00\x00damage").Err())
	}
	joins("a corrupt chunk")

	check(t, w.redis.Del(t.Context(), testutil.Keys(t, w.redis, "*:filter:*")...).Err())
	joins("an evicted snapshot")
}

func TestFilterRebuildsOnScheduleAndGrows(t *testing.T) {
	t.Parallel()
	bubble(t, 10, func(t *testing.T, w *world) {
		n := w.node(defaults, cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 100, RebuildEvery: time.Hour}})
		check(t, w.outside.Create(&item{ID: 5000, Stock: 5}).Error)
		want(t, "another program's row, before the scan", n.stock(5000), missing)
		time.Sleep(61 * time.Minute)
		want(t, "after it", n.stock(5000), 5)

		small := n.Stats().FilterBytes
		rows := make([]item, 1000)
		for i := range rows {
			rows[i].SKU = cachetest.SKU(100 + i)
		}
		check(t, n.db.Create(rows).Error)
		time.Sleep(time.Minute)
		s := n.Stats()
		want(t, "keys", s.FilterKeys, 1011)
		want(t, "grown tenfold at least", s.FilterBytes >= 10*small, true)

		check(t, n.InvalidateAll(t.Context()))
		time.Sleep(time.Minute)
		want(t, "bytes after a reset", n.Stats().FilterBytes, s.FilterBytes)
		want(t, "scans for that reset", n.Stats().FilterScans-s.FilterScans, 1)
	})
}

func TestStartDoesNotWaitForTheFilter(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	resume := make(chan struct{})
	check(t, db.Callback().Row().Before("gorm:row").Register("test:slow", func(*gorm.DB) { <-resume }))
	n := node{Lookup: must(cacheaside.ByID[item, int64](cache, filtered))}
	want(t, "reads meanwhile", [2]int64{n.stock(1), n.stock(99)}, [2]int64{1, missing})
	want(t, "built", n.Stats().FilterBuilt, false)
	close(resume)
	cachetest.Ready(t, cache)
	want(t, "built after Ready", n.Stats().FilterBuilt, true)
}

func TestCaseInsensitiveColumn(t *testing.T) {
	t.Parallel()
	type account struct {
		ID    int64
		Login string `gorm:"uniqueIndex;type:text COLLATE NOCASE"`
	}
	onEither(t, 1, func(t *testing.T, w *world) {
		db, cache := w.open(defaults)
		check(t, errors.Join(db.AutoMigrate(&account{}), db.Create(&account{Login: "abc"}).Error))
		logins := must(cacheaside.ByColumn[account, string](cache, "login", filtered))
		cachetest.Ready(t, cache)
		found := func() int { return len(must(logins.GetMany(t.Context(), []string{"ABC", "abc", "Xyz", "ábc"}))) }
		want(t, "ABC and abc", found(), 2)
		check(t, db.Create(&account{Login: "xyz"}).Error)
		want(t, "and Xyz", found(), 3)
		check(t, db.Where("login = ?", "aBc").Delete(&account{}).Error)
		want(t, "only Xyz", found(), 1)
	})
}
