package gormwatch

import (
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"
)

// This file is where every statement enters the plugin. A call such as db.Update(...) goes through these steps:
//
//  1. beforeWrite, the first callback of the chain, hides the plugin's types from other plugins.
//  2. GORM begins a transaction, unless the call is in one or SkipDefaultTransaction is set. The plugin's pool, or
//     else Watcher.AroundBegin, wraps that transaction, so that the plugin will see its commit.
//  3. Plugin.around replaces the connection with a writepath.Statement, and runs GORM's own callback. The callback
//     builds the SQL and sends it to the Statement. Go on in writepath/statement.go.
//  4. call.end lets the Statement add the changed rows to the transaction's change set.
//  5. GORM or the program commits. Go on in writepath/transaction.go.
//
// A query takes only steps 3 and 4, with the stand-ins of package readpath in front of the Statement.

// chain is a chain of GORM's callbacks, such as the one for Create. GORM does not export its type.
type chain interface {
	Get(name string) func(*gorm.DB)
	Replace(name string, fn func(*gorm.DB)) error
}

type callback = func(*gorm.DB)

// install wraps db's connection pool, and the callbacks that send SQL or begin a transaction. It runs once for each
// handle, and cannot be undone.
func (p *Plugin) install(db *gorm.DB) (err error) {
	db.ConnPool = p.writes.WrapPool(db.ConnPool)
	db.Statement.ConnPool = p.writes.WrapPool(db.Statement.ConnPool)

	wrap := func(c chain, name string, around func(callback) callback) {
		if next := c.Get(name); next != nil {
			err = errors.Join(err, c.Replace(name, around(next)))
		}
	}
	all := db.Callback()
	writeChains := map[string]chain{
		"gorm:create": all.Create(),
		"gorm:update": all.Update(),
		"gorm:delete": all.Delete(),
	}
	for name, c := range writeChains {
		wrap(c, name, p.around(conns.Writes))
		wrap(c, "gorm:begin_transaction", p.writes.AroundBegin)
	}
	wrap(all.Create(), "gorm:before_create", undisguising)
	wrap(all.Update(), "gorm:setup_reflect_value", undisguising)
	wrap(all.Delete(), "gorm:before_delete", undisguising)
	wrap(all.Raw(), "gorm:raw", p.around(conns.Writes))
	wrap(all.Query(), "gorm:query", p.around(conns.Scans))
	wrap(all.Row(), "gorm:row", p.around(conns.LeavesRowsOpen))

	// The disguise must be on before any other plugin's callback runs; see writepath/disguise.go. Among the
	// callbacks that ask to be first, GORM puts first the one that it sorts last. Asking for After("*") as well
	// makes GORM sort this one last.
	const name = pluginName + ":disguise"
	return errors.Join(err,
		all.Create().Before("*").After("*").Register(name, beforeWrite),
		all.Update().Before("*").After("*").Register(name, beforeWrite),
		all.Delete().Before("*").After("*").Register(name, beforeWrite),
		all.Raw().Before("*").After("*").Register(name, beforeWrite),
		all.Query().Before("*").After("*").Register(name, writepath.Disguise),
		all.Row().Before("*").After("*").Register(name, writepath.Disguise),
	)
}

// around returns a wrapper for the callback that builds and sends a chain's SQL. While that callback runs, the
// statement's connection is replaced with stand-ins: connections that inspect the finished SQL and pass it on.
// Afterwards the wrapper puts the connection back, and ends the call, even after a panic.
func (p *Plugin) around(kind conns.Chain) func(callback) callback {
	return func(next callback) callback {
		return func(db *gorm.DB) {
			writepath.Undisguise(db)
			cache := p.writes.Cache()
			if db.DryRun || cache == nil {
				next(db)
				return
			}
			c := &call{plugin: p, cache: cache}
			c.reads = readpath.Call{Handle: p.Handle, Monitor: cache.Monitor, DB: db, Chain: kind}
			c.reads.JoinLoad()
			if db.Error != nil { // no SQL will be sent, but a load must still learn of the error
				defer c.end(false)
				next(db)
				return
			}
			cache.Monitor.Observe(db.Statement.Context)
			conn := db.Statement.ConnPool
			if p.isForeign(conn) { // the stand-ins go beneath another plugin's wrapper; see detour.go
				db.Statement.ConnPool = &detour{ConnPool: conn, call: c}
			} else {
				db.Statement.ConnPool = c.standIns(conn, c.reads.Primary())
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

// call is one run of a callback that sends SQL. It holds the state of the read path and of the write path.
type call struct {
	plugin    *Plugin
	cache     *writepath.Cache
	reads     readpath.Call
	statement *writepath.Statement // nil until watch is called
}

// standIns returns the stack of stand-ins that takes conn's place. At the bottom is a writepath.Statement, since
// even a SELECT can write. Above it, the read path may record a loader's query, and let a scope answer. A loader's
// query runs on primary instead of conn, which may be a replica.
func (c *call) standIns(conn, primary gorm.ConnPool) gorm.ConnPool {
	if c.reads.IsLoaded() {
		conn = primary
	}
	return c.reads.StandIn(c.watch(conn), conn, primary)
}

// watch creates the call's writepath.Statement, which sends its SQL on conn.
func (c *call) watch(conn gorm.ConnPool) *writepath.Statement {
	sent := writepath.Call{Cache: c.cache, DB: c.reads.DB, Chain: c.reads.Chain, Load: c.reads.Load()}
	c.statement = c.plugin.writes.NewStatement(sent, conn)
	return c.statement
}

// end finishes the call on both paths, once the callback has returned or panicked. The load is told the call's
// error last, because the write path may add to that error.
func (c *call) end(panicked bool) {
	defer c.reads.NoteReturn()
	c.reads.End(panicked)
	if c.statement != nil {
		c.statement.End(panicked)
	}
}

// beforeWrite is the first callback of the chains that write. It disguises the connection, and keeps the response
// of a handler that writes from being cached.
func beforeWrite(db *gorm.DB) {
	writepath.Disguise(db)
	readpath.BeforeWrite(db)
}

// undisguising wraps the first of GORM's own callbacks in a chain, so that GORM and the model's hooks get the real
// connection and not its disguise.
func undisguising(next callback) callback {
	return func(db *gorm.DB) {
		writepath.Undisguise(db)
		next(db)
	}
}
