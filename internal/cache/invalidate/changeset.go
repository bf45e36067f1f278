package invalidate

import (
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
)

const (
	// MaxKeys is the most values of one column that are invalidated one by one.
	// Past it the whole column is.
	MaxKeys = 20_000
	// maxAdded is the most new values of one column that filters are told of.
	// Past it they are rebuilt.
	maxAdded = 200_000
)

// ChangeSet is what a transaction did to cached data: the version keys to
// delete, the keys that filters must learn, and the rows that queries may depend
// on. What is not known, or is too much to list, is recorded more widely, so its
// size is bounded.
//
// Values are a column's exact text, from colkey.Exact. The zero ChangeSet is
// empty. It is not safe for concurrent use.
type ChangeSet struct {
	near   bool // some instance may hold a copy in process
	scopes map[string]*scopeChange
	rows   depend.Changes
	footprint
}

// Write is one statement's effect on one table.
type Write struct {
	Table    *cluster.Table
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

// keeps reports whether the rows have the same values in a column afterwards.
func (w Write) keeps(c cluster.Column) bool {
	return w.Effect != Deletes && !slices.Contains(w.Assigned, c.Lower())
}

// scopeChange is the change to one column, or to a table as queries see it.
type scopeChange struct {
	Changed keySet `json:"changed,omitzero"`
	Added   keySet `json:"added,omitzero"`
}

func (s *ChangeSet) scope(name string) *scopeChange {
	if s.scopes == nil {
		s.scopes = map[string]*scopeChange{}
	}
	if s.scopes[name] == nil {
		s.scopes[name] = &scopeChange{}
	}
	return s.scopes[name]
}

func (s *ChangeSet) column(t *cluster.Table, c cluster.Column) *scopeChange {
	s.near = s.near || t.Near
	return s.scope(cluster.Scope(t.Name, c.Name))
}

// publish records, for queries, that a write changed rows in these sets.
func (s *ChangeSet) publish(w Write, rows ...depend.Rows) {
	if !w.Table.Watched {
		return
	}
	aspects := depend.AddingOrRemoving()
	if w.Effect == Updates {
		aspects = depend.Assigning(w.Assigned...)
	}
	s.rows.Add(TableVersion(w.Table.Name), depend.Change{Aspects: aspects, Rows: rows})
}

// Touch records that a write changed some rows. The four methods below say which.
func (s *ChangeSet) Touch(w Write) {
	if w.Table.Queried {
		s.column(w.Table, cluster.Column{}).Changed = everyKey
	}
	s.publish(w, depend.InTable(w.Table.Name))
}

// Changed records that rows which have or had these values changed.
func (s *ChangeSet) Changed(w Write, c cluster.Column, values ...string) {
	if c.Keyed && len(values) > 0 {
		change := s.column(w.Table, c)
		for _, value := range values {
			change.Changed.add(colkey.Of(value), MaxKeys)
		}
	}
	if c.Scoping {
		rows := depend.Among(w.Table.Name, c.Name, values)
		for i := 0; c.Primary && c.Integer && i < len(values); i++ {
			rows = append(rows, depend.Around(w.Table.Name, c.Name, values[i])...)
		}
		s.publish(w, rows...)
	}
}

// Added records values that the column may not have held before.
func (s *ChangeSet) Added(w Write, c cluster.Column, values ...string) {
	s.Changed(w, c, values...)
	if c.Filtered && len(values) > 0 {
		change := s.column(w.Table, c)
		for _, value := range values {
			for _, key := range colkey.AppendFilterKeys(nil, value, c.Integer) {
				change.Added.add(key, maxAdded)
			}
		}
	}
}

// ChangedUnknown records that the values which the rows had in the column are not known.
func (s *ChangeSet) ChangedUnknown(w Write, c cluster.Column) {
	if c.Keyed {
		s.column(w.Table, c).Changed = everyKey
	}
	if c.Scoping {
		s.publish(w, depend.OldUnknown(w.Table.Name, c.Name))
	}
	if c.Scoping && w.keeps(c) {
		s.publish(w, depend.NewUnknown(w.Table.Name, c.Name))
	}
}

// AddedUnknown records that the column may hold new values that are not known.
func (s *ChangeSet) AddedUnknown(w Write, c cluster.Column) {
	if c.Keyed {
		s.column(w.Table, c).Changed = everyKey
	}
	if c.Filtered {
		s.column(w.Table, c).Added = everyKey
	}
	if c.Scoping {
		s.publish(w, depend.NewUnknown(w.Table.Name, c.Name))
	}
}

// Queries records that every query of the table is to go.
func (s *ChangeSet) Queries(t *cluster.Table) {
	if t.Watched {
		s.rows.AddWhole(TableVersion(t.Name))
	}
	s.Touch(Write{Table: t})
}

// Deleted records that any of the table's rows may be gone.
func (s *ChangeSet) Deleted(t *cluster.Table) {
	s.Queries(t)
	for _, c := range t.Columns {
		s.ChangedUnknown(Write{Table: t, Effect: Deletes}, c)
	}
}

// Anything records that the table may have changed in any way.
func (s *ChangeSet) Anything(t *cluster.Table) {
	s.Queries(t)
	for _, c := range t.Columns {
		s.AddedUnknown(Write{Table: t}, c)
	}
}

// Entries records that the entries under these keys of a scope are to go, from
// near caches too, and so are those of queries that called for them.
func (s *ChangeSet) Entries(scope string, values ...string) {
	s.near = true
	rows := make([]depend.Rows, len(values))
	for i, value := range values {
		s.scope(scope).Changed.add(colkey.Of(value), MaxKeys)
		rows[i] = depend.Version(KeyVersion(scope, colkey.Of(value)))
	}
	s.rows.Add(ScopeVersion(scope), depend.Change{Aspects: depend.AddingOrRemoving(), Rows: rows})
}

// AllEntries is Entries for every key.
func (s *ChangeSet) AllEntries(scope string) {
	s.near, s.scope(scope).Changed = true, everyKey
	s.rows.AddWhole(ScopeVersion(scope))
}

// Merge adds other's changes to s, but not its footprint.
func (s *ChangeSet) Merge(other *ChangeSet) {
	s.near = s.near || other.near
	for name, from := range other.scopes {
		to := s.scope(name)
		to.Changed.merge(from.Changed, MaxKeys)
		to.Added.merge(from.Added, maxAdded)
	}
	s.rows.Merge(&other.rows)
}

// Empty reports whether nothing is to be invalidated.
func (s *ChangeSet) Empty() bool { return len(s.scopes) == 0 && s.rows.Empty() }

// tables names those that the set invalidates something of, as they are named in a scope.
func (s *ChangeSet) tables() map[string]bool {
	tables := map[string]bool{}
	for _, version := range slices.AppendSeq(s.Versions(0), s.rows.Versions()) {
		if table, _, _ := strings.Cut(strings.TrimPrefix(version, ScopeVersion("")), ":"); !strings.HasPrefix(table, LookupScope("")) {
			tables[table] = true
		}
	}
	return tables
}

// Versions names the version keys to delete. A scope with more keys than most is named whole.
func (s *ChangeSet) Versions(most int) (names []string) {
	for scope, change := range s.scopes {
		if change.Changed.all || len(change.Changed.keys) > most {
			names = append(names, ScopeVersion(scope))
			continue
		}
		for key := range change.Changed.keys {
			names = append(names, KeyVersion(scope, key))
		}
	}
	return names
}

// Events returns what filters and near caches must hear of the change.
func (s *ChangeSet) Events() (events []Event) {
	for scope, change := range s.scopes {
		if change.Added.all {
			events = append(events, Event{Kind: KeysLost, Scope: scope})
		} else if len(change.Added.keys) > 0 {
			events = append(events, Event{Kind: Added, Scope: scope, Keys: slices.Collect(maps.Keys(change.Added.keys))})
		}
	}
	if s.near {
		events = append(events, changedEvent(s.Versions(MaxKeys)...))
	}
	return events
}

// rowEvents returns what queries must hear of it, as events of one kind from a write intent.
func (s *ChangeSet) rowEvents(kind EventKind, intent string) (events []Event) {
	for _, change := range s.rows.All() {
		aspects, rows := change.Words()
		events = append(events, Event{Kind: kind, Scope: intent + ":" + aspects, Keys: rows})
	}
	return events
}
