package journal_test

import (
	"errors"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/journaltest"
)

type item = cachetest.Item

var check = cachetest.Check

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

// start seeds a database, gives it triggers and opens a cache in process.
func start(t *testing.T, db *gorm.DB) (*cacheaside.Lookup[item, int64], *testutil.Log) {
	log := new(testutil.Log)
	cachetest.Seed(t, db, 3)
	check(t, cacheaside.InstallTriggers(db, &item{}))
	cache := cachetest.Open(t, db, nil, cacheaside.Options{Logger: log.Logger()})
	return must(cacheaside.ByID[item, int64](cache, cacheaside.Policy{})), log
}

func TestDatabaseInMemoryGetsNoSecondConnection(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db := testutil.Connect(t, sqlite.Open(":memory:"), gorm.Config{})
		_, log := start(t, db)
		check(t, db.Transaction(func(*gorm.DB) error { time.Sleep(time.Minute); return nil }))
		if open := must(db.DB()).Stats().OpenConnections; open != 1 || log.Count("SetMaxOpenConns(1)") != 1 {
			t.Errorf("%d connections; logged %q", open, log)
		}
	})
}

func TestDatabaseInMemoryWithOneConnectionIsWatched(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db := testutil.Connect(t, sqlite.Open(":memory:"), gorm.Config{})
		must(db.DB()).SetMaxOpenConns(1)
		items, _ := start(t, db)
		must(items.Get(t.Context(), 1))
		must(must(db.DB()).ExecContext(t.Context(), "UPDATE items SET stock = 50"))
		time.Sleep(time.Second)
		if must(items.Get(t.Context(), 1)).Stock != 50 {
			t.Error("the write was not seen")
		}
	})
}

func TestOverdueRowsWaitForATransactionThatHasRead(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
		start(t, db)
		must(must(db.DB()).ExecContext(t.Context(), "UPDATE items SET stock = 50"))
		check(t, db.Transaction(func(tx *gorm.DB) error {
			check(t, tx.First(&item{}, 1).Error)
			time.Sleep(2 * time.Minute)
			return tx.Model(&item{ID: 1}).Update("stock", 7).Error
		}))
	})
}

func TestOverdueRowsAreDeletedBetweenTransactionsThatOverlap(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
		start(t, db)
		must(must(db.DB()).ExecContext(t.Context(), "UPDATE items SET stock = 50"))
		errs := make(chan error)
		for began := time.Now(); time.Since(began) < 62*time.Second; time.Sleep(20 * time.Millisecond) {
			go func() {
				errs <- db.Transaction(func(*gorm.DB) error { time.Sleep(30 * time.Millisecond); return nil })
			}()
			defer func() { check(t, <-errs) }()
		}
		if rows := journaltest.Backlog(db); rows > 0 {
			t.Errorf("%d rows are left", rows)
		}
	})
}

// Without WAL, a delete that waited for the open rows would keep every read out. It
// would also stop the simulated clock for the ten minutes of the busy timeout.
func TestDeletesGiveWayToALongRead(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db := testutil.Connect(t, sqlite.Open(filepath.Join(t.TempDir(), "db")+"?_busy_timeout=600000"), gorm.Config{})
		_, log := start(t, db)
		must(must(db.DB()).ExecContext(t.Context(), "UPDATE items SET stock = 50"))
		rows := must(db.Model(&item{}).Rows())
		defer rows.Close()
		rows.Next()
		time.Sleep(3 * time.Second)
		var timeout int
		check(t, errors.Join(db.Raw("PRAGMA busy_timeout").Scan(&timeout).Error, rows.Err(), rows.Close()))
		time.Sleep(time.Second)
		if timeout != 600_000 || journaltest.Backlog(db) > 0 || log.Count("WARN") > 0 {
			t.Errorf("the timeout is %d; %d rows are left; logged %q", timeout, journaltest.Backlog(db), log)
		}
	})
}

func TestLoneStatementsWhileRedisIsAway(t *testing.T) {
	t.Parallel()
	f := cachetest.NewFleet(t, testutil.SQLite, 3, gorm.Config{})
	db, rdb := testutil.Connect(t, f.Connect(), gorm.Config{}), testutil.Client(t, f.Redis.Options().Addr)
	check(t, cacheaside.InstallJournal(db))
	cachetest.Open(t, db, rdb, cacheaside.Options{})
	check(t, errors.Join(f.Instances[0].Cache.Close(), rdb.Close()))
	check(t, db.Exec("DELETE FROM items WHERE id = 1; VACUUM").Error) // which no transaction may hold

	// With the pool closed, only the statement's own connection can reach the journal.
	before := journaltest.Backlog(f.Truth)
	check(t, db.Connection(func(conn *gorm.DB) error {
		return errors.Join(must(db.DB()).Close(), conn.Exec("DELETE FROM items AS i WHERE i.id = 2").Error)
	}))
	if journaltest.Backlog(f.Truth) == before {
		t.Error("a statement under db.Connection committed without its row in the journal")
	}
}
