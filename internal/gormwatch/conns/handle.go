package conns

import (
	"database/sql"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Handle is the *gorm.DB that the plugin was installed on. There is one for each plugin, so it also tells one
// cache from another. It is safe for concurrent use.
type Handle struct {
	Root    *gorm.DB
	Pool    gorm.ConnPool // Root's, without wrappers
	Dialect sqlscan.Dialect

	// HandWrittenBegin is true once the program has sent its own BEGIN. Any connection may then be in a
	// transaction, so the plugin starts none.
	HandWrittenBegin atomic.Bool
	// InHandWritten is true while such a transaction is open on the pool.
	InHandWritten atomic.Bool
}

// NewHandle returns that of db.
func NewHandle(db *gorm.DB) *Handle {
	return &Handle{Root: db, Pool: BarePool(db.ConnPool), Dialect: sqlscan.Dialect(db.Name())}
}

// DatabaseOn returns the database that a connection is to. One that does not tell is taken to be to the handle's own.
func (h *Handle) DatabaseOn(m *monitor.Monitor, conn gorm.ConnPool) *monitor.Database {
	db := PoolOf(conn)
	return m.Of(db, func() bool {
		return slices.ContainsFunc(h.resolversPools(), func(pool gorm.ConnPool) bool { return PoolOf(pool) == db })
	})
}

// Databases returns the handle's own, and then those of dbresolver.
func (h *Handle) Databases(m *monitor.Monitor) (all []*monitor.Database) {
	for _, pool := range append([]gorm.ConnPool{h.Pool}, h.resolversPools()...) {
		if d := h.DatabaseOn(m, pool); !slices.Contains(all, d) {
			all = append(all, d)
		}
	}
	return all
}

// AccessBeside says whether a second connection may be used to check the schema, for a statement on conn.
func (h *Handle) AccessBeside(conn gorm.ConnPool) monitor.Access {
	_, holdsOne := conn.(*sql.Conn)
	inTransaction := IsTransaction(conn) || holdsOne && h.HandWrittenBegin.Load()
	switch {
	case h.InHandWritten.Load(), inTransaction && h.Dialect == sqlscan.SQLite:
		return monitor.Never
	case inTransaction, holdsOne:
		return monitor.IfFree
	}
	return monitor.Wait
}
