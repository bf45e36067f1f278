package cluster

import (
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/keytext"
)

// Item is what one lookup needs writers to do about one table, or about one of
// its columns. It is stored in Redis as JSON, so fields may be added but not renamed.
type Item struct {
	Table   string `json:"table"`
	Queried bool   `json:"queried,omitempty"` // any write to the table matters
	Near    bool   `json:"near,omitempty"`    // instances keep copies, and must be told
	Column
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
}

// Lower returns the name as sqlscan reports it.
func (c Column) Lower() string { return strings.ToLower(c.Name) }

// Table is the sum of the items on one table.
type Table struct {
	Name          string
	Queried, Near bool
	Columns       []Column // sorted by name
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
		t.Queried, t.Near = t.Queried || item.Queried, t.Near || item.Near
		if item.Name != "" {
			t.add(item.Column)
		}
	}
	return c
}

func (t *Table) add(c Column) {
	i, found := slices.BinarySearchFunc(t.Columns, c, func(a, b Column) int { return strings.Compare(a.Name, b.Name) })
	if !found {
		t.Columns = slices.Insert(t.Columns, i, c)
		return
	}
	old := &t.Columns[i]
	old.Integer, old.Primary = old.Integer || c.Integer, old.Primary || c.Primary
	old.Keyed, old.Filtered = old.Keyed || c.Keyed, old.Filtered || c.Filtered
}

// Equal reports whether a writer would treat both tables alike. Either may be nil.
func (t *Table) Equal(other *Table) bool {
	if t == nil || other == nil {
		return t == other
	}
	return t.Queried == other.Queried && t.Near == other.Near && slices.Equal(t.Columns, other.Columns)
}
