// Package readpath is the plugin's part in a read. It stands in for the connection during a SELECT, in two cases:
//
//   - The query is marked with a Scope, which may answer it from the cache: see scopeconn.go. Package replay then
//     plays the cached rows back to GORM.
//   - The query belongs to a Load, which asks the database in order to fill the cache: see loadconn.go. The query
//     goes to the primary database, and package readset works out what its result depends on.
//
// To decline a load is to keep its result from being cached. A load finds its statements by their handle or
// context, or else by their goroutine: see running.go.
//
// Start at Call, in this file, which package gormwatch drives for each statement.
package readpath

import (
	"context"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// Call is the read path's state for one run of a GORM callback that sends SQL. Call JoinLoad first, then StandIn or
// NoteRewritten, and End and NoteReturn once the callback has returned.
type Call struct {
	Handle  *conns.Handle
	Monitor *monitor.Monitor
	DB      *gorm.DB
	Chain   conns.Chain

	load    *Load             // nil unless the statement is a loader's
	stray   bool              // see readset.Select
	outcome *statementOutcome // nil without a load
	scoped  *scopeConn        // nil unless the statement is offered to a scope
}

// JoinLoad finds the load that the statement belongs to, if any, and registers the statement with it, so that the
// load learns whether the statement has failed.
func (c *Call) JoinLoad() {
	l, stray := c.findLoad()
	if l == nil {
		return
	}
	outcome := &statementOutcome{}
	if !stray {
		outcome.db = c.DB
	}
	stillRunning := l.expect(outcome.err)
	if stillRunning {
		c.load = l
		c.stray = stray
		c.outcome = outcome
	}
}

// findLoad returns the load that the statement belongs to, or nil. Stray is true if only the goroutine links the
// statement to the load, or if the loader is a request's handler. A stray statement counts only for a load that
// records its SELECTs in this handle's cache.
func (c *Call) findLoad() (l *Load, stray bool) {
	l, _ = c.DB.Plugins[loadPlugin].(*Load)
	if l == nil {
		l = LoadOf(c.DB.Statement.Context)
	}
	if l == nil {
		l, stray = Running(), true
	}
	// A Func's queries are not analysed, so they may return anything, a secret included.
	if l != nil && l.Tables == nil && c.Chain != conns.Writes {
		l.Secret.Store(true)
	}
	stray = stray || l != nil && l.Handler != nil
	if stray && !l.RecordsFor(c.Handle) {
		l.declineHandler(readset.OtherPool)
		return nil, false
	}
	return l, stray
}

// Load returns the load that JoinLoad has found, or nil.
func (c *Call) Load() *Load { return c.load }

// IsLoaded reports whether the statement is a loader's query, which must run on the primary database.
func (c *Call) IsLoaded() bool { return c.load != nil && c.Chain != conns.Writes }

// Primary returns the connection to the primary database for a query that a load or a scope may cache. For any
// other statement it returns the statement's own connection.
func (c *Call) Primary() gorm.ConnPool {
	if c.Chain == conns.Writes || c.load == nil && c.scope() == nil {
		return c.DB.Statement.ConnPool
	}
	return conns.PrimaryOf(c.DB)
}

// scope returns the scope that the statement is to be offered to, or nil. A loader's queries are not offered,
// unless the loader is a request's handler.
func (c *Call) scope() *Scope {
	if c.Chain == conns.Writes || c.load != nil && c.load.Handler == nil {
		return nil
	}
	if scope := ScopeOn(c.DB); scope != nil && scope.Owner == c.Handle {
		return scope
	}
	return nil
}

// StandIn puts the stand-ins of the call's load and scope, if it has them, in front of next, and returns the
// outermost. Next sends SQL on conn. Primary is the connection on which the scope loads a miss.
func (c *Call) StandIn(next, conn, primary gorm.ConnPool) gorm.ConnPool {
	scope := c.scope()
	if c.IsLoaded() {
		next = &loadConn{ConnPool: next, sender: c.senderOn(conn), load: c.load, stray: c.stray, scope: scope}
	}
	if scope == nil {
		return next
	}
	c.scoped = c.newScopeConn(scope, next, conn, primary)
	return c.scoped
}

func (c *Call) senderOn(conn gorm.ConnPool) sender {
	return sender{
		handle:        c.Handle,
		database:      c.Handle.DatabaseOn(c.Monitor, conn),
		access:        c.Handle.AccessBeside(conn),
		inTransaction: conns.IsTransaction(conn),
		model:         c.DB.Statement.Schema,
	}
}

// NoteRewritten is called instead of StandIn for SQL that another plugin has changed or sent elsewhere. Such a
// query is not cached: its load is declined, or its scope counts it as uncached.
func (c *Call) NoteRewritten(ctx context.Context, query string, sentAt time.Time) {
	if c.load != nil {
		c.load.Decline(readset.OtherPool)
	} else if scope := c.scope(); scope != nil {
		answer, _ := scope.Answer(ctx, Select{SQL: query, Obstacle: readset.OtherPool}) // only to count the query
		answer.Spent.Add(int64(time.Since(sentAt)))
	}
}

// End must be called when the callback has returned or panicked. It reports a handler's query to its load, and
// finishes the scope's part.
func (c *Call) End(panicked bool) {
	if c.load != nil {
		c.screenForHandler()
	}
	if c.scoped != nil && !panicked {
		c.scoped.end()
	}
}

// NoteReturn gives the call's error to its load. It must come last, since the write path can add to that error.
func (c *Call) NoteReturn() {
	if c.outcome != nil {
		c.outcome.noteReturn(c.DB.Error)
	}
}
