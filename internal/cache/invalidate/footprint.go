package invalidate

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/fleet"
)

// maxWritten bounds a footprint's tables, and the columns of each.
const maxWritten = 1000

// footprint is the tables that a change set's writes touched, cached or not, and the
// catalog that they were recorded against. It is needed because the catalog can grow
// before the change is reported:
//
//  1. A transaction updates a row of a table that nothing caches.
//  2. An instance declares a lookup of that table, and caches the old row.
//  3. The transaction commits, with nothing in its change set.
//
// The same happens to a writer that is cut off from Redis, whose catalog is old. So before a change set is
// published, rebase widens it to cover every need that its tables have gained since.
type footprint struct {
	catalog *fleet.Catalog
	// written gives the columns that may hold new values, by table. It may have fleet.AnyTable.
	written map[string]keySet
}

// NewChangeSet returns an empty set that is to be recorded against a catalog.
func NewChangeSet(catalog *fleet.Catalog) *ChangeSet {
	return &ChangeSet{footprint: footprint{catalog: catalog}}
}

// Catalog returns the catalog that the set is recorded against.
func (s *ChangeSet) Catalog() *fleet.Catalog { return s.catalog }

// Wrote notes that a table, or with fleet.AnyTable any table, may have changed in any way.
func (s *ChangeSet) Wrote(table string) { s.note(table, everyKey) }

// WroteOnly notes that a table's rows were deleted or updated, and that no columns
// but these were assigned. Their names are in lower case.
func (s *ChangeSet) WroteOnly(table string, assigned ...string) {
	var columns keySet
	for _, column := range assigned {
		columns.add(column, maxWritten)
	}
	s.note(table, columns)
}

func (f *footprint) note(table string, assigned keySet) {
	if f.written == nil {
		f.written = map[string]keySet{}
	}
	if _, known := f.written[table]; !known && len(f.written) >= maxWritten {
		table = fleet.AnyTable
	}
	columns := f.written[table]
	columns.merge(assigned, maxWritten)
	f.written[table] = columns
}

// tablesIn returns the names of the written tables. If fleet.AnyTable was written, it adds all of the catalog's tables.
func (f *footprint) tablesIn(catalog *fleet.Catalog) []string {
	names := slices.Collect(maps.Keys(f.written))
	if _, anyTable := f.written[fleet.AnyTable]; anyTable {
		names = slices.AppendSeq(names, maps.Keys(catalog.Tables))
	}
	return names
}

// gained returns the changes that cover the needs which the written tables have in a later catalog, and did not
// have in the footprint's.
func (f *footprint) gained(now *fleet.Catalog) *ChangeSet {
	late := &ChangeSet{}
	if now == f.catalog {
		return late
	}
	for _, name := range f.tablesIn(now) {
		t, earlier := now.Table(name), f.catalog.Table(name)
		if t == nil {
			continue
		}
		if earlier == nil {
			late.AnyRowChanged(t)
			earlier = &fleet.Table{}
		}
		for _, c := range t.Since(earlier) {
			late.ChangedUnknown(Write{Table: t}, c)
			if f.written[name].has(c.Lower()) || f.written[fleet.AnyTable].has(c.Lower()) {
				late.AddedUnknown(Write{Table: t}, c)
			}
		}
	}
	return late
}

// rebase widens the set so that it covers the needs of a later catalog, and records it against that catalog.
func (s *ChangeSet) rebase(now *fleet.Catalog) {
	s.Merge(s.gained(now))
	s.catalog = now
}

// Absorb adds other's changes and footprint to s, and widens s so that it covers the needs of the catalog now.
func (s *ChangeSet) Absorb(other *ChangeSet, now *fleet.Catalog) {
	s.rebase(now)
	s.Merge(other)
	s.Merge(other.gained(now))
	for table, assigned := range other.written {
		s.note(table, assigned)
	}
}
