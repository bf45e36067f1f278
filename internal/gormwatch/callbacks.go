package gormwatch

import (
	"errors"

	"gorm.io/gorm"
)

// chainKind is what one of GORM's chains of callbacks does with its SQL.
type chainKind int

const (
	writes   chainKind = iota
	scans              // it reads the rows, and closes them
	handsOut           // the rows are still open when the callback returns
)

// chain is the part of GORM's type for one that the plugin uses.
type chain interface {
	Get(name string) func(*gorm.DB)
	Replace(name string, fn func(*gorm.DB)) error
}

type callback = func(*gorm.DB)

func (p *Plugin) install(db *gorm.DB) (err error) {
	db.ConnPool = p.wrapPool(db.ConnPool)
	db.Statement.ConnPool = p.wrapPool(db.Statement.ConnPool)

	wrap := func(c chain, name string, around func(callback) callback) {
		if next := c.Get(name); next != nil {
			err = errors.Join(err, c.Replace(name, around(next)))
		}
	}
	all := db.Callback()
	for name, c := range map[string]chain{"gorm:create": all.Create(), "gorm:update": all.Update(), "gorm:delete": all.Delete()} {
		wrap(c, name, p.around(writes))
		wrap(c, "gorm:begin_transaction", p.aroundBegin)
	}
	wrap(all.Create(), "gorm:before_create", undisguising)
	wrap(all.Update(), "gorm:setup_reflect_value", undisguising)
	wrap(all.Delete(), "gorm:before_delete", undisguising)
	wrap(all.Raw(), "gorm:raw", p.around(writes))
	wrap(all.Query(), "gorm:query", p.around(scans))
	wrap(all.Row(), "gorm:row", p.around(handsOut))

	// Of the callbacks that ask to be first, GORM lets the last that it sorts win. With After too, this one is sorted last.
	const name = pluginName + ":disguise"
	return errors.Join(err,
		all.Create().Before("*").After("*").Register(name, beforeWrite),
		all.Update().Before("*").After("*").Register(name, beforeWrite),
		all.Delete().Before("*").After("*").Register(name, beforeWrite),
		all.Raw().Before("*").After("*").Register(name, beforeWrite),
		all.Query().Before("*").After("*").Register(name, disguise),
		all.Row().Before("*").After("*").Register(name, disguise),
	)
}

// around runs the callback that sends a chain's SQL with stand-ins in place of its connection.
func (p *Plugin) around(kind chainKind) func(callback) callback {
	return func(next callback) callback {
		return func(db *gorm.DB) {
			undisguise(db)
			cache, conn := p.cache.Load(), db.Statement.ConnPool
			if db.DryRun || cache == nil {
				next(db)
				return
			}
			c := &call{plugin: p, cache: cache, db: db, kind: kind}
			c.joinLoad()
			if db.Error != nil {
				defer c.end(false)
				next(db)
				return
			}
			cache.Monitor.Observe(db.Statement.Context)
			if p.isOtherPlugins(conn) {
				db.Statement.ConnPool = &detour{ConnPool: conn, call: c}
			} else {
				db.Statement.ConnPool = c.standIns(conn, c.primary())
			}
			panicked := true
			defer func() {
				db.Statement.ConnPool = conn
				c.end(panicked)
			}()
			next(db)
			panicked = false
		}
	}
}

// call is one run of such a callback.
type call struct {
	plugin *Plugin
	cache  *Cache
	db     *gorm.DB
	kind   chainKind
	load   *Load // nil unless the statement is a loader's
	stray  bool  // see readset.Select

	outcome *statementOutcome // nil without a load

	statement *statement // nil until standIns
	scoped    *scopeConn // nil unless it is offered to a scope
}

// scope returns the one that the statement is to be offered to, if any.
func (c *call) scope() *Scope {
	if c.kind == writes || c.load != nil && c.load.Handler == nil {
		return nil
	}
	if scope := ScopeOn(c.db); scope != nil && scope.Owner == c.plugin {
		return scope
	}
	return nil
}

// primary returns the connection on which the statement is to be loaded, if it may be.
func (c *call) primary() gorm.ConnPool {
	if c.kind == writes || c.load == nil && c.scope() == nil {
		return c.db.Statement.ConnPool
	}
	return primaryOf(c.db)
}

// standIns returns what takes a connection's place. Every statement is watched, since even a SELECT can write. A
// scope's query may be answered on its way there, and a loader's that is not is recorded.
func (c *call) standIns(conn, primary gorm.ConnPool) gorm.ConnPool {
	isLoaded := c.load != nil && c.kind != writes
	if isLoaded {
		conn = primary
	}
	c.statement = c.newStatement(conn)
	var standIn gorm.ConnPool = c.statement
	scope := c.scope()
	if isLoaded {
		standIn = &loadConn{ConnPool: standIn, sender: c.senderOn(conn), load: c.load, stray: c.stray, scope: scope}
	}
	if scope != nil {
		c.scoped = c.newScopeConn(scope, standIn, conn, primary)
		standIn = c.scoped
	}
	return standIn
}

func (c *call) end(panicked bool) {
	if c.outcome != nil {
		defer func() { c.outcome.noteReturn(c.db.Error) }()
		c.screenForHandler()
	}
	if c.statement == nil {
		return
	}
	if c.scoped != nil && !panicked {
		c.scoped.end()
	}
	c.statement.end(panicked)
}

// aroundBegin adopts the transaction that GORM starts for one write on a pool
// that is not wrapped: dbresolver's, db.Connection's or an older handle's.
func (p *Plugin) aroundBegin(next callback) callback {
	return func(db *gorm.DB) {
		undisguise(db)
		conn := db.Statement.ConnPool
		begins := !isTransaction(conn) && db.Error == nil && !db.DryRun && !db.SkipDefaultTransaction
		if begins {
			p.beforeTransaction(db.Statement.Context, conn, db.Statement.Table)
		}
		next(db)
		if !isTransaction(conn) && db.Error == nil {
			db.Statement.ConnPool = p.adopt(db.Statement.ConnPool, nil)
		}
	}
}
