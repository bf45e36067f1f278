package cacheaside_test

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
)

func TestQueriesOnSQLite(t *testing.T) {
	t.Parallel()
	querytest.Run(t, testutil.SQLite)
}

func TestQueriesInOtherDeployments(t *testing.T) {
	t.Parallel()
	onMemcached := func(t *testing.T) cacheaside.Options {
		client := memcache.New(testutil.Memcached(t).Addr)
		client.Timeout = testutil.Patient
		return cacheaside.Options{Memcached: client}
	}
	for name, deploy := range map[string]func(t *testing.T) querytest.Deployment{
		"in process": func(*testing.T) querytest.Deployment { return querytest.Deployment{} },
		"near": func(t *testing.T) querytest.Deployment {
			return querytest.Deployment{Redis: testutil.Client(t, testutil.AnyRedis(t)), Near: cacheaside.NearAll}
		},
		"memcached and Redis": func(t *testing.T) querytest.Deployment {
			return querytest.Deployment{Redis: testutil.Client(t, testutil.AnyRedis(t)), Options: onMemcached(t)}
		},
		"memcached alone": func(t *testing.T) querytest.Deployment {
			return querytest.Deployment{Options: onMemcached(t)}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := deploy(t)
			querytest.Precision(t, testutil.SQLite, d)
			querytest.Differential(t, testutil.SQLite, d)
		})
	}
}

func stockQuery(cache *cacheaside.Cache, policy cacheaside.Policy) *cacheaside.Lookup[int64, int64] {
	return must(cacheaside.Query(cache, "stock", func(tx *gorm.DB, id int64) (stock int64, err error) {
		err = tx.Model(&item{}).Select("stock").Where("id = ?", id).Scan(&stock).Error
		return stock, err
	}, policy))
}

func TestLargeHitOnAQuietInstanceIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 1001, func(t *testing.T, w *world, link *testutil.Link) {
		n := w.node(defaults, plain)
		list := must(cacheaside.Query(n.cache, "list", func(tx *gorm.DB, size int) (rows []item, err error) {
			err = tx.Preload("Tags").Order("id").Limit(size).Find(&rows).Error
			return rows, err
		}, plain))
		must(list.Get(t.Context(), 1000))
		n.setStock(1001, 0)
		time.Sleep(100 * time.Millisecond)
		want(t, "round trips", link.RoundTrips(func() { must(list.Get(t.Context(), 1000)) }), 1)
		want(t, "hits", list.Stats().Hits, 1)
	})
}

func TestNewInstanceJudgesTheEntriesThatItFinds(t *testing.T) {
	t.Parallel()
	for name, writes := range map[string]int{"from the feed": 10, "from a snapshot, when the feed has moved on": 7000} {
		t.Run(name, func(t *testing.T) {
			w := onRedis(t, 3)
			db, cache := w.open(defaults)
			first := stockQuery(cache, plain)
			must(first.GetMany(t.Context(), []int64{1, 2}))
			node{db: db}.setStock(1, 50)
			for range writes {
				check(t, first.Invalidate(t.Context(), 1000))
			}
			_, cache = w.open(defaults)
			second := stockQuery(cache, plain)
			want(t, "stocks", fmt.Sprint(must(second.GetMany(t.Context(), []int64{1, 2}))), "map[1:50 2:2]")
			want(t, "hits", second.Stats().Hits, 1)
		})
	}
}

func TestNearQueryHearsOfOtherInstancesWrites(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		_, cache := w.open(defaults)
		worker, _ := w.open(defaults)
		stock := stockQuery(cache, cacheaside.Policy{Near: cacheaside.NearAll})
		time.Sleep(time.Second) // a new fleet starts with a flush
		must(stock.GetMany(t.Context(), []int64{1, 2}))
		node{db: worker}.setStock(1, 50)
		time.Sleep(100 * time.Millisecond)
		want(t, "round trips for the other row", link.RoundTrips(func() { must(stock.Get(t.Context(), 2)) }), 0)
		want(t, "stock", must(stock.Get(t.Context(), 1)), 50)
	})
}

func TestReaderAfterAWriteIsNotGivenAnEarlierLoadOfAQuery(t *testing.T) {
	t.Parallel()
	onEitherSimulated(t, 3, func(t *testing.T, w *world) {
		n := w.nodeOf(byQuery, defaults, plain)
		held, release := w.holdNextQuery()
		slow := later(func() int64 { return n.stock(1) })
		<-held
		n.setStock(1, 50)
		late := later(func() int64 { return n.stock(1) })
		synctest.Wait()
		release()
		want(t, "the slow reader, the late one and the next", [3]int64{<-slow, <-late, n.stock(1)}, [3]int64{1, 50, 50})
	})
}

func TestForeignKeyOfAnotherProcessInvalidatesItsTablesOnceItIsSeen(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		db, cache := w.open(defaults)
		n := node{db: db}
		check(t, w.outside.Exec("CREATE TABLE notes (item_id int); INSERT INTO notes VALUES (1)").Error)
		notes := must(cacheaside.Query(cache, "notes", func(tx *gorm.DB, _ int) (n int64, err error) {
			err = tx.Table("notes").Count(&n).Error
			return n, err
		}, plain))
		must(notes.Get(t.Context(), 0))
		n.setStock(2, 50) // it reads the keys
		check(t, w.outside.Exec("DROP TABLE notes; "+
			"CREATE TABLE notes (item_id int REFERENCES items ON DELETE CASCADE); "+
			"INSERT INTO notes VALUES (1)").Error)
		check(t, db.Unscoped().Delete(&item{}, 1).Error)
		time.Sleep(2 * time.Second)
		n.setStock(2, 51)
		want(t, "notes", must(notes.Get(t.Context(), 0)), 0)
	})
}

func TestHandWrittenSavepointBeginsATransactionOnSQLite(t *testing.T) {
	t.Parallel()
	s := querytest.NewStore(t, testutil.SQLite, querytest.Deployment{}, 10)
	page := s.Page(t, querytest.Raw("SELECT count(*) FROM votes"))
	page.Reloads()
	check(t, s.Writer().Connection(func(tx *gorm.DB) error {
		return querytest.Exec(tx, "SAVEPOINT a; DELETE FROM products WHERE id = 8; RELEASE a")
	}))
	page.Reloads()
}

func TestQueryAsksTheDatabaseWhileItsFollowerLags(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 1)
	worker, _ := w.open(defaults)
	w.redis = testutil.Client(t, w.redis.Options().Addr)
	gate := testutil.NewGate("xread")
	w.redis.AddHook(gate)
	reader := w.nodeOf(byQuery, cacheaside.Options{Budget: time.Second}, plain)
	testutil.Eventually(t, "it hits", func() bool { reader.stock(1); return reader.Stats().Hits > 0 })
	defer gate.Shut()()
	node{db: worker}.setStock(1, 50)
	want(t, "stock", reader.stock(1), 50)
}

func TestQueryCachesNothingUntilEveryWorkerHasHeardOfItsTables(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	_, cache := w.open(cacheaside.Options{Budget: time.Second})
	w.redis = testutil.Client(t, w.redis.Options().Addr)
	gate := testutil.NewGate("info") // each heartbeat starts with it
	w.redis.AddHook(gate)
	worker, _ := w.open(defaults)
	defer gate.Shut()()
	stock := stockQuery(cache, plain)
	must(stock.Get(t.Context(), 1))
	node{db: worker}.setStock(1, 50)
	want(t, "stock", must(stock.Get(t.Context(), 1)), 50)
}

func TestTransactionThatBeganBeforeAQuerysFirstLoadInvalidatesIt(t *testing.T) {
	t.Parallel()
	onEither(t, 3, func(t *testing.T, w *world) {
		db, cache := w.open(defaults)
		stock := stockQuery(cache, plain)
		check(t, db.Transaction(func(tx *gorm.DB) error {
			node{db: tx}.setStock(1, 50)
			want(t, "before the commit", must(stock.Get(t.Context(), 1))+must(stock.Get(t.Context(), 1)), 2)
			return nil
		}))
		want(t, "hits", stock.Stats().Hits, 1)
		want(t, "afterwards", must(stock.Get(t.Context(), 1)), 50)
	})
}

func TestReadersOfAHotRowWaitOutItsCommit(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		var stocks [4]*cacheaside.Lookup[int64, int64]
		for i := range stocks {
			_, cache := w.open(defaults)
			stocks[i] = stockQuery(cache, plain)
			must(stocks[i].Get(t.Context(), 1))
		}
		var readers sync.WaitGroup
		writer := cachetest.OverSQLite(t, w.handle(), &cachetest.HookedPool{BeforeCommit: func(*sql.Tx) {
			for i := range 40 {
				readers.Go(func() { must(stocks[i%len(stocks)].Get(t.Context(), 1)) })
			}
			time.Sleep(3 * time.Millisecond)
		}})
		cachetest.Open(t, writer, w.redis, defaults)
		node{db: writer}.setStock(1, 50)
		readers.Wait()
		var loads int64
		for _, stock := range stocks {
			want(t, "stock", must(stock.Get(t.Context(), 1)), 50)
			loads += stock.Stats().Loads
		}
		want(t, "loads, the first included", loads, 2)
	})
}

func TestLargeUpdateReloadsOnlyItsRows(t *testing.T) {
	t.Parallel()
	// The query has a load for each key, and on a busy machine the last of them waits long for its slot.
	n := onRedis(t, 1500).node(cacheaside.Options{LoadWait: time.Minute}, plain)
	stock := stockQuery(n.cache, plain)
	for range 2 {
		check(t, n.db.Model(&item{}).Where("id <= ?", 1001).Update("stock", 0).Error)
		must(n.GetMany(t.Context(), upTo(1500)))
		must(stock.GetMany(t.Context(), upTo(1500)))
	}
	want(t, "hits by id", n.Stats().Hits, 499)
	want(t, "hits of a query", stock.Stats().Hits, 499)
}

func TestLoaderSeesRowsAsItWouldWithoutTheCache(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	_, cache := w.open(defaults)
	load := func(tx *gorm.DB, _ int) (string, error) {
		var rows []map[string]any
		err := tx.Raw("SELECT *, x'' AS empty, 1.5 AS part FROM items ORDER BY id").Scan(&rows).Error
		encoded, _ := json.Marshal(rows)
		return fmt.Sprintf("%s %T", encoded, rows[0]["updated_at"]), err
	}
	asMaps := must(cacheaside.Query(cache, "maps", load, plain))
	want(t, "rows", must(asMaps.Get(t.Context(), 0)), must(load(w.outside, 0)))
}

func TestRowLookupMayReadOnlyItsDeclaredTables(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	tags := must(cacheaside.Query(cache, "tags", func(tx *gorm.DB, _ int) (n int64, err error) {
		err = tx.Model(&cachetest.Tag{}).Count(&n).Error
		return n, err
	}, plain))
	check(t, db.Callback().Query().After("gorm:query").Register("test:hook", func(tx *gorm.DB) {
		if tx.Statement.Table == "items" {
			_, _ = tags.Get(tx.Statement.Context, 0)
		}
	}))
	byID := must(cacheaside.ByID[item, int64](cache, plain))
	if _, err := byID.Get(t.Context(), 1); err == nil || !strings.Contains(err.Error(), `"tags"`) {
		t.Errorf("got %v", err)
	}
	must(must(cacheaside.ByID[item, int64](cache, cacheaside.Policy{DependsOn: []any{"tags"}})).Get(t.Context(), 1))
}

func TestClockIsCachedOnlyUnderMaxStale(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 3).open(defaults)
	count := func(tx *gorm.DB, _ int) (n int64, err error) {
		err = tx.Model(&item{}).Where("updated_at < CURRENT_TIMESTAMP").Count(&n).Error
		return n, err
	}
	exact := must(cacheaside.Query(cache, "exact", count, plain))
	lenient := must(cacheaside.Query(cache, "lenient", count, cacheaside.Policy{MaxStale: time.Minute}))
	for range 3 {
		must(exact.Get(t.Context(), 0))
		must(lenient.Get(t.Context(), 0))
	}
	want(t, "hits", [2]int64{exact.Stats().Hits, lenient.Stats().Hits}, [2]int64{0, 2})
}
