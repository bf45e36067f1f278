// Package gormwatch is the GORM plugin. It wraps the callbacks that send SQL, and while one runs it replaces the
// statement's connection with stand-ins. A stand-in is a gorm.ConnPool that sees the finished SQL, however the
// program has built it, and passes it on. The stand-ins belong to two paths:
//
//   - Package readpath offers a SELECT to a scope, which may answer it, and records what a loader's SELECTs read.
//   - Package writepath finds the rows that a statement changes, and invalidates them around the outermost commit.
//
// Both paths parse SQL with package sqlscan, and judge it by the schema that packages dbschema and monitor keep.
// Package conns tells them which pool, database and transaction a connection belongs to.
//
// Start in callbacks.go, at Plugin.around.
package gormwatch

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"
)

const pluginName = "ginshield"

// Plugin connects one *gorm.DB to a cache. Once installed it stays in the handle for good, and it does nothing
// while no cache is attached.
type Plugin struct {
	Handle *conns.Handle
	writes *writepath.Watcher
}

// Name implements gorm.Plugin.
func (*Plugin) Name() string { return pluginName }

// Initialize implements gorm.Plugin, and does nothing. Attach installs the callbacks instead, because dbresolver
// calls Initialize again for each replica.
func (*Plugin) Initialize(*gorm.DB) error { return nil }

// Check returns an error if the plugin could not see the commits of db. Otherwise it returns db's pool without
// wrappers, and the *sql.DB behind that pool, which is nil if the pool does not reveal one.
func Check(db *gorm.DB) (gorm.ConnPool, *sql.DB, error) {
	pool := conns.BarePool(db.ConnPool)
	_, poolCommits := pool.(gorm.TxCommitter)
	switch {
	case poolCommits && !conns.IsStandard(pool):
		return nil, nil, fmt.Errorf("the connection pool, a %T, has a Commit method of its own, "+
			"so its transactions cannot be followed", pool)
	case conns.IsTransaction(db.Statement.ConnPool):
		return nil, nil, errors.New("the *gorm.DB is a transaction: pass the handle that gorm.Open returned")
	case db.Plugins[pluginName] == nil && !conns.Same(conns.BarePool(db.Statement.ConnPool), pool):
		return nil, nil, errors.New("the *gorm.DB has a connection of its own: pass the handle that gorm.Open returned")
	}
	return pool, conns.PoolOf(pool), checkTransactions(pool)
}

// checkTransactions refuses a pool of the program's own type whose transactions have no Commit method, since the
// plugin could not tell such a transaction from a pool. It begins one transaction to find out.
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
		return fmt.Errorf("the connection pool, a %T, begins transactions that have no Commit method, "+
			"so they cannot be followed", pool)
	}
	_ = tx.Rollback() // the transaction has sent nothing
	return nil
}

// Attach has db's writes reported to cache until Detach. The first call on a handle installs the plugin, and must
// not run concurrently with queries on that handle. Attach fails if the handle already has a cache.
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

// Detach stops reporting writes to the cache. The plugin stays installed, and lets statements pass.
func (p *Plugin) Detach() { p.writes.Detach() }

// Databases returns the handle's own database, followed by those of dbresolver. It returns nil after Detach.
func (p *Plugin) Databases() []*monitor.Database {
	cache := p.writes.Cache()
	if cache == nil {
		return nil
	}
	return p.Handle.Databases(cache.Monitor)
}

// JournalChanged tells the cache that is open on db, if there is one, that the journal or its triggers were
// installed or removed. If db is a transaction, the cache finds out only after that has ended.
func JournalChanged(db *gorm.DB) {
	if p, installed := db.Plugins[pluginName].(*Plugin); installed {
		p.writes.JournalChanged(db.Statement.ConnPool)
	}
}

// SQLTx returns the *sql.Tx of the transaction that db is in. The plugin cannot see what is sent through that, so
// the given tables count as changed in full by the transaction.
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

// Unwatched returns a handle whose statements the plugin's pool and transactions pass on without watching them. It
// is for the cache's own statements.
func Unwatched(db *gorm.DB) *gorm.DB { return db.WithContext(conns.MarkSeen(db.Statement.Context)) }
