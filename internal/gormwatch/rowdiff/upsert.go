package rowdiff

import (
	"slices"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// An upsert is an insert that may update other rows instead: those that it
// conflicts with on a unique index. Their other keys are not in the SQL, but
// they share that index's values with the rows that it tried to insert.

// noRows is the condition for the conflicts of ids that are sure to be new.
const noRows = "1 = 0"

// overwrites reports whether an upsert may replace a row's value in a keyed column.
func (d *Diff) overwrites(c cluster.Column) bool {
	assignment, assigned := d.plain.Set[c.Lower()]
	return c.Keyed && assigned && (assignment.Origin != sqlscan.Incoming || !slices.Contains(d.plain.Target, c.Lower()))
}

// conflictingOn finds every row that conflicts on an index, before the upsert
// and after it. It reports false if none of the index's columns can tell.
func (d *Diff) conflictingOn(index []string, known map[string]insertion) (f finder, ok bool) {
	for _, name := range index {
		if column, values, usable := d.conflictValues(name, known); usable && len(values) == 0 {
			return finder{where: noRows}, true
		} else if usable {
			f, ok = d.and(f, column, values), true
		}
	}
	return f, ok
}

// conflictValues returns the values that conflicting rows have in one column.
func (d *Diff) conflictValues(name string, known map[string]insertion) (column string, values []any, ok bool) {
	if assignment, assigned := d.plain.Set[name]; assigned && assignment.Origin != sqlscan.Incoming {
		return "", nil, false
	}
	if i := slices.IndexFunc(d.table.Columns, func(c cluster.Column) bool { return c.Lower() == name }); i >= 0 {
		c := d.table.Columns[i]
		in := known[c.Name]
		// Ids that the database chooses meet no row, except on PostgreSQL, whose
		// sequence may be behind ids that were inserted by hand.
		newIDs := c.Primary && c.Integer && d.generatesOpenValues(c) && d.dialect != sqlscan.Postgres
		// NULL meets no row either, except in an index of PostgreSQL's that says so.
		complete := len(in.values) == len(d.plain.Rows) || in.open == 0 && d.dialect != sqlscan.Postgres
		return c.Name, in.values, newIDs || complete
	}
	given := d.plain.Column(name)
	return name, argsOf(given), !slices.ContainsFunc(given, func(v sqlscan.Value) bool {
		_, kind := colkey.Exact(v.Arg)
		return v.Origin != sqlscan.Given || kind == colkey.Null
	})
}

// conflicting finds every row that the upsert may have updated. It reports false
// if it cannot, and returns no finder if there can be no such row.
func (d *Diff) conflicting(known map[string]insertion) (finders []finder, ok bool) {
	indexes := []uniqueIndex{{columns: d.plain.Target}}
	if d.dialect == sqlscan.MySQL && d.tx != nil { // it has no target: any index counts
		indexes = d.tx.uniqueIndexes(d.plain)
	}
	for _, index := range indexes {
		f, ok := d.conflictingOn(index.columns, known)
		if !ok {
			return nil, false
		}
		if f.where != noRows {
			finders = append(finders, f)
		}
	}
	return finders, len(indexes) > 0
}

// recordUpsert covers the rows that were updated rather than inserted.
func (d *Diff) recordUpsert(known map[string]insertion) {
	finders, ok := d.conflicting(known)
	if ok && len(finders) == 0 {
		return
	}
	var kept, written []cluster.Column // to be read back
	for _, c := range d.table.Columns {
		assignment, assigned := d.plain.Set[c.Lower()]
		given, isGiven := givenTexts(c, assignment)
		d.set.Added(d.table, c, given...)
		switch incoming := assignment.Origin == sqlscan.Incoming; {
		case assigned && !isGiven && (!incoming || known[c.Name].open > 0):
			written = append(written, c)
		case !assigned && c.Keyed && !slices.Contains(d.plain.Target, c.Lower()):
			kept = append(kept, c)
		}
		if !d.overwrites(c) {
			continue
		}
		if old, ok := d.old.texts(c); ok {
			d.set.Changed(d.table, c, old...)
		} else {
			d.set.ChangedUnknown(d.table, c)
		}
	}
	if len(kept)+len(written) > 0 {
		d.readBack(ReadBack{changed: kept, added: written, finders: finders, atLeast: 1})
	}
}
