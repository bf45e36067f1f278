package databases

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

// The tests here assert G10 one statement at a time. Those in deadlocks_test.go do so under load.

func column(tx *sql.Tx, query string) (values []string) {
	rows := must(tx.Query(query))
	defer rows.Close()
	for rows.Next() {
		var value string
		must(0, rows.Scan(&value))
		values = append(values, value)
	}
	return must(values, rows.Err())
}

// postgresLocks lists transaction ids, table locks that can block a write, and
// the rows that are locked without having been written.
func postgresLocks(tx *sql.Tx) string {
	return fmt.Sprint(column(tx, `SELECT locktype || ' ' || coalesce(relation::regclass::text, '') || ' ' || mode `+
		`FROM pg_locks
		WHERE pid = pg_backend_pid() AND (locktype = 'transactionid' `+
		`OR relation::regclass::text IN ('items', 'notes') AND mode <> 'AccessShareLock')
		UNION ALL SELECT 'row ' || id FROM items WHERE xmax::text = (txid_current() % 4294967296)::text ORDER BY 1`))
}

var innodbLock = regexp.MustCompile(`index (\S+) of table \S+\.(\S+) trx id \d+ (.*)|Record lock, (heap) no`)

// innodbLocks has a line for each locked record or gap, with its index and mode.
func innodbLocks(tx *sql.Tx) string {
	var engine, name, status, kind string
	must(0, tx.QueryRow("SHOW ENGINE INNODB STATUS").Scan(&engine, &name, &status))
	_, status, _ = strings.Cut(status, "LIST OF TRANSACTIONS")
	var locks []string
	for _, match := range innodbLock.FindAllStringSubmatch(status, -1) {
		if match[4] == "" {
			kind = strings.Join(match[1:4], " ")
		} else {
			locks = append(locks, kind)
		}
	}
	return strings.Join(slices.Sorted(slices.Values(locks)), "\n")
}

// missingForms match no row, or fewer than they look at.
var missingForms = func() (forms []cachetest.Form) {
	conditions := []string{
		"id = 1 AND stock = 99", "sku = 'p1' AND stock = 99", "id = 99", "sku = 'p11'", "id IN (1, 2) AND stock = 2",
	}
	writes := []string{
		"UPDATE items SET sku = 'z', id = 50 WHERE ", "UPDATE items SET stock = 0 WHERE ", "DELETE FROM items WHERE ",
	}
	for _, where := range conditions {
		for _, write := range writes {
			forms = append(forms, cachetest.Form{Name: write + where, Write: func(db *gorm.DB, _ cachetest.Args) error {
				return db.Exec(write + where).Error
			}})
		}
	}
	return forms
}()

// testSameLocks compares the locks that each form holds at its commit, with and without the plugin.
func testSameLocks(t *testing.T, s server) {
	plain := testutil.Connect(t, s.database(t)(), gorm.Config{})
	cachetest.Seed(t, plain, 9)
	check(t, querytest.Exec(plain, `
		CREATE TABLE notes (id bigint PRIMARY KEY, item_id bigint, `+
		`FOREIGN KEY (item_id) REFERENCES items (id) ON DELETE CASCADE ON UPDATE CASCADE);
		INSERT INTO notes SELECT id, id FROM items`))
	var handles [2]*gorm.DB
	var held string
	for i := range handles {
		// Each commit is undone, so that every form meets the same rows.
		pool := &cachetest.HookedPool{DB: must(plain.DB()), BeforeCommit: func(tx *sql.Tx) {
			held = s.locks(tx)
			_ = tx.Rollback()
		}}
		handles[i] = testutil.Connect(t, s.over(pool), gorm.Config{})
	}
	cache := cachetest.Open(t, handles[1], nil, cacheaside.Options{})
	must(cacheaside.ByID[item, int64](cache, cacheaside.Policy{}))
	must(cacheaside.ByColumn[item, string](cache, "sku", cacheaside.Policy{}))
	must(must(cacheaside.Query(cache, "notes", func(tx *gorm.DB, category string) (n int64, err error) {
		err = tx.Model(&item{}).Joins("JOIN notes ON notes.item_id = items.id").
			Where("category = ? AND stock > 0", category).Count(&n).Error
		return n, err
	}, cacheaside.Policy{})).Get(t.Context(), "c0"))
	compare := func(form cachetest.Form, level sql.IsolationLevel) (locks [2]string) {
		for i, db := range handles {
			write := func(tx *gorm.DB) error { return form.Write(tx, cachetest.FormArgs) }
			err := db.Transaction(write, &sql.TxOptions{Isolation: level})
			locks[i] = held
			if !errors.Is(err, sql.ErrTxDone) {
				t.Fatalf("%s: %v", form.Name, err)
			}
		}
		return locks
	}
	withLocks := 0
	for _, level := range []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable} {
		for _, form := range slices.Concat(cachetest.FormsOn(plain), missingForms) {
			locks := compare(form, level)
			// The server's plan, and the rows that it has yet to purge, vary from one
			// moment to the next. A lock of ours would be there every time.
			for try := 0; locks[0] != locks[1] && try < 50; try++ {
				time.Sleep(20 * time.Millisecond)
				locks = compare(form, level)
			}
			if locks[0] != locks[1] {
				t.Errorf("%s at %v holds:\n%s\nand with the plugin:\n%s", form.Name, level, locks[0], locks[1])
			}
			if len(locks[0]) > len("[]") {
				withLocks++
			}
		}
	}
	if withLocks < len(cachetest.FormsOn(plain)) {
		t.Errorf("locks were seen in only %d cases", withLocks)
	}
}

func testLockTimeoutIsWaitedOnce(t *testing.T, s server) {
	f := cachetest.NewFleet(t, s.database, 3, gorm.Config{})
	timeout, holds := "SET LOCAL lock_timeout = 10", []string{"UPDATE items SET stock = 0", "LOCK TABLE items"}
	if f.Truth.Name() == "mysql" {
		timeout, holds = "SET innodb_lock_wait_timeout = 0", holds[:1]
	}
	failures := 0
	pool := &cachetest.HookedPool{DB: must(f.Truth.DB()), Failed: func() { failures++ }}
	db := testutil.Connect(t, s.over(pool), gorm.Config{})
	cachetest.Open(t, db, f.Redis, cacheaside.Options{})
	for _, hold := range holds {
		holder := f.Truth.Begin()
		check(t, holder.Exec(hold).Error)
		for _, write := range []string{
			"UPDATE items SET stock = 5 WHERE id = 1",
			"UPDATE items SET sku = 'x' WHERE id = 1",
			"DELETE FROM items WHERE stock < 3",
		} {
			failures = 0
			err := db.Transaction(func(tx *gorm.DB) error {
				return errors.Join(tx.Exec(timeout).Error, tx.Exec(write).Error)
			})
			if err == nil || !strings.Contains(err.Error(), "timeout") || failures > 1 {
				t.Errorf("%s beside %s: %d statements failed: %v", write, hold, failures, err)
			}
		}
		check(t, holder.Rollback().Error)
	}
}

func testCommitBesideOpenRows(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 3, gorm.Config{})
	check(t, f.Compare(cachetest.Keys{}))
	tx := f.Instances[0].DB.Begin()
	check(t, restock(items(tx).Where("id = ?", 1)))
	rows := must(items(tx).Rows())
	defer rows.Close()
	rows.Next()
	check(t, errors.Join(rows.Err(), tx.Commit().Error, f.Compare(cachetest.Keys{})))
}

func testOneTransactionID(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 9, gorm.Config{})
	var own, next int64
	check(t, f.Instances[0].DB.Transaction(func(tx *gorm.DB) error {
		return errors.Join(
			tx.Raw("SELECT txid_current()").Scan(&own).Error,
			restock(items(tx).Where("id = ?", 1)), restock(items(tx).Where("stock < ?", 5)),
			tx.Save(&item{ID: 6, SKU: "six"}).Error, tx.Unscoped().Delete(&item{}, 7).Error,
		)
	}))
	// Autovacuum may take one transaction id. Savepoints that lock rows would take four.
	check(t, f.Truth.Raw("SELECT txid_current()").Scan(&next).Error)
	if next-own > 2 {
		t.Errorf("the transaction took %d ids", next-own)
	}
}

// testWriterWithFewRights writes as a role that may not read the cached column, nor see every row.
func testWriterWithFewRights(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 5, gorm.Config{})
	keys := cachetest.Keys{IDs: []int64{2, 6}, SKUs: []string{"p2", "new"}}
	as := func(role string, writes map[string]int64) {
		for write, rows := range writes {
			check(t, errors.Join(f.Compare(keys), f.Instances[0].DB.Transaction(func(tx *gorm.DB) error {
				check(t, tx.Exec("SET LOCAL ROLE "+role).Error)
				if result := tx.Exec(write); result.Error != nil || result.RowsAffected != rows {
					t.Errorf("%s: %d rows, %v", write, result.RowsAffected, result.Error)
				}
				return nil
			}), f.Compare(keys)))
		}
	}
	check(t, f.Truth.Exec("CREATE ROLE narrow; GRANT SELECT (id, stock), UPDATE, DELETE ON items TO narrow").Error)
	as("narrow", map[string]int64{"UPDATE items SET stock = 9 WHERE id = 1": 1, "DELETE FROM items WHERE stock = 2": 1})
	check(t, f.Truth.Exec(`CREATE ROLE blind; GRANT ALL ON items, items_id_seq TO blind; `+
		`ALTER TABLE items ENABLE ROW LEVEL SECURITY;
		CREATE POLICY u ON items FOR UPDATE USING (true); CREATE POLICY i ON items FOR INSERT WITH CHECK (true)`).Error)
	as("blind", map[string]int64{"UPDATE items SET category = 'c2' WHERE 1 = 1": 4})
	as("blind", map[string]int64{
		"INSERT INTO items (sku) VALUES ('new')":          1,
		"INSERT INTO items (sku) VALUES (lower('NEWER'))": 1,
	})
}

func testSnapshotIsNotFixedEarly(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 3, gorm.Config{})
	check(t, f.Instances[0].DB.Transaction(func(tx *gorm.DB) error {
		var row item
		check(t, errors.Join(
			restock(items(tx).Where("id = ?", 1)),
			restock(items(f.Truth).Where("id = ?", 3)),
			tx.Take(&row, 3).Error,
		))
		if row.Stock != 1003 {
			t.Errorf("the transaction's first read saw a stock of %d", row.Stock)
		}
		return nil
	}))
}

// testColumnThatChangesType repeats writes that the driver has kept prepared.
func testColumnThatChangesType(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 4, gorm.Config{})
	db := f.Instances[0].DB
	must(db.DB()).SetMaxOpenConns(1)
	write := func(id int64) error {
		return errors.Join(
			db.Unscoped().Delete(&item{}, id).Error,
			db.Save(&item{ID: id + 1, SKU: cachetest.SKU(10 * id)}).Error,
		)
	}
	check(t, errors.Join(write(1), f.Truth.Exec("ALTER TABLE items ALTER sku TYPE varchar(128)").Error, write(3)))
}

func testOtherPartitionsAreLeftAlone(t *testing.T, database cachetest.Database) {
	type part struct {
		ID  int64
		SKU string `gorm:"uniqueIndex"`
	}
	db := testutil.Connect(t, database(t)(), gorm.Config{})
	check(t, db.Exec(`CREATE TABLE parts (id bigint, sku text, stock int, region text) PARTITION BY LIST (region);
		CREATE TABLE eu PARTITION OF parts FOR VALUES IN ('eu'); `+
		`CREATE TABLE us PARTITION OF parts FOR VALUES IN ('us');
		INSERT INTO parts VALUES (1, 'a', 0, 'eu')`).Error)
	cache := cachetest.Open(t, db, nil, cacheaside.Options{})
	must(cacheaside.ByColumn[part, string](cache, "sku", cacheaside.Policy{}))
	const locksOnUS = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND relation = 'us'::regclass"
	for _, set := range []string{"stock = 5", "sku = 'b'"} {
		var locks int
		check(t, db.Transaction(func(tx *gorm.DB) error {
			return errors.Join(tx.Exec("UPDATE parts SET "+set+" WHERE id = 1 AND region = 'eu'").Error,
				tx.Raw(locksOnUS).Scan(&locks).Error)
		}))
		if locks > 0 {
			t.Errorf("setting %s locked the other partition", set)
		}
	}
}

// The server goes on waiting for the lock after its client has gone, and then commits.
func TestWriteThatOutlastsItsContextOnMariaDB(t *testing.T) {
	t.Parallel()
	const lockWait = 19 * time.Second // longer than a write intent lasts by itself
	w := safetytest.NewWorld(t, servers.MariaDB(t))
	in, holder := w.Open(), w.Truth.Begin()
	products := in.Products()
	w.Exec(holder, "SELECT * FROM products WHERE id = 1 FOR UPDATE")
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if in.DB.WithContext(ctx).Exec("UPDATE products SET stock = 0 WHERE id = 1").Error == nil {
		t.Fatal("it has not waited")
	}
	time.Sleep(lockWait)
	must(products.Get(t.Context(), 1))
	check(t, holder.Commit().Error)
	testutil.Eventually(t, "it commits", func() bool {
		return safetytest.Answer(w.Truth, "SELECT 1 FROM products WHERE stock = 0") != "[]"
	})
	if got := must(products.Get(t.Context(), 1)); got.Stock != 0 {
		t.Errorf("got %+v", got)
	}
	testutil.Eventually(t, "the row is cached again", func() bool {
		must(products.Get(t.Context(), 1))
		return products.Stats().Hits > 0
	})
}
