package writepath

import (
	"context"
	"database/sql"
	"sync"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"

	"gorm.io/gorm"
)

// direct is the part of a pool and of a transaction that watches the SQL which is sent to them past
// GORM's callbacks: by the program, as gorm/gen does, or by another plugin that has rewritten it.
type direct struct {
	conns.Wrapper
	watcher *Watcher

	mu       sync.Mutex // guards resender
	resender *sql.DB    // nil until a write is prepared; see prepared.go
}

// A Detour is a callback's SQL on its way through another plugin's wrapper.
type Detour interface {
	// Arrive is told of SQL that has come from the wrapper to the plugin's pool or transaction, at. It returns the
	// connection to run it on, or nil if it is to be watched like any other that is sent there.
	Arrive(at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool
}

type detourKey struct{}

// WithDetour returns the context for the SQL of d.
func WithDetour(ctx context.Context, d Detour) context.Context {
	return context.WithValue(ctx, detourKey{}, d)
}

// arrive calls the Arrive of the context's Detour, and returns nil if it has none.
func arrive(ctx context.Context, at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool {
	if d, onDetour := ctx.Value(detourKey{}).(Detour); onDetour {
		return d.Arrive(at, query, returnsRows)
	}
	return nil
}

// route returns the connection for some SQL, and a function that takes the outcome and returns the error to report.
func (d *direct) route(ctx context.Context, query string, kind conns.Chain) (gorm.ConnPool, context.Context, func(sql.Result, error) error) {
	d.NoteUse()
	nothing := func(_ sql.Result, err error) error { return err }
	if unmarked, isSeen := conns.Unmark(ctx); isSeen {
		return d.Inner, unmarked, nothing
	}
	cache := d.watcher.Cache()
	if cache == nil {
		return d.Inner, ctx, nothing
	}
	if standIn := arrive(ctx, d.Outer, query, kind != conns.Writes); standIn != nil {
		return standIn, ctx, nothing
	}
	cache.Monitor.Observe(ctx)
	db := &gorm.DB{Config: d.watcher.handle.Root.Config}
	db.Statement = &gorm.Statement{DB: db, Context: ctx}
	s := d.watcher.NewStatement(Call{Cache: cache, DB: db, Chain: kind, Load: readpath.DeclineDirect(ctx)}, d.Outer)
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
	conn, ctx, end := d.route(ctx, query, conns.HandsOut)
	rows, err := conn.QueryContext(ctx, query, args...)
	_ = end(nil, err) // nothing is added to the error of a statement whose rows are open
	return rows, err
}

func (d *direct) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	conn, ctx, end := d.route(ctx, query, conns.HandsOut)
	row := conn.QueryRowContext(ctx, query, args...)
	_ = end(nil, row.Err()) // as above
	return row
}
