package databases

import (
	"database/sql"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/google/uuid"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type item = cachetest.Item

var check = cachetest.Check

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

func TestSQLite(t *testing.T) { cachetest.Run(t, cachetest.SQLite) }

func TestPostgres(t *testing.T) {
	database := servers.Postgres(t)
	cachetest.Run(t, database)
	t.Run("Phantom", func(t *testing.T) {
		testPhantom(t, database, func(pool gorm.ConnPool) gorm.Dialector { return postgres.New(postgres.Config{Conn: pool}) })
	})
	t.Run("FailedSelect", func(t *testing.T) { testFailedSelect(t, database) })
	t.Run("UUID", func(t *testing.T) { testGeneratedUUID(t, database) })
	t.Run("SequenceBehind", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 3, gorm.Config{})
		keys := cachetest.Keys{SKUs: []string{"p1"}}
		check(t, errors.Join(f.Truth.Exec("SELECT setval('items_id_seq', 1, false)").Error, f.Compare(keys)))
		check(t, errors.Join(f.Instances[0].DB.Save([]item{{SKU: "takes row 1"}}).Error, f.Compare(keys)))
	})
}

func TestMariaDB(t *testing.T) {
	database, likeMySQL := servers.MariaDB(t)
	cachetest.Run(t, database)
	t.Run("WithoutReturning", func(t *testing.T) { cachetest.Run(t, likeMySQL) })
	t.Run("Phantom", func(t *testing.T) {
		testPhantom(t, database, func(pool gorm.ConnPool) gorm.Dialector { return mysql.New(mysql.Config{Conn: pool}) })
	})
	t.Run("FailedSelect", func(t *testing.T) { testFailedSelect(t, database) })
	t.Run("Collation", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 1, gorm.Config{})
		in := f.Instances[0]
		found := func() int { return len(must(in.BySKU.GetMany(t.Context(), []string{"CAFE", "cafe ", "cafes"}))) }
		before := found()
		check(t, in.DB.Create(&item{SKU: "café"}).Error)
		during := found()
		check(t, in.DB.Where("sku = ?", "CaFe").Delete(&item{}).Error)
		if after := found(); before != 0 || during != 2 || after != 0 {
			t.Errorf("found %d, %d and %d", before, during, after)
		}
	})
	t.Run("ImplicitCommit", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 3, gorm.Config{})
		check(t, f.Compare(cachetest.Keys{}))
		_ = f.Instances[0].DB.Transaction(func(tx *gorm.DB) error {
			check(t, errors.Join(tx.Create(&item{SKU: "before"}).Error, tx.Exec("TRUNCATE makers").Error, tx.Delete(&item{}, 1).Error))
			return errors.New("too late to roll back")
		})
		check(t, f.Compare(cachetest.Keys{IDs: []int64{1}}))
	})
}

// testPhantom has one more row come to match between the plugin's select and the statement.
func testPhantom(t *testing.T, database cachetest.Database, over func(gorm.ConnPool) gorm.Dialector) {
	for _, write := range []string{"UPDATE items SET category = 'c0' WHERE stock < 2", "DELETE FROM items WHERE stock < 2"} {
		f := cachetest.NewFleet(t, database, 5, gorm.Config{})
		keys, raced := cachetest.Keys{IDs: []int64{5}, SKUs: []string{"p5"}}, false
		pool := &cachetest.HookedPool{DB: must(f.Truth.DB()), Statement: func(query string) {
			if raced = raced || query == write; query == write {
				check(t, errors.Join(f.Instances[0].DB.Model(&item{ID: 5}).Update("stock", 0).Error, f.Compare(keys)))
			}
		}}
		db := cachetest.Connect(t, over(pool), gorm.Config{})
		cachetest.Open(t, db, f.Redis, cacheaside.Options{})
		check(t, db.Transaction(func(tx *gorm.DB) error { return tx.Exec(write).Error }, &sql.TxOptions{Isolation: sql.LevelReadCommitted}))
		if check(t, f.Compare(keys)); !raced {
			t.Error("the hook did not run")
		}
	}
}

// testFailedSelect drops a column that the catalog still names.
func testFailedSelect(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 3, gorm.Config{})
	in := f.Instances[0]
	must(in.ByID.Get(t.Context(), 1))
	check(t, f.Truth.Exec("ALTER TABLE items DROP COLUMN sku").Error)
	check(t, in.DB.Transaction(func(tx *gorm.DB) error { return tx.Table("items").Where("stock = 1").Update("stock", 50).Error }))
	fresh := must(cacheaside.ByID[stockOnly, int64](in.Cache, cacheaside.Policy{}))
	if got := must(fresh.Get(t.Context(), 1)).Stock; got != 50 {
		t.Errorf("stock %d", got)
	}
}

type stockOnly struct{ ID, Stock int64 }

func (stockOnly) TableName() string { return "items" }

func testGeneratedUUID(t *testing.T, database cachetest.Database) {
	type note struct {
		ID   string `gorm:"type:uuid;default:gen_random_uuid()"`
		Text string
	}
	db := cachetest.Connect(t, database(t)(), gorm.Config{})
	check(t, db.AutoMigrate(&note{}))
	cache := cachetest.Open(t, db, nil, cacheaside.Options{MaxLoads: 1})
	filtered := must(cacheaside.ByID[note, string](cache, cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 1000}}))
	unfiltered := must(cacheaside.ByID[note, string](cache, cacheaside.Policy{}))
	cachetest.Ready(t, cache)
	notes := make([]note, 40)
	check(t, db.Create(notes).Error)
	must(filtered.Get(t.Context(), strings.ToUpper(notes[0].ID)))
	if _, err := filtered.Get(t.Context(), uuid.NewString()); !errors.Is(err, gorm.ErrRecordNotFound) || filtered.Stats().Filtered != 1 {
		t.Errorf("%v, %+v", err, filtered.Stats())
	}
	var callers sync.WaitGroup
	for i, n := range notes { // with one slot they share queries
		callers.Go(func() {
			if i%4 == 0 {
				n.ID = n.ID[:8]
			}
			if _, err := unfiltered.Get(t.Context(), n.ID); (err != nil) != (i%4 == 0) {
				t.Errorf("%s: %v", n.ID, err)
			}
		})
	}
	callers.Wait()
}
