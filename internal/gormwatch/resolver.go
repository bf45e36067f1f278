package gormwatch

import (
	"database/sql"
	"fmt"
	"slices"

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
	if resolve == nil || isTransaction(stmt.ConnPool) {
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

// resolversPools returns dbresolver's sources and replicas, if it is in use.
func (p *Plugin) resolversPools() (all []gorm.ConnPool) {
	if pools, installed := p.root.Plugins[resolver].(interface {
		Call(func(gorm.ConnPool) error) error
	}); installed {
		_ = pools.Call(func(pool gorm.ConnPool) error { // which has no errors but this function's
			all = append(all, barePool(pool))
			return nil
		})
	}
	return all
}

// IsOtherPool reports whether a connection is a *sql.DB that is neither the handle's nor dbresolver's.
func (p *Plugin) IsOtherPool(conn gorm.ConnPool) bool {
	_, isPool := barePool(conn).(*sql.DB)
	return isPool && !p.isOwnPool(conn)
}

// isOwnPool reports whether a connection is the handle's pool, or one of dbresolver's.
func (p *Plugin) isOwnPool(conn gorm.ConnPool) bool {
	conn = barePool(conn)
	is := func(pool gorm.ConnPool) bool { return sameConn(conn, pool) }
	return is(p.pool) || slices.ContainsFunc(p.resolversPools(), is)
}
