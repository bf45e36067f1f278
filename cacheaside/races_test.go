package cacheaside_test

import (
	"database/sql"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestSlowReaderCannotStoreAnOldRow(t *testing.T) {
	t.Parallel()
	writes := map[string]struct {
		id, old int64
		write   func(n node)
	}{
		"value":       {1, 1, func(n node) { n.setStock(1, 50) }},
		"null marker": {7, missing, func(n node) { must(0, n.db.Create(&item{ID: 7, Stock: 50}).Error) }},
	}
	for name, c := range writes {
		for _, near := range []cacheaside.Near{cacheaside.NearOff, cacheaside.NearAll} {
			t.Run(name, func(t *testing.T) {
				onEither(t, 3, func(t *testing.T, w *world) {
					n := w.node(defaults, cacheaside.Policy{Near: near})
					held, release := w.holdNextQuery()
					slow := later(func() int64 { return n.stock(c.id) })
					<-held
					c.write(n)
					want(t, "a reader that starts while the old load runs", n.stock(c.id), 50)
					release()
					want(t, "the slow reader", <-slow, c.old)
					want(t, "after the slow reader's fill", n.stock(c.id), 50)
					want(t, "queries", w.queries.Load(), 2)
				})
			})
		}
	}
}

func TestSlowBackgroundRefreshCannotStoreAnOldRow(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		onEither(t, 3, func(t *testing.T, w *world) {
			alwaysStale := cacheaside.Policy{
				TTL: time.Millisecond, HardTTL: time.Hour, Refresh: cacheaside.InBackground,
			}
			n := w.nodeOf(declare, defaults, alwaysStale)
			n.stock(1)
			held, release := w.holdNextQuery()
			testutil.Eventually(t, "a refresh starts", func() bool { n.stock(1); return w.queries.Load() > 1 })
			<-held
			n.setStock(1, 50)
			release()
			for range 200 {
				want(t, "stock", n.stock(1), 50)
			}
		})
	})
}

func TestUncommittedDataIsNeverSeen(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		onEither(t, 3, func(t *testing.T, w *world) {
			n := w.nodeOf(declare, defaults, filtered)
			for _, end := range []error{errors.New("roll back"), nil} {
				err := n.db.Transaction(func(tx *gorm.DB) error {
					check(t, errors.Join(
						tx.Model(&item{ID: 1}).Update("stock", 50).Error,
						tx.Create(&item{ID: 9, Stock: 9}).Error,
					))
					want(t, "before the end", [2]int64{n.stock(1), n.stock(9)}, [2]int64{1, missing})
					return end
				})
				after := [2]int64{50, 9}
				if end != nil {
					after = [2]int64{1, missing}
				}
				want(t, "error", err, end)
				want(t, "after the end", [2]int64{n.stock(1), n.stock(9)}, after)
			}
		})
	})
}

func TestWriterThatDiesAfterItsCommitLeavesNoStaleRow(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		reader := w.nodeOf(declare, defaults, filtered)
		want(t, "before", [2]int64{reader.stock(1), reader.stock(9)}, [2]int64{1, missing})

		// The writer's connection to Redis ends at the instant of its commit.
		client := testutil.Client(t, w.redis.Options().Addr)
		db := cachetest.OverSQLite(t, w.handle(), &cachetest.HookedPool{AfterCommit: func() { client.Close() }})
		cachetest.Open(t, db, client, defaults)
		check(t, db.Transaction(func(tx *gorm.DB) error {
			return errors.Join(
				tx.Model(&item{ID: 1}).Update("stock", 50).Error,
				tx.Create(&item{ID: 9, Stock: 9}).Error,
			)
		}))
		want(t, "after", [2]int64{reader.stock(1), reader.stock(9)}, [2]int64{50, 9})
	})
}

func TestLookupDeclaredDuringATransaction(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		worker, _ := w.open(defaults)
		var reader node
		check(t, worker.Transaction(func(tx *gorm.DB) error {
			check(t, errors.Join(
				tx.Model(&item{ID: 1}).Update("stock", 50).Error,
				tx.Create(&item{ID: 9, Stock: 9}).Error,
			))
			reader = w.nodeOf(declare, defaults, filtered)
			want(t, "before the commit", [2]int64{reader.stock(1), reader.stock(9)}, [2]int64{1, missing})
			return nil
		}))
		want(t, "after the commit", [2]int64{reader.stock(1), reader.stock(9)}, [2]int64{50, 9})
	})
}

func TestLookupDeclaredDuringATransactionWhoseCommitIsNotSeen(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		worker, _ := w.open(defaults)
		unseen, tx := must(must(worker.DB()).Begin()), worker.WithContext(t.Context())
		tx.Statement.ConnPool = unseen
		check(t, tx.Model(&item{ID: 1}).Update("stock", 50).Error)
		reader := w.nodeOf(declare, defaults, plain)
		want(t, "before the commit", [2]int64{reader.stock(1), reader.stock(1)}, [2]int64{1, 1})
		check(t, unseen.Commit())
		want(t, "after the commit", reader.stock(1), 50)
	})
}

func TestNewLookupCachesNothingUntilEveryWorkerHasHeardOfIt(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	_, cache := w.open(defaults)
	w.redis = testutil.Client(t, w.redis.Options().Addr)
	gate := testutil.NewGate("info") // each heartbeat starts with it
	w.redis.AddHook(gate)
	worker, _ := w.open(defaults)
	defer gate.Shut()()
	reader := node{Lookup: must(cacheaside.ByID[item, int64](cache, plain))}
	reader.stock(1)
	node{db: worker}.setStock(1, 50)
	want(t, "stock", reader.stock(1), 50)
}

func TestRollingDeploy(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	check(t, w.outside.Exec("ALTER TABLE items ADD colour text DEFAULT 'red'").Error)
	old := w.node(defaults, plain)
	db, cache := w.open(defaults)
	wider := must(cacheaside.ByID[widerItem, int64](cache, plain))
	for stock, writer := range []*gorm.DB{old.db, db, old.db} {
		node{db: writer}.setStock(1, int64(stock))
		want(t, "old version", old.stock(1), int64(stock))
		want(t, "new version", must(wider.Get(t.Context(), 1)), widerItem{ID: 1, Stock: int64(stock), Colour: "red"})
	}
	want(t, "entries taken for corrupt", old.Stats().Corrupt+wider.Stats().Corrupt, 0)
}

type widerItem struct {
	ID, Stock int64
	Colour    string
}

func (widerItem) TableName() string { return "items" }

func TestLoadsGoToThePrimary(t *testing.T) {
	t.Parallel()
	w, replica := inProcess(t, 3), inProcess(t, 1)
	db := w.handle()
	resolver := dbresolver.Register(dbresolver.Config{Replicas: []gorm.Dialector{replica.connect()}})
	check(t, db.Use(resolver))
	t.Cleanup(func() {
		check(t, resolver.Call(func(pool gorm.ConnPool) error { return pool.(*sql.DB).Close() }))
	})
	cache := cachetest.Open(t, db, nil, defaults)
	byID := node{Lookup: must(cacheaside.ByID[item, int64](cache, filtered))}
	generic := must(cacheaside.Query(cache, "generic", func(tx *gorm.DB, id int64) (item, error) {
		return gorm.G[item](tx).Where("id = ?", id).First(t.Context())
	}, plain))
	cachetest.Ready(t, cache)
	want(t, "a row that the replica lacks", byID.stock(3), 3)
	want(t, "through a loader with its own context", must(generic.Get(t.Context(), 3)).Stock, 3)
}

func TestUncachedTablesCostNothing(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	var statements atomic.Int64
	db := cachetest.OverSQLite(t, w.handle(), &cachetest.HookedPool{Statement: func(string) { statements.Add(1) }})
	must(cacheaside.ByColumn[item, string](cachetest.Open(t, db, w.redis, defaults), "sku", plain))
	check(t, db.Exec("DELETE FROM makers").Error) // the foreign keys are read, as they are every ten seconds
	statements.Store(0)
	monitor := func() string { return must(w.redis.Info(t.Context(), "commandstats").Result()) }
	check(t, w.redis.ConfigResetStat(t.Context()).Err())

	check(t, errors.Join(
		db.Create(&cachetest.Maker{Name: "m"}).Error,
		db.Model(&cachetest.Maker{}).Where("name = ?", "m").Update("name", "items").Error,
		db.Exec("INSERT INTO makers (name) SELECT sku FROM items").Error,
	))
	want(t, "statements", statements.Load(), 3)
	want(t, "Redis was written to", strings.Contains(monitor(), "cmdstat_xadd:"), false)
	node{db: db}.setStock(1, 5)
	want(t, "Redis is written to for a cached table", strings.Contains(monitor(), "cmdstat_xadd:"), true)
}

func TestHitRateUnderSingleRowWrites(t *testing.T) {
	t.Parallel()
	const rows = 10_000
	n := inProcess(t, rows).node(defaults, filtered)
	must(n.Warm(t.Context(), cacheaside.WarmUp[int64]{Keys: upTo(rows)}))
	random := rand.New(rand.NewPCG(1, 2))
	for range 5 * rows {
		if id := 1 + random.Int64N(rows); random.IntN(100) < 5 {
			check(t, n.db.Model(&item{}).Where("id = ?", id).Update("stock", gorm.Expr("stock - 1")).Error)
		} else {
			n.stock(id)
		}
	}
	s := n.Stats()
	rate := float64(s.Hits) / float64(s.Hits+s.Misses)
	t.Logf("hit rate %.1f%%", 100*rate)
	if rate < 0.9 {
		t.Error("want over 90%")
	}
}

func TestInvalidateCoversOutsideWrites(t *testing.T) {
	t.Parallel()
	f := cachetest.NewFleet(t, testutil.SQLite, 5, gorm.Config{}, gorm.Config{})
	keys := cachetest.Keys{IDs: upTo(20), SKUs: []string{"p1", "new", "renamed"}}
	check(t, f.Compare(keys))
	check(t, errors.Join(
		f.Truth.Model(&item{ID: 1}).Update("sku", "renamed").Error,
		f.Truth.Create(&item{ID: 9, SKU: "new", Category: "fresh"}).Error,
	))
	if f.Compare(keys) == nil {
		t.Fatal("an outside write showed without Invalidate")
	}
	loads := f.Instances[1].ByID.Stats().Loads
	check(t, f.Instances[0].ByID.Invalidate(t.Context(), 1, 9))
	must(f.Instances[1].ByID.Get(t.Context(), 2))
	want(t, "loads of another row", f.Instances[1].ByID.Stats().Loads, loads)
	check(t, f.Compare(keys))

	check(t, f.Truth.Exec("UPDATE items SET id = id + 10, stock = 0").Error)
	check(t, f.Instances[1].Shelf.InvalidateAll(t.Context()))
	check(t, f.Compare(keys))

	check(t, f.Truth.Exec("UPDATE items SET stock = 7").Error)
	check(t, f.Instances[0].Shelf.Invalidate(t.Context(), "c1"))
	want(t, "the invalidated shelf", must(f.Instances[1].Shelf.Get(t.Context(), "c1"))[0].Stock, 7)
	want(t, "another shelf", must(f.Instances[1].Shelf.Get(t.Context(), "c2"))[0].Stock, 0)
}

func TestCorruptEntriesAreRepairedAndCounted(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 5)
	n, ctx := w.node(defaults, plain), t.Context()
	must(w.node(defaults, plain).Warm(ctx, cacheaside.WarmUp[int64]{Keys: upTo(5)}))
	key := func(id string) string { return testutil.Keys(t, w.redis, "*:e:*:"+id+"}")[0] }
	check(t, errors.Join(
		w.redis.SetRange(ctx, key("1"), 80, "damage").Err(),
		w.redis.Copy(ctx, key("5"), key("2"), 0, true).Err(),
		w.redis.SetRange(ctx, key("3"), 16, "\x09").Err(), // a format from the future
		w.redis.Eval(ctx, "redis.call('del', KEYS[1]) return redis.call('rpush', KEYS[1], 'x')",
			[]string{key("4")}).Err(),
	))
	for range 2 {
		for id := range int64(5) {
			want(t, "stock", n.stock(id+1), id+1)
		}
	}
	want(t, "counted", n.Stats().Corrupt, 3) // a key of another type counts as missing
	want(t, "misses", n.Stats().Misses, 4)
	later := w.node(defaults, plain)
	must(later.GetMany(ctx, upTo(5)))
	want(t, "corrupt entries that are left", later.Stats().Corrupt, 0)
}

func TestInvalidateReachesAnEntryThatIsBeingRead(t *testing.T) {
	t.Parallel()
	onEither(t, 1, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		var done atomic.Bool
		reader := later(func() (reads int) {
			for ; !done.Load(); reads++ {
				n.stock(1)
			}
			return reads
		})
		for stock := int64(0); stock < 300 && !t.Failed(); stock++ {
			check(t, w.outside.Exec("UPDATE items SET stock = ?", stock).Error)
			check(t, n.Invalidate(t.Context(), 1))
			want(t, "stock", n.stock(1), stock)
		}
		done.Store(true)
		<-reader
	})
}
