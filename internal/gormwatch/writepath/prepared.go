package writepath

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"runtime"
	"sync"
	"weak"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// A *sql.Stmt goes straight to its driver, and cannot be wrapped. So a write that the program
// prepares on the plugin's pool or transaction gets a *sql.Stmt of a driver that is defined here,
// and that sends the SQL to that pool or transaction each time.

// preparedWrites knows the SQL of those statements, for as long as the program has them. It is safe for concurrent use.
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

func (d *direct) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	d.NoteUse()
	if unmarked, isSeen := conns.Unmark(ctx); isSeen {
		return d.Inner.PrepareContext(unmarked, query)
	}
	stmt, err := d.Inner.PrepareContext(ctx, query) // for its errors too
	if err != nil || onlyReads(sqlscan.Writes(query, nil, d.watcher.handle.Dialect)) {
		return stmt, err
	}
	_ = stmt.Close() // it has not been used
	arrive(ctx, d.Outer, query, false)
	return d.resending(query), nil
}

// onlyReads is sure of it whatever the schema is, or becomes, but for a view that calls a function which writes.
func onlyReads(w sqlscan.Write) bool {
	return len(w.Tables)+len(w.Calls)+len(w.Settings)+len(w.Temporary) == 0 && !w.Anything && !w.Alters && !w.Begins && !w.Ends
}

// resending returns a statement that sends its SQL to d.
func (d *direct) resending(query string) *sql.Stmt {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.resender == nil {
		d.resender = sql.OpenDB(resender{d.Outer, ""})
	}
	stmt, _ := d.resender.PrepareContext(context.Background(), query) // which fails only once it is closed
	d.watcher.prepared.add(stmt, query)
	return stmt
}

// closeResender ends the statements of a transaction.
func (d *direct) closeResender() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.resender != nil {
		_ = d.resender.Close() // its connections cannot fail
		d.resender = nil
	}
}

// StmtContext implements gorm.Tx.
func (t *transaction) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	t.NoteUse()
	if query, resends := t.watcher.prepared.queryOf(stmt); resends {
		return t.resending(query)
	}
	return t.tx.StmtContext(ctx, stmt)
}

// resender is that driver's connector, its connection and its statement.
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
