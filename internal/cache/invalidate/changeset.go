package invalidate

import (
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	// MaxKeys is the most rows of one statement whose keys are learnt one by one.
	MaxKeys = 20_000
	// maxAdded is the most new keys of one column that filters are told of. Past it the filters are rebuilt.
	maxAdded = 200_000
)

// ChangeSet is what a transaction did to cached data: the rows that it changed, and the
// keys that filters must learn. What is not known, or is too much to list, is recorded more
// widely, so its size is bounded.
//
// Values are a column's exact text, from colkey.Exact. The zero ChangeSet is
// empty. It is not safe for concurrent use.
type ChangeSet struct {
	rows  depend.Changes
	added map[FilterName]keySet
	footprint
}

// FilterName identifies the Bloom filters of one column. The empty name stands for all filters.
type FilterName string

// FilterOf returns the name of a column's filters.
func FilterOf(table, column string) FilterName {
	return FilterName(keytext.Safe(table) + ":" + keytext.Safe(strings.ToLower(column)))
}

// Write is one statement's effect on one table.
type Write struct {
	Table    *fleet.Table
	Effect   Effect
	Assigned []string // the columns that an update or an upsert sets, sorted and in lower case
}

// Effect is what a Write does to its rows.
type Effect int

// The effects.
const (
	Inserts Effect = iota // and may update rows too, as an upsert does
	Updates
	Deletes
)

// Keeps reports whether the rows have the same values in a column afterwards.
func (w Write) Keeps(c fleet.Column) bool {
	return w.Effect != Deletes && !slices.Contains(w.Assigned, c.Lower())
}

// record adds the change that a write makes to some sets of rows.
func (s *ChangeSet) record(w Write, rows ...depend.Rows) {
	aspects := depend.AddingOrRemoving()
	if w.Effect == Updates {
		aspects = depend.Assigning(w.Assigned...)
	}
	s.rows.Add(depend.Change{Table: w.Table.Name, Aspects: aspects, Rows: rows})
}

// announce adds keys that the filters of one column must learn.
func (s *ChangeSet) announce(name FilterName, more keySet) {
	if s.added == nil {
		s.added = map[FilterName]keySet{}
	}
	keys := s.added[name]
	keys.merge(more, maxAdded)
	s.added[name] = keys
}

// Touch records that a write changed some rows of its table. Changed, Added, ChangedUnknown and AddedUnknown say
// which rows.
func (s *ChangeSet) Touch(w Write) { s.record(w, depend.InTable(w.Table.Name)) }

// Changed records that a write changed the rows which have or had these values in a column.
func (s *ChangeSet) Changed(w Write, c fleet.Column, values ...string) {
	rows := depend.Among(w.Table.Name, c.Name, values)
	if c.Domain && c.Primary && c.Integer { // pages of a list may depend on ranges of this key
		for _, value := range values {
			rows = append(rows, depend.Around(w.Table.Name, c.Name, value)...)
		}
	}
	s.record(w, rows...)
}

// Added is Changed for values that the column may not have held before, which its filters must learn too.
func (s *ChangeSet) Added(w Write, c fleet.Column, values ...string) {
	s.Changed(w, c, values...)
	if !c.Filtered || len(values) == 0 {
		return
	}
	var keys keySet
	for _, value := range values {
		for _, key := range colkey.AppendFilterKeys(nil, value, c.Integer) {
			keys.add(key, maxAdded)
		}
	}
	s.announce(FilterOf(w.Table.Name, c.Name), keys)
}

// ChangedUnknown records that the values which the rows had in the column are not known.
func (s *ChangeSet) ChangedUnknown(w Write, c fleet.Column) {
	s.record(w, depend.OldUnknown(w.Table.Name, c.Name))
	if w.Keeps(c) {
		s.record(w, depend.NewUnknown(w.Table.Name, c.Name))
	}
}

// AddedUnknown records that the column may hold new values that are not known.
func (s *ChangeSet) AddedUnknown(w Write, c fleet.Column) {
	s.record(w, depend.NewUnknown(w.Table.Name, c.Name))
	if c.Filtered {
		s.announce(FilterOf(w.Table.Name, c.Name), everyKey)
	}
}

// AnyRowChanged records that any of the table's rows may have changed or be gone, and that none has a new key.
func (s *ChangeSet) AnyRowChanged(t *fleet.Table) {
	s.rows.Add(depend.Change{Table: t.Name, Whole: true})
}

// Anything records that the table may have changed in any way.
func (s *ChangeSet) Anything(t *fleet.Table) {
	s.AnyRowChanged(t)
	for _, c := range t.Columns {
		s.AddedUnknown(Write{Table: t}, c)
	}
}

// Purge records an explicit invalidation of the entries that depend on some rows of a table. The table is usually
// a made-up one, from depend.Purges.
func (s *ChangeSet) Purge(table string, rows ...depend.Rows) {
	s.rows.Add(depend.Change{Table: table, Aspects: depend.ReadingAll(), Rows: rows})
}

// PurgeAll is Purge for all the entries that depend on the table.
func (s *ChangeSet) PurgeAll(table string) { s.rows.Add(depend.Change{Table: table, Whole: true}) }

// Merge adds other's changes to s, but not its footprint.
func (s *ChangeSet) Merge(other *ChangeSet) {
	for _, c := range other.rows.All() {
		s.rows.Add(c)
	}
	for name, keys := range other.added {
		s.announce(name, keys)
	}
}

// Empty reports whether nothing is to be invalidated.
func (s *ChangeSet) Empty() bool { return s.rows.Empty() && len(s.added) == 0 }

// Report is a ChangeSet as it is published and stored. It is immutable.
type Report struct {
	Changes []depend.Change `json:"changes,omitempty"`
	Keys    []NewKeys       `json:"keys,omitempty"`
	// Slow is true if the intent will not end soon, so that no reader should wait for it.
	Slow bool `json:"-"`
}

// NewKeys is what the filters of one column must learn.
type NewKeys struct {
	Filter FilterName `json:"filter"`
	Keys   []string   `json:"keys,omitempty"`
	// Unknown is true if the column may have new keys that are not listed, so that its filters must be rebuilt.
	Unknown bool `json:"unknown,omitempty"`
}

// Report returns a copy of the changes.
func (s *ChangeSet) Report() Report {
	r := Report{Changes: s.rows.All()}
	for name, keys := range s.added {
		r.Keys = append(r.Keys, NewKeys{Filter: name, Keys: slices.Collect(maps.Keys(keys.keys)), Unknown: keys.all})
	}
	return r
}

func (s *ChangeSet) add(r Report) {
	for _, c := range r.Changes {
		s.rows.Add(c)
	}
	for _, added := range r.Keys {
		s.announce(added.Filter, added.set())
	}
}

func (k NewKeys) set() keySet {
	keys := keySet{all: k.Unknown}
	for _, key := range k.Keys {
		keys.add(key, maxAdded)
	}
	return keys
}

// widened returns a copy of a report that is as wide as the set: it names the whole table where the set does, and
// has unknown keys for a filter where the set does.
func (s *ChangeSet) widened(r Report) Report {
	r.Changes, r.Keys = slices.Clone(r.Changes), slices.Clone(r.Keys)
	for i, c := range r.Changes {
		if whole := (depend.Change{Table: c.Table, Whole: true}); s.rows.Has(whole) {
			r.Changes[i] = whole
		}
	}
	for i, added := range r.Keys {
		if s.added[added.Filter].all {
			r.Keys[i] = NewKeys{Filter: added.Filter, Unknown: true}
		}
	}
	return r
}

// covers reports whether the set has all that a report says.
func (s *ChangeSet) covers(r Report) bool {
	lacksChange := func(c depend.Change) bool { return !s.rows.Has(c) }
	lacksKeys := func(k NewKeys) bool {
		known := s.added[k.Filter]
		return k.Unknown && !known.all || slices.ContainsFunc(k.Keys, func(key string) bool { return !known.has(key) })
	}
	return !slices.ContainsFunc(r.Changes, lacksChange) && !slices.ContainsFunc(r.Keys, lacksKeys)
}
