// Package cachetest is the part of the cache's tests that runs on every
// database: on SQLite from cacheaside, and on the servers from the lab.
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

// Database returns a way to connect to a new, empty database.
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

// Open opens a cache that closes with the test, and that a slow machine does not trip.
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

// Ready waits for the cache's filters.
func Ready(t testing.TB, cache *cacheaside.Cache) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	Check(t, cache.Ready(ctx))
}

// Instance is one process with a lookup of each kind.
type Instance struct {
	DB    *gorm.DB
	Cache *cacheaside.Cache
	ByID  *cacheaside.Lookup[Item, int64]
	BySKU *cacheaside.Lookup[Item, string]
	Shelf *cacheaside.Lookup[[]Item, string]

	// More queries of one item, by its id, for the History.
	queries []way
}

func shelf(tx *gorm.DB, category string) (items []Item, err error) {
	err = tx.Preload("Tags", func(tx *gorm.DB) *gorm.DB { return tx.Order("id") }).Where("category = ?", category).Order("id").Find(&items).Error
	if err == nil && len(items) == 0 {
		err = gorm.ErrRecordNotFound
	}
	return items, err
}

// NewInstance declares the lookups. The exported ones have filters.
func NewInstance(t testing.TB, db *gorm.DB, rdb redis.UniversalClient, opts cacheaside.Options) *Instance {
	in := &Instance{DB: db, Cache: Open(t, db, rdb, opts)}
	policy := cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour, Bloom: cacheaside.Bloom{Keys: 100_000}}
	in.ByID = Must(cacheaside.ByID[Item, int64](in.Cache, policy))
	in.BySKU = Must(cacheaside.ByColumn[Item, string](in.Cache, "sku", policy))
	for name, load := range in.itemQueries() {
		in.queries = append(in.queries, way{"the query " + name, Must(cacheaside.Query(in.Cache, name, load, cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour})).Get})
	}
	cached := in.Cache.Scope(cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour})
	in.queries = append(in.queries, way{"a scope", func(ctx context.Context, id int64) (Item, error) {
		return gorm.G[Item](db, cached).Where("id = ?", id).Take(ctx) // by way of ByID's filter
	}})
	in.queries = append(in.queries, way{"a page", in.pageOfItem(cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour})})
	policy.Bloom.Column = "category"
	in.Shelf = Must(cacheaside.Query(in.Cache, "shelf", shelf, policy))
	Ready(t, in.Cache)
	return in
}

// Fleet is instances on one database and one Redis, and a handle that knows no cache.
type Fleet struct {
	Truth     *gorm.DB
	Instances []*Instance
	Connect   func() gorm.Dialector
	Redis     *redis.Client
}

// NewFleet starts one instance for each configuration, on rows 1 to n.
func NewFleet(t testing.TB, database Database, n int, configs ...gorm.Config) *Fleet {
	f := &Fleet{Connect: database(t), Redis: testutil.Client(t, testutil.AnyRedis(t))}
	f.Truth = testutil.Connect(t, f.Connect(), gorm.Config{})
	Seed(t, f.Truth, n)
	for _, cfg := range configs {
		f.Instances = append(f.Instances, NewInstance(t, testutil.Connect(t, f.Connect(), cfg), f.Redis, cacheaside.Options{}))
	}
	return f
}

// SKU names the nth item.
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

// Compare returns an error for the first lookup on any instance that differs from the database.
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
		err = errors.Join(err, compare(in.ByID, keys.IDs, byID), compare(in.BySKU, keys.SKUs, bySKU), compare(in.Shelf, keys.Categories, shelves))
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
