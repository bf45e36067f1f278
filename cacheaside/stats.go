package cacheaside

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/metrics"
)

// Stats describes one instance since it started.
type Stats struct {
	// Lookups are named "table.column", or as their Query is.
	Lookups   map[string]LookupStats `json:"lookups"`
	PeakLoads int64                  `json:"peak_loads"` // the most load slots in use at once
	Degraded  bool                   `json:"degraded"`   // reads go past the store now
}

// LookupStats describes one lookup. Each key that is read counts in one of the first six fields.
type LookupStats struct {
	Hits      int64 `json:"hits"`       // fresh values from the store
	StaleHits int64 `json:"stale_hits"` // values past their TTL
	NearHits  int64 `json:"near_hits"`
	NullHits  int64 `json:"null_hits"`
	Filtered  int64 `json:"filtered"` // rejected by the Bloom filter
	Misses    int64 `json:"misses"`

	Loads      int64 `json:"loads"` // calls of the loader, each for one batch of keys
	LoadErrors int64 `json:"load_errors"`
	Shed       int64 `json:"shed"`      // loads of a key given up with ErrOverloaded
	Corrupt    int64 `json:"corrupt"`   // entries that could not be read
	Oversized  int64 `json:"oversized"` // values over Options.MaxValueBytes

	FilterBuilt bool  `json:"filter_built"`
	FilterKeys  int64 `json:"filter_keys"`
	FilterBytes int64 `json:"filter_bytes"`
	FilterScans int64 `json:"filter_scans"` // table scans by this instance

	HotKeys []HotKey `json:"hot_keys"` // hottest first

	// WholeTables names the tables where any write invalidates a Query's entries,
	// each with the reason, such as SQL that cannot be analysed.
	WholeTables map[string]string `json:"whole_tables,omitempty"`
}

// HotKey is one of the most requested keys.
type HotKey struct {
	Key       string `json:"key"` // as fmt prints it, cut to 100 characters
	Partition string `json:"partition,omitempty"`
	Count     int64  `json:"count"` // requests, halved every 10 s
}

type counts struct {
	hits, staleHits, nearHits, nullHits, filtered, misses atomic.Int64
	corrupt                                               atomic.Int64
	load                                                  load.Counts
}

func (n *counts) countHit(e entry.Entry, now int64) {
	switch {
	case e.Null:
		n.nullHits.Add(1)
	case now >= e.RefreshAt:
		n.staleHits.Add(1)
	default:
		n.hits.Add(1)
	}
}

// Stats returns the current figures.
func (c *Cache) Stats() Stats {
	s := Stats{Lookups: map[string]LookupStats{}, PeakLoads: c.loads.Slots.Peak(), Degraded: c.degraded()}
	for name, rd := range c.readers.all() {
		s.Lookups[name] = rd.stats()
	}
	return s
}

func (c *Cache) degraded() bool { return !c.coordinator.Heartbeat.Trusted() }

// Stats returns the current figures.
func (l *Lookup[V, K]) Stats() LookupStats { return l.reader.stats() }

func (rd *reader[V, K]) stats() LookupStats {
	n := rd.counts
	s := LookupStats{
		Hits: n.hits.Load(), StaleHits: n.staleHits.Load(), NearHits: n.nearHits.Load(), NullHits: n.nullHits.Load(),
		Filtered: n.filtered.Load(), Misses: n.misses.Load(), Loads: n.load.Loads.Load(), LoadErrors: n.load.Errors.Load(),
		Shed: n.load.Shed.Load(), Corrupt: n.corrupt.Load(), Oversized: n.load.Oversized.Load(), HotKeys: []HotKey{},
	}
	if rd.source.reads != nil {
		s.WholeTables = rd.source.reads.WholeTables()
	}
	if rd.filter != nil {
		f := rd.filter.Stats()
		s.FilterBuilt, s.FilterKeys, s.FilterBytes, s.FilterScans = f.Built, f.Keys, f.Bytes, f.Scans
	}
	if rd.hot != nil {
		for _, hot := range rd.hot.Top(time.Now()) {
			s.HotKeys = append(s.HotKeys, HotKey{Key: fmt.Sprintf("%.100s", fmt.Sprint(hot.Key.key)), Partition: hot.Key.tenant, Count: int64(hot.Count)})
		}
	}
	return s
}

func (c *Cache) metrics() []metrics.Metric {
	byLookup := func(label string, read func(LookupStats) map[string]int64) func(metrics.Report) {
		return func(report metrics.Report) {
			for name, s := range c.Stats().Lookups {
				for value, count := range read(s) {
					report(count, "lookup", name, label, value)
				}
			}
		}
	}
	return []metrics.Metric{
		metrics.Health("cacheaside", c.degraded),
		{Name: "cache.reads", Help: "Keys read, by the layer that answered.", Read: byLookup("result", func(s LookupStats) map[string]int64 {
			return map[string]int64{"hit": s.Hits, "stale": s.StaleHits, "near": s.NearHits, "null": s.NullHits, "filtered": s.Filtered, "miss": s.Misses}
		})},
		{Name: "cache.loads", Help: "Loads, by outcome.", Read: byLookup("result", func(s LookupStats) map[string]int64 {
			return map[string]int64{"ran": s.Loads, "failed": s.LoadErrors, "shed": s.Shed}
		})},
		{Name: "cache.rejected_entries", Help: "Entries that could not be read or stored.", Read: byLookup("reason", func(s LookupStats) map[string]int64 {
			return map[string]int64{"corrupt": s.Corrupt, "oversized": s.Oversized}
		})},
	}
}
