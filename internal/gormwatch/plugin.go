// Package gormwatch is the GORM plugin. It watches every statement that GORM sends,
// and invalidates the cached rows that it changes around the outermost commit:
//
//  1. Statement. statement.go sees the finished SQL, and package sqlscan reads it.
//  2. Change set. Package rowdiff finds the keys of the changed rows, and they are
//     added to the transaction's change set, in changes.go. So are those that its
//     foreign keys reach, which package cascade finds.
//  3. Prepare. Write intents stop those keys from being served or cached, and the
//     change set is recorded in Redis. If that fails, it goes into package journal's table.
//  4. Commit. No GORM callback runs after an explicit one, so pool.go wraps the
//     connection pool to see it.
//  5. Finish. New keys are announced, and the intents are deleted.
//
// Steps 3 to 5 are changes.around. The plugin reads SQL rather than GORM's clauses,
// so every write form, raw ones included, takes this one path. SQL that it does not
// understand invalidates whole tables. Writes that bypass GORM are seen only by the
// journal's triggers.
package gormwatch

import (
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/journal"
	"github.com/ginshield/ginshield/internal/gormwatch/rowdiff"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const pluginName = "ginshield"

// Cache is the cache as a writer sees it.
type Cache struct {
	Invalidator *invalidate.Invalidator
	Journal     *journal.Journal
	Tasks       *background.Group
	Logger      *slog.Logger
}

// Plugin stays in a *gorm.DB for good, and does nothing while it has no Cache.
type Plugin struct {
	cache    atomic.Pointer[Cache]
	pool     gorm.ConnPool
	database rowdiff.Database

	keys       dbschema.Memo[keysOf, dbschema.ForeignKeys]
	tables     dbschema.Memo[sqlscan.Table, *dbschema.Table]
	warnOfKeys sync.Once

	// handWrittenBegin is true once the program has sent its own BEGIN. Any
	// connection may then be in a transaction, so the plugin starts none.
	handWrittenBegin atomic.Bool
	inHandWritten    atomic.Bool // that transaction, on the pool, is still open
}

// Name implements gorm.Plugin.
func (*Plugin) Name() string { return pluginName }

// Initialize implements gorm.Plugin. Attach does the work, because dbresolver
// calls this again for each replica.
func (*Plugin) Initialize(*gorm.DB) error { return nil }

// Attach reports db's writes to cache until Detach. The first call on a db must
// not run beside queries on it.
func Attach(db *gorm.DB, cache *Cache) (*Plugin, error) {
	if _, inTx := db.Statement.ConnPool.(gorm.TxCommitter); inTx {
		return nil, errors.New("the *gorm.DB is a transaction: pass the handle that gorm.Open returned")
	}
	p, installed := db.Plugins[pluginName].(*Plugin)
	if !installed {
		p = &Plugin{pool: db.ConnPool, database: rowdiff.Database{Dialect: sqlscan.Dialect(db.Name())}}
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

func (p *Plugin) canReadSchema() bool { return dbschema.Readable(p.database.Dialect) }

// schemaChanged follows DDL. If that ran in a transaction, it is called again at the end of that.
func (p *Plugin) schemaChanged(in gorm.ConnPool) {
	if tx, ok := in.(*transaction); ok {
		tx.altered.Store(true)
	}
	p.keys.Forget()
	p.tables.Forget()
	if cache := p.cache.Load(); cache != nil {
		cache.Journal.SchemaChanged()
	}
}

// JournalChanged tells the cache that is open on db, if there is one, that the journal
// or its triggers were installed or removed. Inside a transaction it finds out later.
func JournalChanged(db *gorm.DB) {
	p, installed := db.Plugins[pluginName].(*Plugin)
	if !installed {
		return
	}
	tx := unprepared(db.Statement.ConnPool)
	p.schemaChanged(tx)
	if cache := p.cache.Load(); cache != nil && tx == nil {
		cache.Journal.Refresh()
	}
}

type chain interface {
	Get(name string) func(*gorm.DB)
	Replace(name string, fn func(*gorm.DB)) error
}

func (p *Plugin) install(db *gorm.DB) (err error) {
	db.ConnPool = p.wrapPool(db.ConnPool)
	db.Statement.ConnPool = p.wrapPool(db.Statement.ConnPool)
	wrap := func(c chain, name string, around func(func(*gorm.DB)) func(*gorm.DB)) {
		if next := c.Get(name); next != nil {
			err = errors.Join(err, c.Replace(name, around(next)))
		}
	}
	callbacks := db.Callback()
	for name, c := range map[string]chain{"gorm:create": callbacks.Create(), "gorm:update": callbacks.Update(), "gorm:delete": callbacks.Delete()} {
		wrap(c, name, p.aroundWrite)
		wrap(c, "gorm:begin_transaction", p.aroundBegin)
	}
	wrap(callbacks.Raw(), "gorm:raw", p.aroundWrite)
	wrap(callbacks.Query(), "gorm:query", p.aroundRead(false))
	wrap(callbacks.Row(), "gorm:row", p.aroundRead(true))
	return err
}

func (p *Plugin) aroundWrite(next func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) {
		if load, _ := p.loadOn(db); load != nil {
			load.expect(func() error { return db.Error })
		}
		p.watch(db, next, false)
	}
}

// aroundRead follows loaders, offers queries to their scopes, and watches raw SQL, which may write.
// In the Row chain the rows are still open when the callback returns.
func (p *Plugin) aroundRead(leavesRowsOpen bool) func(func(*gorm.DB)) func(*gorm.DB) {
	return func(next func(*gorm.DB)) func(*gorm.DB) {
		return func(db *gorm.DB) {
			next := next
			if load, stray := p.loadOn(db); load != nil {
				load.expect(func() error { return db.Error })
				db.Statement.ConnPool = primaryOf(db)
				next = p.showing(load, stray, next)
			} else if scope := ScopeOn(db); scope != nil && scope.Owner == p {
				next = p.offering(scope, next, leavesRowsOpen)
			}
			if tx, ok := unprepared(db.Statement.ConnPool).(*transaction); ok && leavesRowsOpen {
				defer func() { tx.noteOpenRows(db.Statement.Dest) }()
			}
			if db.Statement.SQL.Len() == 0 {
				next(db)
				return
			}
			p.watch(db, next, leavesRowsOpen)
		}
	}
}

// aroundBegin adopts the transaction that GORM starts for one write on a pool
// that is not wrapped: dbresolver's, db.Connection's or an older handle's.
func (p *Plugin) aroundBegin(next func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) {
		_, wasInTx := db.Statement.ConnPool.(gorm.TxCommitter)
		if !wasInTx && db.Error == nil && !db.DryRun {
			p.beforeTransaction(db.Statement.Context, db.Statement.ConnPool)
		}
		next(db)
		if !wasInTx && db.Error == nil {
			db.Statement.ConnPool = p.adopt(db.Statement.ConnPool, nil)
		}
	}
}
