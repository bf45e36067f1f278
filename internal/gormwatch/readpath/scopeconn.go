package readpath

import (
	"context"
	"database/sql"
	"errors"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// scanLogger is the type of the logger that Scan puts in place. Nothing else tells Scan from Rows.
var scanLogger = reflect.TypeOf(logger.Recorder.New())

// errScanned keeps GORM from scanning a result whose destination is filled already.
var errScanned = errors.New("ginshield: the result is in its destination")

// scopeConn stands in for the connection during a marked query.
type scopeConn struct {
	gorm.ConnPool
	scope          *Scope
	db             *gorm.DB
	leavesRowsOpen bool
	query          Select
	scan           replay.Scan

	// spent is given the time since sentAt, if the query runs as usual. It may be nil.
	spent  *atomic.Int64
	sentAt time.Time
}

// newScopeConn takes the stand-in on which the query runs if it is not answered.
func (c *Call) newScopeConn(scope *Scope, standIn, conn, primary gorm.ConnPool) *scopeConn {
	query := Select{Load: c.load, Database: conns.ChosenDatabase(c.DB), callersAccess: c.Handle.AccessBeside(conn)}
	if scope.InTransactions && c.readsBeforeTransaction(conn) {
		primary, query.InTransaction = c.Handle.Pool, true
		if tx, isPrepared := conn.(*gorm.PreparedStmtTX); isPrepared {
			primary = tx.PreparedStmtDB
		}
		conn = primary
		if conns.UsesResolver(c.DB) { // which may send the same SQL elsewhere outside a transaction
			query.Database = "ginshield"
		}
	}
	query.primary, query.sender = primary, c.senderOn(primary)
	_, isPrepared := primary.(*gorm.PreparedStmtDB)
	query.Prepared = isPrepared && c.Handle.Dialect == sqlscan.MySQL
	if scope.DryRun && !conns.Same(conn, primary) {
		query.primary, query.OnReplica = conn, true
	}
	_, ownConnection := conn.(*sql.Conn)
	switch {
	case ownConnection || conns.IsTransaction(conn) || c.Handle.InHandWritten.Load():
		query.Obstacle = readset.InTransaction
	case !c.Handle.IsOwnPool(conn): // one for each tenant, say, whose rows the same SQL must not mix up
		query.Obstacle = readset.OtherPool
	case c.Chain == conns.HandsOut && reflect.TypeOf(c.DB.Logger) != scanLogger:
		query.Obstacle = readset.Streamed
	}
	return &scopeConn{ConnPool: standIn, scope: scope, db: c.DB, leavesRowsOpen: c.Chain == conns.HandsOut, query: query}
}

// readsBeforeTransaction reports whether a query is the first thing in its transaction, and may be loaded on another
// connection of the pool.
func (c *Call) readsBeforeTransaction(conn gorm.ConnPool) bool {
	_, locks := c.DB.Statement.Clauses["FOR"] // which SQLite's driver leaves out of the SQL
	return conns.IsUnusedTransaction(conn) && !locks && c.Monitor.Uniform() && c.Monitor.AllowsSecondConnection()
}

// end follows GORM's scan of the rows.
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

func (c *scopeConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	c.query.SQL, c.query.Args = query, args
	answer, err := c.scope.Answer(ctx, c.query)
	if err != nil {
		return nil, err
	}
	if answer.Answered && !c.leavesRowsOpen {
		c.scan = c.scope.Scans.Of(c.db.Statement, answer.Result)
		if rows, done := c.scan.Repeat(); done {
			c.db.RowsAffected = rows
			return nil, errScanned
		}
	}
	if answer.Answered {
		if rows, err := c.scope.Player.Play(answer.Result); err == nil { // it is not once the cache has been closed
			return rows, nil
		}
	}
	c.scan, c.spent, c.sentAt = replay.Scan{}, answer.Spent, time.Now()
	rows, err := c.ConnPool.QueryContext(ctx, query, args...)
	if err != nil || !c.worksAfterEnd() {
		return rows, err
	}
	player := replay.NewPlayer()
	defer player.Close()
	return player.Rows(readset.TimedRelay(rows, c.spent))
}

func (c *scopeConn) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	c.query.SQL, c.query.Obstacle = query, readset.Streamed
	answer, _ := c.scope.Answer(ctx, c.query) // which only counts it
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

// worksAfterEnd reports whether the time of a query would be missed, since SQLite starts on it only at its first row.
func (c *scopeConn) worksAfterEnd() bool {
	return c.spent != nil && c.leavesRowsOpen && c.scope.Owner.Dialect == sqlscan.SQLite
}
