package writepath

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// This file handles writes whose SQL never passes through a Statement. The plugin is only told about them, so it
// cannot learn their rows from the database.

// HandOut returns the *sql.Tx under conn, for the program to use without the plugin. The transaction counts as used
// from then on, so that no scope answers a query in it.
func HandOut(conn gorm.ConnPool) (*sql.Tx, error) {
	tx, isOfSQL := conns.BareTx(conn).(*sql.Tx)
	switch {
	case !conns.IsTransaction(conn):
		return nil, errors.New("the *gorm.DB is not in a transaction")
	case !isOfSQL:
		return nil, fmt.Errorf("the transaction is a %T, and not a *sql.Tx", conns.BareTx(conn))
	}
	if tracked, isTracked := conns.Unprepared(conn).(*transaction); isTracked {
		tracked.NoteUse()
	}
	return tx, nil
}

// MayWrite records in db's transaction that any row of the tables may have been inserted, updated or deleted.
func (w *Watcher) MayWrite(db *gorm.DB, tables []string) {
	cache := w.Cache()
	if cache == nil {
		return
	}
	s := w.NewStatement(Call{Cache: cache, DB: db.Session(&gorm.Session{}), Chain: conns.Writes}, db.Statement.ConnPool)
	s.planAfterwards(db.Statement.Context, sqlscan.Write{Tables: tables, Inserts: true, Updates: true, Deletes: true})
	s.End(false)
}

// FollowAfterwards records SQL that another plugin has already run on connections of its own. That plugin may have
// sent it to shards of the tables that it names, so those count as changed too.
func (s *Statement) FollowAfterwards(ctx context.Context, query string, args []any) {
	w := sqlscan.Writes(query, args, s.handle.Dialect)
	shards := shardsOf(w.Tables, s.handle.DatabaseOn(s.cache.Monitor, s.ConnPool).Last())
	if len(shards) > 0 {
		w.Tables, w.Plain = append(w.Tables, shards...), nil
	}
	s.planAfterwards(ctx, w)
}

// planAfterwards is plan for a write that the Statement will not send.
func (s *Statement) planAfterwards(ctx context.Context, w sqlscan.Write) {
	s.hasRun = true
	_, _ = s.plan(ctx, w) // only following a statement that is still to run can fail
}

// shardsOf returns the tables in s whose names are one of the given names plus a suffix, such as orders_01 for
// orders. The schema may be nil.
func shardsOf(tables []string, s *dbschema.Schema) (shards []string) {
	if s == nil {
		return nil
	}
	for name := range s.Names() {
		isShardOf := func(table string) bool { return name != table && strings.HasPrefix(name, table) }
		if slices.ContainsFunc(tables, isShardOf) {
			shards = append(shards, name)
		}
	}
	return shards
}
