package journaltest

import (
	"database/sql"
	"errors"
	"flag"
	"slices"
	"sync"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// outsideLag's default leaves room for a busy machine. Another test asserts the promised second, on a simulated clock.
var outsideLag = flag.Duration("outside-lag", 3*time.Second,
	"after which a history's reads must see another program's write")

func testHistory(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	for _, cfg := range []gorm.Config{{PrepareStmt: true}, {SkipDefaultTransaction: true}} {
		db := testutil.Connect(t, f.Connect(), cfg)
		f.Instances = append(f.Instances, cachetest.NewInstance(t, db, f.Redis, cacheaside.Options{}))
	}
	h, began := cachetest.NewHistory(), time.Now()
	h.Outside = f.Truth
	h.Lag = func(writer *gorm.DB) time.Duration {
		if writer == f.Truth {
			return *outsideLag
		}
		return 0
	}
	h.Run(f.Instances, 2, func() bool {
		return h.Ops.Load() < *cachetest.HistoryOps || time.Since(began) < 2**outsideLag
	})
	h.Verify(t)
	f.Await()
	f.AwaitPruned()
}

// testCommitOrder commits the journal row with the lower id last. The reader must not wait for that row meanwhile.
func testCommitOrder(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	if f.Truth.Name() == "sqlite" {
		return // SQLite has one writer at a time
	}
	first := f.Truth.Begin()
	defer first.Rollback()
	check(t, first.Exec("UPDATE items SET stock = 50 WHERE id = 1").Error)
	// One row at a time, since MySQL may answer IN on so small a table with a scan, which would wait for row 1.
	for _, id := range []string{"2", "4", "5"} {
		f.Outside("UPDATE items SET stock = 60 WHERE id = " + id)
	}
	f.Await()
	f.AwaitPruned()
	check(t, errors.Join(first.Exec("UPDATE items SET stock = 70 WHERE id = 3").Error, first.Commit().Error))
	f.Await()
}

// testLateCommit commits lower ids while the reader has rows that it cannot delete.
func testLateCommit(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	if f.Truth.Name() == "sqlite" {
		return
	}
	f.AwaitPruned()
	f.Outside(pick(f.Truth, "",
		"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$; "+
			"CREATE TRIGGER refuse BEFORE DELETE ON ginshield_journal EXECUTE FUNCTION refuse()",
		"CREATE TRIGGER refuse BEFORE DELETE ON ginshield_journal FOR EACH ROW SIGNAL SQLSTATE '45000'"))
	var late []*gorm.DB
	for id := 1; id <= 3; id += 2 {
		tx := f.Truth.Begin()
		defer tx.Rollback()
		check(t, errors.Join(
			tx.Exec("UPDATE items SET stock = 50 WHERE id = ?", id).Error,
			f.Truth.Exec("UPDATE items SET stock = 60 WHERE id = ?", id+1).Error,
		))
		late = append(late, tx)
	}
	f.Await()
	for _, tx := range slices.Backward(late) { // first between the reported ids, then below them
		check(t, tx.Commit().Error)
		f.Await()
	}
}

// testHandWrittenBegin sends BEGIN through a pool of one connection, as a script may. The journal's reader must
// keep off that connection, since its deletes would commit the script's transaction.
func testHandWrittenBegin(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	if f.Truth.Name() == "postgres" {
		return // pgx drops a connection that returns to the pool in a transaction
	}
	key := ReadTurn(t, f.Redis)
	must(f.DB.DB()).SetMaxOpenConns(1)
	check(t, errors.Join(f.DB.Exec("BEGIN").Error, f.DB.Exec("UPDATE items SET stock = 50 WHERE id = 1").Error))
	turn := func() bool { return must(f.Redis.Exists(t.Context(), key).Result()) == 1 }
	testutil.Eventually(t, "the reader has stopped", func() bool { return !turn() })
	for began := time.Now(); time.Since(began) < time.Second; {
		if turn() {
			t.Fatal("the reader has used the transaction's connection")
		}
	}
	check(t, f.DB.Exec("ROLLBACK").Error)
	f.Outside("UPDATE items SET stock = stock + 10")
	f.Await()
	if must(f.ByID.Get(t.Context(), 1)).Stock != 11 {
		t.Error("the transaction was committed")
	}
}

// testBrokenReader has an instance that reaches Redis, and not the database.
func testBrokenReader(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	key := ReadTurn(t, f.Redis)
	f.AwaitPruned()
	check(t, must(f.DB.DB()).Close())
	testutil.Eventually(t, "it has failed", func() bool { return f.Log.Count("cannot be read") == 1 })
	check(t, f.Redis.Del(t.Context(), key).Err())
	for began := time.Now(); time.Since(began) < time.Second; {
		if must(f.Redis.Exists(t.Context(), key).Result()) == 1 {
			t.Fatal("it has taken the turn to read")
		}
	}
	if lines := f.Log.Count("cannot be read"); lines != 1 {
		t.Errorf("the failure was logged %d times", lines)
	}
}

// testContention asserts G10: writers of different rows never fail, however hard the journal is read and pruned.
func testContention(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	cutOff, rdb := testutil.Connect(t, f.Connect(), gorm.Config{}), testutil.Client(t, f.Redis.Options().Addr)
	cachetest.Open(t, cutOff, rdb, cacheaside.Options{})
	check(t, rdb.Close())
	handles := []*gorm.DB{f.Truth, f.DB, cutOff}
	levels := []sql.IsolationLevel{sql.LevelReadCommitted, sql.LevelRepeatableRead}

	var writers sync.WaitGroup
	errs := make([]error, len(handles)*len(levels))
	for i := range errs {
		restock := func(tx *gorm.DB) error {
			return tx.Exec("UPDATE items SET stock = stock + 1 WHERE id = ?", i+1).Error
		}
		writers.Go(func() {
			for n := 0; n < 100 && errs[i] == nil; n++ {
				errs[i] = handles[i%len(handles)].Transaction(func(tx *gorm.DB) error {
					return errors.Join(restock(tx), restock(tx))
				}, &sql.TxOptions{Isolation: levels[i%len(levels)]})
			}
		})
	}
	done := make(chan struct{})
	go func() { writers.Wait(); close(done) }()
	for reading := true; reading; f.ReadNow() {
		select {
		case <-done:
			reading = false
		default:
		}
	}
	check(t, errors.Join(errs...))
	f.Await()
	if f.Log.Count("WARN") > 0 {
		t.Errorf("logged %s", &f.Log)
	}
}

// testPruneByHand runs the statements in docs/databases.md.
func testPruneByHand(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	check(t, f.Cache.Close())
	f.Outside("UPDATE items SET stock = 50", "INSERT INTO items (id, sku) VALUES (20, 'p20')")
	for range 2 {
		f.Outside("DELETE FROM ginshield_journal WHERE id > 0",
			"INSERT INTO ginshield_journal (format, kind, table_name, data) VALUES (1, 'table', '*', '')")
	}
	f.Instances[0] = cachetest.NewInstance(t, f.DB, f.Redis, cacheaside.Options{})
	check(t, f.Compare(cachetest.Universe)) // at once: an instance reads the journal before it trusts the store
}
