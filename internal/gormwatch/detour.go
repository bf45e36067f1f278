package gormwatch

import (
	"context"
	"database/sql"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath"

	"gorm.io/gorm"
)

// Another plugin may wrap a statement's connection in one of its own, at the start of each chain, as
// gorm.io/sharding does to change table names. The SQL that GORM has built may then not be what runs. So the
// stand-ins go beneath such a wrapper, where the plugin's own pool gets the SQL back. What has been rewritten on the
// way is never cached.

// isOtherPlugins reports whether a connection is of a type that neither GORM nor the handle's configuration has put
// there.
func (p *Plugin) isOtherPlugins(conn gorm.ConnPool) bool {
	return !conns.IsStandard(conn) && !p.Handle.IsOwnPool(conn)
}

// detour sends a callback's SQL through another plugin's wrapper, and meets it again in the plugin's own pool or
// transaction.
type detour struct {
	gorm.ConnPool
	call    *call
	query   string
	sentAt  time.Time
	arrived bool // some SQL has come to the plugin's pool or transaction
}

func (d *detour) start(ctx context.Context, query string) context.Context {
	d.query, d.sentAt = query, time.Now()
	return writepath.WithDetour(ctx, d)
}

// Arrive implements writepath.Detour.
func (d *detour) Arrive(at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool {
	d.arrived = true
	// An Exec has no need of GORM's statement, and a wrapper may send it twice.
	if !returnsRows || query != d.query || d.call.statement != nil {
		return nil
	}
	return d.call.standIns(at, at)
}

// finish runs when the wrapper has answered. It accounts for SQL that got no stand-ins.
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
