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

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Some commits happen where the plugin cannot stand in: in a transaction that
// began on a pool which it has not wrapped, or when the program closes the rows
// of a write. Their write intents are placed at the statement, and stay until a
// probe says that the write has ended. Reads are right meanwhile, but uncached.

const (
	// commitDelay is how long a commit may still take after the last sign of it.
	commitDelay = 5 * time.Second
	// unknownEnd is how long a write that cannot be probed is assumed to last.
	unknownEnd = time.Minute
)

// finishWhen finishes in the background, delay after ended turns true.
func (c *changes) finishWhen(ended func() bool, delay time.Duration) {
	tasks := c.cache.Tasks
	tasks.Go(func() {
		for pause := time.Millisecond; !ended(); pause = min(2*pause, 250*time.Millisecond) {
			if !tasks.Sleep(pause) {
				return
			}
		}
		if delay > 0 { // memcached may have evicted the intent, and cached the old rows since
			_ = c.intent.Renew() // the outage that fails it is followed by another try
		}
		if tasks.Sleep(delay) {
			c.finish()
		}
	})
}

// serverHasEnded probes a statement or a commit whose answer was lost. A server goes on with one that
// waits for a lock, though its client has gone, and then commits it. Which connection that had is not
// known, so any statement of the role's that is as old counts. A server that cannot say gets unknownEnd.
func (c *changes) serverHasEnded(sent time.Time) func() bool {
	const every = 250 * time.Millisecond
	lost, ended := time.Now(), assumeEnd()
	return func() bool {
		if c.database.Rows.Dialect == sqlscan.SQLite { // which runs in this process
			return true
		}
		if c.db == nil || !c.cache.Tasks.Sleep(every) {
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

func assumeEnd() (ended func() bool) {
	deadline := time.Now().Add(unknownEnd)
	return func() bool { return time.Now().After(deadline) }
}

// transactionEnded probes a transaction that began on an unwrapped pool.
// database/sql checks whether a transaction is over before it looks at the
// statement, and rejects this foreign one before it sends anything.
func transactionEnded(conn gorm.ConnPool) func() bool {
	tx, ok := conn.(*sql.Tx)
	if !ok {
		return assumeEnd()
	}
	return func() bool {
		return errors.Is(tx.StmtContext(context.Background(), new(sql.Stmt)).Close(), sql.ErrTxDone)
	}
}

func rowsClosed(rows *sql.Rows) bool {
	if rows == nil {
		return true
	}
	_, err := rows.Columns()
	return err != nil
}

// queryRowWatched is QueryRowContext with a probe for the row's Scan. A *sql.Row
// cannot be asked, so the query runs on a *sql.Conn, whose Close waits for it.
func queryRowWatched(ctx context.Context, pool gorm.ConnPool, query string, args []any) (row *sql.Row, scanned func() bool) {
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

// mayStillRun tells a lost answer from the server's refusal.
func mayStillRun(err error) bool {
	return errors.As(err, new(net.Error)) || errors.Is(err, context.Canceled) || errors.Is(err, driver.ErrBadConn) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		strings.Contains(err.Error(), "invalid connection") || strings.Contains(err.Error(), "conn closed")
}
