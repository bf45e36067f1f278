package gormwatch

import (
	"reflect"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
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

func (t *tracker) generatesOpenValues(column string) bool {
	return !slices.ContainsFunc(t.plain.Column(column), func(v sqlscan.Value) bool {
		_, kind := colkey.Exact(v.Arg)
		return v.Origin == sqlscan.Computed || v.Origin == sqlscan.Given && kind != colkey.Integer && kind != colkey.Null
	})
}

func (t *tracker) beforeInsert(stmt *gorm.Statement) {
	t.inModel = map[string][]any{}
	for _, c := range t.table.Columns {
		t.inModel[c.Name] = modelValues(stmt, c.Name)
	}
	if t.plain.Verb == sqlscan.Upsert {
		t.beforeUpsert()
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

// returned adds the values that the database handed back. GORM may put them on
// the wrong elements or drop some, so they count only as a set, and only if it
// has a new value for every open row.
func (t *tracker) returned(o outcome, c catalog.Column, in insertion) insertion {
	if in.open == 0 || !o.known {
		return in
	}
	if ids, ok := t.generatedIDs(o, c, in); ok {
		return insertion{values: ids}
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

// generatedIDs works out MySQL's ids, which are evenly spaced within one
// statement if every row got one.
func (t *tracker) generatedIDs(o outcome, c catalog.Column, in insertion) (ids []any, ok bool) {
	n := int64(len(t.plain.Rows))
	if t.dialect != sqlscan.MySQL || o.result == nil || !c.Primary || !c.Integer || !t.generatesOpenValues(c.Lower()) ||
		int64(in.open) != n || o.affected != n || n > 1 && t.plain.Verb == sqlscan.Upsert {
		return nil, false
	}
	first, err := o.result.LastInsertId()
	step := int64(1)
	if n > 1 && err == nil {
		step, err = t.rows.idStep()
	}
	for i := range n {
		ids = append(ids, first+i*step)
	}
	return ids, err == nil && first > 0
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
	if m, ok := t.matchOn(t.plain.Target, known); ok && len(m.values) == len(t.plain.Rows) && !slices.Contains(m.values, nil) {
		return t.rows.having(m.column, m.values)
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
