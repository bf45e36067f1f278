package readset

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
)

// batch lets each key of a load with several keys depend on its own rows alone.
//
// The program names the columns that hold the keys. "product_id IN (7, 8, 9)" on such a column counts as
// "product_id = 7" for key 7, and so does a column that is joined to it. Whatever else the load reads counts for
// all its keys.
//
// Such a column may be matched against other values too, such as the managers of the employees that are the keys.
// So a condition is split only if it lists all the keys, and no other condition on its column does. If two do, one
// of them has the same values by chance.
type batch struct {
	keys    map[string]bool // folded
	columns Columns
	lists   map[string]int // by "table.column", how many conditions list all the keys
}

// split describes how a source is confined to the keys of a batch. By is the source's own column, and keyColumn is
// the "table.column" that the program has named, which is that column or one that it is joined to.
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
			keyColumn := cmp.Or(keyColumns[column{s, name}], keyColumns[s.origins[name]])
			// Under a limit, one key's rows can push another's out.
			if keyColumn != "" && !p.limited {
				s.split = split{by: name, keyColumn: keyColumn}
				s.key = nil // the result does not say which of its rows belong to which key
			}
		}
	}
}

// allAmong reports whether values has every key of the batch.
func (b batch) allAmong(values []string) bool {
	missing := maps.Clone(b.keys)
	for _, value := range values {
		delete(missing, colkey.Of(value))
	}
	return len(missing) == 0
}

// splits reports whether each key may depend on its own part of the source. The answer is final only once the load
// has ended.
func (b batch) splits(s *source) bool { return b.lists[s.split.keyColumn] == 1 }

// dependencies returns a function that gives a split source's dependencies for one key. Values in the condition
// that are not keys of the batch count for every key.
func (b batch) dependencies(s *source) func(key string) []depend.Dependency {
	isKey := func(value string) bool { return b.keys[colkey.Of(value)] }
	others := slices.DeleteFunc(slices.Clone(s.domains[s.split.by]), isKey)
	return func(key string) []depend.Dependency {
		own := *s
		own.domains = maps.Clone(s.domains)
		own.domains[s.split.by] = append([]string{key}, others...)
		return own.dependencies()
	}
}
