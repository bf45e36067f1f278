package gormwatch

import (
	"cmp"
	"context"
	"database/sql"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// followed marks the context of SQL that a statement has seen on its way, or that is the plugin's own.
type followed struct{ context.Context }

// direct is the part of a pool and of a transaction that watches the SQL which is sent to them past
// GORM's callbacks: by the program, as gorm/gen does, or by another plugin that has rewritten it.
type direct struct {
	inner  gorm.ConnPool
	outer  gorm.ConnPool // the pool or the transaction itself
	plugin *Plugin
	// used is true once anything has been sent to it, or may have been.
	used atomic.Bool

	mu       sync.Mutex // guards resender
	resender *sql.DB    // nil until a write is prepared; see prepared.go
}

func (d *direct) noteUse() {
	if !d.used.Load() { // a store would slow a pool's statements on other cores
		d.used.Store(true)
	}
}

// route returns the connection for some SQL, and a function that takes the outcome and returns the error to report.
func (d *direct) route(ctx context.Context, query string, kind chainKind) (gorm.ConnPool, context.Context, func(sql.Result, error) error) {
	d.noteUse()
	nothing := func(_ sql.Result, err error) error { return err }
	if seen, isSeen := ctx.(followed); isSeen {
		return d.inner, seen.Context, nothing
	}
	cache := d.plugin.cache.Load()
	if cache == nil {
		return d.inner, ctx, nothing
	}
	if standIn := arrive(ctx, d.outer, query, kind != writes); standIn != nil {
		return standIn, ctx, nothing
	}
	cache.Monitor.Observe(ctx)
	db := &gorm.DB{Config: d.plugin.root.Config}
	db.Statement = &gorm.Statement{DB: db, Context: ctx}
	c := &call{plugin: d.plugin, cache: cache, db: db, kind: kind}
	if l := cmp.Or(LoadOf(ctx), Running()); l.declineHandler(readset.PastCallbacks) {
		c.load = l // which is to hear of a write
	}
	s := c.newStatement(d.outer)
	return s, ctx, func(result sql.Result, err error) error {
		db.Error = err
		if result != nil && err == nil {
			db.RowsAffected, _ = result.RowsAffected() // as GORM does
		}
		s.end(false)
		return db.Error
	}
}

func (d *direct) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	conn, ctx, end := d.route(ctx, query, writes)
	result, err := conn.ExecContext(ctx, query, args...)
	return result, end(result, err)
}

func (d *direct) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	conn, ctx, end := d.route(ctx, query, handsOut)
	rows, err := conn.QueryContext(ctx, query, args...)
	_ = end(nil, err) // nothing is added to the error of a statement whose rows are open
	return rows, err
}

func (d *direct) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	conn, ctx, end := d.route(ctx, query, handsOut)
	row := conn.QueryRowContext(ctx, query, args...)
	_ = end(nil, row.Err()) // as above
	return row
}
