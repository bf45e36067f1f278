package cacheaside

import (
	"cmp"
	"slices"
	"time"
)

// minWrites is how often a table must have been written before it can count as write-heavy.
const minWrites = 10

// QueryStats describes one shape of query on this instance, or one lookup.
type QueryStats struct {
	// SQL has no values and no comments, and "(...)" for a list of any length. For a lookup it is its first SELECT.
	SQL string `json:"sql"`
	// Lookup is its name in Stats.Lookups, or "(scope)" for any scope.
	Lookup string `json:"lookup"`
	// Callers are the places, as "file:line", where memory has most often failed to answer it.
	Callers []string `json:"callers"`
	// Tables are those whose writes invalidate it. They are not known of a query that no scope has tried to cache.
	Tables []string `json:"tables"`

	// Hits counts those of every kind. The next four are as in LookupStats.
	Hits          int64            `json:"hits"`
	Misses        int64            `json:"misses"`
	MissReasons   MissReasons      `json:"miss_reasons"`
	InvalidatedBy map[string]int64 `json:"invalidated_by,omitempty"`
	Uncached      map[string]int64 `json:"uncached,omitempty"`
	// Detail says what in the SQL keeps it from being cached, or lets writes to other rows invalidate it.
	Detail string `json:"detail,omitempty"`
	// MemoryOnly is true if it has to do with a secret, so that each instance loads it for itself.
	MemoryOnly bool `json:"memory_only"`
	// Differed counts the hits that were found to be wrong.
	Differed int64 `json:"differed"`

	// DatabaseTime is that of its loads and its uncached reads. SavedTime is what the
	// other reads would have taken, by the mean of its loads.
	DatabaseTime time.Duration `json:"database_time_ns"`
	SavedTime    time.Duration `json:"saved_time_ns"`
}

func (c *Cache) queryStats() []QueryStats {
	all := []QueryStats{}
	for _, p := range c.lookups.Profiles() {
		all = append(all, QueryStats{
			SQL: p.SQL, Lookup: p.Lookup, Callers: append([]string{}, p.Callers...), Tables: append([]string{}, p.Tables...),
			Hits: p.Hits, Misses: p.All.Load(), MissReasons: reasonsOf(p.Misses),
			InvalidatedBy: p.InvalidatedBy.Counts(), Uncached: p.Uncached.Counts(), Detail: p.Detail,
			MemoryOnly: p.Secret, Differed: p.Differed, DatabaseTime: p.Spent, SavedTime: p.Saved,
		})
	}
	slices.SortFunc(all, func(a, b QueryStats) int {
		return cmp.Or(cmp.Compare(b.DatabaseTime, a.DatabaseTime), cmp.Compare(a.SQL, b.SQL))
	})
	return all
}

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
