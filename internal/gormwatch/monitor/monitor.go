// Package monitor keeps an instance's knowledge of its databases current, and says when
// that knowledge is not enough to cache by.
//
// A cached answer is right only for the schema that it was read from, and for a connection
// like the one that read it. So for each connection pool, a Database follows two things:
//
//   - The schema (check.go). It is checked every second unless the instance is idle, and before a name is first
//     used. A change invalidates the tables that it concerns, on every instance (changes.go). A record in the
//     store lets an instance that starts find the changes that were made before it ran (record.go).
//   - The session (session.go): the role and the settings. Instances share entries only if their sessions were
//     equal at the start. An instance whose connections may have changed since then caches nothing.
//
// Start in database.go, at Database.Prepare, which statements call to get the schema.
package monitor

import (
	"cmp"
	"context"
	"database/sql"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// maxOthers bounds the pools that are remembered besides the handle's own, since a program may have a pool for each
// tenant.
const maxOthers = 1000

// Config connects a Monitor to the rest of the cache.
type Config struct {
	Dialect sqlscan.Dialect
	// Store keeps the fleet's record of each schema, under a key that starts with Key. It is nil if no entry
	// outlives this process.
	Store store.Store
	Key   string
	// Invalidate is called when anything in some tables may have changed. The tables may include fleet.AnyTable.
	// opening is true for what the first reading of a schema finds, when the instance has declared no lookup yet.
	Invalidate func(tables []string, opening bool)
	// Flushes returns a number that changes whenever the store may have lost the record.
	Flushes func() uint32
	Tasks   *background.Group
	Logger  *slog.Logger
}

// Monitor holds a Database for each pool that the program uses, and says whether their state allows caching. It is
// safe for concurrent use.
type Monitor struct {
	cfg Config
	// Main is the database of the handle that the cache was opened on.
	Main *Database

	// unsettled counts the databases whose old entries may not have been invalidated yet, and doubted those whose
	// sessions are in doubt. Either holds up all caching. With these counts, a hit need not visit each database.
	unsettled, doubted atomic.Int32
	contextKeys        atomic.Pointer[[]*contextKey]
	contextChooses     atomic.Bool // some statement's context has had a value under one of contextKeys
	hasOthers          atomic.Bool // some statement has used a pool that is not the handle's own
	paused, closed     atomic.Bool
	activity           activity

	mu     sync.RWMutex // guards the fields below
	own    map[*sql.DB]*Database
	others map[*sql.DB]*Database
}

// Start reads the schema and the session of the handle's database, and keeps checking them in the background. db is
// the *sql.DB behind pool, or nil if pool does not expose one.
func Start(cfg Config, pool gorm.ConnPool, db *sql.DB) *Monitor {
	m := &Monitor{cfg: cfg, others: map[*sql.DB]*Database{}}
	m.activity.waking = make(chan struct{}, 1)
	m.contextKeys.Store(new([]*contextKey))
	m.Main = newDatabase(m, pool, db, true)
	m.own = map[*sql.DB]*Database{db: m.Main}
	if !cfg.Dialect.IsKnown() {
		cfg.Logger.Warn("ginshield: only SQLite, PostgreSQL, MySQL and MariaDB can be cached; "+
			"every read goes to the database", "database", cfg.Dialect)
	}
	m.Main.start()
	return m
}

// Of returns the Database of a pool, or Main if db is nil. For a pool that it has not seen, it calls isOwn. A pool
// that is the handle's own, as dbresolver's are, is checked in the background like the main one. Any other pool is
// checked only as it is used.
func (m *Monitor) Of(db *sql.DB, isOwn func() bool) *Database {
	if db == nil || db == m.Main.db {
		return m.Main
	}
	m.mu.RLock()
	d := cmp.Or(m.own[db], m.others[db])
	m.mu.RUnlock()
	if d != nil {
		return d
	}
	own := isOwn()
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.own
	if !own {
		known = m.others
		m.hasOthers.Store(true)
	}
	if len(m.others) >= maxOthers {
		clear(m.others)
	}
	if known[db] == nil {
		known[db] = newDatabase(m, db, db, own)
	}
	return known[db]
}

// Pause keeps background checks off the pools until Resume, and waits up to callerWait for the main pool's check to
// end. A program that has sent its own BEGIN on the pool counts on getting the same connection for each statement.
func (m *Monitor) Pause() {
	m.paused.Store(true)
	select {
	case m.Main.polling <- struct{}{}:
		<-m.Main.polling
	case <-time.After(callerWait):
	}
}

// Resume undoes Pause.
func (m *Monitor) Resume() { m.paused.Store(false) }

// Settled reports whether the entries in the store belong to the schemas as this instance knows them.
func (m *Monitor) Settled() bool { return m.unsettled.Load() == 0 && m.Main.Known() }

// Uniform reports whether every statement so far has gone to the handle's own databases, on connections that are alike.
func (m *Monitor) Uniform() bool {
	return m.doubted.Load() == 0 && !m.contextChooses.Load() && !m.hasOthers.Load()
}

// Obstacle returns the reason why a caller may not be given what other callers have loaded, or "" if there is none.
// It is called before each read, and first checks the schema if that is out of date or the instance has been idle.
// partitioned reports whether the read's entries are kept apart by the value under a context key.
func (m *Monitor) Obstacle(ctx context.Context, partitioned func(key any) bool) readset.Obstacle {
	if m.closed.Load() {
		return readset.PoolClosed
	}
	m.Observe(ctx)
	m.wake(ctx)
	if m.Main.Current() == nil && m.Main.Known() && !m.paused.Load() {
		// Check now, since a check during the load would invalidate the load's result.
		m.Main.Check(ctx, IfFree)
	}
	if m.doubted.Load() > 0 {
		return readset.SessionChanged
	}
	for _, k := range *m.contextKeys.Load() {
		if k.inUse.Load() && (ctx.Value(k.key) == nil || !partitioned(k.key)) {
			return readset.ContextChooses
		}
	}
	return ""
}

// MissingGrants returns the grants that the role lacks in the handle's own databases, sorted.
func (m *Monitor) MissingGrants() (grants []string) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for _, d := range m.own {
		if s := d.Last(); s != nil {
			grants = append(grants, s.MissingGrants...)
		}
	}
	slices.Sort(grants)
	return slices.Compact(grants)
}
