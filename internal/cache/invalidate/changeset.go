package invalidate

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
)

const (
	// MaxKeys is the most values of one column that are invalidated one by one.
	// Past it the whole column is.
	MaxKeys = 1000
	// maxAdded is the most new values of one column that filters are told of.
	// Past it they are rebuilt.
	maxAdded = 200_000
)

// ChangeSet is what a transaction did to cached data: the version keys to
// delete, and the keys that filters must learn. What is not known, or is too
// much to list, is recorded more widely, so its size is bounded.
//
// Values are a column's exact text, from colkey.Exact. The zero ChangeSet is
// empty. It is not safe for concurrent use.
type ChangeSet struct {
	near   bool // some instance may hold a copy in process
	scopes map[string]*scopeChange
}

// scopeChange is the change to one column, or to a table as queries see it.
type scopeChange struct {
	changed keySet
	added   keySet
}

// keySet is a bounded set that stands for every key once it has overflowed.
type keySet struct {
	keys map[string]bool
	all  bool
}

func (s *keySet) add(key string, most int) {
	if s.all {
		return
	}
	if s.keys == nil {
		s.keys = map[string]bool{}
	}
	if s.keys[key] = true; len(s.keys) > most {
		*s = everyKey
	}
}

func (s *keySet) merge(other keySet, most int) {
	if other.all {
		*s = everyKey
	}
	for key := range other.keys {
		s.add(key, most)
	}
}

var everyKey = keySet{all: true}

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

// Touch records that something in the table changed, which invalidates its queries.
func (s *ChangeSet) Touch(t *cluster.Table) {
	if t.Queried {
		s.column(t, cluster.Column{}).changed = everyKey
	}
}

// Changed records that rows which have or had these values changed.
func (s *ChangeSet) Changed(t *cluster.Table, c cluster.Column, values ...string) {
	if c.Keyed && len(values) > 0 {
		change := s.column(t, c)
		for _, value := range values {
			change.changed.add(colkey.Of(value), MaxKeys)
		}
	}
}

// Added records values that the column may not have held before.
func (s *ChangeSet) Added(t *cluster.Table, c cluster.Column, values ...string) {
	s.Changed(t, c, values...)
	if c.Filtered && len(values) > 0 {
		change := s.column(t, c)
		for _, value := range values {
			for _, key := range colkey.AppendFilterKeys(nil, value, c.Integer) {
				change.added.add(key, maxAdded)
			}
		}
	}
}

// ChangedUnknown records that rows changed whose values in the column are not known.
func (s *ChangeSet) ChangedUnknown(t *cluster.Table, c cluster.Column) {
	if c.Keyed {
		s.column(t, c).changed = everyKey
	}
}

// AddedUnknown records that the column may hold new values that are not known.
func (s *ChangeSet) AddedUnknown(t *cluster.Table, c cluster.Column) {
	s.ChangedUnknown(t, c)
	if c.Filtered {
		s.column(t, c).added = everyKey
	}
}

// Deleted records that any of the table's rows may be gone.
func (s *ChangeSet) Deleted(t *cluster.Table) {
	s.Touch(t)
	for _, c := range t.Columns {
		s.ChangedUnknown(t, c)
	}
}

// Anything records that the table may have changed in any way.
func (s *ChangeSet) Anything(t *cluster.Table) {
	s.Touch(t)
	for _, c := range t.Columns {
		s.AddedUnknown(t, c)
	}
}

// Entries records that the entries under these keys of a scope are to go,
// from near caches too. At most MaxKeys may be given for the scope of a query,
// which has no version key for all of them.
func (s *ChangeSet) Entries(scope string, values ...string) {
	s.near = true
	for _, value := range values {
		s.scope(scope).changed.add(colkey.Of(value), MaxKeys)
	}
}

// Merge adds other to s.
func (s *ChangeSet) Merge(other *ChangeSet) {
	s.near = s.near || other.near
	for name, from := range other.scopes {
		to := s.scope(name)
		to.changed.merge(from.changed, MaxKeys)
		to.added.merge(from.added, maxAdded)
	}
}

// Empty reports whether nothing was recorded.
func (s *ChangeSet) Empty() bool { return len(s.scopes) == 0 }

// Versions names the version keys to delete.
func (s *ChangeSet) Versions() (names []string) {
	for scope, change := range s.scopes {
		if change.changed.all {
			names = append(names, ScopeVersion(scope))
		}
		for key := range change.changed.keys {
			names = append(names, KeyVersion(scope, key))
		}
	}
	return names
}

// Events returns what filters and near caches must hear of the change.
func (s *ChangeSet) Events() (events []Event) {
	for scope, change := range s.scopes {
		if change.added.all {
			events = append(events, Event{Kind: KeysLost, Scope: scope})
		} else if len(change.added.keys) > 0 {
			events = append(events, Event{Kind: Added, Scope: scope, Keys: slices.Collect(maps.Keys(change.added.keys))})
		}
	}
	if s.near {
		events = append(events, Event{Kind: Changed, Keys: s.Versions()})
	}
	return events
}
