package rowdiff

import (
	"slices"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// spareColumns saves an update such as that of a counter from costing a SELECT. If the update assigns no column
// that decides which rows a query returns, it concerns only the entries that hold its rows, and those know the rows
// by their primary keys. So the other cached columns that the SQL does not show move from d.table to d.spared, and
// their values are published as unknown.
func (d *Diff) spareColumns() {
	if slices.ContainsFunc(d.write.Assigned, d.table.Decides) {
		return
	}
	lean := *d.table
	lean.Columns = nil
	for _, c := range d.table.Columns {
		if _, bound := d.bound(c); c.NeedsKept() && !c.Primary && !bound && !d.assigns(c) {
			d.spared = append(d.spared, c)
		} else {
			lean.Columns = append(lean.Columns, c)
		}
	}
	d.table = &lean
}

// bound returns the values to which the WHERE clause confines a column by = or IN. It reports false if there is no
// such term, or if the values cannot be compared outside the database.
func (d *Diff) bound(c fleet.Column) (values []sqlscan.Value, ok bool) {
	values, ok = d.plain.Where.Bound(c.Lower())
	if ok {
		_, ok = givenTexts(c, values...)
	}
	return values, ok
}

func (d *Diff) assigns(c fleet.Column) bool {
	_, assigned := d.plain.Set[c.Lower()]
	return assigned
}

// lacksOld reports whether the values that the rows had in c are needed, and the SQL does not show them.
func (d *Diff) lacksOld(c fleet.Column) bool {
	_, bound := d.bound(c)
	return !bound && (c.NeedsOld() || c.NeedsKept() && d.keeps(c))
}

// keeps reports whether the rows still have their old values in c after the statement.
func (d *Diff) keeps(c fleet.Column) bool { return d.plain.Verb != sqlscan.Delete && !d.assigns(c) }

// lacksNew reports whether the statement gives a column values that it does not show.
func (d *Diff) lacksNew(c fleet.Column) bool {
	_, given := givenTexts(c, d.plain.Set[c.Lower()])
	return d.assigns(c) && !given
}

// losesOld reports whether a column's old values are needed, and are gone once
// the statement has run, so that no read-back can tell them.
func (d *Diff) losesOld(c fleet.Column) bool {
	return d.lacksOld(c) && !d.keeps(c)
}

// readBackTellsAll reports whether a read-back by key can learn all that is needed. A read-back is preferred to the
// other ways, since it leaves the statement and its locks exactly as they are.
func (d *Diff) readBackTellsAll() bool {
	_, byKey := d.byKeptKey()
	return byKey && !slices.ContainsFunc(d.table.Columns, d.losesOld) && d.tx.canReadBack()
}

// recordUpdateOrDelete records two things for each cached column.
//
// The keys that the rows had are invalidated. They come from the condition, or
// else from rows that were read or returned. Failing those, a column that the
// update keeps still holds them and is read back, and any other is widened.
//
// If the column is assigned, its new keys are invalidated and announced. They
// come from the SQL, from returned rows, or from the read-back.
func (d *Diff) recordUpdateOrDelete(n count) {
	if !d.oldCovers(n) {
		clear(d.old)
	}
	d.dropUnchangedColumns()
	for _, c := range d.spared {
		d.set.ChangedUnknown(d.write, c)
	}
	var kept, written []fleet.Column // to be read back
	for _, c := range d.table.Columns {
		old, oldKnown := d.old.texts(c)
		switch values, isBound := d.bound(c); {
		case isBound:
			bound, _ := givenTexts(c, values...)
			d.set.Changed(d.write, c, bound...)
		case oldKnown:
			d.set.Changed(d.write, c, old...)
		case d.losesOld(c):
			d.set.ChangedUnknown(d.write, c)
		case d.lacksOld(c):
			kept = append(kept, c)
		}
		if !d.assigns(c) {
			continue
		}
		fresh, known := givenTexts(c, d.plain.Set[c.Lower()])
		if !known {
			fresh, known = d.new.texts(c)
		}
		unchanged := len(old) == 1 && slices.Equal(fresh, old)
		if known && !unchanged {
			d.set.Added(d.write, c, fresh...)
		} else if !known {
			written = append(written, c)
		}
	}
	if len(kept)+len(written) > 0 {
		d.readBack(ReadBack{changed: kept, added: written, finders: d.updatedRows(), atLeast: n.atLeast})
	}
}

// updatedRows returns a way to find the rows again after the update, or nil if there is none.
func (d *Diff) updatedRows() []finder {
	if f, ok := d.byKeptKey(); ok {
		return []finder{f}
	}
	// Only MySQL repeats the condition. SQLite reads the rows beforehand, and PostgreSQL returns them.
	if d.tx == nil || d.dialect != sqlscan.MySQL {
		return nil
	}
	still, ok := d.plain.Where.AfterUpdate(d.plain.Set)
	if !ok {
		return nil
	}
	where, args := still.SQL()
	return []finder{{where: where, args: args, columns: still.Columns()}}
}

// byKeptKey finds the statement's rows by a key column that it does not assign,
// and whose values are known.
func (d *Diff) byKeptKey() (f finder, ok bool) {
	for _, c := range d.table.Columns {
		if !c.Identifies() || d.assigns(c) {
			continue
		}
		if values, ok := d.bound(c); ok && len(values) > 0 {
			return d.in([]string{c.Name}, argsOf(values)), true
		}
		if old := d.old[c.Name]; len(old) > 0 && !slices.Contains(old, nil) {
			return d.in([]string{c.Name}, old), true
		}
	}
	return f, false
}
