// Package conns tells what a statement's connection is: which pool and database it reaches, and whether it is in a
// transaction. Both of the plugin's paths ask that.
//
// A connection has up to three layers. GORM's cache of prepared statements is outermost, then comes the plugin's
// own pool or transaction, and then that of database/sql.
package conns

import (
	"database/sql"
	"reflect"
	"sync/atomic"

	"gorm.io/gorm"
)

// Wrapper is embedded in the plugin's pool and transaction, so that this package can look through them.
type Wrapper struct {
	Inner gorm.ConnPool // what it wraps
	Outer gorm.ConnPool // the pool or the transaction that embeds it
	DB    *sql.DB       // nil if Inner does not tell
	// IsLikePool is true for a transaction that has begun on the handle's own *sql.DB, with no lock and no
	// stricter isolation.
	IsLikePool bool

	used atomic.Bool
}

func (w *Wrapper) wrapper() *Wrapper { return w }

// NoteUse records that something has been sent through the wrapper, or may have been.
func (w *Wrapper) NoteUse() {
	if !w.used.Load() { // a store would slow a pool's statements on other cores
		w.used.Store(true)
	}
}

// wrapperOf returns nil unless conn is the plugin's own pool or transaction.
func wrapperOf(conn gorm.ConnPool) *Wrapper {
	embedder, embeds := conn.(interface{ wrapper() *Wrapper })
	if !embeds || embedder.wrapper().Outer != conn { // a disguise embeds one too
		return nil
	}
	return embedder.wrapper()
}

// IsStandard reports whether a connection is of one of the three layers, and not another plugin's or the program's.
func IsStandard(conn gorm.ConnPool) bool {
	switch conn.(type) {
	case *gorm.PreparedStmtDB, *gorm.PreparedStmtTX, *sql.DB, *sql.Tx, *sql.Conn:
		return true
	}
	return wrapperOf(conn) != nil
}

// IsTransaction reports whether a connection can be committed.
func IsTransaction(conn gorm.ConnPool) bool { return Unprepared(conn) != nil }

// IsUnusedTransaction reports whether a connection is in a transaction that has no snapshot, lock, write or setting
// of its own yet. Any connection of the pool then gives the answer that it would get.
func IsUnusedTransaction(conn gorm.ConnPool) bool {
	tx := wrapperOf(Unprepared(conn))
	return tx != nil && tx.IsLikePool && !tx.used.Load()
}

// Same compares two connections without panicking. Two of one type that cannot be compared count as the same.
func Same(a, b gorm.ConnPool) bool {
	return reflect.TypeOf(a) == reflect.TypeOf(b) && (a == nil || !reflect.TypeOf(a).Comparable() || a == b)
}

// SQLDB is gorm.DB.DB for a connection.
func SQLDB(conn gorm.ConnPool) (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{ConnPool: conn}}).DB()
}

// PoolOf returns the pool that a connection is from, or nil if it does not tell, as a *sql.Conn does not.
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

// BarePool returns a pool without the plugin's wrapper and GORM's statement cache.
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

// BareTx is Unprepared without the plugin's wrapper, for the plugin's own statements.
func BareTx(conn gorm.ConnPool) gorm.ConnPool {
	tx := Unprepared(conn)
	if w := wrapperOf(tx); w != nil {
		return w.Inner
	}
	return tx
}
