// Package conns answers the questions that both of the plugin's paths ask about a statement's connection: which
// pool and database it reaches, and whether it is in a transaction.
//
// A connection here is any gorm.ConnPool, and has up to three layers. GORM's cache of prepared statements is
// outermost, then comes the plugin's own pool or transaction, and then the pool or transaction of database/sql.
//
// Start in conns.go, whose functions look through those layers. The file handle.go has what depends on the
// *gorm.DB, resolver.go what depends on dbresolver, and sending.go what describes one sending of SQL.
package conns

import (
	"database/sql"
	"reflect"
	"sync/atomic"

	"gorm.io/gorm"
)

// Wrapper is embedded in the plugin's pool and transaction, so that this package can look through them.
type Wrapper struct {
	Inner gorm.ConnPool // the pool or the transaction that is wrapped
	Outer gorm.ConnPool // the plugin's pool or transaction, which embeds this Wrapper
	DB    *sql.DB       // the pool behind Inner; nil if Inner does not reveal it
	// IsLikePool is true for a transaction whose first query would get the same answer on any connection of the
	// pool: it began on the handle's own *sql.DB, took no lock, and asked for no stricter isolation.
	IsLikePool bool

	used atomic.Bool // see NoteUse
}

func (w *Wrapper) wrapper() *Wrapper { return w }

// NoteUse records that something has been sent through the wrapper, or may have been.
func (w *Wrapper) NoteUse() {
	if !w.used.Load() { // a store would slow a pool's statements on other cores
		w.used.Store(true)
	}
}

// wrapperOf returns the Wrapper of the plugin's own pool or transaction, and nil for any other connection.
func wrapperOf(conn gorm.ConnPool) *Wrapper {
	embedder, embeds := conn.(interface{ wrapper() *Wrapper })
	if !embeds || embedder.wrapper().Outer != conn { // a disguise embeds one too; see writepath.Disguise
		return nil
	}
	return embedder.wrapper()
}

// IsStandard reports whether conn has the type of one of the three layers, and not a type of another plugin's or of
// the program's.
func IsStandard(conn gorm.ConnPool) bool {
	switch conn.(type) {
	case *gorm.PreparedStmtDB, *gorm.PreparedStmtTX, *sql.DB, *sql.Tx, *sql.Conn:
		return true
	}
	return wrapperOf(conn) != nil
}

// IsTransaction reports whether conn is a transaction, which is any connection that can be committed.
func IsTransaction(conn gorm.ConnPool) bool { return Unprepared(conn) != nil }

// IsUnusedTransaction reports whether conn is a transaction that has no snapshot, lock, write or setting of its own
// yet. Any connection of the pool then answers a query as the transaction would.
func IsUnusedTransaction(conn gorm.ConnPool) bool {
	tx := wrapperOf(Unprepared(conn))
	return tx != nil && tx.IsLikePool && !tx.used.Load()
}

// Same reports whether a and b are the same connection. Where == would panic, because their common type is not
// comparable, they count as the same.
func Same(a, b gorm.ConnPool) bool {
	return reflect.TypeOf(a) == reflect.TypeOf(b) && (a == nil || !reflect.TypeOf(a).Comparable() || a == b)
}

// SQLDB returns the *sql.DB behind conn, in the way that gorm.DB.DB finds it.
func SQLDB(conn gorm.ConnPool) (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{ConnPool: conn}}).DB()
}

// PoolOf returns the *sql.DB that conn comes from, or nil if conn does not reveal that, as with a *sql.Conn.
func PoolOf(conn gorm.ConnPool) *sql.DB {
	switch conn := conn.(type) {
	case *sql.DB:
		return conn
	case *gorm.PreparedStmtDB:
		return PoolOf(conn.ConnPool)
	case *gorm.PreparedStmtTX:
		return PoolOf(conn.Tx)
	}
	if w := wrapperOf(conn); w != nil {
		return w.DB
	}
	db, _ := SQLDB(conn)
	return db
}

// BarePool returns a pool without the plugin's wrapper and GORM's statement cache. It returns a transaction
// unchanged.
func BarePool(conn gorm.ConnPool) gorm.ConnPool {
	if prepared, ok := conn.(*gorm.PreparedStmtDB); ok {
		return BarePool(prepared.ConnPool)
	}
	if w := wrapperOf(conn); w != nil && !IsTransaction(conn) {
		return BarePool(w.Inner)
	}
	return conn
}

// Unprepared returns the transaction under GORM's statement cache, or nil outside a transaction.
func Unprepared(conn gorm.ConnPool) gorm.ConnPool {
	if prepared, ok := conn.(*gorm.PreparedStmtTX); ok {
		return Unprepared(prepared.Tx)
	}
	if _, ok := conn.(gorm.TxCommitter); ok {
		return conn
	}
	return nil
}

// BareTx is like Unprepared, but also removes the plugin's wrapper. The plugin sends its own statements on the
// result, so that it does not watch them.
func BareTx(conn gorm.ConnPool) gorm.ConnPool {
	tx := Unprepared(conn)
	if w := wrapperOf(tx); w != nil {
		return w.Inner
	}
	return tx
}
