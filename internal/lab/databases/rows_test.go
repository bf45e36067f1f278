package databases

import (
	"errors"
	"strings"
	"testing"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// The tests here assert G4 where a write's rows are hard to learn without a lock.

// testRenameRace renames a row while another rename of it waits for its lock.
// The second must invalidate the name that it overwrote, not the one that it first saw.
func testRenameRace(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 3, gorm.Config{})
	db, keys := f.Instances[0].DB, cachetest.Keys{SKUs: []string{"p1", "first", "second"}}
	waiters := "SELECT 'waits', count(*) FROM pg_locks WHERE NOT granted"
	if db.Name() == "mysql" {
		waiters = "SHOW GLOBAL STATUS LIKE 'innodb_row_lock_current_waits'"
	}
	first, second, renamed := db.Begin(), db.Begin(), make(chan error)
	check(t, first.Model(&item{ID: 1}).Update("sku", "first").Error)
	go func() { renamed <- second.Model(&item{ID: 1}).Update("sku", "second").Error }()
	testutil.Eventually(t, "the second rename waits", func() bool {
		var n int
		check(t, f.Truth.Raw(waiters).Row().Scan(new(string), &n))
		return n > 0
	})
	check(t, errors.Join(first.Commit().Error, <-renamed, f.Compare(keys)))
	check(t, errors.Join(second.Commit().Error, f.Compare(keys)))
}

// testRedirectedWrite has a trigger put a row in a child table, so that the insert counts no row.
func testRedirectedWrite(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 1, gorm.Config{})
	keys := cachetest.Keys{IDs: []int64{2}, SKUs: []string{"new"}}
	check(t, errors.Join(f.Compare(keys), f.Truth.Exec(`CREATE TABLE new_items () INHERITS (items);
		CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql `+
		`AS 'BEGIN INSERT INTO new_items VALUES (NEW.*); RETURN NULL; END';
		CREATE TRIGGER route BEFORE INSERT ON items FOR EACH ROW EXECUTE FUNCTION route()`).Error))
	check(t, errors.Join(f.Instances[0].DB.Exec("INSERT INTO items (sku) VALUES ('new')").Error, f.Compare(keys)))
}

// testRowsThatLeaveTheirCondition changes rows so that a read-back by their
// condition would find as many rows as were written, and the wrong ones.
func testRowsThatLeaveTheirCondition(t *testing.T, database cachetest.Database) {
	for name, c := range map[string]struct{ setUp, writes string }{
		"by ON UPDATE": {
			"ALTER TABLE items ADD seen datetime DEFAULT '2000-01-01' ON UPDATE now()",
			"UPDATE items SET stock = 1 WHERE seen < '2001-01-01' AND id < 3",
		},
		"by a generated column": {
			"ALTER TABLE items ADD low bool AS (stock <> 1 OR sku = 'p1')",
			"UPDATE items SET stock = 1 WHERE low AND id < 3",
		},
		"by a column named like a keyword": {
			"ALTER TABLE items ADD end int DEFAULT 0",
			"UPDATE items SET end = 5 * (id - 1), stock = stock * stock WHERE end < 3 AND id < 3",
		},
		"by a later statement": {
			"DO 0",
			"INSERT IGNORE INTO items (sku) VALUES ('p1'), ('new'); UPDATE items SET sku = 'newer' WHERE sku = 'new'",
		},
	} {
		t.Run(name, func(t *testing.T) {
			f, keys := cachetest.NewFleet(t, database, 3, gorm.Config{}), cachetest.Keys{IDs: []int64{4, 5}}
			check(t, errors.Join(f.Truth.Exec(c.setUp).Error, f.Compare(keys)))
			check(t, f.Instances[0].DB.Transaction(func(tx *gorm.DB) (err error) {
				for write := range strings.SplitSeq(c.writes, ";") {
					err = errors.Join(err, tx.Exec(write).Error)
				}
				return err
			}))
			check(t, f.Compare(keys))
		})
	}
}

func testArgumentThatChangesBeforeTheCommit(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 4, gorm.Config{})
	check(t, f.Compare(cachetest.Keys{}))
	check(t, f.Instances[0].DB.Transaction(func(tx *gorm.DB) (err error) {
		var id int64
		for id = 1; id <= 3; id++ {
			err = errors.Join(err, restock(items(tx).Where("id = ?", &id)))
		}
		return err
	}))
	check(t, f.Compare(cachetest.Keys{}))
}

// testUpsertOnConvertedValues conflicts on values that the database changes before it compares them.
func testUpsertOnConvertedValues(t *testing.T, database cachetest.Database) {
	for target, values := range map[string][2]any{
		"sku":   {gorm.Expr("lower(?)", "P1"), gorm.Expr("lower(?)", "NEW")},
		"price": {1.001, 2.5},
		"cost":  {"1.001", "2.5"},
	} {
		f, keys := cachetest.NewFleet(t, database, 1, gorm.Config{}), cachetest.Keys{IDs: []int64{100, 101}}
		check(t, errors.Join(
			f.Truth.Exec("ALTER TABLE items ADD price numeric(10, 2) UNIQUE, ADD cost numeric(10, 2) UNIQUE").Error,
			f.Truth.Exec("UPDATE items SET price = 1, cost = 1").Error, f.Compare(keys),
		))
		onTarget := clause.OnConflict{
			Columns:   []clause.Column{{Name: target}},
			DoUpdates: clause.AssignmentColumns([]string{"stock"}),
		}
		rows := []map[string]any{
			{"id": 100, "sku": "a", "stock": 50, target: values[0]},
			{"id": 101, "sku": "b", "stock": 50, target: values[1]},
		}
		check(t, errors.Join(f.Instances[0].DB.Table("items").Clauses(onTarget).Create(rows).Error, f.Compare(keys)))
	}
}

func testKeyOfBytes(t *testing.T, database cachetest.Database) {
	type token struct {
		ID   int64
		Hash string `gorm:"type:bytea;uniqueIndex"`
	}
	db := testutil.Connect(t, database(t)(), gorm.Config{})
	check(t, errors.Join(db.AutoMigrate(&token{}), db.Create([]token{{1, "one"}, {2, "two"}}).Error))
	cache := cachetest.Open(t, db, nil, cacheaside.Options{})
	byHash := must(cacheaside.ByColumn[token, string](cache, "hash", cacheaside.Policy{}))
	found := func() int { return len(must(byHash.GetMany(t.Context(), []string{"one", "two"}))) }
	before := found()
	check(t, db.Delete(&token{}, 1).Error)
	if before != 2 || found() != 1 || byHash.Stats().Hits != 1 {
		t.Errorf("found %d and then %d; %+v", before, found(), byHash.Stats())
	}
}
