package cacheaside

import (
	"cmp"
	"slices"
	"time"
)

// minWrites is how often a table must have been written before it can count as write-heavy.
const minWrites = 10

// QueryStats describes one lookup, or one shape of query that scopes have seen, on this instance. A shape is
// a query's SQL, whatever its values are.
type QueryStats struct {
	// SQL is the shape, without values and comments, and with "(...)" for a list of any length. For a lookup
	// it is the first SELECT of its load.
	SQL string `json:"sql"`
	// Lookup is the lookup's name in Stats.Lookups, or "(scope)" for any scope.
	Lookup string `json:"lookup"`
	// Callers lists up to eight places, as "file:line", that ran the query. The first is the one whose reads
	// most often were not answered from memory.
	Callers []string `json:"callers"`
	// Tables lists the tables whose writes invalidate the query. It is empty for a query that no scope has
	// tried to cache.
	Tables []string `json:"tables"`

	// Hits counts the hits of every kind, including stale, near, null and filtered ones.
	Hits int64 `json:"hits"`
	// Misses, MissReasons, InvalidatedBy and Uncached are as in LookupStats.
	Misses        int64            `json:"misses"`
	MissReasons   MissReasons      `json:"miss_reasons"`
	InvalidatedBy map[string]int64 `json:"invalidated_by,omitempty"`
	Uncached      map[string]int64 `json:"uncached,omitempty"`
	// Detail says what in the SQL keeps the query from being cached, or lets writes to other rows invalidate
	// it.
	Detail string `json:"detail,omitempty"`
	// MemoryOnly is true if the query involves a secret, so that its results stay out of the store and each
	// instance loads them for itself. See Policy.SecretColumns.
	MemoryOnly bool `json:"memory_only"`
	// Differed counts the hits that a check found to be wrong. See Policy.CheckRate.
	Differed int64 `json:"differed"`

	// DatabaseTime is the total time of the query's loads and uncached reads.
	DatabaseTime time.Duration `json:"database_time_ns"`
	// SavedTime estimates the time that its other reads would have taken, from the mean time of its loads.
	SavedTime time.Duration `json:"saved_time_ns"`
}

// queryStats returns Stats.Queries, with the most costly query first.
func (c *Cache) queryStats() []QueryStats {
	all := []QueryStats{}
	for _, p := range c.lookups.Profiles() {
		all = append(all, QueryStats{
			SQL:           p.SQL,
			Lookup:        p.Lookup,
			Callers:       append([]string{}, p.Callers...),
			Tables:        append([]string{}, p.Tables...),
			Hits:          p.Hits,
			Misses:        p.All.Load(),
			MissReasons:   reasonsOf(p.Misses),
			InvalidatedBy: p.InvalidatedBy.Counts(),
			Uncached:      p.Uncached.Counts(),
			Detail:        p.Detail,
			MemoryOnly:    p.Secret,
			Differed:      p.Differed,
			DatabaseTime:  p.Spent,
			SavedTime:     p.Saved,
		})
	}
	slices.SortFunc(all, func(a, b QueryStats) int {
		return cmp.Or(cmp.Compare(b.DatabaseTime, a.DatabaseTime), cmp.Compare(a.SQL, b.SQL))
	})
	return all
}

// writeHeavyTables returns, sorted, the tables that have had more writes than their queries have had hits.
func writeHeavyTables(queries []QueryStats, writes map[string]int64) (tables []string) {
	hits := map[string]int64{}
	for _, q := range queries {
		for _, table := range q.Tables {
			hits[table] += q.Hits
		}
	}
	for table, count := range writes {
		if count >= minWrites && count > hits[table] {
			tables = append(tables, table)
		}
	}
	slices.Sort(tables)
	return tables
}
