package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
)

// BenchmarkScopeHit reads the same rows through a scope and through a Query.
func BenchmarkScopeHit(b *testing.B) {
	type products = []querytest.Product
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	s := querytest.NewStore(b, testutil.SQLite, querytest.Deployment{Redis: rdb}, 700)
	db, cached, ctx := s.Writers[0], s.Cache.Scope(forAnHour), context.Background()
	dryRun := s.Truth.Session(&gorm.Session{DryRun: true})
	list := func(size int) func(*gorm.DB, int) *gorm.DB {
		return func(tx *gorm.DB, key int) *gorm.DB { return tx.Where("price >= ?", key).Order("price").Limit(size) }
	}
	for n, c := range []struct {
		name  string
		query func(*gorm.DB, int) *gorm.DB
	}{
		{"1 row", list(1)},
		{"20 rows", list(20)},
		{"500 rows", list(500)},
		{"20, preloaded", func(tx *gorm.DB, key int) *gorm.DB { return list(20)(tx, key).Preload("Brand") }},
	} {
		load := func(tx *gorm.DB, key int) (found products, err error) {
			err = c.query(tx, key).Find(&found).Error
			return found, err
		}
		query := must(cacheaside.Query(s.Cache, fmt.Sprint("list", n), load, forAnHour))
		scope := func(random *rand.Rand) func() {
			return func() {
				must(0, c.query(db.WithContext(ctx).Scopes(cached), random.IntN(100)).Find(new(products)).Error)
			}
		}
		get := func(random *rand.Rand) func() {
			return func() { must(query.Get(ctx, random.IntN(100))) }
		}
		// No scope could be faster than this, since its key is the SQL that GORM builds.
		buildAndGet := func(random *rand.Rand) func() {
			return func() { c.query(dryRun.WithContext(ctx), 0).Find(new(products)); get(random)() }
		}
		compare("scope, "+c.name+", alone", "Query", rdb, 1, scope, get)
		compare("scope, "+c.name, "Query", rdb, 64, scope, get)
		compare("scope, "+c.name, "Query and GORM's SQL", rdb, 64, scope, buildAndGet)
	}
	if stats := s.Cache.Stats().Lookups["(scope)"]; stats.Misses > 1000 || len(stats.Uncached) > 0 {
		b.Errorf("these were not hits: %+v", stats)
	}
}
