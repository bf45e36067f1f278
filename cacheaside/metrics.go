package cacheaside

import "github.com/ginshield/ginshield/internal/metrics"

// byLabel is a metric's values, by those of one label.
type byLabel = map[string]int64

func (c *Cache) metrics() []metrics.Metric {
	perLookup := func(name, unit, help, label string, read func(LookupStats) byLabel) metrics.Metric {
		return metrics.Metric{Name: name, Unit: unit, Help: help, Read: func(report metrics.Report) {
			for lookup, s := range c.lookupStats() {
				for value, count := range read(s) {
					report(count, "lookup", lookup, label, value)
				}
			}
		}}
	}
	return []metrics.Metric{
		metrics.Health("cacheaside", c.status),
		metrics.ServerErrors("cacheaside", c.status),
		perLookup("cache.reads", "{key}", "Keys read, by the layer that answered.", "result", func(s LookupStats) byLabel {
			return byLabel{"hit": s.Hits, "stale": s.StaleHits, "near": s.NearHits, "null": s.NullHits, "filtered": s.Filtered, "miss": s.Misses}
		}),
		perLookup("cache.misses", "{key}", "Misses, by their reason.", "reason", func(s LookupStats) byLabel {
			why := s.MissReasons
			return byLabel{
				"first": why.First, "expired": why.Expired, "evicted": why.Evicted, "invalidated": why.Invalidated,
				"unavailable": why.Unavailable, "uncacheable": why.Uncacheable,
			}
		}),
		perLookup("cache.invalidated_misses", "{key}", "Misses of invalidated entries, by the table that was written.", "table", func(s LookupStats) byLabel {
			return s.InvalidatedBy
		}),
		perLookup("cache.uncached", "{read}", "Reads that went past the cache.", "reason", func(s LookupStats) byLabel { return s.Uncached }),
		perLookup("cache.loads", "{load}", "Loads, by outcome.", "result", func(s LookupStats) byLabel {
			return byLabel{"ran": s.Loads, "failed": s.LoadErrors, "shed": s.Shed}
		}),
		perLookup("cache.checks", "{check}", "Hits that were compared with the database.", "result", func(s LookupStats) byLabel {
			return byLabel{"ran": s.Checked, "differed": s.Differed}
		}),
		perLookup("cache.rejected_entries", "{entry}", "Entries that could not be read or stored.", "reason", func(s LookupStats) byLabel {
			return byLabel{"corrupt": s.Corrupt, "oversized": s.Oversized}
		}),
		{Name: "cache.load_time", Unit: metrics.Seconds, Help: "Time spent in loads.", Read: func(report metrics.Report) {
			for lookup, s := range c.lookupStats() {
				report(int64(s.LoadTime), "lookup", lookup)
			}
		}},
		{Name: "cache.invalidations", Unit: "{commit}", Help: "Commits and calls that concerned cached data.", Read: func(report metrics.Report) {
			for table, count := range c.coordinator.Invalidator.Reported() {
				report(count, "table", table)
			}
		}},
		{Name: "cache.scope_evictions", Unit: "{entry}", Help: "Entries removed for the sake of MaxScopeBytes.", Read: func(report metrics.Report) {
			report(c.lookups.ScopeEvictions())
		}},
	}
}
