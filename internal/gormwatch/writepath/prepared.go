package writepath

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"runtime"
	"sync"
	"weak"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// A *sql.Stmt talks straight to its driver, and cannot be wrapped. So when the program prepares a write on the
// plugin's pool or transaction, it gets a *sql.Stmt of resender, a driver that is defined here. At each execution,
// that driver sends the SQL to the pool or transaction, which watches it like any other SQL.

// preparedWrites maps the statements of resender to their SQL, for as long as the program refers to them. It is
// safe for concurrent use.
type preparedWrites struct{ queries sync.Map } // by weak.Pointer[sql.Stmt]

func (w *preparedWrites) add(stmt *sql.Stmt, query string) {
	key := weak.Make(stmt)
	w.queries.Store(key, query)
	runtime.AddCleanup(stmt, func(key weak.Pointer[sql.Stmt]) { w.queries.Delete(key) }, key)
}

func (w *preparedWrites) queryOf(stmt *sql.Stmt) (query string, found bool) {
	stored, _ := w.queries.Load(weak.Make(stmt))
	query, found = stored.(string)
	return query, found
}

// PrepareContext implements gorm.ConnPool. SQL that may write gets a statement of resender in place of the real
// driver's.
func (d *direct) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	d.NoteUse()
	if unmarked, isSeen := conns.Unmark(ctx); isSeen {
		return d.Inner.PrepareContext(unmarked, query)
	}
	stmt, err := d.Inner.PrepareContext(ctx, query) // even for a write, so that invalid SQL fails here
	if err != nil || onlyReads(sqlscan.Writes(query, nil, d.watcher.handle.Dialect)) {
		return stmt, err
	}
	_ = stmt.Close()                   // it was prepared only to check the SQL
	arrive(ctx, d.Outer, query, false) // a Detour learns that the plugin will watch this SQL
	return d.resending(query), nil
}

// onlyReads reports whether SQL changes nothing, whatever the schema is or becomes. The one exception that it
// misses is a view that calls a function which writes.
func onlyReads(w sqlscan.Write) bool {
	namesNothing := len(w.Tables)+len(w.Calls)+len(w.Settings)+len(w.Temporary) == 0
	return namesNothing && !w.Anything && !w.Alters && !w.Begins && !w.Ends
}

// resending returns a prepared statement that sends query to d at each execution.
func (d *direct) resending(query string) *sql.Stmt {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.resender == nil {
		d.resender = sql.OpenDB(resender{to: d.Outer})
	}
	stmt, _ := d.resender.PrepareContext(context.Background(), query) // only a closed resender fails
	d.watcher.prepared.add(stmt, query)
	return stmt
}

// closeResender closes the prepared writes of a transaction that has ended.
func (d *direct) closeResender() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.resender != nil {
		_ = d.resender.Close() // its connections cannot fail
		d.resender = nil
	}
}

// StmtContext implements gorm.Tx. A write that was prepared on the pool becomes one that is sent to this
// transaction.
func (t *transaction) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	t.NoteUse()
	if query, resends := t.watcher.prepared.queryOf(stmt); resends {
		return t.resending(query)
	}
	return t.tx.StmtContext(ctx, stmt)
}

// resender is a database/sql driver that sends its SQL to a gorm.ConnPool. The one type serves as the driver's
// connector, connection and statement.
type resender struct {
	to    gorm.ConnPool
	query string
}

func (r resender) Connect(context.Context) (driver.Conn, error) { return r, nil }

func (r resender) Prepare(query string) (driver.Stmt, error) { return resender{r.to, query}, nil }

func (r resender) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return r.to.ExecContext(ctx, r.query, argumentsOf(args)...)
}

func (r resender) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	rows, err := r.to.QueryContext(ctx, r.query, argumentsOf(args)...) //nolint:rowserrcheck // the relay does
	if err != nil {
		return nil, err
	}
	return readset.Relay(rows), nil
}

func argumentsOf(values []driver.NamedValue) []any {
	args := make([]any, len(values))
	for i, v := range values {
		args[i] = v.Value
		if v.Name != "" {
			args[i] = sql.Named(v.Name, v.Value)
		}
	}
	return args
}

// CheckNamedValue leaves every argument to the real driver.
func (resender) CheckNamedValue(*driver.NamedValue) error { return nil }

func (resender) NumInput() int { return -1 }

func (resender) Driver() driver.Driver { return nil }

func (resender) Close() error { return nil }

func (resender) Begin() (driver.Tx, error) { return nil, errors.ErrUnsupported }

func (resender) Exec([]driver.Value) (driver.Result, error) { return nil, errors.ErrUnsupported }

func (resender) Query([]driver.Value) (driver.Rows, error) { return nil, errors.ErrUnsupported }
