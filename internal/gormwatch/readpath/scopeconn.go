package readpath

import (
	"context"
	"database/sql"
	"errors"
	"reflect"
	"sync/atomic"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// scanLogger is the type of the logger that GORM's Scan puts in place. Nothing else tells a Scan from a call of
// Rows.
var scanLogger = reflect.TypeOf(logger.Recorder.New())

// errScanned keeps GORM from scanning a result whose destination is filled already. scopeConn.end removes the error
// again.
var errScanned = errors.New("ginshield: the result is in its destination")

// scopeConn stands in for the connection during a query that has a scope.
type scopeConn struct {
	gorm.ConnPool
	scope          *Scope
	db             *gorm.DB
	leavesRowsOpen bool
	query          Select
	scan           replay.Scan

	// spent is increased by the time since sentAt, if the query runs on the database. It may be nil.
	spent  *atomic.Int64
	sentAt time.Time
}

// newScopeConn returns the stand-in that offers a query to scope. It decides where a miss is loaded, and whether
// the way in which the query is sent is an obstacle. A query that the scope does not answer runs on standIn.
func (c *Call) newScopeConn(scope *Scope, standIn, conn, primary gorm.ConnPool) *scopeConn {
	query := Select{Load: c.load, Database: conns.ChosenDatabase(c.DB), callersAccess: c.Handle.AccessBeside(conn)}
	if scope.InTransactions && c.readsBeforeTransaction(conn) {
		query.InTransaction = true
		primary = c.Handle.Pool
		if tx, isPrepared := conn.(*gorm.PreparedStmtTX); isPrepared {
			primary = tx.PreparedStmtDB
		}
		conn = primary
		// Outside a transaction dbresolver may send the same SQL elsewhere, so the two must not share entries.
		if conns.UsesResolver(c.DB) {
			query.Database = "ginshield" // any name would do that sets the entry's key apart
		}
	}
	query.primary = primary
	query.sender = c.senderOn(primary)
	_, isPrepared := primary.(*gorm.PreparedStmtDB)
	query.Prepared = isPrepared && c.Handle.Dialect == sqlscan.MySQL
	if scope.DryRun && !conns.Same(conn, primary) {
		query.primary = conn
		query.OnReplica = true
	}
	_, ownConnection := conn.(*sql.Conn)
	switch {
	case ownConnection || conns.IsTransaction(conn) || c.Handle.InHandWritten.Load():
		query.Obstacle = readset.InTransaction
	case !c.Handle.IsOwnPool(conn): // such as a tenant's pool, where the same SQL gives other rows
		query.Obstacle = readset.OtherPool
	case c.Chain == conns.LeavesRowsOpen && reflect.TypeOf(c.DB.Logger) != scanLogger:
		query.Obstacle = readset.Streamed
	}
	return &scopeConn{
		ConnPool:       standIn,
		scope:          scope,
		db:             c.DB,
		leavesRowsOpen: c.Chain == conns.LeavesRowsOpen,
		query:          query,
	}
}

// readsBeforeTransaction reports whether a query is the first thing in its transaction, and may be loaded on another
// connection of the pool.
func (c *Call) readsBeforeTransaction(conn gorm.ConnPool) bool {
	_, locks := c.DB.Statement.Clauses["FOR"] // which SQLite's driver leaves out of the SQL
	return conns.IsUnusedTransaction(conn) && !locks && c.Monitor.Uniform() && c.Monitor.AllowsSecondConnection()
}

// end runs when GORM's callback has returned. It counts the query's time, remembers what GORM has scanned from a
// cached result, and clears errScanned.
func (c *scopeConn) end() {
	if c.spent != nil {
		c.spent.Add(int64(time.Since(c.sentAt)))
	}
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

// QueryContext implements gorm.ConnPool. It takes the first of three ways that works: to copy what an earlier scan
// of the cached result has made, to play the cached rows back to GORM, or to run the query on the database.
func (c *scopeConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	c.query.SQL, c.query.Args = query, args
	answer, err := c.scope.Answer(ctx, c.query) // which is lookup's selects.answer
	if err != nil {
		return nil, err
	}
	if answer.Answered && !c.leavesRowsOpen {
		c.scan = c.scope.Scans.Of(c.db.Statement, answer.Result)
		rows, done := c.scan.Repeat()
		if done {
			c.db.RowsAffected = rows
			return nil, errScanned
		}
	}
	if answer.Answered {
		rows, err := c.scope.Player.Play(answer.Result)
		if err == nil { // Play fails once the cache has been closed
			return rows, nil
		}
	}
	c.scan = replay.Scan{}
	c.spent, c.sentAt = answer.Spent, time.Now()
	rows, err := c.ConnPool.QueryContext(ctx, query, args...)
	if err != nil || !c.worksAfterEnd() {
		return rows, err
	}
	player := replay.NewPlayer()
	defer player.Close()
	return player.Rows(readset.TimedRelay(rows, c.spent))
}

// QueryRowContext implements gorm.ConnPool. A query for a *sql.Row is never cached, but is counted and timed.
func (c *scopeConn) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	c.query.SQL = query
	c.query.Obstacle = readset.Streamed
	answer, _ := c.scope.Answer(ctx, c.query) // only to count the query
	c.spent, c.sentAt = answer.Spent, time.Now()
	if !c.worksAfterEnd() {
		return c.ConnPool.QueryRowContext(ctx, query, args...)
	}
	player := replay.NewPlayer()
	defer player.Close()
	rows, err := c.ConnPool.QueryContext(ctx, query, args...) //nolint:rowserrcheck // the relay does
	if err != nil {
		return player.Row(nil, err)
	}
	return player.Row(readset.TimedRelay(rows, c.spent), nil)
}

// worksAfterEnd reports whether the query's rows must be timed as they are read. SQLite starts work on a query only
// at its first row, so end would miss the time of rows that are left open.
func (c *scopeConn) worksAfterEnd() bool {
	return c.spent != nil && c.leavesRowsOpen && c.scope.Owner.Dialect == sqlscan.SQLite
}
