package gormwatch

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Load marks a context as a cache load's. Its queries go to the primary database.
// A Query's are recorded. Any other load may read only the tables whose writes
// invalidate its result, or that would be cached past another table's next write.
type Load struct {
	// Owner stands for the cache that the load holds a slot of.
	Owner    *Plugin
	Tables   []string          // nil allows any
	Recorder *readset.Recorder // nil unless it is a Query's

	// Uncacheable is set when the load has used an answer that a write might not invalidate.
	Uncacheable atomic.Bool
	err         atomic.Pointer[error]
}

type loadKey struct{}

const loadPlugin = pluginName + ":load"

// Name implements gorm.Plugin, for Session.
func (*Load) Name() string { return loadPlugin }

// Initialize implements gorm.Plugin, for Session.
func (*Load) Initialize(*gorm.DB) error { return nil }

// Session returns a handle for the load's queries. The load rides in the
// handle's list of plugins too, which outlives a change of context or session.
func (l *Load) Session(ctx context.Context, db *gorm.DB) *gorm.DB {
	tx := db.WithContext(context.WithValue(ctx, loadKey{}, l))
	tx.Plugins = maps.Clone(tx.Plugins)
	tx.Plugins[loadPlugin] = l
	return tx
}

func loadOn(db *gorm.DB) *Load {
	if l, ok := db.Plugins[loadPlugin].(*Load); ok {
		return l
	}
	return LoadOf(db.Statement.Context)
}

// LoadOf returns the load that ctx belongs to, if any.
func LoadOf(ctx context.Context) *Load {
	if ctx == nil {
		return nil
	}
	l, _ := ctx.Value(loadKey{}).(*Load)
	return l
}

// Reads takes tables that the load reads in a way that is not recorded. It returns an error if they are not among its Tables.
func (l *Load) Reads(tables ...string) error {
	for _, table := range tables {
		if l.Tables != nil && !slices.Contains(l.Tables, table) {
			return l.fail(fmt.Errorf("the loader reads table %q, whose writes would not invalidate it: add it, or the models that it joins, to Policy.DependsOn", table))
		}
	}
	if l.Recorder != nil {
		l.Recorder.Whole(tables, "the loader reads it through another cache")
	}
	return nil
}

func (l *Load) fail(err error) error {
	l.err.CompareAndSwap(nil, &err)
	return err
}

// Err returns the first error that the load's reads were given, which a loader may have swallowed.
func (l *Load) Err() error {
	if err := l.err.Load(); err != nil {
		return *err
	}
	return nil
}

// around returns a query callback that shows its SQL to the load.
func (l *Load) around(p *Plugin, next func(*gorm.DB)) func(*gorm.DB) {
	return func(db *gorm.DB) {
		conn := db.Statement.ConnPool
		defer func() { db.Statement.ConnPool = conn }()
		db.Statement.ConnPool = &loadConn{ConnPool: conn, load: l, plugin: p}
		next(db)
	}
}

// loadConn stands in for the connection during one of a load's queries.
type loadConn struct {
	gorm.ConnPool
	load   *Load
	plugin *Plugin
}

func (c *loadConn) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	watch, err := c.before(ctx, query, args)
	if err != nil {
		return nil, err
	}
	rows, err := c.ConnPool.QueryContext(ctx, query, args...)
	if err != nil || watch == nil {
		return rows, err
	}
	return watch(ctx, rows)
}

func (c *loadConn) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	_, _ = c.before(ctx, query, args) // a row cannot be given an error, but Err has it
	return c.ConnPool.QueryRowContext(ctx, query, args...)
}

func (c *loadConn) before(ctx context.Context, query string, args []any) (readset.Watch, error) {
	l, dialect := c.load, c.plugin.database.Dialect
	if l.Recorder == nil || l.Owner != c.plugin {
		var tables []string
		for _, table := range sqlscan.Reads(query, dialect) {
			tables = append(tables, table.Name)
		}
		return nil, l.Reads(tables...)
	}
	conn := c.ConnPool
	if s, isRaw := conn.(*statement); isRaw {
		conn = s.ConnPool
	}
	watch, err := l.Recorder.Select(readset.Select{
		SQL: query, Args: args, Dialect: dialect, InTransaction: unprepared(conn) != nil || c.plugin.handWrittenBegin.Load(),
		Describe: func(table sqlscan.Table) (*dbschema.Table, error) {
			return c.plugin.tables.Get(table, func(*dbschema.Table) (*dbschema.Table, error) {
				return dbschema.ReadTable(ctx, conn, dialect, table)
			})
		},
	})
	if err != nil {
		return nil, l.fail(err)
	}
	return watch, nil
}

// preferPrimary does what dbresolver.Write does, without importing it. A
// replica's lag would be cached for a whole TTL.
func preferPrimary(db *gorm.DB) {
	if resolve := db.Callback().Query().Get("gorm:db_resolver"); resolve != nil {
		db.Statement.Settings.Delete("gorm:db_resolver:read")
		db.Statement.Settings.Store("gorm:db_resolver:write", struct{}{})
		resolve(db)
	}
}
