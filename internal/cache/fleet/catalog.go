package fleet

import (
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// AnyTable stands for every table.
const AnyTable = "*"

// Catalog is the sum of the fleet's needs. It tells a writer what to publish, so that the
// writer needs no lookups of its own. It is immutable, and the zero Catalog is empty.
type Catalog struct {
	Tables map[string]*Table
}

// Table is the sum of the needs on one table.
type Table struct {
	Name     string
	Columns  []Column // sorted by name
	deciding []string // the columns that have a Decides need, in lower case
}

// Column is a column whose values writers publish.
type Column struct {
	Name             string
	Integer, Primary bool
	Keyed            bool // it is unique, and rows are cached under its values
	Domain           bool // queries depend on the rows that have a value in it
	Filtered         bool // a Bloom filter holds its values
}

// NeedsOld reports whether a write must publish the values that its rows lose in this column.
func (c Column) NeedsOld() bool { return c.Domain || c.Keyed && c.Primary }

// NeedsKept reports whether a write must publish the values that its rows keep in this column.
func (c Column) NeedsKept() bool { return c.Domain || c.Keyed }

// Identifies reports whether the column's values can serve to find rows again.
func (c Column) Identifies() bool { return c.Keyed || c.Domain && c.Primary }

// Lower returns the name as sqlscan reports it.
func (c Column) Lower() string { return strings.ToLower(c.Name) }

// HasColumn reports whether writers publish the values of a column, which is named in lower case. The table may be nil.
func (t *Table) HasColumn(name string) bool {
	return t != nil && slices.ContainsFunc(t.Columns, func(c Column) bool { return c.Lower() == name })
}

// Decides reports whether a column decides which rows some query returns, within a domain.
func (t *Table) Decides(column string) bool {
	return slices.Contains(t.deciding, column) || t.AnyColumnDecides() ||
		slices.ContainsFunc(t.Columns, func(c Column) bool { return c.Domain && c.Lower() == column })
}

// AnyColumnDecides reports whether Decides is true of every column.
func (t *Table) AnyColumnDecides() bool { return slices.Contains(t.deciding, "*") }

// Table returns the sum of the needs on a table, or nil if nothing of the table is cached.
func (c *Catalog) Table(name string) *Table {
	t := c.Tables[name]
	if t == nil && c.Tables[AnyTable] != nil {
		return &Table{Name: name}
	}
	return t
}

// With returns a copy of the catalog that also has the given needs.
func (c *Catalog) With(needs ...depend.Need) *Catalog {
	grown := &Catalog{Tables: map[string]*Table{}}
	maps.Copy(grown.Tables, c.Tables)
	for _, need := range needs {
		t := Table{Name: need.Table}
		if old := grown.Tables[need.Table]; old != nil {
			t.Columns, t.deciding = slices.Clone(old.Columns), slices.Clone(old.deciding)
		}
		t.add(need)
		grown.Tables[need.Table] = &t
	}
	return grown
}

func (t *Table) add(need depend.Need) {
	switch need.Role {
	case depend.ReportWrites:
	case depend.Decides:
		t.deciding = append(t.deciding, need.Column)
	case depend.GiveValues:
		t.column(need).Domain = true
	case depend.GiveKeys:
		t.column(need).Keyed = true
	case depend.AnnounceKeys:
		t.column(need).Filtered = true
	}
}

// column returns the Column that a need is about, which it adds if the table lacks it.
func (t *Table) column(need depend.Need) *Column {
	byName := func(c Column, name string) int { return strings.Compare(c.Name, name) }
	i, found := slices.BinarySearchFunc(t.Columns, need.Column, byName)
	if !found {
		t.Columns = slices.Insert(t.Columns, i, Column{Name: need.Column})
	}
	c := &t.Columns[i]
	c.Integer = c.Integer || need.Integer
	c.Primary = c.Primary || need.Primary
	return c
}

// Needs returns the needs that the table is the sum of, without the Decides hints. The table may be nil.
func (t *Table) Needs() []depend.Need {
	if t == nil {
		return nil
	}
	needs := []depend.Need{{Table: t.Name}}
	for _, c := range t.Columns {
		roles := map[depend.Role]bool{
			depend.GiveValues:   c.Domain,
			depend.GiveKeys:     c.Keyed,
			depend.AnnounceKeys: c.Filtered,
		}
		for role, has := range roles {
			if has {
				needs = append(needs, depend.Need{
					Role: role, Table: t.Name, Column: c.Name, Integer: c.Integer, Primary: c.Primary,
				})
			}
		}
	}
	return needs
}

// Since returns the columns that have gained a role, compared with the same table in an earlier catalog. Each
// returned column has only the roles that are new.
func (t *Table) Since(earlier *Table) (gained []Column) {
	for _, c := range t.Columns {
		if i := slices.IndexFunc(earlier.Columns, func(e Column) bool { return e.Name == c.Name }); i >= 0 {
			was := earlier.Columns[i]
			c.Keyed = c.Keyed && !was.Keyed
			c.Domain = c.Domain && !was.Domain
			c.Filtered = c.Filtered && !was.Filtered
		}
		if c.Keyed || c.Domain || c.Filtered {
			gained = append(gained, c)
		}
	}
	return gained
}
