package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	peercache "github.com/go-redis/cache/v9"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidisaside"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type row struct {
	ID                  int64
	SKU, Name, Category string
	Price, Stock        int64
	Active              bool
	UpdatedAt           time.Time
}

var onRows = cacheaside.Policy{DependsOn: []any{&row{}}}

func openCache(b *testing.B, database gorm.Dialector, rdb *redis.Client) (*gorm.DB, *cacheaside.Cache) {
	db := testutil.Connect(b, database, gorm.Config{})
	must(0, db.AutoMigrate(&row{}))
	return db, cachetest.Open(b, db, rdb, cacheaside.Options{})
}

const rowCount = 10_000

// cachedRows is a table, with a cache on it.
type cachedRows struct {
	db    *gorm.DB
	cache *cacheaside.Cache
	rdb   *redis.Client
	rows  []row
	names []string // the peer's keys
}

func newCachedRows(b *testing.B) cachedRows {
	t := cachedRows{rdb: testutil.Client(b, testutil.Redis(b).Addr)}
	t.db, t.cache = openCache(b, testutil.SQLite(b)(), t.rdb)
	for i := range rowCount {
		t.names = append(t.names, "row:"+strconv.Itoa(i))
		t.rows = append(t.rows, row{int64(i + 1), fmt.Sprint("SKU-", i), fmt.Sprint("A product called ", i), "garden", 1999, 42, true, time.Now().UTC()})
	}
	must(0, t.db.CreateInBatches(t.rows, 500).Error)
	return t
}

// hits caches every row, here and in go-redis/cache, and returns workers that read them at random.
func (t cachedRows) hits(b *testing.B, near cacheaside.Near, local peercache.LocalCache) (ours, peer worker) {
	ctx, other := context.Background(), peercache.New(&peercache.Options{Redis: t.rdb, LocalCache: local})
	lookup := must(cacheaside.ByID[row, int64](t.cache, cacheaside.Policy{TTL: time.Hour, Near: near}))
	must(lookup.Warm(ctx, cacheaside.WarmUp[int64]{Keys: upTo(rowCount)}))
	for i := range t.rows {
		must(0, other.Set(&peercache.Item{Key: t.names[i], Value: &t.rows[i], TTL: time.Hour}))
	}
	b.Cleanup(func() {
		if n := lookup.Stats().Misses; n > 0 {
			b.Errorf("%d reads were misses", n)
		}
	})
	return func(r *rand.Rand) func() { return func() { must(lookup.Get(ctx, 1+r.Int64N(rowCount))) } },
		func(r *rand.Rand) func() {
			return func() { must(0, other.Get(ctx, t.names[r.IntN(rowCount)], new(row))) }
		}
}

// bareReads fetches what a hit fetches, by the same way to Redis, and does nothing with it. No hit can be faster.
func (t cachedRows) bareReads(b *testing.B) worker {
	conn := must(redisconn.New(t.rdb, must(redisconn.Config{}.Resolve()), redisconn.Needs{}))
	b.Cleanup(conn.Close)
	shared := append(testutil.Keys(b, t.rdb, "ginshield:epoch"), testutil.Keys(b, t.rdb, "ginshield:g:*")...)
	versions, entries := testutil.Keys(b, t.rdb, "ginshield:k:*"), testutil.Keys(b, t.rdb, "ginshield:e:*}")
	return func(r *rand.Rand) func() {
		keys, values := append([]string{"", ""}, shared...), make([]string, 2+len(shared))
		return func() {
			keys[0], keys[1] = versions[r.IntN(rowCount)], entries[r.IntN(rowCount)]
			must(0, conn.Get(keys, values))
		}
	}
}

func BenchmarkCacheHit(b *testing.B) {
	t := newCachedRows(b)
	b.Run("Redis", func(b *testing.B) {
		ours, peer := t.hits(b, cacheaside.NearOff, nil)
		compare("Redis hit", "go-redis/cache", t.rdb, 64, ours, peer)
		compare("its keys alone", "go-redis/cache", t.rdb, 64, t.bareReads(b), peer)
		compare("Redis hit, one caller", "go-redis/cache", t.rdb, 1, ours, peer)
	})
	b.Run("near", func(b *testing.B) {
		ours, peer := t.hits(b, cacheaside.NearAll, peercache.NewTinyLFU(10*rowCount, time.Hour))
		compare("near-cache hit", "go-redis/cache", t.rdb, 64, ours, peer)
	})
}

// BenchmarkColdMiss has one caller ask for keys that are not cached. Both sides run the same query, and store its row.
func BenchmarkColdMiss(b *testing.B) {
	type tenant struct{}
	t, ctx, asked := newCachedRows(b), context.Background(), 0
	lookup := must(cacheaside.ByID[row, int64](t.cache, cacheaside.Policy{Partition: func(ctx context.Context) string { return ctx.Value(tenant{}).(string) }}))
	peer := peercache.New(&peercache.Options{Redis: t.rdb})
	next := func() (pass string, id int64) { // each pass over the table has new keys
		asked++
		return strconv.Itoa(asked / rowCount), int64(1 + asked%rowCount)
	}
	compare("cold miss, one caller", "go-redis/cache", t.rdb, 1,
		func(*rand.Rand) func() {
			return func() {
				pass, id := next()
				must(lookup.Get(context.WithValue(ctx, tenant{}, pass), id))
			}
		},
		func(*rand.Rand) func() {
			return func() {
				pass, id := next()
				must(0, peer.Once(&peercache.Item{Key: fmt.Sprint(pass, ":", id), Value: new(row), Do: func(*peercache.Item) (any, error) {
					var found row
					return &found, t.db.Take(&found, id).Error
				}}))
			}
		})
	if hits := lookup.Stats().Hits; hits > 0 {
		b.Errorf("%d reads were hits", hits)
	}
}

func BenchmarkColdKey(b *testing.B) {
	ctx, addr, connect := context.Background(), testutil.Redis(b).Addr, testutil.SQLite(b)
	var loads [2]atomic.Int64
	var gets [2][8]func(key string)
	load := func(side int) string {
		loads[side].Add(1)
		time.Sleep(20 * time.Millisecond)
		return "value"
	}
	for i := range 8 {
		_, cache := openCache(b, connect(), testutil.Client(b, addr))
		lookup := must(cacheaside.Query(cache, "cold", func(*gorm.DB, string) (string, error) { return load(0), nil }, onRows))
		peer := must(rueidisaside.NewClient(rueidisaside.ClientOption{ClientOption: rueidis.ClientOption{InitAddress: []string{addr}}}))
		defer peer.Close()
		gets[0][i] = func(key string) { must(lookup.Get(ctx, key)) }
		gets[1][i] = func(key string) {
			must(peer.Get(ctx, time.Minute, key, func(context.Context, string) (string, error) { return load(1), nil }))
		}
	}
	const keys = 21
	var times [2][]time.Duration
	for key := range keys {
		for side := range 2 {
			var callers sync.WaitGroup
			began := time.Now()
			for i := range 1000 {
				callers.Go(func() { gets[side][i%8](strconv.Itoa(key)) })
			}
			callers.Wait()
			times[side] = append(times[side], time.Since(began).Round(100*time.Microsecond))
		}
	}
	fmt.Printf("cold key: %v and %d loads for %d keys; rueidisaside %v and %d loads\n", median(times[0]), loads[0].Load(), keys, median(times[1]), loads[1].Load())
}

func BenchmarkHotKeyAcrossTenExpiries(b *testing.B) {
	const loadTime = 200 * time.Millisecond
	rdb, connect := testutil.Client(b, testutil.Redis(b).Addr), testutil.SQLite(b)
	for name, refresh := range map[string]cacheaside.Refresh{"OnMiss": cacheaside.OnMiss, "ByOneCaller": cacheaside.ByOneCaller, "InBackground": cacheaside.InBackground} {
		var loads, reads, waited atomic.Int64
		var longest [8]time.Duration
		var readers sync.WaitGroup
		policy := cacheaside.Policy{TTL: 500 * time.Millisecond, Refresh: refresh, DependsOn: onRows.DependsOn}
		for instance := range 2 {
			_, cache := openCache(b, connect(), rdb)
			lookup := must(cacheaside.Query(cache, name, func(*gorm.DB, int) (int64, error) {
				time.Sleep(loadTime)
				return loads.Add(1), nil
			}, policy))
			must(lookup.Get(b.Context(), 1))
			for i := 4 * instance; i < 4*instance+4; i++ {
				readers.Go(func() {
					for ; loads.Load() <= 10; time.Sleep(time.Millisecond) {
						began := time.Now()
						must(lookup.Get(b.Context(), 1))
						reads.Add(1)
						if longest[i] = max(longest[i], time.Since(began)); time.Since(began) > loadTime/2 {
							waited.Add(1)
						}
					}
				})
			}
		}
		readers.Wait()
		for _, d := range longest {
			longest[0] = max(longest[0], d)
		}
		fmt.Printf("%-13s %d reads, %d waited for a load, longest %v\n", name, reads.Load(), waited.Load(), longest[0].Round(100*time.Microsecond))
	}
}

func BenchmarkWrite(b *testing.B) {
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	mariaDB := servers.MariaDB(b)
	for name, database := range map[string]cachetest.Database{"SQLite": testutil.SQLite, "PostgreSQL": servers.Postgres(b), "MariaDB": mariaDB} {
		connect := database(b)
		var handles [5]*gorm.DB
		for i := range handles {
			if handles[i] = testutil.Connect(b, connect(), gorm.Config{}); i == 0 {
				cachetest.Seed(b, handles[0], 1000)
				continue
			}
			cache := cachetest.Open(b, handles[i], rdb, cacheaside.Options{Prefix: fmt.Sprint(name, i)})
			switch i {
			case 2:
				must(cacheaside.ByID[cachetest.Item, int64](cache, cacheaside.Policy{}))
			case 3:
				must(cacheaside.ByColumn[cachetest.Item, string](cache, "sku", cacheaside.Policy{}))
			case 4:
				must(must(cacheaside.Query(cache, "shelf", func(tx *gorm.DB, category string) (rows []item, err error) {
					err = tx.Where("category = ?", category).Order("id DESC").Limit(20).Find(&rows).Error
					return rows, err
				}, forAnHour)).Get(b.Context(), "c1"))
			}
		}
		var times [len(handles)][]time.Duration
		for n := range 2000 {
			for i, db := range handles {
				began := time.Now()
				must(0, db.Model(&cachetest.Item{}).Where("id = ?", 1+n%1000).Update("stock", gorm.Expr("stock - 1")).Error)
				times[i] = append(times[i], time.Since(began).Round(time.Microsecond))
			}
		}
		fmt.Printf("%-10s one UPDATE: plain GORM %v, table not cached %v, ByID %v, ByID and ByColumn %v, a Query %v\n",
			name, median(times[0]), median(times[1]), median(times[2]), median(times[3]), median(times[4]))
	}
}
