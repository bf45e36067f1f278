package dbschema

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Distrusting returns p with each value marked as computed that its table may not store as it is given, so that the
// caller reads the value back. It checks MySQL's ranges and lengths only for the columns for which matters reports
// true.
func (s *Schema) Distrusting(p *sqlscan.Plain, matters func(column string) bool) *sqlscan.Plain {
	inserts := len(p.Rows) > 0
	for _, t := range s.tables[p.Table] {
		if len(t.setOnInsert)+len(t.setOnUpdate) == 0 && s.Dialect != sqlscan.MySQL {
			continue
		}
		keeps := func(column string, v sqlscan.Value) bool {
			limits := t.Columns[column].limits
			switch {
			case inserts && slices.Contains(t.setOnInsert, column):
				return false
			case v.Origin != sqlscan.Given || limits == nil || !matters(column):
				return true
			}
			asksForID := inserts && column == t.Primary && v.Arg == nil
			return asksForID || limits.hold(v.Arg)
		}
		p = p.Distrusting(keeps, t.setOnUpdate)
	}
	return p
}

// noteSetColumns works out which of a table's columns the database may set by itself.
func (t *Table) noteSetColumns() {
	t.setOnInsert = t.setByTriggers(sqlscan.Change{Inserts: true})
	t.setOnUpdate = t.setByTriggers(sqlscan.Change{Updates: true})
	for name, c := range t.Columns {
		if c.Derived {
			t.setOnUpdate = append(t.setOnUpdate, name)
		}
	}
	slices.Sort(t.setOnInsert)
	slices.Sort(t.setOnUpdate)
}

// setByTriggers returns the columns that triggers may assign during a change, including the triggers of the table's
// partitions and children.
func (t *Table) setByTriggers(c sqlscan.Change) (columns []string) {
	for _, g := range t.triggers {
		if g.firesOn(c) && g.before {
			columns = append(columns, g.body.Assigns...)
		}
	}
	for _, child := range t.children {
		columns = append(columns, child.setByTriggers(c)...)
	}
	if slices.Contains(columns, "*") {
		return slices.Collect(maps.Keys(t.Columns))
	}
	slices.Sort(columns)
	return slices.DeleteFunc(slices.Compact(columns), func(name string) bool { return t.Columns[name].Name == "" })
}
