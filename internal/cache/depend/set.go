package depend

import (
	"slices"

	"github.com/ginshield/ginshield/internal/cache/codec"
)

// Position is a place in the change feed. Later ones are greater.
type Position uint64

// Dependency is one way in which a query's answer can change.
//
// A domain is a list of sets of rows, such as the rows with "product_id = 7" and the rows whose product_id a
// writer did not know. Every row that matters is in all the domains, so the answer stays valid while any one
// domain has had no change to the aspects.
type Dependency struct {
	Table   string
	Aspects []Aspect
	Domains [][]Rows
}

// On returns the dependency on the given aspects of any of the given sets of a table's rows.
func On(table string, aspects []Aspect, rows ...Rows) Dependency {
	return Dependency{table, aspects, [][]Rows{rows}}
}

// OnWhole returns the dependency on every write to a table.
func OnWhole(table string) Dependency { return On(table, ReadingAll(), InTable(table)) }

// touched reports whether each of the domains has a subject that passes the test.
func (d *Dependency) touched(test func(subject) bool) bool {
	passes := func(rows Rows) bool {
		return slices.ContainsFunc(d.Aspects, func(aspect Aspect) bool { return test(subjectOf(rows, aspect)) })
	}
	return !slices.ContainsFunc(d.Domains, func(domain []Rows) bool { return !slices.ContainsFunc(domain, passes) })
}

// Set is all that one entry depends on. It is immutable.
type Set struct {
	Start
	// Needs is what writers had to do during the load.
	Needs        []MetNeed
	Dependencies []Dependency
}

// Tables returns the names of the tables that the load read.
func (s *Set) Tables() (tables []string) {
	for _, need := range s.Needs {
		if !slices.Contains(tables, need.Table) {
			tables = append(tables, need.Table)
		}
	}
	return tables
}

// Spans reports whether a write to any row of a table may invalidate the entry, because some dependency is not
// confined to a part of that table.
func (s *Set) Spans(table string) bool {
	confines := func(domain []Rows) bool { return !slices.Contains(domain, InTable(table)) }
	return slices.ContainsFunc(s.Dependencies, func(d Dependency) bool {
		return d.Table == table && !slices.ContainsFunc(d.Domains, confines)
	})
}

// Bytes estimates the memory that the set's lists take.
func (s *Set) Bytes() int {
	const perItem = 64
	bytes := len(s.Incarnation) + perItem*len(s.Needs)
	for _, d := range s.Dependencies {
		bytes += 2*perItem + 8*len(d.Aspects)
		for _, domain := range d.Domains {
			bytes += 8 * cap(domain)
		}
	}
	return bytes
}

var dependencies = codec.Must[Dependency]()

// Builder collects dependencies, each once. The zero Builder is empty.
type Builder struct {
	All []Dependency
	// Bytes is the size of All in a stored entry.
	Bytes int

	seen map[string]bool
}

// Add adds the dependencies that the builder does not have yet.
func (b *Builder) Add(more ...Dependency) {
	if b.seen == nil {
		b.seen = map[string]bool{}
	}
	for i := range more {
		encoded, _ := dependencies.Append(make([]byte, 0, 128), &more[i]) // only a cyclic value fails
		if !b.seen[string(encoded)] {
			b.seen[string(encoded)] = true
			b.All = append(b.All, more[i])
			b.Bytes += len(encoded)
		}
	}
}
