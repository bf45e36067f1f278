package writepath

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Code that the plugin cannot read, such as a procedure or a function that builds its SQL, may change its
// connection's session as SET does. Putting the whole pool in doubt for that would stop a busy instance from
// caching for good, since the doubt ends only when all connections are idle. So the plugin checks the session of
// just that one connection, before it goes back to the pool.

// runsUnreadable reports whether the statement is about to run code that cannot be read, on a database where such
// code can change a session.
func (s *Statement) runsUnreadable(w sqlscan.Write, r reach) bool {
	unreadable := r.Anything || w.Anything && !w.Alters && !w.Ends
	return unreadable && s.schema != nil && s.handle.Dialect != sqlscan.SQLite && !s.hasRun
}

// holdConnection reserves one of the pool's connections for the statement, so that its session can be checked
// afterwards. It returns conn itself if that is not a pool, or if a hand-written transaction is open on it.
func (s *Statement) holdConnection(ctx context.Context, conn gorm.ConnPool) (gorm.ConnPool, error) {
	db, isPool := conns.BarePool(conn).(*sql.DB)
	if !isPool || s.handle.InHandWritten.Load() {
		return conn, nil
	}
	var err error
	if s.held == nil {
		s.held, err = db.Conn(ctx)
	}
	return heldConn{s.held, conn}, err
}

// heldConn sends SQL on a reserved connection. If that turns out to be broken before anything was sent, heldConn
// falls back on the pool, just as database/sql would try another connection.
type heldConn struct {
	*sql.Conn
	pool gorm.ConnPool
}

func (c heldConn) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	unmarked, _ := conns.Unmark(ctx)
	result, err := c.Conn.ExecContext(unmarked, query, args...)
	if errors.Is(err, driver.ErrBadConn) {
		return c.pool.ExecContext(ctx, query, args...)
	}
	return result, err
}

func (c heldConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	unmarked, _ := conns.Unmark(ctx)
	rows, err := c.Conn.QueryContext(unmarked, query, args...)
	if errors.Is(err, driver.ErrBadConn) {
		return c.pool.QueryContext(ctx, query, args...)
	}
	return rows, err
}

// compareSession checks whether a statement with unreadable code has changed its connection's session. If the
// statement's rows are still open, the check waits until they are closed or the transaction ends. If the connection
// cannot be had, the monitor's checks in the background must do.
func (s *Statement) compareSession() {
	ctx := s.db.Statement.Context
	database := s.database
	own, isOwn := conns.BarePool(s.ConnPool).(*sql.Conn)
	switch {
	case s.held != nil && s.closed != nil:
		s.closed = s.releaseWhen(s.closed)
	case s.held != nil:
		s.release()
	case s.leavesRowsOpen && s.tracked != nil:
		s.tracked.beforeEnd(func(tx gorm.ConnPool) { database.Compare(context.WithoutCancel(ctx), tx) })
	case s.leavesRowsOpen:
	case s.tx != nil:
		database.Compare(ctx, s.tx)
	case isOwn:
		database.Compare(ctx, own)
	}
}

// release checks the session of the held connection, and returns the connection to the pool.
func (s *Statement) release() {
	ctx, cancel := context.WithTimeout(context.Background(), besideTimeout)
	defer cancel()
	s.database.Compare(ctx, s.held)
	_ = s.held.Close() // which only returns it to the pool
}

// releaseWhen calls release in the background once closed returns true. The function that it returns reports
// whether the release is done.
func (s *Statement) releaseWhen(closed func() bool) (released func() bool) {
	var done atomic.Bool
	go func() { // not one of the cache's tasks, since the pool needs the connection after Close too
		for pause := time.Millisecond; !closed(); pause = min(2*pause, 50*time.Millisecond) {
			time.Sleep(pause)
		}
		s.release()
		done.Store(true)
	}()
	return done.Load
}
