package gormwatch

import (
	"database/sql"
	"slices"
	"strconv"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// tracker finds, for each catalog column, the values that one plain statement
// touches. It takes them from the SQL where it can, else from rows that it
// reads, and else gives up on that column alone.
type tracker struct {
	plain   *sqlscan.Plain
	table   *catalog.Table
	dialect sqlscan.Dialect
	set     *change.Set
	rows    *rowReader // nil if rows cannot be read

	old    rowSet // the rows as they were, if locked
	locked bool
	// inModel holds each column's values in the model before an insert.
	inModel map[string][]any
}

// outcome is what became of the statement. It is not known before it runs.
type outcome struct {
	known    bool
	affected int64
	result   sql.Result // nil if the statement returned rows
	stmt     *gorm.Statement
}

func (t *tracker) inserts() bool {
	return t.plain.Verb == sqlscan.Insert || t.plain.Verb == sqlscan.Upsert
}

// mayNeedRows reports whether the SQL alone leaves some column's values open.
func (t *tracker) mayNeedRows() bool {
	return slices.ContainsFunc(t.table.Columns, func(c catalog.Column) bool {
		if t.inserts() {
			return t.plain.Verb == sqlscan.Upsert || t.inserted(c).open > 0
		}
		_, bounded := t.bound(c)
		value, assigned := t.plain.Set[c.Lower()]
		_, given := givenKeys(c, value)
		return c.Keyed && !bounded || assigned && !given
	})
}

func (t *tracker) before(stmt *gorm.Statement) error {
	if t.inserts() {
		t.beforeInsert(stmt)
	} else if t.mayNeedRows() && t.plain.Where.Repeatable() {
		where, args := t.plain.Where.SQL()
		t.old, t.locked = t.rows.lock(t.plain.Verb, where, args)
	}
	return t.rows.fatal
}

func (t *tracker) after(o outcome) {
	// Sent as a query without RETURNING, a write reports no rows whatever it did.
	if o.known && o.affected == 0 && (o.result != nil || t.plain.Returns) {
		return
	}
	t.set.Touch(t.table)
	if t.inserts() {
		t.afterInsert(o)
		return
	}
	exact := t.locked && t.lockedAll(o)
	for i, c := range t.table.Columns {
		if keys, ok := t.bound(c); ok {
			t.set.Changed(t.table, c, keys...)
		} else if keys, ok := rowKeys(t.old.values(i)); ok && exact {
			t.set.Changed(t.table, c, keys...)
		} else {
			t.set.ChangedUnknown(t.table, c)
		}
	}
	t.afterAssignments(exact)
}

// lockedAll reports whether the locked rows include all that the statement
// changed. Another transaction may have made one more row match in between.
func (t *tracker) lockedAll(o outcome) bool {
	allBoundRowsLocked := slices.ContainsFunc(t.table.Columns, func(c catalog.Column) bool {
		values, _ := t.plain.Where.Bound(c.Lower())
		_, bounded := t.bound(c)
		return c.Keyed && bounded && len(values) == len(t.old)
	})
	switch {
	case t.dialect == sqlscan.SQLite || allBoundRowsLocked:
		return true
	case t.dialect == sqlscan.MySQL && t.plain.Verb == sqlscan.Update:
		return t.rows.locksGaps() // its count leaves out rows that were already right
	}
	return o.result != nil && o.affected == int64(len(t.old))
}

func (t *tracker) afterAssignments(exact bool) {
	var computed []int
	for i, c := range t.table.Columns {
		value, assigned := t.plain.Set[c.Lower()]
		if !assigned {
			continue
		}
		keys, given := givenKeys(c, value)
		oldKeys, _ := rowKeys(t.old.values(i))
		switch {
		case !given:
			computed = append(computed, i)
		case exact && len(keys) == 1 && slices.Contains(oldKeys, keys[0]): // Save assigns every column
		default:
			t.set.Added(t.table, c, keys...)
		}
	}
	if len(computed) > 0 {
		rows, ok := t.reread(exact)
		t.addRead(computed, rows, ok)
	}
}

// reread finds the updated rows again, by a column that kept its values.
func (t *tracker) reread(exact bool) (rowSet, bool) {
	for i, c := range t.table.Columns {
		values := t.old.values(i)
		if _, assigned := t.plain.Set[c.Lower()]; exact && c.Keyed && !assigned && !slices.Contains(values, nil) {
			return t.rows.having(c.Name, values)
		}
	}
	return nil, false
}

// addRead records the values that columns have in rows read after the statement.
func (t *tracker) addRead(columns []int, rows rowSet, read bool) {
	for _, i := range columns {
		if keys, ok := rowKeys(rows.values(i)); ok && read {
			t.set.Added(t.table, t.table.Columns[i], keys...)
		} else {
			t.set.AddedUnknown(t.table, t.table.Columns[i])
		}
	}
}

func (t *tracker) bound(c catalog.Column) ([]string, bool) {
	values, ok := t.plain.Where.Bound(c.Lower())
	if !ok {
		return nil, false
	}
	return givenKeys(c, values...)
}

// givenKeys returns the keys of values written in a statement. It reports
// false if one is computed, or of a type that the database would convert.
func givenKeys(c catalog.Column, values ...sqlscan.Value) (keys []string, ok bool) {
	for _, v := range values {
		text, kind := colkey.Exact(v.Arg)
		if kind == colkey.Text && c.Integer {
			if _, err := strconv.ParseUint(text, 10, 64); err == nil {
				kind = colkey.Integer
			}
		}
		switch {
		case v.Origin != sqlscan.Given || kind == colkey.Other:
			return nil, false
		case kind == colkey.Null:
		case (kind == colkey.Integer) != c.Integer:
			return nil, false
		default:
			keys = append(keys, colkey.Of(text))
		}
	}
	return keys, true
}

// rowKeys returns the keys of values read from the database.
func rowKeys(values []any) (keys []string, ok bool) {
	for _, v := range values {
		text, kind := colkey.Exact(v)
		if kind == colkey.Other {
			return nil, false
		}
		if kind != colkey.Null {
			keys = append(keys, colkey.Of(text))
		}
	}
	return keys, true
}
