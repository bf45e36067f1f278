package rowdiff

import (
	"context"
	"database/sql"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Database holds what this package has learnt about one database's settings. It is safe for concurrent use.
type Database struct {
	Dialect sqlscan.Dialect

	// MaySerialize is set once a statement has chosen the isolation level SERIALIZABLE for its session. Any
	// connection may have that level from then on.
	MaySerialize atomic.Bool

	mysql atomic.Pointer[mysqlSettings] // nil until they have been read
}

// Tx is a writer's transaction, in which this package runs its own queries.
type Tx struct {
	*Database
	Conn      gorm.ConnPool
	Isolation sql.IsolationLevel // as the transaction's options gave it
	// CommitIsSeen is true if the plugin will be able to act just before the commit.
	CommitIsSeen bool
	// Table is the schema of the table that the statement writes, or nil if that is not known.
	Table *dbschema.Table
}

// ReadsBackAtCommit reports whether read-backs must wait until just before the
// commit. In MySQL a transaction's first plain read fixes its snapshot. Reading
// earlier would show the program older data than it would have seen, and MariaDB
// can refuse to write a row that has changed since the snapshot.
func (db *Database) ReadsBackAtCommit() bool { return db.Dialect == sqlscan.MySQL }

// redirects reports whether a trigger or a rule may carry out the statement in its place, so that the database
// counts no rows. MySQL's triggers cannot do that.
func (tx Tx) redirects() bool {
	return tx.Dialect != sqlscan.MySQL && (tx.Table == nil || tx.Table.Redirects)
}

// partitioned reports whether the table may have partitions or child tables. A SELECT of this package's could then
// lock some that the statement itself does not need.
func (tx Tx) partitioned() bool {
	return tx.Dialect == sqlscan.Postgres && (tx.Table == nil || tx.Table.Partitioned())
}

// canReadBack reports whether a read-back is safe in this transaction. It is not if a plain read would take locks
// of its own, as in a serializable transaction, or if it must wait for a commit that the plugin will not see.
func (tx Tx) canReadBack() bool {
	switch {
	case tx.Dialect == sqlscan.SQLite:
		return true
	case tx.partitioned():
		return false
	case tx.ReadsBackAtCommit() && !tx.CommitIsSeen:
		return false
	case tx.Isolation == sql.LevelDefault && tx.Dialect == sqlscan.MySQL:
		return !tx.MaySerialize.Load() && !tx.mysqlSettings().serializable
	}
	return tx.Isolation < sql.LevelSerializable // PostgreSQL's default is checked by the select itself
}

// try runs a query whose failure must not harm the transaction. It has no
// deadline, since drivers end a query by closing its connection, and it needs
// none, since it waits for no row lock.
func (tx Tx) try(query string, args ...any) (rows [][]any, ok bool) {
	ctx := context.Background()
	read := func() (err error) {
		rows, err = tx.query(ctx, query, args...)
		return err
	}
	if tx.Dialect == sqlscan.Postgres {
		ok, _ = tx.inSavepoint(ctx, read, func(error) bool { return true })
		return rows, ok
	}
	err := read()
	return rows, err == nil
}

// query returns all the rows of a query. It is only for small results: a SELECT with a LIMIT, or a table's
// definition.
func (tx Tx) query(ctx context.Context, query string, args ...any) ([][]any, error) {
	rows, err := tx.Conn.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	all, _, err := readRows(rows, -1)
	return all, err
}

// readRows reads rows to their end and closes them. It returns the first limit rows, or all of them if limit is -1,
// and the total number.
func readRows(rows *sql.Rows, limit int) (kept [][]any, total int64, err error) {
	defer rows.Close()
	names, err := rows.Columns()
	if err != nil {
		return nil, 0, err
	}
	for ; rows.Next(); total++ {
		if len(kept) == limit {
			continue
		}
		row, into := make([]any, len(names)), make([]any, len(names))
		for i := range row {
			into[i] = &row[i]
		}
		if err := rows.Scan(into...); err != nil {
			return nil, 0, err
		}
		kept = append(kept, row)
	}
	return kept, total, rows.Err()
}
