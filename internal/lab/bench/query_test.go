package bench

import (
	"database/sql"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type item = cachetest.Item

var forAnHour = cacheaside.Policy{TTL: time.Hour}

// fleet is a table of items, on which a benchmark starts instances.
type fleet struct {
	b       *testing.B
	connect func() gorm.Dialector
	addr    string
}

func newFleet(b *testing.B, rows int) fleet {
	f := fleet{b, testutil.SQLite(b), testutil.Redis(b).Addr}
	cachetest.Seed(b, testutil.Connect(b, f.connect(), gorm.Config{}), rows)
	return f
}

func (f fleet) client() *redis.Client { return testutil.Client(f.b, f.addr) }

func (f fleet) start() (*gorm.DB, *cacheaside.Cache) {
	db := testutil.Connect(f.b, f.connect(), gorm.Config{})
	return db, cachetest.Open(f.b, db, f.client(), cacheaside.Options{})
}

func oneItem(tx *gorm.DB, id int64) (row item, err error) {
	err = tx.Take(&row, id).Error
	return row, err
}

func upTo(n int) []int64 {
	ids := make([]int64, n)
	for i := range ids {
		ids[i] = int64(i + 1)
	}
	return ids
}

func restock(db *gorm.DB, condition string, id int) {
	must(0, db.Model(&item{}).Where(condition, id).UpdateColumn("stock", gorm.Expr("stock + 1")).Error)
}

func BenchmarkLargeUpdate(b *testing.B) {
	const rows = 50_000
	db, cache := newFleet(b, rows).start()
	byID := must(cacheaside.ByID[item, int64](cache, forAnHour))
	query := must(cacheaside.Query(cache, "item", oneItem, forAnHour))
	reloads := func(lookup *cacheaside.Lookup[item, int64]) int64 {
		before := lookup.Stats().Misses
		must(lookup.GetMany(b.Context(), upTo(rows)))
		return lookup.Stats().Misses - before
	}
	reloads(byID)
	reloads(query)
	for _, written := range []int{1001, 20_000, 20_001} {
		began := time.Now()
		restock(db, "id <= ?", written)
		took := time.Since(began).Round(time.Millisecond)
		fmt.Printf("an update of %d rows takes %v; of %d, ByID reloads %d and a Query %d\n",
			written, took, rows, reloads(byID), reloads(query))
	}
}

func BenchmarkHotRow(b *testing.B) {
	const writes = 200
	for _, kind := range []string{"ByID", "Query"} {
		f := newFleet(b, 10)
		var lookups [8]*cacheaside.Lookup[item, int64]
		for i := range lookups {
			_, cache := f.start()
			if kind == "ByID" {
				lookups[i] = must(cacheaside.ByID[item, int64](cache, forAnHour))
			} else {
				lookups[i] = must(cacheaside.Query(cache, "item", oneItem, forAnHour))
			}
			must(lookups[i].Get(b.Context(), 1))
		}
		slow := &cachetest.HookedPool{BeforeCommit: func(*sql.Tx) { time.Sleep(3 * time.Millisecond) }}
		writer := cachetest.OverSQLite(b, testutil.Connect(b, f.connect(), gorm.Config{}), slow)
		cachetest.Open(b, writer, f.client(), cacheaside.Options{})
		var done atomic.Bool
		var readers sync.WaitGroup
		for i := range 100 {
			readers.Go(func() {
				for ; !done.Load(); time.Sleep(time.Millisecond) {
					must(lookups[i%len(lookups)].Get(b.Context(), 1))
				}
			})
		}
		for range writes {
			restock(writer, "id = ?", 1)
			time.Sleep(20 * time.Millisecond)
		}
		done.Store(true)
		readers.Wait()
		var loads int64
		for _, lookup := range lookups {
			loads += lookup.Stats().Loads
		}
		fmt.Printf("hot row, %-5s %.2f SELECTs a write\n", kind, float64(loads-1)/writes)
	}
}

func BenchmarkWriteBesideEntries(b *testing.B) {
	cases := []struct{ queries, entries int }{{1, 1}, {100, 100}, {1, 1_000_000}}
	handles := make([]*gorm.DB, len(cases))
	for i, c := range cases {
		db, cache := newFleet(b, 1000).start()
		for n := range c.queries {
			policy := cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour}
			query := must(cacheaside.Query(cache, fmt.Sprint("item", n), oneItem, policy))
			must(query.Warm(b.Context(), cacheaside.WarmUp[int64]{Keys: upTo(c.entries / c.queries)}))
		}
		handles[i] = db
	}
	times := make([][]time.Duration, len(cases))
	for n := range 2000 {
		for i, db := range handles {
			began := time.Now()
			restock(db, "id = ?", 1+n%1000)
			times[i] = append(times[i], time.Since(began).Round(time.Microsecond))
		}
	}
	for i, c := range cases {
		fmt.Printf("one UPDATE beside %d queries with %d entries: %v\n", c.queries, c.entries, median(times[i]))
	}
}

func BenchmarkNewInstance(b *testing.B) {
	const keys, writes = 1000, 20_000
	f := newFleet(b, 2*keys)
	db, cache := f.start()
	must(must(cacheaside.Query(cache, "item", oneItem, forAnHour)).GetMany(b.Context(), upTo(keys)))
	for n := range writes {
		restock(db, "id = ?", keys+1+n%keys)
	}
	began := time.Now()
	_, cache = f.start()
	query := must(cacheaside.Query(cache, "item", oneItem, forAnHour))
	must(query.GetMany(b.Context(), upTo(keys)))
	fmt.Printf("a new instance, after %d writes to other rows: %d hits of %d, %v after Open was called\n",
		writes, query.Stats().Hits, keys, time.Since(began).Round(time.Millisecond))
}

func BenchmarkChangeLogMemory(*testing.B) {
	before, log := heapMiB(), depend.NewLog(0)
	for n := 1; n <= 5_000_000; n++ {
		change := depend.Change{
			Table:   "items",
			Aspects: depend.Assigning("stock"),
			Rows:    depend.Among("items", "id", []string{fmt.Sprint(n)}),
		}
		log.Apply(depend.Position(n), func(u depend.Update) {
			u.Open(depend.Opening{Change: change})
			u.Close("")
		})
		if n == 100_000 || n == 5_000_000 {
			fmt.Printf("the change log after %d changed rows: %.1f MiB, and a snapshot of %.1f MiB\n",
				n, heapMiB()-before, float64(len(log.Snapshot()))/(1<<20))
		}
	}
}
