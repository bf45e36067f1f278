package writepath

import (
	"context"
	"database/sql"
	"sync"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
)

// direct is the part that pool and transaction have in common. It watches SQL that is sent straight to them,
// without GORM's callbacks: by the program, as gorm/gen does, or by another plugin that has rewritten the SQL.
type direct struct {
	conns.Wrapper
	watcher *Watcher

	mu       sync.Mutex // guards resender
	resender *sql.DB    // nil until a write is prepared; see prepared.go
}

// A Detour is a callback's SQL on its way through another plugin's wrapper.
type Detour interface {
	// Arrive is called when SQL from the wrapper reaches the plugin's pool or transaction, which is at. It returns
	// the connection to run the SQL on, or nil to have it watched like any other SQL that is sent there directly.
	Arrive(at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool
}

type detourKey struct{}

// WithDetour returns a context that carries d, so that SQL which is sent with it leads to a call of d.Arrive.
func WithDetour(ctx context.Context, d Detour) context.Context {
	return context.WithValue(ctx, detourKey{}, d)
}

// arrive calls Arrive on the Detour that ctx carries. It returns nil if there is none.
func arrive(ctx context.Context, at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool {
	if d, onDetour := ctx.Value(detourKey{}).(Detour); onDetour {
		return d.Arrive(at, query, returnsRows)
	}
	return nil
}

// route returns the connection and the context with which to send some SQL. SQL that nothing has watched yet gets a
// Statement of its own. The caller must pass the outcome to the returned function, which ends that Statement and
// returns the error to report.
func (d *direct) route(
	ctx context.Context, query string, kind conns.Chain,
) (gorm.ConnPool, context.Context, func(sql.Result, error) error) {
	d.NoteUse()
	nothing := func(_ sql.Result, err error) error { return err }
	if unmarked, isSeen := conns.Unmark(ctx); isSeen {
		return d.Inner, unmarked, nothing
	}
	cache := d.watcher.Cache()
	if cache == nil {
		return d.Inner, ctx, nothing
	}
	standIn := arrive(ctx, d.Outer, query, kind != conns.Writes)
	if standIn != nil {
		return standIn, ctx, nothing
	}
	cache.Monitor.Observe(ctx)
	db := &gorm.DB{Config: d.watcher.handle.Root.Config}
	db.Statement = &gorm.Statement{DB: db, Context: ctx}
	load := readpath.DeclineDirect(ctx)
	s := d.watcher.NewStatement(Call{Cache: cache, DB: db, Chain: kind, Load: load}, d.Outer)
	return s, ctx, func(result sql.Result, err error) error {
		db.Error = err
		if result != nil && err == nil {
			db.RowsAffected, _ = result.RowsAffected() // as GORM does
		}
		s.End(false)
		return db.Error
	}
}

func (d *direct) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	conn, ctx, end := d.route(ctx, query, conns.Writes)
	result, err := conn.ExecContext(ctx, query, args...)
	return result, end(result, err)
}

func (d *direct) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	conn, ctx, end := d.route(ctx, query, conns.LeavesRowsOpen)
	rows, err := conn.QueryContext(ctx, query, args...)
	_ = end(nil, err) // nothing is added to the error of a statement whose rows are open
	return rows, err
}

func (d *direct) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	conn, ctx, end := d.route(ctx, query, conns.LeavesRowsOpen)
	row := conn.QueryRowContext(ctx, query, args...)
	_ = end(nil, row.Err()) // as above
	return row
}
