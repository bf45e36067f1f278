// Package cachetest is the part of the cache's tests that runs on every
// database: on SQLite from cacheaside, and on the servers from the lab.
//
// A [Fleet] is several caches on one database, beside a handle without a cache that tells the truth. A test writes
// in one of the many ways that GORM offers (a [Form]), and then compares every lookup with the database. A [History]
// checks reads that run concurrently with writes. Start at [Run], in suite.go.
package cachetest

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

// Item is the model under test.
type Item struct {
	ID        int64
	SKU       string `gorm:"uniqueIndex;size:64"`
	Category  string `gorm:"index;size:64;default:none"`
	Stock     int64
	MakerID   *int64
	Tags      []Tag `gorm:"many2many:item_tags"`
	UpdatedAt time.Time
	DeletedAt gorm.DeletedAt
}

// Maker has many items.
type Maker struct {
	ID    int64
	Name  string
	Items []Item
}

// Tag is many-to-many with items.
type Tag struct {
	ID   int64
	Name string
}

// Database creates an empty database, and returns a function that gives a dialector for it.
type Database func(t testing.TB) (connect func() gorm.Dialector)

// Must returns v, and panics on an error in a test's set-up.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Check stops the test on an error.
func Check(t interface {
	Helper()
	Fatal(...any)
}, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Open opens a cache that closes with the test. Unless opts says otherwise, the cache logs nothing, and has a budget
// that a slow machine does not exceed.
func Open(t testing.TB, db *gorm.DB, rdb redis.UniversalClient, opts cacheaside.Options) *cacheaside.Cache {
	if opts.Budget == 0 {
		opts.Budget = testutil.Patient
	}
	if opts.Logger == nil {
		opts.Logger = testutil.Quiet
	}
	cache := Must(cacheaside.Open(db, rdb, opts))
	t.Cleanup(func() { Check(t, cache.Close()) })
	return cache
}

// Ready waits until the cache is ready, which includes building its filters.
func Ready(t testing.TB, cache *cacheaside.Cache) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	Check(t, cache.Ready(ctx))
}

// Instance stands for one process: a cache with a lookup of each kind.
type Instance struct {
	DB    *gorm.DB
	Cache *cacheaside.Cache
	ByID  *cacheaside.Lookup[Item, int64]
	BySKU *cacheaside.Lookup[Item, string]
	Shelf *cacheaside.Lookup[[]Item, string]

	// queries are further ways to read one item by its id, for a History.
	queries []way
}

// shelf loads the items of a category, with their tags.
func shelf(tx *gorm.DB, category string) (items []Item, err error) {
	byID := func(tx *gorm.DB) *gorm.DB { return tx.Order("id") }
	err = tx.Preload("Tags", byID).Where("category = ?", category).Order("id").Find(&items).Error
	if err == nil && len(items) == 0 {
		err = gorm.ErrRecordNotFound
	}
	return items, err
}

// NewInstance opens a cache on db and declares the lookups. The exported lookups have filters, which are built when
// it returns.
func NewInstance(t testing.TB, db *gorm.DB, rdb redis.UniversalClient, opts cacheaside.Options) *Instance {
	in := &Instance{DB: db, Cache: Open(t, db, rdb, opts)}
	policy := cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour, Bloom: cacheaside.Bloom{Keys: 100_000}}
	in.ByID = Must(cacheaside.ByID[Item, int64](in.Cache, policy))
	in.BySKU = Must(cacheaside.ByColumn[Item, string](in.Cache, "sku", policy))
	unfiltered := cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour}
	for name, load := range in.itemQueries() {
		query := Must(cacheaside.Query(in.Cache, name, load, unfiltered))
		in.queries = append(in.queries, way{"the query " + name, query.Get})
	}
	cached := in.Cache.Scope(unfiltered)
	in.queries = append(in.queries, way{"a scope", func(ctx context.Context, id int64) (Item, error) {
		return gorm.G[Item](db, cached).Where("id = ?", id).Take(ctx) // by way of ByID's filter
	}})
	in.queries = append(in.queries, way{"a page", in.pageOfItem(unfiltered)})
	policy.Bloom.Column = "category"
	in.Shelf = Must(cacheaside.Query(in.Cache, "shelf", shelf, policy))
	Ready(t, in.Cache)
	return in
}

// Fleet is some instances that share one database and one Redis. Truth is a handle on that database without a cache.
type Fleet struct {
	Truth     *gorm.DB
	Instances []*Instance
	Connect   func() gorm.Dialector
	Redis     *redis.Client
}

// NewFleet seeds a new database with items 1 to n, and starts one instance for each configuration.
func NewFleet(t testing.TB, database Database, n int, configs ...gorm.Config) *Fleet {
	f := &Fleet{Connect: database(t), Redis: testutil.Client(t, testutil.AnyRedis(t))}
	f.Truth = testutil.Connect(t, f.Connect(), gorm.Config{})
	Seed(t, f.Truth, n)
	for _, cfg := range configs {
		db := testutil.Connect(t, f.Connect(), cfg)
		f.Instances = append(f.Instances, NewInstance(t, db, f.Redis, cacheaside.Options{}))
	}
	return f
}

// SKU returns the SKU that Seed gives item n.
func SKU[N int | int64](n N) string { return fmt.Sprint("p", n) }

// Seed creates the tables, and items 1 to n with their number as stock.
func Seed(t testing.TB, db *gorm.DB, n int) {
	Check(t, db.AutoMigrate(&Maker{}, &Tag{}, &Item{}))
	items := make([]Item, n)
	for i := range items {
		items[i] = Item{SKU: SKU(i + 1), Category: fmt.Sprint("c", i%3), Stock: int64(i + 1)}
	}
	Check(t, db.CreateInBatches(items, 500).Error)
	Check(t, db.Create([]Tag{{Name: "red"}, {Name: "blue"}}).Error)
}

// Keys is the keys that a comparison asks for, besides those of the rows that exist.
type Keys struct {
	IDs              []int64
	SKUs, Categories []string
}

// Compare reads keys, and those of all existing items, through each exported lookup of each instance. It returns an
// error that describes the first difference from the database in each lookup.
func (f *Fleet) Compare(keys Keys) error {
	var items []Item
	if err := f.Truth.Find(&items).Error; err != nil {
		return err
	}
	byID, bySKU, shelves := map[int64]Item{}, map[string]Item{}, map[string][]Item{}
	for _, item := range items {
		byID[item.ID], bySKU[item.SKU] = item, item
		if shelves[item.Category] == nil {
			shelves[item.Category] = Must(shelf(f.Truth, item.Category))
		}
	}
	var err error
	for _, in := range f.Instances {
		err = errors.Join(
			err,
			compare(in.ByID, keys.IDs, byID),
			compare(in.BySKU, keys.SKUs, bySKU),
			compare(in.Shelf, keys.Categories, shelves),
		)
	}
	return err
}

func compare[V any, K comparable](lookup *cacheaside.Lookup[V, K], more []K, want map[K]V) error {
	keys := append([]K(nil), more...)
	for key := range want {
		keys = append(keys, key)
	}
	got, err := lookup.GetMany(context.Background(), keys)
	for _, key := range keys {
		if err == nil && !reflect.DeepEqual(got[key], want[key]) {
			err = fmt.Errorf("key %v:\n  cache    %+v\n  database %+v", key, got[key], want[key])
		}
	}
	return err
}
