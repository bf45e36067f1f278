package bench

import (
	"context"
	"fmt"
	"runtime"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// itemsOnPostgres seeds a database and starts two instances on it. It returns a handle without a cache, and the
// second instance's handle and cache.
func itemsOnPostgres(b *testing.B, rows int, opts cacheaside.Options) (plain, db *gorm.DB, cache *cacheaside.Cache) {
	connect, addr := servers.Postgres(b)(b), testutil.Redis(b).Addr
	plain = testutil.Connect(b, connect(), gorm.Config{})
	cachetest.Seed(b, plain, rows)
	for range 2 {
		db = testutil.Connect(b, connect(), gorm.Config{})
		cache = cachetest.Open(b, db, testutil.Client(b, addr), opts)
	}
	return plain, db, cache
}

func firstItems(tx *gorm.DB, n int) (rows []item, err error) {
	err = tx.Where("id <= ?", n).Find(&rows).Error
	return rows, err
}

func itemsByID(tx *gorm.DB, ids []int64) (map[int64]item, error) {
	var rows []item
	err := tx.Find(&rows, ids).Error
	byID := make(map[int64]item, len(rows))
	for _, row := range rows {
		byID[row.ID] = row
	}
	return byID, err
}

// BenchmarkReads times a hit and a miss of each way to read, for one caller.
func BenchmarkReads(b *testing.B) {
	plain, db, cache := itemsOnPostgres(b, 5000, cacheaside.Options{})
	ctx, scoped := context.Background(), cache.Scope(forAnHour).On(db)
	byID := must(cacheaside.ByID[item, int64](cache, forAnHour))
	bySKU := must(cacheaside.ByColumn[item, string](cache, "sku", forAnHour))
	query := must(cacheaside.Query(cache, "first", firstItems, forAnHour))
	many := must(cacheaside.QueryMany(cache, "many", itemsByID, forAnHour, "items.id"))
	loadPlain := func(_ context.Context, n int) ([]item, error) { return firstItems(plain, n) }
	function := must(cacheaside.Func(cache, "func", loadPlain, forAnHour))
	for _, rows := range []int{1, 20, 5000} {
		ids, skus, repeats := upTo(rows), make([]string, rows), 20+2000/rows
		for i, id := range ids {
			skus[i] = cachetest.SKU(id)
		}
		for _, way := range []struct {
			name string
			read func()
		}{
			{"ByID", func() { must(byID.GetMany(ctx, ids)) }},
			{"ByColumn", func() { must(bySKU.GetMany(ctx, skus)) }},
			{"Query", func() { must(query.Get(ctx, rows)) }},
			{"QueryMany", func() { must(many.GetMany(ctx, ids)) }},
			{"Func", func() { must(function.Get(ctx, rows)) }},
			{"a scope", func() { must(firstItems(scoped, rows)) }},
		} {
			var uncached, misses, hits []time.Duration
			for range repeats {
				restock(plain, "id = ?", 1) // or a scope would copy its last scan of the same rows
				must(0, cache.InvalidateTables(ctx, &item{}))
				must(0, function.Invalidate(ctx, rows))
				uncached = append(uncached, timed(func() { must(firstItems(plain, rows)) }))
				misses = append(misses, timed(way.read))
			}
			for range repeats {
				began := time.Now()
				way.read()
				hits = append(hits, time.Since(began))
			}
			fmt.Printf("%4d rows, %-9s a hit %10v, a miss %9v; a query of those rows by their range %v\n",
				rows, way.name, median(hits), median(misses), median(uncached))
		}
	}
}

// BenchmarkLargeMiss counts the bytes that a scope's miss of 20,000 rows allocates, with its fill.
func BenchmarkLargeMiss(b *testing.B) {
	const rows = 20_000
	plain, db, cache := itemsOnPostgres(b, rows, cacheaside.Options{MaxValueBytes: 8 << 20})
	scoped := cache.Scope(forAnHour).On(db)
	allocated := func(db *gorm.DB, limit int) float64 {
		restock(plain, "id = ?", 1) // as in BenchmarkReads
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		must(firstItems(db, limit))
		time.Sleep(50 * time.Millisecond)
		runtime.ReadMemStats(&after)
		return float64(after.TotalAlloc-before.TotalAlloc) / (1 << 20)
	}
	var ours, uncached []float64
	for n := range 11 {
		ours = append(ours, allocated(scoped, rows+n))
		uncached = append(uncached, allocated(plain, rows+n))
	}
	fmt.Printf("%.1f MiB, without the cache %.1f MiB, ratio %.2f; %d were too large to keep\n",
		median(ours), median(uncached), median(ours)/median(uncached), cache.Stats().Lookups["(scope)"].Oversized)
}
