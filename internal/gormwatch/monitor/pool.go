package monitor

import (
	"context"
	"errors"
)

// HasFreeConnection reports whether a statement would get a connection without waiting for another statement.
func (d *Database) HasFreeConnection() bool { return d.mayConnect(IfFree) }

// AllowsSecondConnection reports whether a query may run beside the program's own.
func (m *Monitor) AllowsSecondConnection() bool {
	return !m.paused.Load() && m.Main.allowsSecondConnection()
}

// allowsSecondConnection is false for SQLite in memory, unless the pool is limited to one connection. A second
// connection could be to a second, empty database, and would stay in the pool.
func (d *Database) allowsSecondConnection() bool {
	return !d.inMemory.Load() || d.db != nil && d.db.Stats().MaxOpenConnections == 1
}

// Closed reports whether the program has closed the main pool. The program may well go on writing through a new
// pool, which nothing here watches, so a closed pool ends caching for good.
func (m *Monitor) Closed() bool {
	if m.closed.Load() || m.Main.db == nil || m.cfg.Tasks.Stopped() {
		return m.closed.Load()
	}
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	// An open pool says that the context has ended, and takes no connection. A closed pool's error is not exported.
	if _, err := m.Main.db.Conn(ended); errors.Is(err, context.Canceled) {
		return m.closed.Load()
	}
	wasClosed := m.closed.Swap(true)
	if !wasClosed {
		m.cfg.Logger.Error("ginshield: the database's pool has been closed under an open cache, " +
			"which has stopped caching. " +
			"Writes through a new *gorm.DB invalidate nothing on any instance until cacheaside.Open is called on it")
	}
	return true
}
