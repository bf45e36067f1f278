package gormwatch

import (
	"context"
	"database/sql"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"
)

// Another plugin may wrap a statement's connection in one of its own at the start of each chain, as
// gorm.io/sharding does to change table names. The SQL that GORM has built may then differ from the SQL that runs.
// So the stand-ins go beneath such a wrapper, at the point where the SQL reaches this plugin's pool or transaction.
// A query that was rewritten on the way is never cached.

// isForeign reports whether conn is another plugin's: its type is not one that GORM, database/sql or this plugin
// uses, and it is not a pool that the handle was configured with.
func (p *Plugin) isForeign(conn gorm.ConnPool) bool {
	return !conns.IsStandard(conn) && !p.Handle.IsOwnPool(conn)
}

// detour sends a callback's SQL through another plugin's wrapper. It rides along in the context, so that this
// plugin's pool or transaction can call Arrive when the SQL comes out of the wrapper.
type detour struct {
	gorm.ConnPool
	call    *call
	query   string // as GORM has built it
	sentAt  time.Time
	arrived bool // some SQL has come to the plugin's pool or transaction
}

// start records the SQL that is about to enter the wrapper, and returns the context to send it with.
func (d *detour) start(ctx context.Context, query string) context.Context {
	d.query, d.sentAt = query, time.Now()
	return writepath.WithDetour(ctx, d)
}

// Arrive implements writepath.Detour. Only a query that arrives unchanged gets the call's stand-ins, and only once.
// The pool or the transaction watches any other SQL by itself.
func (d *detour) Arrive(at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool {
	d.arrived = true
	// An Exec has no need of GORM's statement, and a wrapper may send it twice.
	if !returnsRows || query != d.query || d.call.statement != nil {
		return nil
	}
	return d.call.standIns(at, at)
}

// finish runs when the wrapper has returned. If the SQL got no stand-ins, it tells the read path that the query
// cannot be cached. If the SQL never arrived, it also has the write path follow the SQL after the fact.
func (d *detour) finish(ctx context.Context, args []any) {
	c := d.call
	if c.statement != nil {
		return
	}
	c.reads.NoteRewritten(ctx, d.query, d.sentAt)
	if !d.arrived { // the wrapper has connections of its own, and all that is known is the SQL that it was given
		c.watch(d.ConnPool).FollowAfterwards(ctx, d.query, args)
	}
}

func (d *detour) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	defer d.finish(ctx, args)
	return d.ConnPool.ExecContext(d.start(ctx, query), query, args...)
}

func (d *detour) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	defer d.finish(ctx, args)
	return d.ConnPool.QueryContext(d.start(ctx, query), query, args...)
}

func (d *detour) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	defer d.finish(ctx, args)
	return d.ConnPool.QueryRowContext(d.start(ctx, query), query, args...)
}
