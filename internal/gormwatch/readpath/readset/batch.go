package readset

import (
	"cmp"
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
// Such a column may be matched against other things too, such as the managers of the
// employees that are the keys. So a condition is split only if it lists all the keys, and
// no other on its column does: then one of the two has the same values by chance.
type batch struct {
	keys    map[string]bool // folded
	columns Columns
	lists   map[string]int // by "table.column", how many conditions list all the keys
}

// split says by which of its columns a source is confined to the keys, and which named column that goes back to.
type split struct{ by, keyColumn string }

func newBatch(keys []string, columns Columns) batch {
	b := batch{keys: map[string]bool{}, columns: columns, lists: map[string]int{}}
	for _, key := range keys {
		b.keys[colkey.Of(key)] = true
	}
	return b
}

// mark finds the sources of a plan that are confined to the keys.
func (b batch) mark(p *plan) {
	if len(b.keys) < 2 {
		return
	}
	keyColumns := map[column]string{}
	for _, s := range p.sources {
		for name, values := range s.domains {
			if full := s.Name + "." + name; b.columns.Has(s.Name, name) && b.allAmong(values) {
				keyColumns[column{s, name}] = full
				b.lists[full]++
			}
		}
	}
	for _, s := range p.sources {
		for _, name := range s.domainColumns() {
			// Under a limit, one key's rows can push another's out.
			if keyColumn := cmp.Or(keyColumns[column{s, name}], keyColumns[s.origins[name]]); keyColumn != "" && !p.limited {
				s.split, s.key = split{name, keyColumn}, nil // the result does not say which of its rows are whose
			}
		}
	}
}

func (b batch) allAmong(values []string) bool {
	missing := maps.Clone(b.keys)
	for _, value := range values {
		delete(missing, colkey.Of(value))
	}
	return len(missing) == 0
}

// splits reports, once the load has ended, whether a source counts for each key apart.
func (b batch) splits(s *source) bool { return b.lists[s.split.keyColumn] == 1 }

// dependencies returns a function that gives those of a split source, for one key.
func (b batch) dependencies(s *source) func(key string) []depend.Dependency {
	others := slices.DeleteFunc(slices.Clone(s.domains[s.split.by]), func(value string) bool { return b.keys[colkey.Of(value)] })
	return func(key string) []depend.Dependency {
		own := *s
		own.domains = maps.Clone(s.domains)
		own.domains[s.split.by] = append([]string{key}, others...)
		return own.dependencies()
	}
}
