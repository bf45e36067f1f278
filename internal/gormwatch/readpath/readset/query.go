package readset

import (
	"maps"
	"slices"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// maxRemembered bounds each thing that a Query remembers, since a program may have a table for each tenant.
const maxRemembered = 256

const notRead = "it is declared, and the loader has not been seen to read it"

// Columns is names in lower case, each "table.column", or "column" for that of any table.
type Columns []string

// Has reports whether a table's column is among them.
func (cs Columns) Has(table, column string) bool {
	return slices.Contains(cs, column) || slices.Contains(cs, table+"."+column)
}

// Query is what is known of one lookup's loader from load to load. It is safe for concurrent use.
type Query struct {
	// Declared is the value's own table and those in Policy.DependsOn.
	Declared []string
	// HasDependsOn is true if the program has said what its views and functions read.
	HasDependsOn bool
	// Ignored is the columns whose updates do not count.
	Ignored Columns
	// KeyColumns is those that hold the keys of a batch; see batch.go.
	KeyColumns Columns
	// OrdinaryTablesOnly keeps a load from being cached if it reads a view, a function or the like.
	OrdinaryTablesOnly bool

	mu       sync.Mutex // guards the fields below
	analysed map[string]bool
	needs    map[depend.Need]bool
	whole    map[string]string
}

func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	if _, has := (*m)[key]; has || len(*m) < maxRemembered {
		(*m)[key] = value
	}
}

// WholeTables returns those on which some load has depended as a whole, each with the latest reason.
func (q *Query) WholeTables() map[string]string {
	q.mu.Lock()
	defer q.mu.Unlock()
	return maps.Clone(q.whole)
}

// Refusal returns the latest reason why a load was not cached, or "".
func (q *Query) Refusal() string {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.whole[NoTable]
}

func (q *Query) noteWhole(table, reason string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	put(&q.whole, table, reason)
}

func (q *Query) noteAnalysed(table string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	put(&q.analysed, table, true)
	if q.whole[table] == notRead {
		delete(q.whole, table)
	}
}

// NeverAnalysed returns the declared tables that the loader reads out of sight, if at all.
func (q *Query) NeverAnalysed() []string {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(q.Declared), func(table string) bool { return q.analysed[table] })
}

func (q *Query) noteNeeds(needs ...depend.Need) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, need := range needs {
		put(&q.needs, need, true)
	}
}

func (q *Query) usualNeeds() []depend.Need {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(maps.Keys(q.needs))
}

// Tables returns the declared ones, and those that loads on this instance have read.
func (q *Query) Tables() []string {
	tables := slices.Clone(q.Declared)
	for _, need := range q.usualNeeds() {
		tables = append(tables, need.Table)
	}
	return slices.Compact(slices.Sorted(slices.Values(tables)))
}
