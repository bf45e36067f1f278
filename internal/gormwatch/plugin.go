// Package gormwatch is the GORM plugin. It watches every statement that GORM sends,
// and invalidates the cached rows that it changes around the outermost commit:
//
//  1. Statement. statement.go sees the finished SQL, and package sqlscan reads it.
//  2. Change set. Package rowdiff finds the keys of the changed rows, and they are
//     added to the transaction's change set, in changes.go. So are those that its
//     foreign keys reach, which package cascade finds.
//  3. Prepare. A write intent stops those rows from being served. Where the SQL shows them,
//     it is opened before the statement. If that fails, the change set goes into package journal's table.
//  4. Commit. No GORM callback runs after an explicit one, so pool.go wraps the
//     connection pool to see it.
//  5. Finish. The change is published, and the intent ends.
//
// Steps 3 to 5 are changes.around. The plugin reads SQL rather than GORM's clauses,
// so every write form, raw ones included, takes this one path. SQL that it does not
// understand invalidates all that it could reach, by the schema that package monitor keeps.
// Writes that bypass GORM are seen only by the
// journal's triggers.
package gormwatch

import (
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
)

const pluginName = "ginshield"

// Cache is the cache as a writer sees it.
type Cache struct {
	Invalidator *invalidate.Invalidator
	Journal     *journal.Journal
	Monitor     *monitor.Monitor
	Tasks       *background.Group
	Logger      *slog.Logger
	// BeginLocks is true if a transaction may take a lock as it begins.
	BeginLocks bool
}

// Plugin stays in a *gorm.DB for good, and does nothing while it has no Cache.
type Plugin struct {
	cache   atomic.Pointer[Cache]
	root    *gorm.DB      // the handle that it was installed on
	pool    gorm.ConnPool // that handle's, without wrappers
	dialect sqlscan.Dialect

	// handWrittenBegin is true once the program has sent its own BEGIN. Any
	// connection may then be in a transaction, so the plugin starts none.
	handWrittenBegin atomic.Bool
	inHandWritten    atomic.Bool // that transaction, on the pool, is still open

	prepared preparedWrites
}

// Name implements gorm.Plugin.
func (*Plugin) Name() string { return pluginName }

// Initialize implements gorm.Plugin. Attach does the work, because dbresolver
// calls this again for each replica.
func (*Plugin) Initialize(*gorm.DB) error { return nil }

// Check returns the pool of a handle that the plugin can be attached to, and its *sql.DB if that can be told.
func Check(db *gorm.DB) (gorm.ConnPool, *sql.DB, error) {
	pool := barePool(db.ConnPool)
	_, poolCommits := pool.(gorm.TxCommitter)
	switch {
	case poolCommits && !isStandard(pool):
		return nil, nil, fmt.Errorf("the connection pool, a %T, has a Commit method of its own, so its transactions cannot be followed", pool)
	case isTransaction(db.Statement.ConnPool):
		return nil, nil, errors.New("the *gorm.DB is a transaction: pass the handle that gorm.Open returned")
	case db.Plugins[pluginName] == nil && !sameConn(barePool(db.Statement.ConnPool), pool):
		return nil, nil, errors.New("the *gorm.DB has a connection of its own: pass the handle that gorm.Open returned")
	}
	return pool, poolOf(pool), checkTransactions(pool)
}

// Attach reports db's writes to cache until Detach. The first call on a db must
// not run beside queries on it.
func Attach(db *gorm.DB, cache *Cache) (*Plugin, error) {
	p, installed := db.Plugins[pluginName].(*Plugin)
	if !installed {
		p = &Plugin{root: db, pool: barePool(db.ConnPool), dialect: sqlscan.Dialect(db.Name())}
		if err := errors.Join(db.Use(p), p.install(db)); err != nil {
			return nil, err
		}
	}
	if !p.cache.CompareAndSwap(nil, cache) {
		return nil, errors.New("the *gorm.DB already has an open cache: share that one")
	}
	return p, nil
}

// Detach stops the reports.
func (p *Plugin) Detach() { p.cache.Store(nil) }

// JournalChanged tells the cache that is open on db, if there is one, that the journal
// or its triggers were installed or removed. Inside a transaction it finds out later.
func JournalChanged(db *gorm.DB) {
	p, installed := db.Plugins[pluginName].(*Plugin)
	if !installed {
		return
	}
	cache := p.cache.Load()
	if cache == nil {
		return
	}
	cache.Journal.SchemaChanged()
	switch tx := unprepared(db.Statement.ConnPool).(type) {
	case nil:
		cache.Journal.Refresh()
	case *transaction:
		tx.afterwards(cache.Journal.SchemaChanged)
	}
}

// Unwatched returns a handle for the cache's own statements on its connections, which the plugin lets pass.
func Unwatched(db *gorm.DB) *gorm.DB { return db.WithContext(followed{db.Statement.Context}) }
