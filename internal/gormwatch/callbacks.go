package gormwatch

import (
	"errors"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"

	"gorm.io/gorm"
)

// chain is the part of GORM's type for one that the plugin uses.
type chain interface {
	Get(name string) func(*gorm.DB)
	Replace(name string, fn func(*gorm.DB)) error
}

type callback = func(*gorm.DB)

func (p *Plugin) install(db *gorm.DB) (err error) {
	db.ConnPool = p.writes.WrapPool(db.ConnPool)
	db.Statement.ConnPool = p.writes.WrapPool(db.Statement.ConnPool)

	wrap := func(c chain, name string, around func(callback) callback) {
		if next := c.Get(name); next != nil {
			err = errors.Join(err, c.Replace(name, around(next)))
		}
	}
	all := db.Callback()
	for name, c := range map[string]chain{"gorm:create": all.Create(), "gorm:update": all.Update(), "gorm:delete": all.Delete()} {
		wrap(c, name, p.around(conns.Writes))
		wrap(c, "gorm:begin_transaction", p.writes.AroundBegin)
	}
	wrap(all.Create(), "gorm:before_create", undisguising)
	wrap(all.Update(), "gorm:setup_reflect_value", undisguising)
	wrap(all.Delete(), "gorm:before_delete", undisguising)
	wrap(all.Raw(), "gorm:raw", p.around(conns.Writes))
	wrap(all.Query(), "gorm:query", p.around(conns.Scans))
	wrap(all.Row(), "gorm:row", p.around(conns.HandsOut))

	// Of the callbacks that ask to be first, GORM lets the last that it sorts win. With After too, this one is sorted last.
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

// around runs the callback that sends a chain's SQL with stand-ins in place of its connection.
func (p *Plugin) around(kind conns.Chain) func(callback) callback {
	return func(next callback) callback {
		return func(db *gorm.DB) {
			writepath.Undisguise(db)
			cache, conn := p.writes.Cache(), db.Statement.ConnPool
			if db.DryRun || cache == nil {
				next(db)
				return
			}
			c := &call{plugin: p, cache: cache}
			c.reads = readpath.Call{Handle: p.Handle, Monitor: cache.Monitor, DB: db, Chain: kind}
			c.reads.JoinLoad()
			if db.Error != nil {
				defer c.end(false)
				next(db)
				return
			}
			cache.Monitor.Observe(db.Statement.Context)
			if p.isOtherPlugins(conn) {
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

// call is one run of such a callback. It has a part on each path.
type call struct {
	plugin    *Plugin
	cache     *writepath.Cache
	reads     readpath.Call
	statement *writepath.Statement // nil until the SQL has a connection
}

// standIns returns what takes a connection's place. Every statement is watched for writes, since even a SELECT can
// write. On its way there, a scope may answer it, and a loader's query is recorded.
func (c *call) standIns(conn, primary gorm.ConnPool) gorm.ConnPool {
	if c.reads.IsLoaded() {
		conn = primary
	}
	return c.reads.StandIn(c.watch(conn), conn, primary)
}

func (c *call) watch(conn gorm.ConnPool) *writepath.Statement {
	sent := writepath.Call{Cache: c.cache, DB: c.reads.DB, Chain: c.reads.Chain, Load: c.reads.Load()}
	c.statement = c.plugin.writes.NewStatement(sent, conn)
	return c.statement
}

// end runs when the callback has returned.
func (c *call) end(panicked bool) {
	defer c.reads.NoteReturn()
	c.reads.End(panicked)
	if c.statement != nil {
		c.statement.End(panicked)
	}
}

// beforeWrite is the first callback of the chains that write.
func beforeWrite(db *gorm.DB) {
	writepath.Disguise(db)
	readpath.BeforeWrite(db)
}

func undisguising(next callback) callback {
	return func(db *gorm.DB) {
		writepath.Undisguise(db)
		next(db)
	}
}
