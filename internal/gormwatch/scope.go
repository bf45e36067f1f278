package gormwatch

import (
	"context"
	"database/sql"
	"errors"
	"maps"
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/internal/gormwatch/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// The obstacles that are not in a query's SQL.
const (
	InTransaction sqlscan.Obstacle = "transaction"
	Streamed      sqlscan.Obstacle = "Rows or Row"
	OtherPool     sqlscan.Obstacle = "another connection pool"
)

const scopeKey = pluginName + ":scope"

// Scope is offered the queries that are marked with it, and may answer them in place of the database.
type Scope struct {
	Owner *Plugin
	// Answer reports false for a query that is to run as usual.
	Answer func(context.Context, Select) (_ replay.Result, answered bool, _ error)
	Player replay.Player
	Scans  *replay.Scans
}

// Name implements gorm.Plugin, for Session.
func (*Scope) Name() string { return scopeKey }

// Initialize implements gorm.Plugin, for Session.
func (*Scope) Initialize(*gorm.DB) error { return nil }

// Mark marks a query, and so its preloads, to which GORM copies its settings.
func (s *Scope) Mark(db *gorm.DB) *gorm.DB { return db.Set(scopeKey, s) }

// Session returns a handle on which every query is marked. Settings would not do for
// that, since GORM's generics API and its hooks start afresh from a handle's plugins.
func (s *Scope) Session(db *gorm.DB) *gorm.DB {
	tx := db.Session(&gorm.Session{})
	tx.Plugins = maps.Clone(tx.Plugins)
	tx.Plugins[scopeKey] = s
	return tx
}

// ScopeOn returns the scope of a query, or else that of its handle, or else nil.
func ScopeOn(db *gorm.DB) *Scope {
	mark, _ := db.Get(scopeKey)
	if s, marked := mark.(*Scope); marked {
		return s
	}
	s, _ := db.Plugins[scopeKey].(*Scope)
	return s
}

// Select is a marked query, as GORM and every callback have left it.
type Select struct {
	SQL      string
	Args     []any
	Dialect  sqlscan.Dialect
	Database string           // "" unless the program has chosen one by name
	Obstacle sqlscan.Obstacle // "" unless there is one in the way that it is sent

	primary gorm.ConnPool
	plugin  *Plugin
}

// Send runs the query for the load that ctx belongs to. It may outlive the query's caller.
func (s *Select) Send(ctx context.Context) (*sql.Rows, error) {
	return (&loadConn{ConnPool: s.primary, load: LoadOf(ctx), plugin: s.plugin}).QueryContext(ctx, s.SQL, s.Args...)
}

// scanLogger is the type of the logger that Scan puts in place. Nothing else tells Scan from Rows.
var scanLogger = reflect.TypeOf(logger.Recorder.New())

// errScanned keeps GORM from scanning a result whose destination is filled already.
var errScanned = errors.New("ginshield: the result is in its destination")

// offering returns a query callback that offers its SQL to a scope.
func (p *Plugin) offering(scope *Scope, next func(*gorm.DB), leavesRowsOpen bool) func(*gorm.DB) {
	return func(db *gorm.DB) {
		c := &scopeConn{ConnPool: db.Statement.ConnPool, scope: scope, db: db, leavesRowsOpen: leavesRowsOpen}
		c.query = Select{Dialect: p.database.Dialect, Database: databaseOf(db), primary: unwatched(primaryOf(db)), plugin: p}
		_, ownConnection := unwatched(c.ConnPool).(*sql.Conn)
		switch {
		case ownConnection || unprepared(unwatched(c.ConnPool)) != nil || p.inHandWritten.Load():
			c.query.Obstacle = InTransaction
		case !p.isOwnPool(db, c.ConnPool): // one for each tenant, say, whose rows the same SQL must not mix up
			c.query.Obstacle = OtherPool
		case leavesRowsOpen && reflect.TypeOf(db.Logger) != scanLogger:
			c.query.Obstacle = Streamed
		}
		through(c, db, next)
		if errors.Is(db.Error, errScanned) {
			if db.Error = nil; db.Statement.Result != nil {
				db.Statement.Result.RowsAffected = db.RowsAffected
			}
		} else if db.Error == nil {
			c.scan.Remember(db.RowsAffected)
		}
	}
}

// scopeConn stands in for the connection during a marked query.
type scopeConn struct {
	gorm.ConnPool
	scope          *Scope
	db             *gorm.DB
	leavesRowsOpen bool
	query          Select
	scan           replay.Scan
}

func (c *scopeConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	c.query.SQL, c.query.Args = query, args
	result, answered, err := c.scope.Answer(ctx, c.query)
	if err != nil {
		return nil, err
	}
	if answered && !c.leavesRowsOpen {
		c.scan = c.scope.Scans.Of(c.db.Statement, result)
		if rows, done := c.scan.Repeat(); done {
			c.db.RowsAffected = rows
			return nil, errScanned
		}
	}
	if answered {
		if rows, err := c.scope.Player.Play(result); err == nil { // it is not once the cache has been closed
			return rows, nil
		}
	}
	c.scan = replay.Scan{}
	return c.ConnPool.QueryContext(ctx, query, args...)
}

func (c *scopeConn) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	c.query.Obstacle = Streamed
	_, _, _ = c.scope.Answer(ctx, c.query) // which only counts it
	return c.ConnPool.QueryRowContext(ctx, query, args...)
}
