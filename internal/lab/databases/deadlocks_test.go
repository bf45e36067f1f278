package databases

import (
	"database/sql"
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// The tests here assert G10 under load: where plain GORM has no deadlock, the plugin has none.

const (
	workers    = 8
	seededRows = 64
)

var readCommitted = &sql.TxOptions{Isolation: sql.LevelReadCommitted}

type order struct {
	ID    int64
	Lines []line
}

type line struct {
	ID      int64
	OrderID int64 `gorm:"uniqueIndex:order_line"`
	N       int64 `gorm:"uniqueIndex:order_line"`
	Amount  int64
}

// review has a foreign key to an item, so inserting one takes a shared lock on that row.
type review struct{ ID, ItemID int64 }

// turn is one transaction's place in a run.
type turn struct {
	worker, n int64
	*rand.Rand
}

// newShop returns a seeded database, which is cached by id and by SKU if the plugin is wanted.
func newShop(t *testing.T, database cachetest.Database, plugin bool) *gorm.DB {
	db := testutil.Connect(t, database(t)(), gorm.Config{})
	cachetest.Seed(t, db, seededRows)
	check(t, db.AutoMigrate(&order{}, &line{}, &review{}))
	if plugin {
		cache := cachetest.Open(t, db, nil, cacheaside.Options{})
		must(cacheaside.ByID[item, int64](cache, cacheaside.Policy{}))
		must(cacheaside.ByColumn[item, string](cache, "sku", cacheaside.Policy{}))
		must(cacheaside.ByID[order, int64](cache, cacheaside.Policy{}))
		must(cacheaside.ByID[line, int64](cache, cacheaside.Policy{}))
	}
	return db
}

// contend runs transactions from several workers at once, and counts those that
// fail over a lock. It returns one of the other errors.
func contend(
	db *gorm.DB, transactions int64, opts *sql.TxOptions, write func(*gorm.DB, turn) error,
) (deadlocks int64, other error) {
	var count atomic.Int64
	var failure atomic.Pointer[error]
	var all sync.WaitGroup
	for worker := range int64(workers) {
		all.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for n := range transactions / workers {
				err := db.Transaction(func(tx *gorm.DB) error { return write(tx, turn{worker, n, random}) }, opts)
				if err != nil && strings.Contains(strings.ToLower(err.Error()), "lock") {
					count.Add(1)
				} else if err != nil {
					failure.Store(&err)
				}
			}
		})
	}
	all.Wait()
	if err := failure.Load(); err != nil {
		other = *err
	}
	return count.Load(), other
}

func items(tx *gorm.DB) *gorm.DB { return tx.Model(&item{}) }

func restock(rows *gorm.DB) error { return rows.Update("stock", gorm.Expr("stock + 1000")).Error }

// hazards are workloads that are free of deadlocks as written, and that a
// locking select beside each statement would ruin.
var hazards = map[string]struct {
	opts  *sql.TxOptions
	write func(*gorm.DB, turn) error
}{
	"create with children that have a two-column key": {nil, func(tx *gorm.DB, _ turn) error {
		return tx.Create(&order{Lines: []line{{N: 1}, {N: 2}}}).Error
	}},
	"upsert on a two-column key": {nil, func(tx *gorm.DB, at turn) error {
		onKey := clause.OnConflict{
			Columns:   []clause.Column{{Name: "order_id"}, {Name: "n"}},
			DoUpdates: clause.AssignmentColumns([]string{"amount"}),
		}
		return tx.Clauses(onKey).Create(&line{OrderID: -1 - at.worker, N: 1, Amount: at.n + 1}).Error
	}},
	"update by an unindexed condition": {readCommitted, func(tx *gorm.DB, at turn) error {
		own := tx.Exec("UPDATE items SET maker_id = ? WHERE id = ?", at.worker, at.worker+1).Error
		return errors.Join(own, tx.Exec("UPDATE items SET stock = stock + 1 WHERE maker_id = ?", at.worker).Error)
	}},
	"update by a range": {nil, func(tx *gorm.DB, at turn) error {
		if at.worker%2 == 0 && tx.Name() == "mysql" { // PostgreSQL scans in an order that changes with each update
			return tx.Exec("UPDATE items SET stock = stock + 1 WHERE sku > ''").Error
		}
		return errors.Join(restock(items(tx).Where("id = ?", 9)), restock(items(tx).Where("id = ?", 10)))
	}},
	"update and delete by condition beside child inserts": {nil, func(tx *gorm.DB, at turn) error {
		switch at.worker {
		case 0:
			return tx.Exec("UPDATE items SET stock = stock + 1 WHERE sku LIKE 'p%'").Error
		case 1, 2:
			return tx.Exec("DELETE FROM items WHERE sku LIKE 'p%' AND id % 100 = 99").Error
		}
		return errors.Join(tx.Create(&review{ItemID: 9}).Error, tx.Create(&review{ItemID: 10}).Error)
	}},
	"update of a unique column": {nil, func(tx *gorm.DB, at turn) error {
		if at.worker > 0 {
			return items(tx).Where("id = ?", 1).Update("sku", cachetest.SKU(1000*at.worker+at.n)).Error
		}
		if tx.Name() == "mysql" { // there the shared lock would deadlock with plain GORM too
			return restock(items(tx).Where("id = ?", 1))
		}
		return errors.Join(tx.Create(&review{ItemID: 1}).Error, restock(items(tx).Where("id = ?", 1)))
	}},
}

func testDeadlocks(t *testing.T, database cachetest.Database) {
	for name, hazard := range hazards {
		t.Run(name, func(t *testing.T) {
			var deadlocks [2]int64
			for i, plugin := range []bool{false, true} {
				db := newShop(t, database, plugin)
				check(t, db.Exec("ALTER TABLE reviews ADD FOREIGN KEY (item_id) REFERENCES items (id)").Error)
				var err error
				deadlocks[i], err = contend(db, 800, hazard.opts, hazard.write)
				check(t, err)
			}
			t.Logf("deadlocks in 800 transactions: %d plain, %d with the plugin", deadlocks[0], deadlocks[1])
			if deadlocks[0] == 0 && deadlocks[1] > 0 {
				t.Error("the plugin made writes fail")
			}
		})
	}
}

// testConcurrentForms runs each write form against itself. Some forms deadlock
// now and then on their own, so a deadlock with the plugin is followed by more
// runs, and it is ours if it keeps coming while plain GORM has none.
func testConcurrentForms(t *testing.T, database cachetest.Database) {
	const transactions, moreRuns, chance = 96, 10, 8
	for _, form := range cachetest.FormsOn(newShop(t, database, false)) {
		t.Run(form.Name, func(t *testing.T) {
			var hold time.Duration
			write := func(tx *gorm.DB, at turn) error {
				id, fresh := 1+at.Int64N(workers), 1000*(at.worker+1)+at.n
				defer time.Sleep(hold)
				return form.Write(tx, cachetest.Args{
					ID:       id,
					Other:    1 + at.Int64N(workers),
					NewID:    fresh,
					SKU:      cachetest.SKU(id),
					NewSKU:   cachetest.SKU(fresh),
					Category: "c1",
					N:        at.Int64N(5),
				})
			}
			run := func(plugin bool) (deadlocks int64) {
				t.Run("", func(t *testing.T) {
					// The other errors come from keys that are taken.
					deadlocks, _ = contend(newShop(t, database, plugin), transactions, nil, write)
				})
				return deadlocks
			}
			plain, ours := run(false), run(true)
			for runs := 0; plain == 0 && ours > 0 && runs < moreRuns; runs++ {
				hold = time.Millisecond // so that the plugin's own moment before a commit makes no difference
				plain += run(false)
				ours += run(true)
			}
			if plain == 0 && ours > chance {
				t.Errorf("%d deadlocks with the plugin, and none without", ours)
			}
		})
	}
}
