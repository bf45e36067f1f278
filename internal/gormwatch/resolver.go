package gormwatch

import (
	"fmt"
	"reflect"

	"gorm.io/gorm"
)

// The names under which dbresolver keeps its choices. They spare us its import.
const (
	resolver      = "gorm:db_resolver"
	resolverWrite = resolver + ":write"
	resolverUsing = resolver + ":using"
)

// primaryOf returns the connection that a read would get with dbresolver.Write, and leaves
// the statement as it is. A replica's lag would be cached for a whole TTL.
func primaryOf(db *gorm.DB) gorm.ConnPool {
	stmt, resolve := db.Statement, db.Callback().Query().Get(resolver)
	if resolve == nil || unprepared(unwatched(stmt.ConnPool)) != nil {
		return stmt.ConnPool
	}
	defer func(chosen gorm.ConnPool) { stmt.ConnPool = chosen }(stmt.ConnPool)
	if _, asked := stmt.Settings.LoadOrStore(resolverWrite, struct{}{}); !asked { // it outranks dbresolver.Read
		defer stmt.Settings.Delete(resolverWrite)
	}
	resolve(db)
	return stmt.ConnPool
}

// databaseOf names the database that dbresolver.Use has chosen for a statement, if it has.
func databaseOf(db *gorm.DB) string {
	if using, chosen := db.Statement.Clauses[resolverUsing]; chosen {
		return fmt.Sprint(using.Expression)
	}
	return ""
}

// isOwnPool reports whether a statement's connection is the handle's pool, or one of dbresolver's.
func (p *Plugin) isOwnPool(db *gorm.DB, conn gorm.ConnPool) bool {
	conn = barePool(unwatched(conn))
	if !reflect.TypeOf(conn).Comparable() {
		return false
	}
	if conn == barePool(p.pool) {
		return true
	}
	var found bool
	if pools, installed := db.Plugins[resolver].(interface {
		Call(func(gorm.ConnPool) error) error
	}); installed {
		_ = pools.Call(func(pool gorm.ConnPool) error { // which has no errors but this function's
			found = found || conn == barePool(pool)
			return nil
		})
	}
	return found
}
