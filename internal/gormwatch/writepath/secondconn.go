package writepath

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	// besideTimeout bounds the reads on a second connection.
	besideTimeout = time.Second
	// besideShare limits those reads further, to one part in so many of the caller's remaining time.
	besideShare = 8
)

var errNoConnection = errors.New("no connection is free to read them on")

// A reading runs one or more SELECTs on the connection that it is given.
type reading func(context.Context, gorm.ConnPool) error

// beside runs read on a second connection, which sees only what has been committed, and so sees the rows as they
// were before the statement.
//
// The reads take no row lock, but they can still wait for the writer itself:
//
//  1. The writer's transaction has written to a table.
//  2. A migration asks for that table's exclusive lock, and waits.
//  3. The second connection queues behind the migration.
//
// So the reads have a short timeout, and after one failure the transaction does without a second connection.
func (s *Statement) beside(ctx context.Context, read reading) (err error) {
	if s.tracked != nil {
		if s.tracked.noSecondConn.Load() {
			return errNoConnection
		}
		defer func() { s.tracked.noSecondConn.Store(err != nil) }()
	}
	db := s.changes.db
	if db == nil {
		return errNoConnection
	}
	if stats := db.Stats(); stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections {
		return errNoConnection
	}
	timeout := besideTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)/besideShare)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	second, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return err
	}
	defer second.Rollback() //nolint:errcheck // it has only read
	// On PostgreSQL the writer may hold an exclusive lock of its own, after TRUNCATE or LOCK.
	if s.handle.Dialect == sqlscan.Postgres {
		if _, err := second.ExecContext(ctx, "SET LOCAL lock_timeout = 1"); err != nil {
			return err
		}
	}
	return read(ctx, second)
}
