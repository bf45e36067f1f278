package conns

import (
	"context"
	"database/sql"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// wrappedPool and wrappedTx stand for the plugin's own pool and transaction. No test here sends any SQL.
type wrappedPool struct {
	gorm.ConnPool
	Wrapper
}

type wrappedTx struct {
	gorm.Tx
	Wrapper
}

func wrapPool(db *sql.DB) *wrappedPool {
	p := &wrappedPool{ConnPool: db}
	p.Inner, p.Outer, p.DB = db, p, db
	return p
}

func wrapTx(db *sql.DB) *wrappedTx {
	tx := &wrappedTx{Tx: new(sql.Tx)}
	tx.Inner, tx.Outer, tx.DB = tx.Tx, tx, db
	return tx
}

func TestPoolIsFoundUnderItsLayers(t *testing.T) {
	db := new(sql.DB)
	for name, conn := range map[string]gorm.ConnPool{
		"bare":                 db,
		"wrapped":              wrapPool(db),
		"wrapped and prepared": &gorm.PreparedStmtDB{ConnPool: wrapPool(db)},
	} {
		if BarePool(conn) != db || PoolOf(conn) != db {
			t.Errorf("%s: the pool was not found", name)
		}
		if IsTransaction(conn) || BareTx(conn) != nil {
			t.Errorf("%s: it was taken for a transaction", name)
		}
	}
}

func TestTransactionIsFoundUnderItsLayers(t *testing.T) {
	db := new(sql.DB)
	tx := wrapTx(db)
	for name, conn := range map[string]gorm.ConnPool{
		"wrapped":              tx,
		"wrapped and prepared": &gorm.PreparedStmtTX{Tx: tx},
	} {
		if Unprepared(conn) != tx || BareTx(conn) != tx.Inner || PoolOf(conn) != db {
			t.Errorf("%s: a layer was not found", name)
		}
		if BarePool(conn) != conn {
			t.Errorf("%s: BarePool has unwrapped a transaction", name)
		}
	}
}

func TestTypeThatEmbedsThePluginsPoolIsNotStandard(t *testing.T) {
	own := wrapPool(new(sql.DB))
	if !IsStandard(own) {
		t.Error("the plugin's pool is not standard")
	}
	if IsStandard(struct{ *wrappedPool }{own}) {
		t.Error("a type that embeds it is standard")
	}
}

func TestTransactionIsUnusedUntilSomethingIsSent(t *testing.T) {
	tx := wrapTx(new(sql.DB))
	if IsUnusedTransaction(tx) {
		t.Error("a transaction that is not like its pool counts as unused")
	}
	tx.IsLikePool = true
	if !IsUnusedTransaction(tx) {
		t.Error("a new transaction counts as used")
	}
	tx.NoteUse()
	if IsUnusedTransaction(tx) {
		t.Error("a used transaction counts as unused")
	}
}

func TestSameComparesAnyConnections(t *testing.T) {
	type uncomparable struct {
		gorm.ConnPool
		_ []int
	}
	db := new(sql.DB)
	for name, c := range map[string]struct {
		a, b gorm.ConnPool
		want bool
	}{
		"one pool":             {db, db, true},
		"two pools":            {db, new(sql.DB), false},
		"two types":            {db, uncomparable{}, false},
		"an uncomparable type": {uncomparable{}, uncomparable{}, true},
		"no connection":        {nil, nil, true},
	} {
		if got := Same(c.a, c.b); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestStatementThatHoldsAConnectionNeverWaitsForASecond(t *testing.T) {
	pool, conn, tx := new(sql.DB), new(sql.Conn), new(sql.Tx)
	for name, c := range map[string]struct {
		dialect            sqlscan.Dialect
		on                 gorm.ConnPool
		hasBegun, isInside bool // of a hand-written transaction
		want               monitor.Access
	}{
		"a pool":                   {dialect: sqlscan.SQLite, on: pool, want: monitor.Wait},
		"a transaction":            {dialect: sqlscan.Postgres, on: tx, want: monitor.IfFree},
		"a transaction on SQLite":  {dialect: sqlscan.SQLite, on: tx, want: monitor.Never},
		"a connection":             {dialect: sqlscan.SQLite, on: conn, want: monitor.IfFree},
		"a connection after BEGIN": {dialect: sqlscan.SQLite, on: conn, hasBegun: true, want: monitor.Never},
		"a pool within BEGIN":      {dialect: sqlscan.Postgres, on: pool, isInside: true, want: monitor.Never},
	} {
		h := &Handle{Dialect: c.dialect}
		h.HandWrittenBegin.Store(c.hasBegun)
		h.InHandWritten.Store(c.isInside)
		if got := h.AccessBeside(c.on); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

// fakeResolver lists its pool as dbresolver does.
type fakeResolver struct {
	gorm.Plugin
	replica gorm.ConnPool
}

func (r fakeResolver) Call(visit func(gorm.ConnPool) error) error { return visit(r.replica) }

func TestOwnPoolsAreTheHandlesAndTheResolvers(t *testing.T) {
	primary, replica := new(sql.DB), new(sql.DB)
	plugins := map[string]gorm.Plugin{resolver: fakeResolver{replica: replica}}
	h := &Handle{Root: &gorm.DB{Config: &gorm.Config{Plugins: plugins}}, Pool: primary}
	if !h.IsOwnPool(wrapPool(primary)) || !h.IsOwnPool(replica) {
		t.Error("one of the handle's pools is not its own")
	}
	if h.IsOwnPool(new(sql.DB)) {
		t.Error("another pool is the handle's own")
	}
}

func TestOnlyTheMarkedContextItselfIsSeen(t *testing.T) {
	marked := MarkSeen(t.Context())
	if ctx, seen := Unmark(marked); !seen || ctx != t.Context() {
		t.Errorf("got %v, %v", ctx, seen)
	}
	if _, seen := Unmark(context.WithoutCancel(marked)); seen {
		t.Error("a derived context is seen")
	}
}
