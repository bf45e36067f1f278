package gormwatch

import (
	"context"
	"database/sql"
	"errors"
	"maps"
	"reflect"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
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
	Database string           // "" unless the program has chosen one by name
	Obstacle readset.Obstacle // "" unless there is one in the way that it is sent

	primary gorm.ConnPool
	sender  sender
}

// Shape is equal for the queries that Understand reads alike.
type Shape struct {
	sql    string
	args   int
	model  *schema.Schema
	schema *dbschema.Schema
}

// Shape returns the query's, which changes with the database's schema.
func (s *Select) Shape() Shape {
	return Shape{s.SQL, len(s.Args), s.sender.model, s.sender.database.Current()}
}

// IsIn reports whether it is the shape in a schema that is known.
func (s Shape) IsIn(schema *dbschema.Schema) bool { return schema != nil && s.schema == schema }

// Understand reads the query, whatever its arguments are.
func (s *Select) Understand(ctx context.Context) *readset.Reading {
	return s.sender.understand(ctx, s.SQL, sqlscan.Places(len(s.Args)))
}

// Send runs the query for the load that ctx belongs to. It may outlive the query's caller.
func (s *Select) Send(ctx context.Context) (*sql.Rows, error) {
	return (&loadConn{ConnPool: s.primary, sender: s.sender, load: LoadOf(ctx)}).QueryContext(followed{ctx}, s.SQL, s.Args...)
}

// scanLogger is the type of the logger that Scan puts in place. Nothing else tells Scan from Rows.
var scanLogger = reflect.TypeOf(logger.Recorder.New())

// errScanned keeps GORM from scanning a result whose destination is filled already.
var errScanned = errors.New("ginshield: the result is in its destination")

func (c *call) newScopeConn(scope *Scope, conn, primary gorm.ConnPool) *scopeConn {
	query := Select{Database: databaseOf(c.db), primary: primary, sender: c.senderOn(primary)}
	_, ownConnection := conn.(*sql.Conn)
	switch {
	case ownConnection || isTransaction(conn) || c.plugin.inHandWritten.Load():
		query.Obstacle = readset.InTransaction
	case !c.plugin.isOwnPool(conn): // one for each tenant, say, whose rows the same SQL must not mix up
		query.Obstacle = readset.OtherPool
	case c.kind == handsOut && reflect.TypeOf(c.db.Logger) != scanLogger:
		query.Obstacle = readset.Streamed
	}
	return &scopeConn{ConnPool: c.statement, scope: scope, db: c.db, leavesRowsOpen: c.kind == handsOut, query: query}
}

// end follows GORM's scan of the rows.
func (c *scopeConn) end() {
	db := c.db
	if db.Error == nil {
		c.scan.Remember(db.RowsAffected)
	} else if errors.Is(db.Error, errScanned) {
		db.Error = nil
		if db.Statement.Result != nil {
			db.Statement.Result.RowsAffected = db.RowsAffected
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
	c.query.Obstacle = readset.Streamed
	_, _, _ = c.scope.Answer(ctx, c.query) // which only counts it
	return c.ConnPool.QueryRowContext(ctx, query, args...)
}
