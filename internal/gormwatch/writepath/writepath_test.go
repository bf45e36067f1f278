package writepath

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

// These test the parts that need no Cache. Whole writes are tested in ../plugin_test.go.

// wrappedPool returns the plugin's pool on a new database, which has an empty table of items.
func wrappedPool(t *testing.T) *pool {
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	if err := db.Exec("CREATE TABLE items (id integer)").Error; err != nil {
		t.Fatal(err)
	}
	p, _ := NewWatcher(conns.NewHandle(db)).WrapPool(db.ConnPool).(*pool)
	return p
}

func begin(t *testing.T, p *pool) *transaction {
	conn, err := p.BeginTx(t.Context(), nil)
	tx, isWrapped := conn.(*transaction)
	if err != nil || !isWrapped {
		t.Fatalf("got a %T, %v", conn, err)
	}
	return tx
}

func TestFunctionsRunAroundTheEndOfATransaction(t *testing.T) {
	for name, end := range map[string]func(*transaction) error{
		"commit":   (*transaction).Commit,
		"rollback": (*transaction).Rollback,
	} {
		tx := begin(t, wrappedPool(t))
		hasEnded := transactionEnded(tx.Inner)
		var steps []string
		tx.afterEnd(func() { steps = append(steps, fmt.Sprint("after: ended ", hasEnded())) })
		tx.beforeEnd(func(gorm.ConnPool) { steps = append(steps, fmt.Sprint("before: ended ", hasEnded())) })
		if err := end(tx); err != nil {
			t.Fatal(err)
		}
		if want := []string{"before: ended false", "after: ended true"}; !slices.Equal(steps, want) {
			t.Errorf("%s: got %q", name, steps)
		}
	}
}

func TestConnectionIsNotUsedBesideOpenRows(t *testing.T) {
	for _, leftOpen := range []bool{true, false} {
		tx := begin(t, wrappedPool(t))
		rows, err := tx.QueryContext(t.Context(), "SELECT 1")
		if err != nil {
			t.Fatal(err)
		}
		tx.noteOpenRows(rows)
		if !leftOpen {
			rows.Close()
		}
		used := false
		tx.beforeEnd(func(gorm.ConnPool) { used = true })
		if err := tx.Commit(); err != nil {
			t.Fatal(err)
		}
		if used == leftOpen {
			t.Errorf("rows left open: %v, connection used: %v", leftOpen, used)
		}
	}
}

func TestPreparedWriteJoinsTheTransactionThatItIsGivenTo(t *testing.T) {
	p := wrappedPool(t)
	defer p.closeResender()
	stmt, err := p.PrepareContext(t.Context(), "INSERT INTO items VALUES (?)")
	if err != nil {
		t.Fatal(err)
	}
	defer stmt.Close()
	if _, isWatched := p.watcher.prepared.queryOf(stmt); !isWatched {
		t.Error("the statement goes straight to its driver")
	}
	if _, err := stmt.Exec(1); err != nil {
		t.Fatal(err)
	}
	tx := begin(t, p)
	_, err = tx.StmtContext(t.Context(), stmt).Exec(2)
	if err := errors.Join(err, tx.Rollback()); err != nil {
		t.Fatal(err)
	}
	var ids string
	err = p.QueryRowContext(t.Context(), "SELECT group_concat(id) FROM items").Scan(&ids)
	if err != nil || ids != "1" {
		t.Errorf("got %q, %v, want only the row from outside the transaction", ids, err)
	}
}

func TestOnlyPlainQueriesAreSureNotToWrite(t *testing.T) {
	for query, want := range map[string]bool{
		"SELECT lower(name) FROM items": true,
		"SELECT restock(1)":             false,
		"DELETE FROM items":             false,
		"CALL restock()":                false,
		"SET search_path = other":       false,
		"BEGIN":                         false,
	} {
		if got := onlyReads(sqlscan.Writes(query, nil, sqlscan.Postgres)); got != want {
			t.Errorf("%s: got %v", query, got)
		}
	}
}

func TestAnotherPluginCannotEndADisguisedTransaction(t *testing.T) {
	tx := begin(t, wrappedPool(t))
	db := &gorm.DB{Statement: &gorm.Statement{ConnPool: tx}}
	Disguise(db)
	disguised, _ := db.Statement.ConnPool.(gorm.TxCommitter)
	if err := errors.Join(disguised.Commit(), disguised.Rollback()); err != nil {
		t.Fatal(err)
	}
	Undisguise(db)
	if db.Statement.ConnPool != tx {
		t.Errorf("the connection is a %T", db.Statement.ConnPool)
	}
	if err := tx.Commit(); err != nil {
		t.Errorf("the transaction had ended: %v", err)
	}
}

func TestTransactionThatIsHandedOutCountsAsUsed(t *testing.T) {
	p := wrappedPool(t)
	if _, err := HandOut(p); err == nil {
		t.Error("a pool was handed out")
	}
	tx := begin(t, p)
	defer tx.Rollback() //nolint:errcheck // it has sent nothing
	tx.IsLikePool = true
	if got, err := HandOut(tx); err != nil || got != tx.Inner {
		t.Fatalf("got %v, %v", got, err)
	}
	if conns.IsUnusedTransaction(tx) {
		t.Error("the transaction counts as unused")
	}
}

func TestLostAnswerIsToldFromARefusal(t *testing.T) {
	for _, c := range []struct {
		err  error
		lost bool
	}{
		{&net.OpError{Op: "read", Err: errors.New("connection reset")}, true},
		{context.Canceled, true},
		{context.DeadlineExceeded, true},
		{driver.ErrBadConn, true},
		{fmt.Errorf("commit: %w", io.ErrUnexpectedEOF), true},
		{errors.New("invalid connection"), true},
		{errors.New("deadlock detected"), false},
		{sql.ErrTxDone, false},
	} {
		if got := mayStillRun(c.err); got != c.lost {
			t.Errorf("%v: got %v", c.err, got)
		}
	}
}

func TestWriteThatCannotBeProbedIsAssumedToLastAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hasEnded := transactionEnded(unpreparable{})
		time.Sleep(time.Minute)
		if hasEnded() {
			t.Error("it ended early")
		}
		time.Sleep(time.Millisecond)
		if !hasEnded() {
			t.Error("it has not ended")
		}
	})
}
