package writes

import (
	"reflect"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/colkey"
	"github.com/ginshield/ginshield/internal/sqlscan"
)

// insertion is what is known of one column's values in the inserted rows.
type insertion struct {
	values []any
	open   int // rows whose value the database chooses
}

func (t *tracker) inserted(c catalog.Column) (in insertion) {
	for _, v := range t.plain.Column(c.Lower()) {
		keys, given := givenKeys(c, v)
		// NULL, and in MySQL 0, asks for the next id.
		generated := c.Primary && (len(keys) == 0 || t.dialect == sqlscan.MySQL && keys[0] == colkey.Of("0"))
		if !given || generated {
			in.open++
		} else if len(keys) > 0 {
			in.values = append(in.values, v.Arg)
		}
	}
	return in
}

// conflicts returns a column and values among which every row that an upsert
// updates is found, before it and after.
func (t *tracker) conflicts() (column string, values []any, ok bool) {
	for _, name := range t.plain.Target {
		if assignment, assigned := t.plain.Set[name]; assigned && assignment.Origin != sqlscan.Incoming {
			continue
		}
		if i := slices.IndexFunc(t.table.Columns, func(c catalog.Column) bool { return c.Lower() == name }); i >= 0 {
			c := t.table.Columns[i]
			if in := t.inserted(c); in.open == 0 || c.Primary && c.Integer && t.generatesOpenValues(name) {
				return c.Name, in.values, true // a new id meets no row
			}
			continue
		}
		given := t.plain.Column(name)
		if !slices.ContainsFunc(given, func(v sqlscan.Value) bool { return v.Origin != sqlscan.Given }) {
			for _, v := range given {
				values = append(values, v.Arg)
			}
			return name, values, true
		}
	}
	return "", nil, false
}

func (t *tracker) generatesOpenValues(column string) bool {
	return !slices.ContainsFunc(t.plain.Column(column), func(v sqlscan.Value) bool {
		_, kind := colkey.Exact(v.Arg)
		return v.Origin == sqlscan.Computed || v.Origin == sqlscan.Given && kind != colkey.Integer && kind != colkey.Null
	})
}

// overwrites reports whether an upsert may replace a row's value in a keyed column.
func (t *tracker) overwrites(c catalog.Column) bool {
	assignment, assigned := t.plain.Set[c.Lower()]
	return c.Keyed && assigned && (assignment.Origin != sqlscan.Incoming || !slices.Contains(t.plain.Target, c.Lower()))
}

func (t *tracker) beforeInsert(stmt *gorm.Statement) {
	t.inModel = map[string][]any{}
	for _, c := range t.table.Columns {
		t.inModel[c.Name] = modelValues(stmt, c.Name)
	}
	column, values, ok := t.conflicts()
	if !ok || t.plain.Verb != sqlscan.Upsert || !slices.ContainsFunc(t.table.Columns, t.overwrites) || len(values) > change.MaxKeys {
		return
	}
	if t.locked = len(values) == 0; !t.locked {
		t.old, t.locked = t.rows.lock(t.plain.Verb, t.rows.in(column, len(values)), values)
		// Where no row was there to lock, another transaction may insert one first.
		t.locked = t.locked && (t.dialect == sqlscan.SQLite || len(t.plain.Target) == 1 && len(t.old) == len(values))
	}
}

func (t *tracker) afterInsert(o outcome) {
	known := make([]insertion, len(t.table.Columns))
	var open []int
	for i, c := range t.table.Columns {
		known[i] = t.returned(o, c, t.inserted(c))
		keys, _ := rowKeys(known[i].values)
		t.set.Added(t.table, c, keys...)
		if known[i].open > 0 {
			open = append(open, i)
		}
	}
	if len(open) > 0 {
		rows, ok := t.readInserted(o, known)
		t.addRead(open, rows, ok)
	}
	// MySQL counts 1 for an inserted row and 2 for an updated one.
	onlyInserted := t.dialect == sqlscan.MySQL && o.result != nil && len(t.plain.Rows) == 1 && o.affected == 1
	if t.plain.Verb == sqlscan.Upsert && !onlyInserted {
		t.afterUpsert(known)
	}
}

// afterUpsert covers the rows that were updated rather than inserted.
func (t *tracker) afterUpsert(known []insertion) {
	var rows rowSet
	column, values, found := t.conflicts()
	if found = found && t.rows != nil; found {
		rows, found = t.rows.having(column, values)
	}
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

// returned adds the values that the database handed back. GORM may put them on
// the wrong elements or drop some, so they count only as a set, and only if it
// has a new value for every open row.
func (t *tracker) returned(o outcome, c catalog.Column, in insertion) insertion {
	if in.open == 0 || !o.known {
		return in
	}
	if t.dialect == sqlscan.MySQL && o.result != nil && c.Primary && c.Integer && len(t.plain.Rows) == 1 && o.affected == 1 {
		if id, err := o.result.LastInsertId(); err == nil && id > 0 {
			return insertion{values: []any{id}}
		}
	}
	if !slices.Contains(t.plain.Returning, c.Lower()) || t.plain.Verb == sqlscan.Upsert && len(in.values) > 0 && !slices.Equal(t.plain.Target, []string{c.Lower()}) {
		return in
	}
	seen := map[string]bool{}
	isNew := func(value any) bool {
		text, kind := colkey.Exact(value)
		if seen[text] || kind == colkey.Other || kind == colkey.Null {
			return false
		}
		seen[text] = true
		return true
	}
	for _, value := range slices.Concat(in.values, t.inModel[c.Name]) {
		isNew(value)
	}
	fresh := slices.DeleteFunc(modelValues(o.stmt, c.Name), func(value any) bool { return !isNew(value) })
	if len(fresh) != in.open {
		return in
	}
	return insertion{values: append(in.values, fresh...)}
}

// readInserted finds the new rows by a column whose values are known, or by
// the ids that the database has just handed out.
func (t *tracker) readInserted(o outcome, known []insertion) (rowSet, bool) {
	if t.rows == nil {
		return nil, false
	}
	for i, c := range t.table.Columns {
		if c.Keyed && len(known[i].values) == len(t.plain.Rows) {
			return t.rows.having(c.Name, known[i].values)
		}
	}
	if column, values, ok := t.conflicts(); ok && len(values) == len(t.plain.Rows) && !slices.Contains(values, nil) {
		return t.rows.having(column, values)
	}
	primary := slices.IndexFunc(t.table.Columns, func(c catalog.Column) bool { return c.Primary && c.Integer })
	if primary < 0 || o.result == nil || known[primary].open != len(t.plain.Rows) || !t.generatesOpenValues(t.table.Columns[primary].Lower()) {
		return nil, false
	}
	id, err := o.result.LastInsertId()
	if err != nil || id <= 0 {
		return nil, false
	}
	most := len(t.plain.Rows) + change.MaxKeys
	if t.dialect == sqlscan.SQLite { // reports the last id, MySQL the first
		return t.rows.read("rowid > ?", []any{id - o.affected}, most, "")
	}
	return t.rows.read(o.stmt.Quote(t.table.Columns[primary].Name)+" >= ?", []any{id}, most, "")
}

// modelValues collects a column's non-zero values from the structs or maps of a Create.
func modelValues(stmt *gorm.Statement, column string) (values []any) {
	var collect func(v reflect.Value)
	collect = func(v reflect.Value) {
		switch kind := v.Kind(); {
		case kind == reflect.Pointer || kind == reflect.Interface:
			collect(v.Elem())
		case kind == reflect.Slice || kind == reflect.Array:
			for i := range v.Len() {
				collect(v.Index(i))
			}
		case kind == reflect.Map:
			if m, ok := reflect.TypeAssert[map[string]any](v); ok && m[column] != nil {
				values = append(values, m[column])
			}
		case kind == reflect.Struct && stmt.Schema != nil && v.Type() == stmt.Schema.ModelType:
			if field := stmt.Schema.FieldsByDBName[column]; field != nil {
				if value, zero := field.ValueOf(stmt.Context, v); !zero {
					values = append(values, value)
				}
			}
		}
	}
	collect(reflect.ValueOf(stmt.Dest))
	return values
}
