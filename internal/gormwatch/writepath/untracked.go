package writepath

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// The plugin cannot see every commit. It misses that of a transaction which began on a pool that it has not
// wrapped, and that of a write which commits when the program closes its rows. The intent of such a write opens at
// the statement, and stays open until a probe says that the write has ended. A probe is a function that is polled.
// Meanwhile, reads of the changed rows are correct, but go to the database.

const (
	// commitDelay is how long a commit may still take after a probe has said that the write has ended.
	commitDelay = 5 * time.Second
	// unknownEnd is how long a write that cannot be probed is assumed to last.
	unknownEnd = time.Minute
)

// finishWhen polls ended in the background, and calls finish when delay has passed since it returned true. It gives
// up if the cache is closed first.
func (c *changes) finishWhen(ended func() bool, delay time.Duration) {
	tasks := c.cache.Tasks
	tasks.Go(func() {
		for pause := time.Millisecond; !ended(); pause = min(2*pause, 250*time.Millisecond) {
			if !tasks.Sleep(pause) {
				return
			}
		}
		if delay > 0 { // memcached may have evicted the intent, and cached the old rows since
			_ = c.intent.Renew() // if this fails, the intent is renewed again after the outage
		}
		if tasks.Sleep(delay) {
			c.finish()
		}
	})
}

// serverHasEnded returns a probe for a statement or a commit whose answer was lost. A server goes on with a
// statement that waits for a lock, though its client has gone, and then commits it. The statement's connection is
// not known, so any running statement of this role that is about as old counts. If the server cannot be asked, the
// statement is assumed to last for unknownEnd.
func (c *changes) serverHasEnded(sent time.Time) func() bool {
	const every = 250 * time.Millisecond
	lost := time.Now()
	ended := assumeEnd()
	return func() bool {
		if c.database.Rows.Dialect == sqlscan.SQLite { // which runs in this process
			return true
		}
		if c.db == nil {
			return ended()
		}
		slept := c.cache.Tasks.Sleep(every)
		if !slept { // the cache is closing
			return ended()
		}
		ctx, cancel := context.WithTimeout(c.cache.Tasks.Context(), commitDelay)
		defer cancel()
		running, err := dbschema.StillRunning(ctx, c.db, c.database.Rows.Dialect, time.Since(lost), time.Since(sent))
		if running {
			ended = assumeEnd()
		}
		return err == nil && !running || ended()
	}
}

// assumeEnd returns a probe that turns true after unknownEnd.
func assumeEnd() (ended func() bool) {
	deadline := time.Now().Add(unknownEnd)
	return func() bool { return time.Now().After(deadline) }
}

// transactionEnded returns a probe for a transaction that began on an unwrapped pool. The probe hands the *sql.Tx a
// statement that is not from its database. Package database/sql first checks whether the transaction is over, and
// otherwise rejects the statement before it sends anything.
func transactionEnded(conn gorm.ConnPool) func() bool {
	tx, ok := conn.(*sql.Tx)
	if !ok {
		return assumeEnd()
	}
	return func() bool {
		return errors.Is(tx.StmtContext(context.Background(), new(sql.Stmt)).Close(), sql.ErrTxDone)
	}
}

// rowsClosed reports whether rows is nil or closed. Columns fails on closed rows, and does not advance open ones.
func rowsClosed(rows *sql.Rows) bool {
	if rows == nil {
		return true
	}
	_, err := rows.Columns()
	return err != nil
}

// queryRowWatched is QueryRowContext that also returns a probe for whether the row has been scanned. A *sql.Row
// cannot be asked, so the query runs on a *sql.Conn, whose Close blocks until the scan.
func queryRowWatched(
	ctx context.Context, pool gorm.ConnPool, query string, args []any,
) (row *sql.Row, scanned func() bool) {
	if db, ok := conns.BarePool(pool).(*sql.DB); ok {
		if conn, err := db.Conn(ctx); err == nil {
			row := conn.QueryRowContext(ctx, query, args...)
			var closed atomic.Bool
			go func() {
				_ = conn.Close() // only returns the connection to the pool
				closed.Store(true)
			}()
			if !errors.Is(row.Err(), driver.ErrBadConn) { // the pool would try another connection
				return row, closed.Load
			}
		}
	}
	return pool.QueryRowContext(ctx, query, args...), assumeEnd()
}

// mayStillRun reports whether err means that the server's answer was lost, so that the statement may yet commit. It
// is false for an error that the server itself has returned.
func mayStillRun(err error) bool {
	return errors.As(err, new(net.Error)) || errors.Is(err, context.Canceled) || errors.Is(err, driver.ErrBadConn) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		strings.Contains(err.Error(), "invalid connection") || strings.Contains(err.Error(), "conn closed")
}
