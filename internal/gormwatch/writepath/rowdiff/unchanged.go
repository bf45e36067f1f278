package rowdiff

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// GORM's Save assigns every column, most often the value that it already has. If all those columns counted as
// changed, a Save would invalidate every list that selects by the row's category or parent.

// dropNoOpAssignments drops the assignments that the condition shows to change nothing, as in "SET deleted_at =
// NULL, id = 7 WHERE deleted_at IS NULL AND id = 7". It keeps assignments of texts, since a collation may make two
// different texts equal.
func (d *Diff) dropNoOpAssignments() {
	plain := *d.plain
	plain.Set = maps.Clone(plain.Set)
	maps.DeleteFunc(plain.Set, func(name string, v sqlscan.Value) bool {
		_, kind := colkey.Exact(v.Arg)
		return v.Origin == sqlscan.Given && kind == colkey.Null && plain.Where.RequiresNull(name)
	})
	for _, c := range d.table.Columns {
		if values, ok := d.bound(c); ok && c.Integer && d.assignsOwnValue(c, argsOf(values)) {
			delete(plain.Set, c.Lower())
		}
	}
	d.plain = &plain
}

// dropUnchangedColumns removes from the assigned columns those whose old values turn out to equal the new value.
func (d *Diff) dropUnchangedColumns() {
	for _, c := range d.table.Columns {
		if d.assignsOwnValue(c, d.old[c.Name]) {
			d.write.Assigned = slices.DeleteFunc(d.write.Assigned, func(name string) bool { return name == c.Lower() })
		}
	}
}

// assignsOwnValue reports whether the statement assigns c a given value that equals every one of the old values.
func (d *Diff) assignsOwnValue(c fleet.Column, old []any) bool {
	fresh, given := givenTexts(c, d.plain.Set[c.Lower()])
	return given && len(old) > 0 && !slices.ContainsFunc(old, func(value any) bool {
		had, ok := textsOf([]any{value})
		return !ok || !slices.Equal(had, fresh)
	})
}
