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

// cachedRows is a table, with a cache on it. A second instance shares its Redis.
type cachedRows struct {
	db    *gorm.DB
	cache *cacheaside.Cache
	rdb   *redis.Client
	rows  []row
	names []string // the peer's keys
}

func newCachedRows(b *testing.B) cachedRows {
	t := cachedRows{rdb: testutil.Client(b, testutil.Redis(b).Addr)}
	connect := testutil.SQLite(b)
	t.db, t.cache = openCache(b, connect(), t.rdb)
	openCache(b, connect(), testutil.Client(b, t.rdb.Options().Addr))
	for i := range rowCount {
		t.names = append(t.names, "row:"+strconv.Itoa(i))
		t.rows = append(t.rows, row{
			ID:        int64(i + 1),
			SKU:       fmt.Sprint("SKU-", i),
			Name:      fmt.Sprint("A product called ", i),
			Category:  "garden",
			Price:     1999,
			Stock:     42,
			Active:    true,
			UpdatedAt: time.Now().UTC(),
		})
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

// clientSideHits reads the peer's keys through rueidis's client-side cache, and decodes them as go-redis/cache does.
func (t cachedRows) clientSideHits(b *testing.B) worker {
	client := must(rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{t.rdb.Options().Addr}}))
	b.Cleanup(client.Close)
	ctx, decoder := context.Background(), peercache.New(&peercache.Options{})
	return func(r *rand.Rand) func() {
		return func() {
			reply := client.DoCache(ctx, client.B().Get().Key(t.names[r.IntN(rowCount)]).Cache(), time.Hour)
			must(0, decoder.Unmarshal(must(reply.AsBytes()), new(row)))
		}
	}
}

func BenchmarkCacheHit(b *testing.B) {
	t := newCachedRows(b)
	b.Run("default", func(b *testing.B) {
		ours, peer := t.hits(b, cacheaside.NearOff, nil)
		clientSide := t.clientSideHits(b)
		compare("hit, one caller", "go-redis/cache", t.rdb, 1, ours, peer)
		compare("hit", "go-redis/cache", t.rdb, 64, ours, peer)
		compare("hit, one caller", "rueidis, client-side", t.rdb, 1, ours, clientSide)
		compare("hit", "rueidis, client-side", t.rdb, 64, ours, clientSide)
	})
	b.Run("near", func(b *testing.B) {
		ours, peer := t.hits(b, cacheaside.NearAll, peercache.NewTinyLFU(10*rowCount, time.Hour))
		compare("near-cache hit", "go-redis/cache, local", t.rdb, 64, ours, peer)
	})
}

// BenchmarkColdMiss asks for keys that are not cached. Both sides run the same query, and store its row.
func BenchmarkColdMiss(b *testing.B) {
	type tenant struct{}
	t, ctx, count := newCachedRows(b), context.Background(), new(atomic.Int64)
	tenantOf := func(ctx context.Context) string { return ctx.Value(tenant{}).(string) }
	lookup := must(cacheaside.ByID[row, int64](t.cache, cacheaside.Policy{Partition: tenantOf}))
	peer := peercache.New(&peercache.Options{Redis: t.rdb})
	next := func() (pass string, id int64) { // each pass over the table has new keys
		asked := count.Add(1)
		return fmt.Sprint(asked / rowCount), 1 + asked%rowCount
	}
	ours := func(*rand.Rand) func() {
		return func() {
			pass, id := next()
			must(lookup.Get(context.WithValue(ctx, tenant{}, pass), id))
		}
	}
	plain := testutil.Connect(b, t.db.Dialector, gorm.Config{})
	theirs := func(*rand.Rand) func() {
		return func() {
			pass, id := next()
			must(0, peer.Once(&peercache.Item{
				Key:   fmt.Sprint(pass, ":", id),
				Value: new(row),
				Do: func(*peercache.Item) (any, error) {
					var found row
					return &found, plain.Take(&found, id).Error
				},
			}))
		}
	}
	// bare is the least work that a load can do if it takes a lock, outlives its caller and has a timeout.
	lock := redis.NewScript(`return redis.call('GET', KEYS[1]) or redis.call('SET', KEYS[2], 'owner', 'PX', 1000)`)
	fill := redis.NewScript(`redis.call('SET', KEYS[1], ARGV[1]) return redis.call('DEL', KEYS[2])`)
	bare := func(*rand.Rand) func() {
		return func() {
			pass, id := next()
			key, loaded := fmt.Sprint(pass, ":", id), make(chan struct{})
			go func() {
				ctx, cancel := context.WithTimeout(ctx, time.Minute)
				defer cancel()
				keys := []string{key, key + ":lock"}
				must(lock.Run(ctx, t.rdb, keys).Result())
				must(0, plain.WithContext(ctx).Take(new(row), id).Error)
				close(loaded)
				_ = fill.Run(ctx, t.rdb, keys, "row") // the last may meet a closed client
			}()
			<-loaded
		}
	}
	compare("cold miss, one caller", "go-redis/cache", t.rdb, 1, ours, theirs)
	compare("its bare steps", "go-redis/cache", t.rdb, 1, bare, theirs)
	compare("cold miss", "go-redis/cache", t.rdb, 64, ours, theirs)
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
		loadOurs := func(*gorm.DB, string) (string, error) { return load(0), nil }
		lookup := must(cacheaside.Query(cache, "cold", loadOurs, onRows))
		peerOptions := rueidis.ClientOption{InitAddress: []string{addr}}
		peer := must(rueidisaside.NewClient(rueidisaside.ClientOption{ClientOption: peerOptions}))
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
	fmt.Printf("cold key: %v and %d loads for %d keys; rueidisaside %v and %d loads\n",
		median(times[0]), loads[0].Load(), keys, median(times[1]), loads[1].Load())
}

func BenchmarkHotKeyAcrossTenExpiries(b *testing.B) {
	const loadTime = 200 * time.Millisecond
	rdb, connect := testutil.Client(b, testutil.Redis(b).Addr), testutil.SQLite(b)
	for name, refresh := range map[string]cacheaside.Refresh{
		"OnMiss":       cacheaside.OnMiss,
		"ByOneCaller":  cacheaside.ByOneCaller,
		"InBackground": cacheaside.InBackground,
	} {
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
						longest[i] = max(longest[i], time.Since(began))
						if time.Since(began) > loadTime/2 {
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
		fmt.Printf("%-13s %d reads, %d waited for a load, longest %v\n",
			name, reads.Load(), waited.Load(), longest[0].Round(100*time.Microsecond))
	}
}
