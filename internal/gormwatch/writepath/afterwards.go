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

// These follow writes that no Statement can stand in for.

// HandOut returns the transaction of database/sql under a connection, for the program to use past the plugin.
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

// MayWrite adds to a handle's transaction a write that may have done anything to some tables.
func (w *Watcher) MayWrite(db *gorm.DB, tables []string) {
	cache := w.Cache()
	if cache == nil {
		return
	}
	s := w.NewStatement(Call{Cache: cache, DB: db.Session(&gorm.Session{}), Chain: conns.Writes}, db.Statement.ConnPool)
	s.planAfterwards(db.Statement.Context, sqlscan.Write{Tables: tables, Inserts: true, Updates: true, Deletes: true})
	s.End(false)
}

// FollowAfterwards takes SQL that another plugin has run on connections of its own, and perhaps on its own shards.
func (s *Statement) FollowAfterwards(ctx context.Context, query string, args []any) {
	w := sqlscan.Writes(query, args, s.handle.Dialect)
	shards := shardsOf(w.Tables, s.handle.DatabaseOn(s.cache.Monitor, s.ConnPool).Last())
	if len(shards) > 0 {
		w.Tables, w.Plain = append(w.Tables, shards...), nil
	}
	s.planAfterwards(ctx, w)
}

func (s *Statement) planAfterwards(ctx context.Context, w sqlscan.Write) {
	s.hasRun = true
	_, _ = s.plan(ctx, w) // only following a statement that is still to run can fail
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
