package gormwatch

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/rowdiff"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// besideTimeout bounds the work on a second connection. That takes no row lock,
// but it could queue behind a migration which is waiting for the writer.
const besideTimeout = time.Second

var errNoConnection = errors.New("no connection is free to read them on")

// beside runs reads on a second connection of a transaction's pool, which sees what has been committed.
func beside(ctx context.Context, tx gorm.ConnPool, read func(context.Context, gorm.ConnPool) error) error {
	db, err := sqlDB(tx)
	if err != nil {
		return err
	}
	if stats := db.Stats(); stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections {
		return errNoConnection
	}
	ctx, cancel := context.WithTimeout(ctx, besideTimeout)
	defer cancel()
	second, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return err
	}
	defer second.Rollback() //nolint:errcheck // it has only read
	return read(ctx, second)
}

// foreignKeys returns those of conn's database. It reads them on conn, which is in no transaction, if they are due.
func (p *Plugin) foreignKeys(ctx context.Context, conn gorm.ConnPool) (dbschema.ForeignKeys, error) {
	db, _ := sqlDB(conn) // nil will do as the key of a pool that has none
	return p.keys.Get(db, func() (dbschema.ForeignKeys, error) {
		return dbschema.ReadForeignKeys(ctx, conn, p.database.Dialect)
	})
}

// beforeTransaction reads the foreign keys if they are due, since that is harder inside one.
func (p *Plugin) beforeTransaction(ctx context.Context, conn gorm.ConnPool) {
	if cache := p.cache.Load(); cache != nil && len(cache.Catalog().Tables) > 0 && p.canReadSchema() && !p.handWrittenBegin.Load() {
		_, _ = p.foreignKeys(ctx, conn) // a statement that needs them tries again
	}
}

// foreignKeys is Plugin.foreignKeys for a statement, which may be in a transaction.
// A read there would fix its snapshot on MySQL, and abort it on PostgreSQL if it failed.
func (s *statement) foreignKeys(ctx context.Context, w sqlscan.Write) (dbschema.ForeignKeys, error) {
	p := s.plugin
	if s.tx == nil && !p.handWrittenBegin.Load() {
		return p.foreignKeys(ctx, s.ConnPool)
	}
	db, _ := sqlDB(s.ConnPool)
	return p.keys.Get(db, func() (keys dbschema.ForeignKeys, err error) {
		read := func(ctx context.Context, conn gorm.ConnPool) error {
			keys, err = dbschema.ReadForeignKeys(ctx, conn, p.database.Dialect)
			return err
		}
		switch {
		case p.database.Dialect != sqlscan.SQLite:
			err = beside(ctx, p.poolOf(s.ConnPool), read)
		case s.holdsWriteLock(ctx, w):
			err = read(ctx, s.ConnPool)
		default:
			err = errNoConnection
		}
		return keys, err
	})
}

// poolOf returns conn, or the plugin's own pool if conn is a bare connection that does not tell its pool.
func (p *Plugin) poolOf(conn gorm.ConnPool) gorm.ConnPool {
	if _, err := sqlDB(conn); err != nil {
		return p.pool
	}
	return conn
}

// holdsWriteLock takes SQLite's lock if it can. If that times out, the statement fails without a second wait.
func (s *statement) holdsWriteLock(ctx context.Context, w sqlscan.Write) (locked bool) {
	if locked = s.tracked != nil && s.tracked.altered.Load(); !locked && w.Plain != nil && !s.leavesRowsOpen {
		locked, s.lockErr = rowdiff.TakeWriteLock(ctx, cmp.Or(s.tx, s.ConnPool), w.Plain)
	}
	return locked
}

// planCascade returns what the statement does to cached tables through foreign keys, or nil if
// nothing. It also reports whether the rows can be read, given a transaction.
func (s *statement) planCascade(ctx context.Context, w sqlscan.Write) (c *cascade.Cascade, traceable bool) {
	p, catalog := s.plugin, s.changes.currentCatalog()
	if !w.Deletes && !w.Updates && !w.Truncates && !w.Alters || !p.canReadSchema() {
		return nil, false
	}
	if len(catalog.Tables) == 0 {
		s.changes.note(sqlscan.Write{Anything: true})
		return nil, false
	}
	keys, err := s.foreignKeys(ctx, w)
	if err != nil {
		if s.lockErr == nil && ctx.Err() == nil { // otherwise the statement will not run
			p.warnOfKeys.Do(func() {
				s.cache.Logger.Warn("ginshield: the foreign keys cannot be read; until they can, an update or a delete invalidates every cached table", "error", err)
			})
			s.changes.recordTables(s.changes.note(sqlscan.Write{Anything: true}), !w.Updates)
		}
		return nil, false
	}
	c = cascade.Of(cascade.Statement{Write: w, Dialect: p.database.Dialect, GORM: s.db.Statement, Keys: keys, Catalog: catalog})
	s.changes.note(sqlscan.Write{Tables: c.Tables()})
	traceable = c.Traceable()
	if s.tracked != nil && p.database.Dialect != sqlscan.SQLite {
		traceable = traceable && !s.tracked.ended && !s.tracked.updates.Hide(c)
		s.tracked.updates.Add(c)
	}
	if !c.Matters() {
		return nil, false
	}
	return c, traceable
}

// traceCascade reads the rows of a cascade, where package cascade says: on SQLite
// before the statement, and elsewhere after it.
func (s *statement) traceCascade(ctx context.Context, c *cascade.Cascade, w sqlscan.Write) {
	trace := func(ctx context.Context, conn gorm.ConnPool) error {
		set, err := c.Trace(ctx, conn)
		s.changes.record(set)
		return err
	}
	if s.plugin.database.Dialect == sqlscan.SQLite {
		if !s.holdsWriteLock(ctx, w) || trace(ctx, s.tx) != nil {
			s.changes.record(c.Widen())
		}
		return
	}
	s.afterwards = func() {
		// What an untracked transaction has updated is not known.
		if s.tracked == nil || beside(ctx, s.tx, trace) != nil {
			s.changes.record(c.Widen())
		}
	}
}
