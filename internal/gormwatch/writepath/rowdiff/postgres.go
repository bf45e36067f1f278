package rowdiff

import (
	"context"
	"errors"
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// postgresNotSerializable makes a select read nothing in a serializable
// transaction, where a read takes predicate locks that can fail a commit.
const postgresNotSerializable = "current_setting('transaction_isolation') <> 'serializable'"

// postgresAsBytes returns an expression for a column's text, or for its bytes, whose type is always bytea. Drivers
// keep statements prepared, and a statement would fail if a migration changed the type of its result.
func postgresAsBytes(column string) string {
	return "CASE WHEN pg_typeof(COALESCE(" + column + ", NULL)) = 'bytea'::regtype" +
		" THEN " + column + "::text::bytea" +
		" ELSE convert_to(" + column + "::text, 'UTF8') END"
}

// inSavepoint runs work so that its failure does not abort the transaction, as any error does in PostgreSQL. Work
// must not write or lock a row, so that the savepoint costs no transaction id. If undo returns false for work's
// error, inSavepoint returns that error and leaves the transaction aborted.
func (tx Tx) inSavepoint(ctx context.Context, work func() error, undo func(error) bool) (succeeded bool, err error) {
	if _, err := tx.Conn.ExecContext(ctx, "SAVEPOINT ginshield"); err != nil {
		return false, err
	}
	failure := work()
	if failure != nil {
		if !undo(failure) {
			return false, failure
		}
		if _, err := tx.Conn.ExecContext(ctx, "ROLLBACK TO SAVEPOINT ginshield"); err != nil {
			return false, failure
		}
	}
	_, err = tx.Conn.ExecContext(ctx, "RELEASE SAVEPOINT ginshield")
	return failure == nil && err == nil, err
}

// postgresAccepts reports whether a statement is valid and permitted, without running it. EXPLAIN takes the
// statement's own table locks, so no migration can come between the two. If EXPLAIN fails while it waits for those
// locks, its error is returned as the statement's, so that the caller does not wait a second time.
func (tx Tx) postgresAccepts(ctx context.Context, query string, args []any) (bool, error) {
	explain := func() error {
		_, err := tx.Conn.ExecContext(ctx, "EXPLAIN (COSTS OFF) "+query, args...)
		return err
	}
	return tx.inSavepoint(ctx, explain, func(err error) bool {
		const lockTimeout, cancelled, deadlock = "55P03", "57014", "40P01"
		var state interface{ SQLState() string }
		return !errors.As(err, &state) || !slices.Contains([]string{lockTimeout, cancelled, deadlock}, state.SQLState())
	})
}

// postgresMayHideRows reports whether row-level security may apply to a table, or behind
// a view. An insert with RETURNING fails there if the new row may not be selected. The
// answer holds only under the table's lock, and so it is not remembered.
func (tx Tx) postgresMayHideRows(plain *sqlscan.Plain) bool {
	const unrestricted = "SELECT 1 FROM pg_class WHERE oid = to_regclass($1)" +
		" AND relkind IN ('r', 'p') AND NOT row_security_active(oid)"
	rows, _ := tx.try(unrestricted, plain.TableSQL)
	return len(rows) == 0
}
