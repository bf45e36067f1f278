package cluster

import (
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Item is what one lookup needs writers to do about one table, or about one of
// its columns. It is stored in Redis as JSON, so fields may be added but not renamed.
type Item struct {
	Table   string `json:"table"`
	Queried bool   `json:"queried,omitempty"` // any write to the table matters
	Near    bool   `json:"near,omitempty"`    // instances keep copies, and must be told
	Column
	// Watch is what a query needs of writers that publish their changes; see package depend.
	Watch Watch `json:"watch,omitzero"`
}

// Watch is the stored form of a depend.Need, less its table.
type Watch struct {
	Format  int         `json:"format"` // of the changes on the feed
	Role    depend.Role `json:"role,omitempty"`
	Column  string      `json:"column,omitempty"`
	Integer bool        `json:"integer,omitempty"`
	Primary bool        `json:"primary,omitempty"`
}

const watchFormat = 1

// AnyTable stands for every table, as the table of an item.
const AnyTable = "*"

// ItemFor returns the item that asks writers to meet a need.
func ItemFor(need depend.Need) Item {
	reports := need.Role == depend.ReportWrites
	return Item{Table: need.Table, Queried: reports, Watch: Watch{watchFormat, need.Role, need.Column, need.Integer, need.Primary}}
}

// without returns the item less the duties that other puts on writers too.
func (item Item) without(other Item) Item {
	if item.Table == other.Table {
		item.Queried = item.Queried && !other.Queried
		if item.Name == other.Name {
			item.Keyed, item.Filtered = item.Keyed && !other.Keyed, item.Filtered && !other.Filtered
		}
	}
	return item
}

// Column is a column whose values matter.
type Column struct {
	Name     string `json:"column,omitempty"`
	Integer  bool   `json:"integer,omitempty"`
	Primary  bool   `json:"primary,omitempty"`
	Keyed    bool   `json:"keyed,omitempty"`    // rows are cached under its values
	Filtered bool   `json:"filtered,omitempty"` // a Bloom filter holds its values
	Scoping  bool   `json:"-"`                  // queries depend on rows by its values; set from a Watch
}

// NeedsOld reports whether a write must tell the values that its rows had.
func (c Column) NeedsOld() bool { return c.Keyed || c.Scoping }

// Identifies reports whether those values can serve to find the rows again.
func (c Column) Identifies() bool { return c.Keyed || c.Scoping && c.Primary }

// Lower returns the name as sqlscan reports it.
func (c Column) Lower() string { return strings.ToLower(c.Name) }

// Table is the sum of the items on one table.
type Table struct {
	Name          string
	Queried, Near bool
	Columns       []Column // sorted by name
	Watched       bool     // its changes are published
	deciding      []string // sorted, in lower case
}

// HasColumn reports whether the values of a column, named in lower case, matter. T may be nil.
func (t *Table) HasColumn(name string) bool {
	return t != nil && slices.ContainsFunc(t.Columns, func(c Column) bool { return c.Lower() == name })
}

// Decides reports whether a column decides which rows some query returns, within a scope.
func (t *Table) Decides(column string) bool {
	return slices.Contains(t.deciding, column) || slices.Contains(t.deciding, "*") ||
		slices.ContainsFunc(t.Columns, func(c Column) bool { return c.Scoping && c.Lower() == column })
}

// Scope names a table, or with a column the values of that column, in keys and events.
func Scope(table, column string) string {
	if column == "" {
		return keytext.Safe(table)
	}
	return keytext.Safe(table) + ":" + ColumnScope(column)
}

// ColumnScope returns a column's part of a Scope.
func ColumnScope(column string) string { return keytext.Safe(strings.ToLower(column)) }

// Catalog says which tables and columns some instance caches, so that a writer
// knows what to invalidate without having the lookups. It is immutable.
type Catalog struct {
	Tables map[string]*Table
}

// NewCatalog merges items.
func NewCatalog(items []Item) *Catalog {
	c := &Catalog{Tables: map[string]*Table{}}
	for _, item := range items {
		t := c.Tables[item.Table]
		if t == nil {
			t = &Table{Name: item.Table}
			c.Tables[item.Table] = t
		}
		t.Queried = t.Queried || item.Queried
		if item.Watch.Format == watchFormat {
			t.watch(item.Watch)
			continue
		}
		if t.Near = t.Near || item.Near; item.Name != "" {
			t.add(item.Column)
		}
	}
	return c
}

// Table returns what is cached of a table, or nil if nothing is.
func (c *Catalog) Table(name string) *Table {
	t := c.Tables[name]
	if c.Tables[AnyTable] == nil || t != nil && t.Queried {
		return t
	}
	queried := Table{Name: name}
	if t != nil {
		queried = *t
	}
	queried.Queried = true
	return &queried
}

func (t *Table) watch(w Watch) {
	switch w.Role {
	case depend.ReportWrites:
		t.Watched = true
	case depend.GiveValues:
		t.add(Column{Name: w.Column, Integer: w.Integer, Primary: w.Primary, Scoping: true})
	case depend.Decides:
		if i, found := slices.BinarySearch(t.deciding, w.Column); !found {
			t.deciding = slices.Insert(t.deciding, i, w.Column)
		}
	}
}

func (t *Table) add(c Column) {
	i, found := slices.BinarySearchFunc(t.Columns, c, func(a, b Column) int { return strings.Compare(a.Name, b.Name) })
	if !found {
		t.Columns = slices.Insert(t.Columns, i, c)
		return
	}
	old := &t.Columns[i]
	old.Integer, old.Primary = old.Integer || c.Integer, old.Primary || c.Primary
	old.Keyed, old.Filtered, old.Scoping = old.Keyed || c.Keyed, old.Filtered || c.Filtered, old.Scoping || c.Scoping
}

func (t *Table) equal(other *Table) bool {
	return t.Queried == other.Queried && t.Near == other.Near && t.Watched == other.Watched &&
		slices.Equal(t.Columns, other.Columns) && slices.Equal(t.deciding, other.deciding)
}

// Items returns items that put the same duties on writers, as far as Since compares them.
func (t *Table) Items() []Item {
	if t == nil {
		return nil
	}
	items := []Item{{Table: t.Name, Queried: t.Queried, Near: t.Near}}
	if t.Watched {
		items = append(items, Item{Table: t.Name, Watch: Watch{Format: watchFormat, Role: depend.ReportWrites}})
	}
	for _, c := range t.Columns {
		items = append(items, Item{Table: t.Name, Column: c})
		if c.Scoping {
			items = append(items, Item{Table: t.Name, Watch: Watch{Format: watchFormat, Role: depend.GiveValues, Column: c.Name}})
		}
	}
	return items
}

// Since returns the duties that writers have now and lacked under an earlier
// entry of the table. Either may be nil. It returns nil if there are none.
func (t *Table) Since(earlier *Table) *Table {
	if t == nil || earlier == nil || t.Near && !earlier.Near {
		return t
	}
	gained := &Table{Name: t.Name, Near: t.Near, Queried: t.Queried && !earlier.Queried, Watched: t.Watched && !earlier.Watched}
	for _, c := range t.Columns {
		var was Column
		if i := slices.IndexFunc(earlier.Columns, func(e Column) bool { return e.Name == c.Name }); i >= 0 {
			was = earlier.Columns[i]
		}
		gained.Watched = gained.Watched || c.Scoping && !was.Scoping
		if c.Keyed, c.Filtered = c.Keyed && !was.Keyed, c.Filtered && !was.Filtered; c.Keyed || c.Filtered {
			gained.Columns = append(gained.Columns, c)
		}
	}
	if !gained.Queried && !gained.Watched && len(gained.Columns) == 0 {
		return nil
	}
	return gained
}
