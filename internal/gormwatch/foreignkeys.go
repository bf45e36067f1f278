package gormwatch

import (
	"cmp"
	"context"
	"database/sql"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/rowdiff"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// keysOf names a set of foreign keys. DB is nil for a pool that has none.
type keysOf struct {
	db     *sql.DB
	schema string
}

// keysOn returns the foreign keys of a schema of conn's database. When they have to be read
// again, it passes that read to the function on, which chooses the connection and runs it.
//
// Another process may have added a key since they were last read, and writes here may
// have cascaded through it unnoticed. So the tables behind a new key are invalidated.
func (p *Plugin) keysOn(conn gorm.ConnPool, schema string, on func(reading) error) (dbschema.ForeignKeys, error) {
	db, _ := sqlDB(conn)
	if p.database.Dialect == sqlscan.Postgres {
		schema = "" // one read gives them all
	}
	return p.keys.Get(keysOf{db, schema}, func(old dbschema.ForeignKeys) (keys dbschema.ForeignKeys, err error) {
		err = on(func(ctx context.Context, conn gorm.ConnPool) error {
			keys, err = dbschema.ReadForeignKeys(ctx, conn, p.database.Dialect, schema)
			return err
		})
		if cache := p.cache.Load(); err == nil && old != nil && cache != nil {
			missed := newChanges(cache)
			missed.recordTables(missed.note(sqlscan.Write{Tables: cascade.Through(keys.Since(old), keys)}), false)
			_ = cache.Invalidator.Invalidate(missed.set) // what fails is sent later
		}
		return keys, err
	})
}

// beforeTransaction reads the foreign keys if they are due, since that is harder inside one.
func (p *Plugin) beforeTransaction(ctx context.Context, conn gorm.ConnPool) {
	if cache := p.cache.Load(); cache != nil && !cache.Invalidator.NothingIsCached() && p.canReadSchema() && !p.handWrittenBegin.Load() {
		_, _ = p.keysOn(conn, "", func(read reading) error { return read(ctx, conn) }) // a statement that needs them tries again
	}
}

// foreignKeys returns those that the statement may set off. They are not read inside its
// transaction, which would fix its snapshot on MySQL, and abort it on PostgreSQL if it failed.
func (s *statement) foreignKeys(ctx context.Context, w sqlscan.Write) (dbschema.ForeignKeys, error) {
	p, schema := s.plugin, ""
	if w.Plain != nil {
		schema = w.Plain.Schema
	}
	return p.keysOn(s.ConnPool, schema, func(read reading) error {
		switch inTransaction := s.tx != nil || p.handWrittenBegin.Load(); {
		case inTransaction && p.database.Dialect != sqlscan.SQLite:
			return s.beside(ctx, read)
		case inTransaction && !s.holdsWriteLock(ctx, w):
			return errNoConnection
		}
		return read(ctx, s.ConnPool)
	})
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
	if len(catalog.Tables) == 0 && s.cache.Invalidator.NothingIsCached() {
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
	for _, caused := range c.Writes() {
		s.changes.note(caused)
		s.cascadesInto = append(s.cascadesInto, caused.Tables...)
	}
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
		if s.tracked == nil || s.beside(ctx, trace) != nil {
			s.changes.record(c.Widen())
		}
	}
}
