package readset

import (
	"maps"
	"slices"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// maxRemembered bounds each thing that a Query remembers, since a program may have a table for each tenant.
const maxRemembered = 256

// notRead is the reason in WholeTables for a declared table that no SELECT has been seen to read.
const notRead = "it is declared, and the loader has not been seen to read it"

// Columns is a list of names in lower case. Each is "table.column", or "column" for that column in any table.
type Columns []string

// Has reports whether the list has a table's column.
func (cs Columns) Has(table, column string) bool {
	return slices.Contains(cs, column) || slices.Contains(cs, table+"."+column)
}

// Query holds what is known of one lookup's loader across its loads. It is safe for concurrent use.
type Query struct {
	// Declared holds the value's own table, and the tables in Policy.DependsOn.
	Declared []string
	// HasDependsOn is true if the program has said what its views and functions read.
	HasDependsOn bool
	// Ignored holds the columns whose updates do not invalidate an entry.
	Ignored Columns
	// KeyColumns holds the columns that have the keys of a batch; see batch.go.
	KeyColumns Columns
	// OrdinaryTablesOnly keeps a load from being cached if it reads a view, a function or the like.
	OrdinaryTablesOnly bool

	mu       sync.Mutex           // guards the fields below
	analysed map[string]bool      // the tables whose reads some load has recorded precisely
	needs    map[depend.Need]bool // the needs that loads have had
	whole    map[string]string    // see WholeTables
}

// put sets a key in a map that may be nil. It adds no new key once the map has maxRemembered.
func put[K comparable, V any](m *map[K]V, key K, value V) {
	if *m == nil {
		*m = map[K]V{}
	}
	if _, has := (*m)[key]; has || len(*m) < maxRemembered {
		(*m)[key] = value
	}
}

// WholeTables returns the tables on which some load has depended in full, each with the latest reason.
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

// NeverAnalysed returns the declared tables that no load has recorded precisely. If the loader reads them at all,
// it does so where the plugin cannot see the rows.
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

// usualNeeds returns the needs of earlier loads, which the next load requires before it begins.
func (q *Query) usualNeeds() []depend.Need {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(maps.Keys(q.needs))
}

// Tables returns the declared tables, and those that loads on this instance have read, sorted.
func (q *Query) Tables() []string {
	tables := slices.Clone(q.Declared)
	for _, need := range q.usualNeeds() {
		tables = append(tables, need.Table)
	}
	return slices.Compact(slices.Sorted(slices.Values(tables)))
}
