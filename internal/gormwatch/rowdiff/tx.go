package rowdiff

import (
	"context"
	"database/sql"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	// triggersTTL is how long a table is taken to have the triggers that it had.
	triggersTTL = 10 * time.Second
	// maxRemembered bounds those tables, since a program may have a schema for each tenant.
	maxRemembered = 1000
)

// Database is what has been learnt of one database. It is safe for concurrent use.
type Database struct {
	Dialect sqlscan.Dialect

	mysql     atomic.Pointer[mysqlSettings]
	mu        sync.Mutex             // guards redirects
	redirects map[string]redirection // by the SQL that names a cached table
}

type redirection struct {
	possible bool
	until    time.Time
}

// Tx asks the database questions inside a writer's transaction.
type Tx struct {
	*Database
	Conn      gorm.ConnPool
	Isolation sql.IsolationLevel // as the transaction's options gave it
	// CommitIsSeen is true if the plugin will be able to act just before the commit.
	CommitIsSeen bool
}

// ReadsBackAtCommit reports whether read-backs must wait until just before the
// commit. In MySQL a transaction's first plain read fixes its snapshot. Reading
// earlier would show the program older data than it would have seen, and MariaDB
// can refuse to write a row that has changed since the snapshot.
func (db *Database) ReadsBackAtCommit() bool { return db.Dialect == sqlscan.MySQL }

// canReadBack is false in a serializable transaction, where every read takes
// locks, and where the commit that it would wait for will not be seen.
func (tx Tx) canReadBack() bool {
	switch {
	case tx.Dialect == sqlscan.SQLite:
		return true
	case tx.ReadsBackAtCommit() && !tx.CommitIsSeen:
		return false
	case tx.Isolation == sql.LevelDefault && tx.Dialect == sqlscan.MySQL:
		return !tx.mysqlSettings().serializable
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

// query is for selects that have a LIMIT, or that list a table's definition.
func (tx Tx) query(ctx context.Context, query string, args ...any) ([][]any, error) {
	rows, err := tx.Conn.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	all, _, err := readRows(rows, -1)
	return all, err
}

// readRows counts and closes rows, and returns the first most of them, or all for -1.
func readRows(rows *sql.Rows, most int) (kept [][]any, total int64, err error) {
	defer rows.Close()
	names, err := rows.Columns()
	if err != nil {
		return nil, 0, err
	}
	for ; rows.Next(); total++ {
		if len(kept) == most {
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

// mayRedirectWrites reports whether a trigger or a rule may carry out a
// statement in its place, as on a view. The database then counts no rows.
func (tx Tx) mayRedirectWrites(plain *sqlscan.Plain) bool {
	tx.mu.Lock()
	known := tx.redirects[plain.TableSQL]
	tx.mu.Unlock()
	if time.Now().Before(known.until) {
		return known.possible
	}
	var rows [][]any
	ok := true // MySQL's triggers cannot do that
	switch tx.Dialect {
	case sqlscan.SQLite:
		rows, ok = tx.try("SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND lower(tbl_name) = ? AND (sql LIKE '%instead%' OR sql LIKE '%ignore%')", plain.Table)
	case sqlscan.Postgres:
		rows, ok = tx.try(postgresRedirectsSQL, plain.TableSQL)
	}
	known = redirection{possible: !ok || len(rows) > 0, until: time.Now().Add(triggersTTL)}
	tx.mu.Lock()
	defer tx.mu.Unlock()
	if tx.redirects == nil || len(tx.redirects) >= maxRemembered {
		tx.redirects = map[string]redirection{}
	}
	tx.redirects[plain.TableSQL] = known
	return known.possible
}
