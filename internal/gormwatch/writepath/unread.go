package writepath

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// A procedure, or a function that builds its SQL, may change its connection's session as SET does.
// To doubt the whole pool for that would stop a busy instance from caching for good, since its
// connections are never all idle. So that one connection is compared, before the pool has it back.

// runsUnread reports whether a statement runs code that cannot be read, on a database where such code can change a session.
func (s *Statement) runsUnread(w sqlscan.Write, r reach) bool {
	unread := r.Anything || w.Anything && !w.Alters && !w.Ends
	return unread && s.schema != nil && s.handle.Dialect != sqlscan.SQLite && !s.hasRun
}

// holdConnection returns the one that such a statement is to run on.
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

// heldConn leaves a statement to its pool if the connection has broken before that was sent, as database/sql would try another.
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

// compareSession follows such a statement. Where its connection is not to be had, the checks in the background must do.
func (s *Statement) compareSession() {
	ctx, database := s.db.Statement.Context, s.database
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

func (s *Statement) release() {
	ctx, cancel := context.WithTimeout(context.Background(), besideTimeout)
	defer cancel()
	s.database.Compare(ctx, s.held)
	_ = s.held.Close() // which only returns it to the pool
}

// releaseWhen does so in the background, and returns a probe for that.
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
