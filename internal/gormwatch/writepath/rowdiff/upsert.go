package rowdiff

import (
	"slices"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// An upsert is an insert that may update other rows instead: those that it
// conflicts with on a unique index. Their other keys are not in the SQL, but
// they share that index's values with the rows that it tried to insert.

// noRows is a condition that no row meets. It stands for the conflicts of ids that are sure to be new.
const noRows = "1 = 0"

// overwrites reports whether an upsert may replace a row's value in a column whose old values are needed.
func (d *Diff) overwrites(c fleet.Column) bool {
	assignment, assigned := d.plain.Set[c.Lower()]
	// A conflict column that is set to the incoming row's value keeps the value that it has.
	staysEqual := assignment.Origin == sqlscan.Incoming && slices.Contains(d.plain.Target, c.Lower())
	return c.NeedsOld() && assigned && !staysEqual
}

// conflictingOn returns a condition that every row which conflicts on a unique index meets, both before the upsert
// and after it. Index is the index's columns. It reports false if none of them can serve.
func (d *Diff) conflictingOn(index []string, known map[string]insertion) (f finder, ok bool) {
	index = slices.DeleteFunc(slices.Clone(index), func(name string) bool {
		assignment, assigned := d.plain.Set[name]
		return assigned && assignment.Origin != sqlscan.Incoming
	})
	isWholeIndex := func(c fleet.Column) bool { return slices.Equal(index, []string{c.Lower()}) }
	if i := slices.IndexFunc(d.table.Columns, isWholeIndex); i >= 0 {
		return d.conflictingOnCached(d.table.Columns[i], known[d.table.Columns[i].Name])
	}
	var columns []string
	var values [][]any
	mayBeRounded := false
	isUnusable := func(v sqlscan.Value) bool { return v.Origin != sqlscan.Given || kindOf(v) == colkey.Null }
	isInexact := func(v sqlscan.Value) bool { return kindOf(v) == colkey.Other }
	for _, name := range index {
		given := d.plain.Column(name)
		if !slices.ContainsFunc(given, isUnusable) {
			columns = append(columns, name)
			values = append(values, argsOf(given))
			mayBeRounded = mayBeRounded || slices.ContainsFunc(given, isInexact)
		}
	}
	// A time or a float may be stored otherwise than it was given, and its row is
	// then not found. The count shows that only if each tuple finds one row at most.
	if len(columns) == 0 || mayBeRounded && len(columns) < len(index) {
		return f, false
	}
	return d.in(columns, values...), true
}

// conflictingOnCached is conflictingOn for an index of one cached column, of
// which more may be known than the SQL says.
func (d *Diff) conflictingOnCached(c fleet.Column, in insertion) (finder, bool) {
	// Ids that the database chooses conflict with no row, except on PostgreSQL, whose sequence may be behind ids
	// that were inserted by hand. A 0 on MySQL may be a real id too.
	isZero := func(v sqlscan.Value) bool { return colkey.TextOf(v.Arg) == "0" }
	givesZero := slices.ContainsFunc(d.plain.Column(c.Lower()), isZero)
	newIDs := c.Primary && c.Integer && d.generatesOpenValues(c) && d.dialect != sqlscan.Postgres && !givesZero
	// NULL conflicts with no row either, except in a PostgreSQL index with NULLS NOT DISTINCT.
	complete := len(in.values) == len(d.plain.Rows) || in.open == 0 && d.dialect != sqlscan.Postgres
	if len(in.values) == 0 {
		return finder{where: noRows}, newIDs || complete
	}
	return d.in([]string{c.Name}, in.values), newIDs || complete
}

func kindOf(v sqlscan.Value) colkey.Kind {
	_, kind := colkey.Exact(v.Arg)
	return kind
}

// conflicting finds every row that the upsert may have updated. It reports false
// if it cannot, and returns no finder if there can be no such row.
func (d *Diff) conflicting(known map[string]insertion) (finders []finder, ok bool) {
	indexes := []uniqueIndex{{columns: d.plain.Target}}
	if d.dialect == sqlscan.MySQL && d.tx != nil { // MySQL's upsert names no target: any unique index counts
		indexes = d.tx.uniqueIndexes(d.plain)
	}
	for _, index := range indexes {
		f, ok := d.conflictingOn(index.columns, known)
		if !ok {
			return nil, false
		}
		if f.tuples > 0 {
			finders = append(finders, f)
		}
	}
	return finders, len(indexes) > 0
}

// recordUpsert records the keys of the rows that an upsert has updated rather than inserted.
func (d *Diff) recordUpsert(known map[string]insertion) {
	finders, ok := d.conflicting(known)
	if ok && len(finders) == 0 {
		return
	}
	var kept, written []fleet.Column // to be read back
	for _, c := range d.table.Columns {
		assignment, assigned := d.plain.Set[c.Lower()]
		given, isGiven := givenTexts(c, assignment)
		d.set.Added(d.write, c, given...)
		switch incoming := assignment.Origin == sqlscan.Incoming; {
		case assigned && !isGiven && (!incoming || known[c.Name].open > 0):
			written = append(written, c)
		case !assigned && c.NeedsKept() && (known[c.Name].open > 0 || !slices.Contains(d.plain.Target, c.Lower())):
			kept = append(kept, c)
		}
		if !d.overwrites(c) {
			continue
		}
		if old, ok := d.old.texts(c); ok {
			d.set.Changed(d.write, c, old...)
		} else {
			d.set.ChangedUnknown(d.write, c)
		}
	}
	if len(kept)+len(written) > 0 {
		r := ReadBack{changed: kept, added: written, finders: finders}
		for _, f := range finders { // each given row was either inserted, or conflicted with a row
			r.atLeast = max(r.atLeast, int64(f.tuples))
		}
		d.readBack(r)
	}
}
