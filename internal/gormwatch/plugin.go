// Package gormwatch is the GORM plugin. It wraps the callbacks that send SQL, and during each it puts stand-ins in
// place of the statement's connection. Those see the finished SQL, however the program has made it, and hand it to
// two paths:
//
//   - Package readpath offers a SELECT to a scope, which may answer it, and records what a loader's SELECTs read.
//   - Package writepath finds the rows that a statement changes, and invalidates them around the outermost commit.
//
// Both read SQL with package sqlscan, and judge it by the schema that packages dbschema and monitor keep. Package
// conns tells them what a connection is.
package gormwatch

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
)

const pluginName = "ginshield"

// Plugin stays in a *gorm.DB for good, and does nothing while it has no Cache.
type Plugin struct {
	Handle *conns.Handle
	writes *writepath.Watcher
}

// Name implements gorm.Plugin.
func (*Plugin) Name() string { return pluginName }

// Initialize implements gorm.Plugin. Attach does the work, because dbresolver
// calls this again for each replica.
func (*Plugin) Initialize(*gorm.DB) error { return nil }

// Check returns the pool of a handle that the plugin can be attached to, and its *sql.DB if that can be told.
func Check(db *gorm.DB) (gorm.ConnPool, *sql.DB, error) {
	pool := conns.BarePool(db.ConnPool)
	_, poolCommits := pool.(gorm.TxCommitter)
	switch {
	case poolCommits && !conns.IsStandard(pool):
		return nil, nil, fmt.Errorf("the connection pool, a %T, has a Commit method of its own, so its transactions cannot be followed", pool)
	case conns.IsTransaction(db.Statement.ConnPool):
		return nil, nil, errors.New("the *gorm.DB is a transaction: pass the handle that gorm.Open returned")
	case db.Plugins[pluginName] == nil && !conns.Same(conns.BarePool(db.Statement.ConnPool), pool):
		return nil, nil, errors.New("the *gorm.DB has a connection of its own: pass the handle that gorm.Open returned")
	}
	return pool, conns.PoolOf(pool), checkTransactions(pool)
}

// checkTransactions refuses a pool of the program's own whose transactions could not be told from the pool.
func checkTransactions(pool gorm.ConnPool) error {
	beginner, isOwnKind := pool.(gorm.ConnPoolBeginner)
	if !isOwnKind {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	conn, err := beginner.BeginTx(ctx, nil)
	if err != nil { // the database may be down
		return nil //nolint:nilerr // see above
	}
	tx, commits := conn.(gorm.TxCommitter)
	if !commits {
		return fmt.Errorf("the connection pool, a %T, begins transactions that have no Commit method, so they cannot be followed", pool)
	}
	_ = tx.Rollback() // it has done nothing
	return nil
}

// Attach reports db's writes to cache until Detach. The first call on a db must
// not run beside queries on it.
func Attach(db *gorm.DB, cache *writepath.Cache) (*Plugin, error) {
	p, installed := db.Plugins[pluginName].(*Plugin)
	if !installed {
		handle := conns.NewHandle(db)
		p = &Plugin{Handle: handle, writes: writepath.NewWatcher(handle)}
		if err := errors.Join(db.Use(p), p.install(db)); err != nil {
			return nil, err
		}
	}
	if !p.writes.Attach(cache) {
		return nil, errors.New("the *gorm.DB already has an open cache: share that one")
	}
	return p, nil
}

// Detach stops the reports.
func (p *Plugin) Detach() { p.writes.Detach() }

// Databases returns the handle's own, and then those of dbresolver. There are none after Detach.
func (p *Plugin) Databases() []*monitor.Database {
	cache := p.writes.Cache()
	if cache == nil {
		return nil
	}
	return p.Handle.Databases(cache.Monitor)
}

// JournalChanged tells the cache that is open on db, if there is one, that the journal
// or its triggers were installed or removed. Inside a transaction it finds out later.
func JournalChanged(db *gorm.DB) {
	if p, installed := db.Plugins[pluginName].(*Plugin); installed {
		p.writes.JournalChanged(db.Statement.ConnPool)
	}
}

// SQLTx returns the transaction of database/sql that a handle is in. The plugin does not see
// what is sent through that, and so is told here which tables may be written.
func SQLTx(db *gorm.DB, tables []string) (*sql.Tx, error) {
	tx, err := writepath.HandOut(db.Statement.ConnPool)
	if err != nil {
		return nil, err
	}
	if p, installed := db.Plugins[pluginName].(*Plugin); installed && len(tables) > 0 {
		p.writes.MayWrite(db, tables)
	}
	return tx, nil
}

// Unwatched returns a handle for the cache's own statements on its connections, which the plugin lets pass.
func Unwatched(db *gorm.DB) *gorm.DB { return db.WithContext(conns.MarkSeen(db.Statement.Context)) }
