// Package readpath is the plugin's part in a read. It stands in for the connection during a SELECT, in two cases:
//
//   - A Scope is offered the query, and may answer it from the cache: see scopeconn.go. Package replay then plays
//     the cached rows back to GORM.
//   - A Load has sent the query, to fill the cache: see loadconn.go. It goes to the primary database, and package
//     readset works out what its result depends on.
package readpath

import (
	"context"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// Call is one run of a GORM callback that sends SQL. Its methods are called in the order in which they stand here.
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

// JoinLoad finds the load that the call belongs to, if any.
func (c *Call) JoinLoad() {
	l, stray := c.findLoad()
	if l == nil {
		return
	}
	outcome := &statementOutcome{}
	if !stray {
		outcome.db = c.DB
	}
	if l.expect(outcome.err) {
		c.load, c.stray, c.outcome = l, stray, outcome
	}
}

// findLoad returns the load that the statement belongs to, if any. It is stray if only its goroutine tells, or if it is
// a handler's.
func (c *Call) findLoad() (l *Load, stray bool) {
	l, _ = c.DB.Plugins[loadPlugin].(*Load)
	if l == nil {
		l = LoadOf(c.DB.Statement.Context)
	}
	if l == nil {
		l, stray = Running(), true
	}
	if l != nil && l.Tables == nil && c.Chain != conns.Writes { // a Func's queries are not read, so they may return anything
		l.Secret.Store(true)
	}
	stray = stray || l != nil && l.Handler != nil
	if stray && !l.RecordsFor(c.Handle) {
		l.declineHandler(readset.OtherPool)
		return nil, false
	}
	return l, stray
}

// Load returns the one that JoinLoad has found, or nil.
func (c *Call) Load() *Load { return c.load }

// IsLoaded reports whether the statement is a loader's query, which must run on the primary database.
func (c *Call) IsLoaded() bool { return c.load != nil && c.Chain != conns.Writes }

// Primary returns the connection on which the statement is to be loaded, if it may be.
func (c *Call) Primary() gorm.ConnPool {
	if c.Chain == conns.Writes || c.load == nil && c.scope() == nil {
		return c.DB.Statement.ConnPool
	}
	return conns.PrimaryOf(c.DB)
}

// scope returns the one that the statement is to be offered to, if any.
func (c *Call) scope() *Scope {
	if c.Chain == conns.Writes || c.load != nil && c.load.Handler == nil {
		return nil
	}
	if scope := ScopeOn(c.DB); scope != nil && scope.Owner == c.Handle {
		return scope
	}
	return nil
}

// StandIn puts the stand-ins of a load and a scope in front of next, which sends SQL on conn.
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

// NoteRewritten takes the place of StandIn for SQL that another plugin has changed or sent elsewhere. Such a query
// is not cached.
func (c *Call) NoteRewritten(ctx context.Context, query string, sentAt time.Time) {
	if c.load != nil {
		c.load.Decline(readset.OtherPool)
	} else if scope := c.scope(); scope != nil {
		answer, _ := scope.Answer(ctx, Select{SQL: query, Obstacle: readset.OtherPool}) // which only counts it
		answer.Spent.Add(int64(time.Since(sentAt)))
	}
}

// End runs when the callback has returned.
func (c *Call) End(panicked bool) {
	if c.load != nil {
		c.screenForHandler()
	}
	if c.scoped != nil && !panicked {
		c.scoped.end()
	}
}

// NoteReturn gives the load the call's error. It comes last, since the write path can add to that.
func (c *Call) NoteReturn() {
	if c.outcome != nil {
		c.outcome.noteReturn(c.DB.Error)
	}
}
