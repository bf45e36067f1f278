package gormwatch

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Load marks a context as a cache load's. Its queries go to the primary
// database, and may read only the tables whose writes invalidate the result: a
// loader that read another would be cached past that table's next write.
type Load struct {
	// Owner stands for the cache that the load holds a slot of.
	Owner      *Plugin
	Tables     []string // nil allows any
	undeclared atomic.Pointer[error]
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

// Reads returns an error if the load may not read one of the tables.
func (l *Load) Reads(tables []string) error {
	for _, table := range tables {
		if l.Tables != nil && !slices.Contains(l.Tables, table) {
			err := fmt.Errorf("the loader reads table %q, whose writes would not invalidate it: add it, or the models that it joins, to Policy.DependsOn", table)
			l.undeclared.CompareAndSwap(nil, &err)
			return err
		}
	}
	return nil
}

// Err returns the first error of Reads, which a loader may have swallowed.
func (l *Load) Err() error {
	if err := l.undeclared.Load(); err != nil {
		return *err
	}
	return nil
}

func (l *Load) check(db *gorm.DB, dialect sqlscan.Dialect) {
	if l.Tables == nil || db.DryRun {
		return
	}
	// The Row chain has rows open, which its caller would not close after an error.
	if err := l.Reads(sqlscan.Reads(db.Statement.SQL.String(), dialect)); err != nil && db.RowsAffected != -1 {
		_ = db.AddError(err)
	}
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
