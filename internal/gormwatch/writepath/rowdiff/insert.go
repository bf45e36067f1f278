package rowdiff

import (
	"reflect"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// insertion is what is known of one column's values in the inserted rows.
type insertion struct {
	values []any // the known values, without NULLs
	open   int   // the number of rows whose value is open: the database chooses it
}

// insertionOf returns what the SQL shows of a column's inserted values.
func (d *Diff) insertionOf(c fleet.Column) (in insertion) {
	for _, v := range d.plain.Column(c.Lower()) {
		texts, given := givenTexts(c, v)
		// NULL, and in MySQL 0, asks for the next id.
		generated := c.Primary &&
			(len(texts) == 0 || d.dialect == sqlscan.MySQL && colkey.Of(texts[0]) == colkey.Of("0"))
		if !given || generated {
			in.open++
		} else if len(texts) > 0 {
			in.values = append(in.values, v.Arg)
		}
	}
	return in
}

// allInserted returns insertionOf each cached column, by the column's name.
func (d *Diff) allInserted() map[string]insertion {
	known := map[string]insertion{}
	for _, c := range d.table.Columns {
		known[c.Name] = d.insertionOf(c)
	}
	return known
}

// generatesOpenValues reports whether the values that the SQL leaves open come
// from the column's counter, rather than from an expression or a conversion.
func (d *Diff) generatesOpenValues(c fleet.Column) bool {
	return !slices.ContainsFunc(d.plain.Column(c.Lower()), func(v sqlscan.Value) bool {
		kind := kindOf(v)
		isConverted := v.Origin == sqlscan.Given && kind != colkey.Integer && kind != colkey.Null
		return v.Origin == sqlscan.Computed || isConverted
	})
}

// recordInsert records the new rows' keys. It takes them from the SQL, or else from what the database has handed
// back, or else plans a read-back. The Outcome is nil if the statement has not run.
func (d *Diff) recordInsert(o *Outcome, n count) {
	known := d.allInserted()
	var open []fleet.Column
	for _, c := range d.table.Columns {
		if _, returned := d.new.texts(c); returned {
			known[c.Name] = insertion{values: d.new[c.Name]}
		} else if known[c.Name].open > 0 && o != nil {
			known[c.Name] = d.withReturned(c, known[c.Name], o, n)
		}
		texts, _ := textsOf(known[c.Name].values) // only values that have a text are known
		d.set.Added(d.write, c, texts...)
		if known[c.Name].open > 0 {
			open = append(open, c)
		}
	}
	// MySQL counts 1 for an inserted row and 2 for an updated one.
	mysqlUpsert := d.dialect == sqlscan.MySQL && d.plain.Verb == sqlscan.Upsert
	if len(open) > 0 {
		r := ReadBack{added: open, finders: d.insertedRows(known, o, n), atLeast: 1}
		if n.exact && !mysqlUpsert {
			r.atLeast = n.atLeast
		}
		d.readBack(r)
	}
	onlyInserted := mysqlUpsert && len(d.plain.Rows) == 1 && n == count{atLeast: 1, exact: true}
	if d.plain.Verb == sqlscan.Upsert && !onlyInserted {
		d.recordUpsert(known)
	}
}

// withReturned completes in with the values that the database has handed back, as generated ids or in GORM's model.
// GORM may put those on the wrong elements or drop some, so they count only as a set, and only if the set has a new
// value for every open row. Otherwise in is returned as it is.
func (d *Diff) withReturned(c fleet.Column, in insertion, o *Outcome, n count) insertion {
	if ids, ok := d.generatedIDs(c, in, o, n); ok {
		return insertion{values: ids}
	}
	// An upsert that updates a row hands back that row's value, in place of one that was given.
	mayDisplace := d.plain.Verb == sqlscan.Upsert && len(in.values) > 0 &&
		!slices.Equal(d.plain.Target, []string{c.Lower()})
	if !slices.Contains(d.plain.Returning, c.Lower()) || mayDisplace {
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
	for _, value := range slices.Concat(in.values, d.inModel[c.Name]) {
		isNew(value) // marks the value as seen
	}
	fresh := slices.DeleteFunc(modelValues(d.stmt, c.Name), func(value any) bool { return !isNew(value) })
	if len(fresh) != in.open {
		return in
	}
	return insertion{values: append(in.values, fresh...)}
}

// lastInsertID returns the driver's last insert id, if c is the primary key and the database has chosen it for
// every row.
func (d *Diff) lastInsertID(c fleet.Column, in insertion, o *Outcome, n count) (int64, bool) {
	if !n.exact || !c.Primary || !c.Integer || in.open != len(d.plain.Rows) || !d.generatesOpenValues(c) {
		return 0, false
	}
	id, err := o.Result.LastInsertId()
	return id, err == nil && id > 0
}

// generatedIDs works out the ids that MySQL has given the rows. They are evenly spaced within one statement, if
// every row got one.
func (d *Diff) generatedIDs(c fleet.Column, in insertion, o *Outcome, n count) (ids []any, ok bool) {
	rows := int64(len(d.plain.Rows))
	if d.dialect != sqlscan.MySQL || n.atLeast != rows || rows > 1 && d.plain.Verb == sqlscan.Upsert {
		return nil, false
	}
	first, ok := d.lastInsertID(c, in, o, n)
	step := int64(1)
	if ok && rows > 1 {
		step, ok = d.tx.idStep()
	}
	for i := range rows {
		ids = append(ids, first+i*step)
	}
	return ids, ok
}

// insertedRows returns a way to find the new rows again: by columns whose values are known, or by the ids that the
// database has just handed out. It returns nil if there is no way.
func (d *Diff) insertedRows(known map[string]insertion, o *Outcome, n count) []finder {
	rows := len(d.plain.Rows)
	for _, c := range d.table.Columns {
		if values := known[c.Name].values; c.Identifies() && len(values) == rows {
			return []finder{d.in([]string{c.Name}, values)}
		}
	}
	if f, ok := d.conflictingOn(d.plain.Target, known); ok && f.tuples == rows {
		return []finder{f}
	}
	for _, c := range d.table.Columns {
		id, ok := d.lastInsertID(c, known[c.Name], o, n)
		if ok && d.dialect == sqlscan.SQLite { // SQLite reports the last id, and MySQL the first
			return []finder{{where: "rowid > ?", args: []any{id - n.atLeast}}}
		} else if ok {
			return []finder{{where: d.qualified(c.Name) + " >= ?", args: []any{id}, columns: []string{c.Lower()}}}
		}
	}
	return nil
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
