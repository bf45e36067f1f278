package gormwatch

import (
	"database/sql"
	"reflect"

	"gorm.io/gorm"
)

// These look through the layers that a statement's connection can have: GORM's cache of
// prepared statements, then the plugin's pool or transaction, and then database/sql's.

// isStandard reports whether a connection is one of those.
func isStandard(conn gorm.ConnPool) bool {
	switch conn.(type) {
	case *pool, *transaction, *gorm.PreparedStmtDB, *gorm.PreparedStmtTX, *sql.DB, *sql.Tx, *sql.Conn:
		return true
	}
	return false
}

func isTransaction(conn gorm.ConnPool) bool { return unprepared(conn) != nil }

func sameConn(a, b gorm.ConnPool) bool {
	return reflect.TypeOf(a) == reflect.TypeOf(b) && (a == nil || !reflect.TypeOf(a).Comparable() || a == b)
}

func sqlDB(conn gorm.ConnPool) (*sql.DB, error) {
	return (&gorm.DB{Config: &gorm.Config{ConnPool: conn}}).DB()
}

// poolOf returns the pool that a connection is from, or nil if it does not tell, as a *sql.Conn does not.
func poolOf(conn gorm.ConnPool) *sql.DB {
	switch conn := conn.(type) {
	case *sql.DB:
		return conn
	case *pool:
		return conn.db
	case *transaction:
		return conn.db
	case *gorm.PreparedStmtDB:
		return poolOf(conn.ConnPool)
	case *gorm.PreparedStmtTX:
		return poolOf(conn.Tx)
	}
	db, _ := sqlDB(conn)
	return db
}

// barePool returns a pool without this plugin's wrapper and GORM's statement cache.
func barePool(conn gorm.ConnPool) gorm.ConnPool {
	switch conn := conn.(type) {
	case *pool:
		return barePool(conn.inner)
	case *gorm.PreparedStmtDB:
		return barePool(conn.ConnPool)
	}
	return conn
}

// unprepared returns the transaction under GORM's statement cache, or nil outside one.
func unprepared(conn gorm.ConnPool) gorm.ConnPool {
	if prepared, ok := conn.(*gorm.PreparedStmtTX); ok {
		return unprepared(prepared.Tx)
	}
	if _, ok := conn.(gorm.TxCommitter); ok {
		return conn
	}
	return nil
}

// bareTx is unprepared without this plugin's wrapper, for the plugin's own statements.
func bareTx(conn gorm.ConnPool) gorm.ConnPool {
	if tx, ok := unprepared(conn).(*transaction); ok {
		return tx.inner
	}
	return unprepared(conn)
}
