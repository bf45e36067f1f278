package gormwatch

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Another plugin may wrap a statement's connection in one of its own, at the start of each chain,
// as gorm.io/sharding does to change table names. That raises two problems.
//
// It may go by the type of what it wraps. Sharding passes BeginTx on to a gorm.ConnPoolBeginner, and
// Commit to anything but a *sql.Tx, so around this plugin's types it would drop its own wrapper, and
// commit the program's transaction. So until GORM's first callback, those types are disguised.
//
// And the SQL that GORM has built may not be what runs. So the plugin's stand-ins go beneath such a
// wrapper, where its own pool gets the SQL back. What has been rewritten there is never cached.

// disguisedPool begins transactions as a *sql.DB does.
type disguisedPool struct{ *pool }

func (d disguisedPool) BeginTx(ctx context.Context, opts *sql.TxOptions) (*sql.Tx, error) {
	if beginner, ok := d.inner.(gorm.TxBeginner); ok {
		return beginner.BeginTx(ctx, opts)
	}
	return nil, gorm.ErrInvalidTransaction
}

// disguisedTx is a transaction that began before the chain, and so is not the chain's to end.
type disguisedTx struct{ *transaction }

func (disguisedTx) Commit() error { return nil }

func (disguisedTx) Rollback() error { return nil }

func disguise(db *gorm.DB) {
	switch conn := db.Statement.ConnPool.(type) {
	case *pool:
		if _, needsNone := conn.inner.(gorm.ConnPoolBeginner); !needsNone {
			db.Statement.ConnPool = disguisedPool{conn}
		}
	case *transaction:
		db.Statement.ConnPool = disguisedTx{conn}
	}
}

func undisguise(db *gorm.DB) {
	switch conn := db.Statement.ConnPool.(type) {
	case disguisedPool:
		db.Statement.ConnPool = conn.pool
	case disguisedTx:
		db.Statement.ConnPool = conn.transaction
	}
}

func undisguising(next callback) callback {
	return func(db *gorm.DB) {
		undisguise(db)
		next(db)
	}
}

// isOtherPlugins reports whether a connection is of a type that neither GORM nor the handle's configuration has put there.
func (p *Plugin) isOtherPlugins(conn gorm.ConnPool) bool {
	return !isStandard(conn) && !p.isOwnPool(conn)
}

// detour sends a callback's SQL through another plugin's wrapper, and meets it again in the plugin's own pool or transaction.
type detour struct {
	gorm.ConnPool
	call    *call
	query   string
	sentAt  time.Time
	arrived bool // some SQL has
}

type detourKey struct{}

func (d *detour) start(ctx context.Context, query string) context.Context {
	d.query, d.sentAt = query, time.Now()
	return context.WithValue(ctx, detourKey{}, d)
}

// arrive returns the connection on which to run SQL that has come to one of the plugin's. That is nil unless it is on a detour.
func arrive(ctx context.Context, at gorm.ConnPool, query string, returnsRows bool) gorm.ConnPool {
	d, _ := ctx.Value(detourKey{}).(*detour)
	if d == nil {
		return nil
	}
	d.arrived = true
	// An Exec has no need of GORM's statement, and a wrapper may send it twice.
	if !returnsRows || query != d.query || d.call.statement != nil {
		return nil
	}
	return d.call.standIns(at, at)
}

// finish follows the wrapper's answer.
func (d *detour) finish(ctx context.Context, args []any) {
	c := d.call
	if c.statement != nil {
		return
	}
	if c.load != nil {
		c.load.Decline(readset.OtherPool)
	} else if scope := c.scope(); scope != nil {
		answer, _ := scope.Answer(ctx, Select{SQL: d.query, Obstacle: readset.OtherPool}) // which only counts it
		answer.Spent.Add(int64(time.Since(d.sentAt)))
	}
	if !d.arrived { // the wrapper has connections of its own, and all that is known is the SQL that it was given
		c.statement = c.newStatement(d.ConnPool)
		c.statement.hasRun = true
		w := sqlscan.Writes(d.query, args, c.plugin.dialect)
		if shards := shardsOf(w.Tables, c.plugin.databaseOn(c.cache, d.ConnPool).Last()); len(shards) > 0 {
			w.Tables, w.Plain = append(w.Tables, shards...), nil
		}
		_, _ = c.statement.plan(ctx, w) // only following a statement can fail
	}
}

// shardsOf returns the tables whose names are one of some with a suffix. The schema may be nil.
func shardsOf(tables []string, s *dbschema.Schema) (shards []string) {
	if s == nil {
		return nil
	}
	for name := range s.Names() {
		if slices.ContainsFunc(tables, func(table string) bool { return name != table && strings.HasPrefix(name, table) }) {
			shards = append(shards, name)
		}
	}
	return shards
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

// checkTransactions refuses a pool of the program's own whose transactions could not be told from the pool.
func checkTransactions(pool gorm.ConnPool) error {
	beginner, isOwnKind := pool.(gorm.ConnPoolBeginner)
	if !isOwnKind {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), besideTimeout)
	defer cancel()
	conn, err := beginner.BeginTx(ctx, nil)
	if err != nil { // the database may be down
		return nil //nolint:nilerr // see above
	}
	tx, commits := conn.(gorm.TxCommitter)
	if !commits {
		return fmt.Errorf("the connection pool, a %T, begins transactions that have no Commit method, so they cannot be followed", pool)
	}
	_ = tx.Rollback() // it has done nothing
	return nil
}
