package conns

import (
	"database/sql"
	"fmt"
	"slices"

	"gorm.io/gorm"
)

// These are the names under which dbresolver registers itself and keeps its choices for a statement. They are
// repeated here so that the library need not import dbresolver.
const (
	resolver      = "gorm:db_resolver"
	resolverWrite = resolver + ":write"
	resolverUsing = resolver + ":using"
)

// UsesResolver reports whether dbresolver is installed.
func UsesResolver(db *gorm.DB) bool { return db.Plugins[resolver] != nil }

// PrimaryOf returns the connection that db's query would get with dbresolver.Write, and leaves the statement as it
// is. Loads read from the primary, because a lagging replica's old rows would be cached for a whole TTL.
func PrimaryOf(db *gorm.DB) gorm.ConnPool {
	stmt := db.Statement
	resolve := db.Callback().Query().Get(resolver)
	if resolve == nil || IsTransaction(stmt.ConnPool) {
		return stmt.ConnPool
	}
	defer func(chosen gorm.ConnPool) { stmt.ConnPool = chosen }(stmt.ConnPool)
	_, wasSet := stmt.Settings.LoadOrStore(resolverWrite, struct{}{}) // this setting outranks dbresolver.Read
	if !wasSet {
		defer stmt.Settings.Delete(resolverWrite)
	}
	resolve(db)
	return stmt.ConnPool
}

// ChosenDatabase returns the name that dbresolver.Use has chosen for db's statement, or "".
func ChosenDatabase(db *gorm.DB) string {
	if using, chosen := db.Statement.Clauses[resolverUsing]; chosen {
		return fmt.Sprint(using.Expression)
	}
	return ""
}

// resolversPools returns the pools of dbresolver's sources and replicas, or nil if it is not installed.
func (h *Handle) resolversPools() (all []gorm.ConnPool) {
	pools, installed := h.Root.Plugins[resolver].(interface {
		Call(func(gorm.ConnPool) error) error
	})
	if !installed {
		return nil
	}
	_ = pools.Call(func(pool gorm.ConnPool) error { // Call fails only if this function does
		all = append(all, BarePool(pool))
		return nil
	})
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
