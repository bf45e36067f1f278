// Package gormwatch watches every statement that GORM sends, works out which
// cached rows it changes, and reports that around the outermost commit.
//
// It reads the finished SQL rather than GORM's clauses, so every write form,
// raw ones included, takes one path.
package gormwatch

import (
	"errors"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const pluginName = "ginshield"

// Sink is the cache as a writer sees it.
type Sink interface {
	Catalog() *catalog.Catalog
	// Hold stops the changed data from being cached until release, which takes
	// any further changes. Unseen says that the commit will not be observed.
	Hold(set *change.Set, unseen bool) (release func(late *change.Set) error)
	// Go runs fn until it returns or stop closes.
	Go(fn func(stop <-chan struct{}))
}

// Plugin stays in a *gorm.DB for good, and does nothing while it has no Sink.
type Plugin struct {
	sink    atomic.Pointer[Sink]
	dialect sqlscan.Dialect
	// handWritten is true once the program has sent its own BEGIN. Any
	// connection may then be in a transaction, so the plugin starts none.
	handWritten atomic.Bool
	// gapLocks caches whether MySQL's default isolation level locks gaps.
	gapLocks atomic.Pointer[bool]
}

// Name implements gorm.Plugin.
func (*Plugin) Name() string { return pluginName }

// Initialize implements gorm.Plugin. Attach does the work, because dbresolver
// calls this again for each replica.
func (*Plugin) Initialize(*gorm.DB) error { return nil }

// Attach reports db's writes to sink until Detach. The first call on a db must
// not run beside queries on it.
func Attach(db *gorm.DB, sink Sink) (*Plugin, error) {
	if _, inTx := db.Statement.ConnPool.(gorm.TxCommitter); inTx {
		return nil, errors.New("the *gorm.DB is a transaction: pass the handle that gorm.Open returned")
	}
	p, installed := db.Plugins[pluginName].(*Plugin)
	if !installed {
		p = &Plugin{dialect: sqlscan.Dialect(db.Name())}
		if err := errors.Join(db.Use(p), p.install(db)); err != nil {
			return nil, err
		}
	}
	if !p.sink.CompareAndSwap(nil, &sink) {
		return nil, errors.New("the *gorm.DB already has an open cache: share that one")
	}
	return p, nil
}

// Detach stops the reports.
func (p *Plugin) Detach() { p.sink.Store(nil) }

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
	return func(db *gorm.DB) { p.watch(db, next, false) }
}

// aroundRead confines loaders, and watches raw SQL, which may write.
// In the Row chain the rows are still open when the callback returns.
func (p *Plugin) aroundRead(leavesRowsOpen bool) func(func(*gorm.DB)) func(*gorm.DB) {
	return func(next func(*gorm.DB)) func(*gorm.DB) {
		return func(db *gorm.DB) {
			if load := loadOn(db); load != nil {
				preferPrimary(db)
				defer load.check(db, p.dialect)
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
		next(db)
		if !wasInTx && db.Error == nil {
			db.Statement.ConnPool = p.adopt(db.Statement.ConnPool, nil)
		}
	}
}
