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

// reach is what a statement does beyond its own SQL, according to the schema: through triggers, functions, views
// and foreign keys.
type reach struct {
	dbschema.Effects
	cascade *cascade.Cascade // nil if the schema is not known, or the SQL writes to no table
}

// reachOf asks the schema what a statement sets off. It also changes w: a value that the database may not store as
// it is given, as when a trigger replaces it, counts as computed, so that it is read back. If the schema is not
// known, a write to any table may reach anything.
func (s *Statement) reachOf(ctx context.Context, w *sqlscan.Write) (r reach) {
	usesNames := len(w.Tables)+len(w.Calls) > 0 && (!w.Alters || w.Several)
	mayChooseDatabase := len(w.Settings) > 0 && len(w.Databases) > 0
	if usesNames || mayChooseDatabase {
		s.schema = s.database.Prepare(ctx, monitor.Use{
			Names:     slices.Concat(w.Tables, w.Calls),
			Databases: w.Databases,
			Writes:    true,
			Access:    s.handle.AccessBeside(s.ConnPool),
		})
	} else {
		s.schema = s.database.Last()
	}
	if s.schema == nil {
		r.Anything = len(w.Tables) > 0 && s.handle.Dialect.IsKnown()
		return r
	}
	if len(w.Tables) == 0 {
		return reach{Effects: s.schema.EffectsOf(*w, nil)}
	}

	s.joinChanges()
	catalog := s.changes.currentCatalog()
	if w.Plain != nil {
		w.Plain = s.schema.Distrusting(w.Plain, func(column string) bool {
			_, assigned := w.Plain.Set[column]
			return assigned || catalog.Table(w.Plain.Table).HasColumn(column)
		})
	}
	r.cascade = cascade.Of(cascade.Statement{
		Write:   *w,
		Dialect: s.handle.Dialect,
		GORM:    s.db.Statement,
		Keys:    s.schema.Keys,
		Catalog: catalog,
	})
	var cascaded []sqlscan.Change
	for _, caused := range r.cascade.Writes() {
		cascaded = append(cascaded, caused.Changes()...)
	}
	r.Effects = s.schema.EffectsOf(*w, cascaded)
	if s.schema.SeesOnlySomeTables && s.mayCascade(*w) {
		r.Changes = append(r.Changes, s.schema.HiddenCascades(slices.Collect(maps.Keys(catalog.Tables)))...)
	}
	return r
}

// mayCascade reports whether a statement could set off a foreign key that the database hides from this role. An
// update can do so only by assigning an indexed column.
func (s *Statement) mayCascade(w sqlscan.Write) bool {
	if w.Deletes || w.Plain == nil {
		return w.Deletes || w.Updates
	}
	return slices.ContainsFunc(s.schema.Named(w.Plain.Table), func(t *dbschema.Table) bool {
		isIndexed := func(column string) bool { return t.Columns[column].Indexed }
		return slices.ContainsFunc(slices.Collect(maps.Keys(w.Plain.Set)), isIndexed)
	})
}

// planCascade notes the tables that the statement reaches through foreign keys. It returns c if a cached table is
// among them, and otherwise nil. Traceable is true if the cascade's rows can be read, given a transaction.
func (s *Statement) planCascade(c *cascade.Cascade) (_ *cascade.Cascade, traceable bool) {
	if c == nil {
		return nil, false
	}
	for _, caused := range c.Writes() {
		s.changes.noteTables(caused)
		s.cascadesInto = append(s.cascadesInto, caused.Tables...)
	}
	traceable = c.Traceable()
	if s.tracked != nil && s.handle.Dialect != sqlscan.SQLite {
		traceable = traceable && !s.tracked.nonAtomic && !s.tracked.updates.Hide(c)
		s.tracked.updates.Add(c)
	}
	if !c.Matters() {
		return nil, false
	}
	return c, traceable
}

// traceCascade reads the rows of a cascade: on SQLite now, under the write lock, and elsewhere after the statement,
// on a second connection. Package cascade explains why. If the rows cannot be read, every row within reach counts
// as changed.
func (s *Statement) traceCascade(ctx context.Context, c *cascade.Cascade, w sqlscan.Write) {
	trace := func(ctx context.Context, conn gorm.ConnPool) error {
		set, err := c.Trace(ctx, conn)
		s.changes.record(set)
		return err
	}
	if s.handle.Dialect == sqlscan.SQLite {
		var locked bool // if the wait for the lock times out, the statement fails without waiting a second time
		locked, s.lockErr = rowdiff.TakeWriteLock(ctx, s.tx, w.Plain)
		if !locked {
			s.changes.record(c.Widen())
			return
		}
		if err := trace(ctx, s.tx); err != nil {
			s.changes.record(c.Widen())
		}
		return
	}
	s.traceAfter = func() {
		if s.tracked == nil { // its earlier updates are not known, and may hide rows from a second connection
			s.changes.record(c.Widen())
			return
		}
		if err := s.beside(ctx, trace); err != nil {
			s.changes.record(c.Widen())
		}
	}
}

// schemaChanged tells the monitor and the journal that DDL has run. If it ran in a transaction of the program's,
// other connections see the new schema only after the commit, so they are told when the transaction has ended.
func (s *Statement) schemaChanged(w sqlscan.Write) {
	cache, database := s.cache, s.database
	access := monitor.IfFree
	if s.handle.InHandWritten.Load() || s.tracked == nil && s.tx != nil {
		access = monitor.Never
	}
	changed := func(wroteRows bool) {
		cache.Journal.SchemaChanged()
		database.Altered(w.Tables, w.Programs)
		if wroteRows { // those writes were judged by the old schema, and the check invalidates what they missed
			database.Check(context.Background(), access)
		}
	}
	if s.tracked == nil || s.ownTx != nil {
		changed(w.Several && w.MayWriteRows())
		return
	}
	cache.Journal.SchemaChanged()
	if s.handle.Dialect == sqlscan.MySQL { // which commits DDL at once
		changed(false)
	}
	tx := s.tracked
	tx.afterEnd(func() { changed(tx.wroteRows.Load()) })
}
