package readset

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
)

// batch lets each key of a load that has several depend on its own rows alone.
//
// The program names the columns that hold the keys. "product_id IN (7, 8, 9)" on such
// a column counts as "product_id = 7" for key 7, and so does a column that is joined to
// it. Whatever else the load reads counts for all its keys.
//
// The SQL alone could not tell, since a list of other things may happen to equal the
// keys. For the same reason only the first condition on a column is split: a later one
// may list related rows, such as the managers of the employees that the first has found.
type batch struct {
	keys    map[string]bool // folded
	columns Columns
	seen    map[string]bool // by "table.column"
}

func newBatch(keys []string, columns Columns) batch {
	b := batch{keys: map[string]bool{}, columns: columns, seen: map[string]bool{}}
	for _, key := range keys {
		b.keys[colkey.Of(key)] = true
	}
	return b
}

// split marks the sources of a plan that are confined to the keys.
func (b batch) split(p *plan) {
	if len(b.keys) < 2 {
		return
	}
	holdsKeys := map[column]bool{}
	for _, s := range p.sources {
		for name := range s.domains {
			if full := s.Name + "." + name; b.columns.Has(s.Name, name) && !b.seen[full] {
				b.seen[full], holdsKeys[column{s, name}] = true, true
			}
		}
	}
	for _, s := range p.sources {
		for _, name := range s.domainColumns() {
			// Under a limit, one key's rows can push another's out.
			if (holdsKeys[column{s, name}] || holdsKeys[s.origins[name]]) && !p.limited {
				s.splitBy, s.key = name, nil // the result does not say which of its rows are whose
			}
		}
	}
}

// dependencies returns a function that gives those of a split source, for one key.
func (b batch) dependencies(s *source) func(key string) []depend.Dependency {
	others := slices.DeleteFunc(slices.Clone(s.domains[s.splitBy]), func(value string) bool { return b.keys[colkey.Of(value)] })
	return func(key string) []depend.Dependency {
		own := *s
		own.domains = maps.Clone(s.domains)
		own.domains[s.splitBy] = append([]string{key}, others...)
		return own.dependencies()
	}
}
