// Package change describes what a transaction did to cached data: the version
// tokens to replace, and the keys that filters must learn.
package change

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/catalog"
)

const (
	// MaxKeys is the most values of one column that are invalidated one by one.
	MaxKeys = 1000
	// maxFresh is the most new values of one column that filters are told of.
	maxFresh = 200_000
)

// ScopeToken names the token that covers a whole scope.
func ScopeToken(scope string) string { return "g:" + scope }

// KeyToken names the token that covers one key of a scope.
func KeyToken(scope, key string) string { return "k:" + scope + ":" + key }

// Set is not safe for concurrent use. The zero Set is empty.
type Set struct {
	// Near is true if some instance may hold a copy in process.
	Near   bool
	scopes map[string]*Scope
}

// Scope is the change to one column, or to a table as queries see it.
type Scope struct {
	keys  map[string]bool
	whole bool
	fresh map[string]bool
	lost  bool
}

// Scope returns the change to a scope, starting it if need be.
func (s *Set) Scope(name string) *Scope {
	if s.scopes == nil {
		s.scopes = map[string]*Scope{}
	}
	if s.scopes[name] == nil {
		s.scopes[name] = &Scope{keys: map[string]bool{}, fresh: map[string]bool{}}
	}
	return s.scopes[name]
}

// Invalidate records that the rows under these keys changed.
func (sc *Scope) Invalidate(keys ...string) {
	for _, key := range keys {
		if sc.whole {
			return
		}
		if sc.keys[key] = true; len(sc.keys) > MaxKeys {
			sc.whole, sc.keys = true, nil
		}
	}
}

// Announce records that these keys may be new.
func (sc *Scope) Announce(keys ...string) {
	for _, key := range keys {
		if sc.lost {
			return
		}
		if sc.fresh[key] = true; len(sc.fresh) > maxFresh {
			sc.lost, sc.fresh = true, nil
		}
	}
}

// Touch records that something in the table changed.
func (s *Set) Touch(t *catalog.Table) {
	s.Near = s.Near || t.Near
	if t.Queried {
		s.Scope(catalog.Scope(t.Name, "")).whole = true
	}
}

// Changed records that rows which have or had these values changed.
func (s *Set) Changed(t *catalog.Table, c catalog.Column, keys ...string) {
	if c.Keyed {
		s.Scope(catalog.Scope(t.Name, c.Name)).Invalidate(keys...)
	}
}

// Added records values that the column may not have held before.
func (s *Set) Added(t *catalog.Table, c catalog.Column, keys ...string) {
	s.Changed(t, c, keys...)
	if c.Filtered {
		s.Scope(catalog.Scope(t.Name, c.Name)).Announce(keys...)
	}
}

// ChangedUnknown records that rows changed whose values in the column are not known.
func (s *Set) ChangedUnknown(t *catalog.Table, c catalog.Column) {
	if c.Keyed {
		s.Scope(catalog.Scope(t.Name, c.Name)).whole = true
	}
}

// AddedUnknown records that the column may hold new values that are not known.
func (s *Set) AddedUnknown(t *catalog.Table, c catalog.Column) {
	s.ChangedUnknown(t, c)
	if c.Filtered {
		s.Scope(catalog.Scope(t.Name, c.Name)).lost = true
	}
}

// Deleted records that any of the table's rows may be gone.
func (s *Set) Deleted(t *catalog.Table) {
	s.Touch(t)
	for _, c := range t.Columns {
		s.ChangedUnknown(t, c)
	}
}

// Anything records that the table may have changed in any way.
func (s *Set) Anything(t *catalog.Table) {
	s.Touch(t)
	for _, c := range t.Columns {
		s.AddedUnknown(t, c)
	}
}

// Merge adds other to s.
func (s *Set) Merge(other *Set) {
	s.Near = s.Near || other.Near
	for name, from := range other.scopes {
		to := s.Scope(name)
		to.whole, to.lost = to.whole || from.whole, to.lost || from.lost
		to.Invalidate(slices.Collect(maps.Keys(from.keys))...)
		to.Announce(slices.Collect(maps.Keys(from.fresh))...)
	}
}

// Empty reports whether nothing was recorded.
func (s *Set) Empty() bool { return len(s.scopes) == 0 }

// Tokens lists the tokens to replace.
func (s *Set) Tokens() (tokens []string) {
	for name, sc := range s.scopes {
		if sc.whole {
			tokens = append(tokens, ScopeToken(name))
			continue
		}
		for key := range sc.keys {
			tokens = append(tokens, KeyToken(name, key))
		}
	}
	return tokens
}

// Filters returns the new keys by scope, and the scopes whose new keys are not known.
func (s *Set) Filters() (fresh map[string][]string, lost []string) {
	fresh = map[string][]string{}
	for name, sc := range s.scopes {
		if sc.lost {
			lost = append(lost, name)
		} else if len(sc.fresh) > 0 {
			fresh[name] = slices.Collect(maps.Keys(sc.fresh))
		}
	}
	return fresh, lost
}
