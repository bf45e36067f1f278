package writepath

import (
	"context"
	"maps"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// reach is all that the schema adds to a statement.
type reach struct {
	dbschema.Effects
	cascade *cascade.Cascade // nil if the schema is not known
}

// reachOf asks the schema what a statement sets off, and makes the statement's own values as doubtful as they are.
func (s *Statement) reachOf(ctx context.Context, w *sqlscan.Write) (r reach) {
	if len(w.Tables)+len(w.Calls) > 0 && (!w.Alters || w.Several) || len(w.Settings) > 0 && len(w.Databases) > 0 {
		use := monitor.Use{Names: slices.Concat(w.Tables, w.Calls), Databases: w.Databases, Writes: true, Access: s.handle.AccessBeside(s.ConnPool)}
		s.schema = s.database.Prepare(ctx, use)
	} else {
		s.schema = s.database.Last()
	}
	if s.schema == nil {
		r.Anything = len(w.Tables) > 0 && s.handle.Dialect.IsKnown()
		return r
	}
	if len(w.Tables) == 0 {
		return reach{Effects: s.schema.Beyond(*w, nil)}
	}

	s.join()
	catalog := s.changes.currentCatalog()
	if w.Plain != nil {
		w.Plain = s.schema.Distrusting(w.Plain, func(column string) bool {
			_, assigned := w.Plain.Set[column]
			return assigned || catalog.Table(w.Plain.Table).HasColumn(column)
		})
	}
	r.cascade = cascade.Of(cascade.Statement{Write: *w, Dialect: s.handle.Dialect, GORM: s.db.Statement, Keys: s.schema.Keys, Catalog: catalog})
	var cascaded []sqlscan.Change
	for _, caused := range r.cascade.Writes() {
		cascaded = append(cascaded, caused.Changes()...)
	}
	r.Effects = s.schema.Beyond(*w, cascaded)
	if s.schema.SeesOnlySomeTables && s.mayCascade(*w) {
		r.Changes = append(r.Changes, s.schema.OutOfSight(slices.Collect(maps.Keys(catalog.Tables)))...)
	}
	return r
}

// mayCascade reports whether a statement could set off a foreign key that is not known.
func (s *Statement) mayCascade(w sqlscan.Write) bool {
	if w.Deletes || w.Plain == nil {
		return w.Deletes || w.Updates
	}
	return slices.ContainsFunc(s.schema.Named(w.Plain.Table), func(t *dbschema.Table) bool {
		return slices.ContainsFunc(slices.Collect(maps.Keys(w.Plain.Set)), func(column string) bool { return t.Columns[column].Indexed })
	})
}

// planCascade returns what the statement does to cached tables through foreign keys, or nil if
// nothing. It also reports whether the rows can be read, given a transaction.
func (s *Statement) planCascade(c *cascade.Cascade) (_ *cascade.Cascade, traceable bool) {
	if c == nil {
		return nil, false
	}
	for _, caused := range c.Writes() {
		s.changes.note(caused)
		s.cascadesInto = append(s.cascadesInto, caused.Tables...)
	}
	traceable = c.Traceable()
	if s.tracked != nil && s.handle.Dialect != sqlscan.SQLite {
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
func (s *Statement) traceCascade(ctx context.Context, c *cascade.Cascade, w sqlscan.Write) {
	trace := func(ctx context.Context, conn gorm.ConnPool) error {
		set, err := c.Trace(ctx, conn)
		s.changes.record(set)
		return err
	}
	if s.handle.Dialect == sqlscan.SQLite {
		var locked bool // if the wait for the lock times out, the statement fails without a second one
		locked, s.lockErr = rowdiff.TakeWriteLock(ctx, s.tx, w.Plain)
		if !locked || trace(ctx, s.tx) != nil {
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

// schemaChanged follows DDL. If that ran in a transaction, it counts from the end of that.
func (s *Statement) schemaChanged(w sqlscan.Write) {
	cache, database, access := s.cache, s.database, monitor.IfFree
	if s.handle.InHandWritten.Load() || s.tracked == nil && s.tx != nil {
		access = monitor.Never
	}
	changed := func(wroteRows bool) {
		cache.Journal.SchemaChanged()
		database.Altered(w.Tables, w.Programs)
		if wroteRows { // which went by the old schema; the check invalidates what they have missed
			database.Check(context.Background(), access)
		}
	}
	if s.tracked == nil || s.ownTx != nil {
		changed(w.Several && w.MayWriteRows())
		return
	}
	cache.Journal.SchemaChanged()
	if s.handle.Dialect == sqlscan.MySQL { // where it has committed already
		changed(false)
	}
	tx := s.tracked
	tx.afterwards(func() { changed(tx.wroteRows.Load()) })
}
