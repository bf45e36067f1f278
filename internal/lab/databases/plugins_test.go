package databases

import (
	"errors"
	"fmt"
	"testing"

	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"
	"gorm.io/sharding"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

type parcel struct{ ID, UserID, Weight int64 }

func testPlugins(t *testing.T, database cachetest.Database) {
	for _, order := range []string{"before Open", "after Open"} {
		open := func(w *safetytest.World, plugin gorm.Plugin) safetytest.Instance {
			db := testutil.Connect(w.T, w.Connect(), gorm.Config{})
			if order == "before Open" {
				check(w.T, db.Use(plugin))
				return w.OpenOn(db)
			}
			in := w.OpenOn(db)
			check(w.T, db.Use(plugin))
			return in
		}
		t.Run("sharding "+order, func(t *testing.T) {
			w := safetytest.NewWorld(t, database)
			for _, table := range []string{"parcels", "parcels_0", "parcels_1"} {
				check(t, w.Truth.Table(table).AutoMigrate(&parcel{}))
			}
			config := sharding.Config{
				ShardingKey:         "user_id",
				NumberOfShards:      2,
				PrimaryKeyGenerator: sharding.PKSnowflake,
			}
			in := open(w, sharding.Register(config, "parcels"))
			testSharding(t, in)
			testOrdinaryTableHits(t, in)
		})
		t.Run("dbresolver "+order, func(t *testing.T) {
			w := safetytest.NewWorld(t, database)
			replica := safetytest.NewWorld(t, database, "UPDATE products SET stock = 99")
			resolver := dbresolver.Register(dbresolver.Config{Replicas: []gorm.Dialector{replica.Connect()}})
			in := open(w, resolver.SetMaxOpenConns(7))
			testOrdinaryTableHits(t, in)
			var lagging product
			check(t, in.DB.First(&lagging, 2).Error)
			if most := must(in.DB.DB()).Stats().MaxOpenConnections; most != 7 || lagging.Stock != 99 {
				t.Errorf("the primary may have %d connections, and an uncached read got %+v", most, lagging)
			}
		})
	}
}

func testSharding(t *testing.T, in safetytest.Instance) {
	const shard = "SELECT weight FROM parcels_1 ORDER BY weight"
	byUser := must(cacheaside.Query(in.Cache, "parcels", func(tx *gorm.DB, user int64) (all []parcel, err error) {
		err = tx.Where("user_id = ?", user).Order("weight").Find(&all).Error
		return all, err
	}, safetytest.Lasting))
	expect := func(want ...int64) {
		t.Helper()
		in.Read(in.Truth, shard)
		for range 2 {
			var scoped, stored, looked []int64
			check(t, in.Scoped.Model(&parcel{}).Where("user_id = ?", 1).Order("weight").Pluck("weight", &scoped).Error)
			check(t, in.Truth.Raw(shard).Scan(&stored).Error)
			for _, p := range must(byUser.Get(t.Context(), 1)) {
				looked = append(looked, p.Weight)
			}
			if fmt.Sprint(stored, scoped, looked) != fmt.Sprint(want, want, want) {
				t.Errorf("the shard has %v, the scope %v and the Query %v; want %v", stored, scoped, looked, want)
			}
		}
		in.Warm(shard)
	}
	expect()
	check(t, in.DB.Create(&parcel{UserID: 1, Weight: 1}).Error)
	expect(1)

	undo := errors.New("undo")
	for _, outcome := range []error{undo, nil} {
		err := in.DB.Transaction(func(tx *gorm.DB) error {
			check(t, errors.Join(
				tx.Create(&parcel{UserID: 1, Weight: 2}).Error,
				tx.Create(&parcel{UserID: 1, Weight: 3}).Error,
			))
			return outcome
		})
		if !errors.Is(err, outcome) {
			t.Fatal(err)
		}
	}
	expect(1, 2, 3)
	in.Exec(in.DB, "DELETE FROM parcels_1 WHERE weight = 2")
	check(t, in.DB.Model(&parcel{}).Where("user_id = ? AND weight = ?", 1, 3).Update("weight", 4).Error)
	expect(1, 4)
	check(t, in.DB.Connection(func(conn *gorm.DB) error { return conn.Create(&parcel{UserID: 1, Weight: 5}).Error }))
	in.Read(in.Truth, shard)
	if got := safetytest.Answer(in.Truth, "SELECT * FROM parcels"); got != "[]" {
		t.Errorf("the table that is no shard has %s", got)
	}
}

func testOrdinaryTableHits(t *testing.T, in safetytest.Instance) {
	const second = "SELECT stock FROM products WHERE id = 2"
	products := must(cacheaside.ByID[product, int64](in.Cache, cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 100}}))
	cachetest.Ready(t, in.Cache)
	in.Warm(firstName)
	in.Warm(second)
	must(products.GetMany(t.Context(), []int64{1, 2}))

	added := product{Name: "chair"}
	check(t, in.DB.Create(&added).Error)
	check(t, in.DB.Transaction(func(tx *gorm.DB) error {
		return tx.Model(&product{ID: 1}).Update("name", "new").Error
	}))
	in.Read(in.Truth, firstName)
	got := must(products.GetMany(t.Context(), []int64{1, 2, added.ID}))
	if got[1].Name != "new" || got[added.ID].Name != "chair" {
		t.Errorf("got %v", got)
	}
	if stats := products.Stats(); !in.Read(in.Truth, second) || stats.Hits != 1 || !stats.FilterBuilt {
		t.Errorf("the other rows were invalidated: %+v", in.Cache.Stats())
	}
}
