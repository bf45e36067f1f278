package conns

import (
	"database/sql"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Handle describes the *gorm.DB that the plugin was installed on. Each plugin has one Handle, so comparing two
// pointers also tells one cache from another. It is safe for concurrent use.
type Handle struct {
	Root    *gorm.DB
	Pool    gorm.ConnPool // Root's pool, without wrappers
	Dialect sqlscan.Dialect

	// HandWrittenBegin is true once the program has sent BEGIN as SQL, and stays true. Any connection may then be
	// in a transaction, so the plugin begins none of its own.
	HandWrittenBegin atomic.Bool
	// InHandWritten is true while such a transaction is open on the pool.
	InHandWritten atomic.Bool
}

// NewHandle returns a Handle for db.
func NewHandle(db *gorm.DB) *Handle {
	return &Handle{Root: db, Pool: BarePool(db.ConnPool), Dialect: sqlscan.Dialect(db.Name())}
}

// DatabaseOn returns the database that conn is connected to. A connection that does not reveal its pool is assumed
// to reach the handle's own database.
func (h *Handle) DatabaseOn(m *monitor.Monitor, conn gorm.ConnPool) *monitor.Database {
	db := PoolOf(conn)
	return m.Of(db, func() bool {
		return slices.ContainsFunc(h.resolversPools(), func(pool gorm.ConnPool) bool { return PoolOf(pool) == db })
	})
}

// Databases returns the handle's own database, followed by those of dbresolver, each once.
func (h *Handle) Databases(m *monitor.Monitor) (all []*monitor.Database) {
	for _, pool := range append([]gorm.ConnPool{h.Pool}, h.resolversPools()...) {
		if d := h.DatabaseOn(m, pool); !slices.Contains(all, d) {
			all = append(all, d)
		}
	}
	return all
}

// AccessBeside says whether a statement on conn may take a second connection to check the schema, and whether it
// may wait for one.
func (h *Handle) AccessBeside(conn gorm.ConnPool) monitor.Access {
	_, holdsConn := conn.(*sql.Conn)
	inTransaction := IsTransaction(conn) || holdsConn && h.HandWrittenBegin.Load()
	switch {
	case h.InHandWritten.Load(), inTransaction && h.Dialect == sqlscan.SQLite:
		return monitor.Never
	case inTransaction, holdsConn:
		return monitor.IfFree
	}
	return monitor.Wait
}
