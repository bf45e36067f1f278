package gormwatch

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"net"
	"reflect"
	"strings"
	"time"

	"gorm.io/gorm"
)

// The probes in this file tell when a write has ended that the plugin cannot
// wrap. None of them talks to the database.

// unknownTransaction is how long a transaction that cannot be probed is assumed to last.
const unknownTransaction = time.Minute

// transactionEnded probes a transaction that began on an unwrapped pool.
// database/sql checks whether a transaction is over before it looks at the
// statement, and rejects this foreign one before it sends anything.
func transactionEnded(conn gorm.ConnPool) func() bool {
	tx, ok := conn.(*sql.Tx)
	if !ok {
		deadline := time.Now().Add(unknownTransaction)
		return func() bool { return time.Now().After(deadline) }
	}
	return func() bool {
		return errors.Is(tx.StmtContext(context.Background(), new(sql.Stmt)).Close(), sql.ErrTxDone)
	}
}

// rowsClosed probes a statement outside a transaction, which commits when its rows close.
func rowsClosed(dest any) func() bool {
	rows, _ := dest.(*sql.Rows)
	if row, ok := dest.(*sql.Row); ok && row != nil {
		rows = (*sql.Rows)(reflect.ValueOf(row).Elem().FieldByName("rows").UnsafePointer())
	}
	return func() bool {
		if rows == nil {
			return true
		}
		_, err := rows.Columns()
		return err != nil
	}
}

// mayStillRun tells a lost answer from the server's refusal.
func mayStillRun(err error) bool {
	_, network := errors.AsType[net.Error](err)
	return network || errors.Is(err, context.Canceled) || errors.Is(err, driver.ErrBadConn) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		strings.Contains(err.Error(), "invalid connection") || strings.Contains(err.Error(), "conn closed")
}
