package conns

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

// UsesResolver reports whether dbresolver is installed.
func UsesResolver(db *gorm.DB) bool { return db.Plugins[resolver] != nil }

// PrimaryOf returns the connection that a read would get with dbresolver.Write, and leaves
// the statement as it is. A replica's lag would be cached for a whole TTL.
func PrimaryOf(db *gorm.DB) gorm.ConnPool {
	stmt, resolve := db.Statement, db.Callback().Query().Get(resolver)
	if resolve == nil || IsTransaction(stmt.ConnPool) {
		return stmt.ConnPool
	}
	defer func(chosen gorm.ConnPool) { stmt.ConnPool = chosen }(stmt.ConnPool)
	if _, asked := stmt.Settings.LoadOrStore(resolverWrite, struct{}{}); !asked { // it outranks dbresolver.Read
		defer stmt.Settings.Delete(resolverWrite)
	}
	resolve(db)
	return stmt.ConnPool
}

// ChosenDatabase names the database that dbresolver.Use has chosen for a statement, if it has.
func ChosenDatabase(db *gorm.DB) string {
	if using, chosen := db.Statement.Clauses[resolverUsing]; chosen {
		return fmt.Sprint(using.Expression)
	}
	return ""
}

// resolversPools returns dbresolver's sources and replicas, if it is in use.
func (h *Handle) resolversPools() (all []gorm.ConnPool) {
	if pools, installed := h.Root.Plugins[resolver].(interface {
		Call(func(gorm.ConnPool) error) error
	}); installed {
		_ = pools.Call(func(pool gorm.ConnPool) error { // which has no errors but this function's
			all = append(all, BarePool(pool))
			return nil
		})
	}
	return all
}

// IsOtherPool reports whether a connection is a *sql.DB that is neither the handle's nor dbresolver's.
func (h *Handle) IsOtherPool(conn gorm.ConnPool) bool {
	_, isPool := BarePool(conn).(*sql.DB)
	return isPool && !h.IsOwnPool(conn)
}

// IsOwnPool reports whether a connection is the handle's pool, or one of dbresolver's.
func (h *Handle) IsOwnPool(conn gorm.ConnPool) bool {
	conn = BarePool(conn)
	is := func(pool gorm.ConnPool) bool { return Same(conn, pool) }
	return is(h.Pool) || slices.ContainsFunc(h.resolversPools(), is)
}
