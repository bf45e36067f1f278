package gormwatch

import (
	"slices"

	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// match is a column and values that find every row which conflicts on one
// unique index, before the upsert and after it.
type match struct {
	column string
	values []any
	// generated is true if the database chooses ids that are not among the values.
	generated bool
}

// matchOn prefers an index's last column, since the first is often a tenant.
func (t *tracker) matchOn(index []string, known []insertion) (match, bool) {
	for _, name := range slices.Backward(index) {
		if assignment, assigned := t.plain.Set[name]; assigned && assignment.Origin != sqlscan.Incoming {
			continue
		}
		if i := slices.IndexFunc(t.table.Columns, func(c catalog.Column) bool { return c.Lower() == name }); i >= 0 {
			if c := t.table.Columns[i]; known[i].open == 0 || c.Primary && c.Integer && t.generatesOpenValues(name) {
				return match{c.Name, known[i].values, known[i].open > 0}, true
			}
			continue
		}
		m := match{column: name}
		for _, v := range t.plain.Column(name) {
			if v.Origin == sqlscan.Given {
				m.values = append(m.values, v.Arg)
			}
		}
		if len(m.values) == len(t.plain.Rows) {
			return m, true
		}
	}
	return match{}, false
}

// meetsNoRow reports whether the ids that the database chooses are sure to be
// new. A PostgreSQL sequence may be behind ids that were inserted by hand.
func (t *tracker) meetsNoRow(m match) bool { return !m.generated || t.dialect != sqlscan.Postgres }

// overwrites reports whether an upsert may replace a row's value in a keyed column.
func (t *tracker) overwrites(c catalog.Column) bool {
	assignment, assigned := t.plain.Set[c.Lower()]
	return c.Keyed && assigned && (assignment.Origin != sqlscan.Incoming || !slices.Contains(t.plain.Target, c.Lower()))
}

// beforeUpsert reads the values that may be overwritten, where a lock can hold
// exactly the rows that the upsert will take.
func (t *tracker) beforeUpsert() {
	var known []insertion
	for _, c := range t.table.Columns {
		known = append(known, t.inserted(c))
	}
	m, ok := t.matchOn(t.plain.Target, known)
	if !ok || !t.meetsNoRow(m) || !slices.ContainsFunc(t.table.Columns, t.overwrites) ||
		len(m.values) > change.MaxKeys || len(t.plain.Target) > 1 && t.dialect != sqlscan.SQLite {
		return
	}
	if t.locked = len(m.values) == 0; !t.locked {
		t.old, t.locked = t.rows.lock(t.plain.Verb, t.rows.in(m.column, len(m.values)), m.values)
		// Where no row was there to lock, another transaction may insert one first.
		t.locked = t.locked && (t.dialect == sqlscan.SQLite || len(t.old) == len(m.values))
	}
}

// readConflicting reads every row that the upsert may have updated.
func (t *tracker) readConflicting(known []insertion) (all rowSet, ok bool) {
	if t.rows == nil {
		return nil, false
	}
	indexes := [][]string{t.plain.Target}
	if t.dialect == sqlscan.MySQL {
		indexes = t.rows.uniqueIndexes()
	}
	for _, index := range indexes {
		m, ok := t.matchOn(index, known)
		if !ok || !t.meetsNoRow(m) {
			return nil, false
		}
		rows, ok := t.rows.having(m.column, m.values)
		if !ok {
			return nil, false
		}
		all = append(all, rows...)
	}
	return all, len(indexes) > 0
}

// afterUpsert covers the rows that were updated rather than inserted.
func (t *tracker) afterUpsert(known []insertion) {
	rows, found := t.readConflicting(known)
	for i, c := range t.table.Columns {
		assignment, assigned := t.plain.Set[c.Lower()]
		keys, given := givenKeys(c, assignment)
		if found || assigned && !given && (assignment.Origin != sqlscan.Incoming || known[i].open > 0) {
			t.addRead([]int{i}, rows, found)
		} else {
			t.set.Added(t.table, c, keys...)
			t.set.ChangedUnknown(t.table, c)
		}
		if !t.overwrites(c) {
			continue
		}
		if keys, ok := rowKeys(t.old.values(i)); ok && t.locked {
			t.set.Changed(t.table, c, keys...)
		} else {
			t.set.ChangedUnknown(t.table, c)
		}
	}
}
