package cacheaside

import "github.com/ginshield/ginshield/internal/metrics"

// byLabel maps each value of one label to the metric's count for that value.
type byLabel = map[string]int64

// metrics returns the cache's OpenTelemetry metrics, which are read from the same counters as Stats.
func (c *Cache) metrics() []metrics.Metric {
	return []metrics.Metric{
		metrics.Health("cacheaside", c.status),
		metrics.ServerErrors("cacheaside", c.status),
		{
			Name: "cache.reads", Unit: "{key}", Help: "Keys read, by the layer that answered.",
			Read: c.perLookup("result", func(s LookupStats) byLabel {
				return byLabel{
					"hit": s.Hits, "stale": s.StaleHits, "near": s.NearHits, "null": s.NullHits,
					"filtered": s.Filtered, "miss": s.Misses,
				}
			}),
		},
		{
			Name: "cache.misses", Unit: "{key}", Help: "Misses, by their reason.",
			Read: c.perLookup("reason", func(s LookupStats) byLabel {
				why := s.MissReasons
				return byLabel{
					"first": why.First, "expired": why.Expired, "evicted": why.Evicted, "invalidated": why.Invalidated,
					"unavailable": why.Unavailable, "uncacheable": why.Uncacheable,
				}
			}),
		},
		{
			Name: "cache.invalidated_misses", Unit: "{key}",
			Help: "Misses of invalidated entries, by the table that was written.",
			Read: c.perLookup("table", func(s LookupStats) byLabel { return s.InvalidatedBy }),
		},
		{
			Name: "cache.uncached", Unit: "{read}", Help: "Reads that went past the cache.",
			Read: c.perLookup("reason", func(s LookupStats) byLabel { return s.Uncached }),
		},
		{
			Name: "cache.loads", Unit: "{load}", Help: "Loads, by outcome.",
			Read: c.perLookup("result", func(s LookupStats) byLabel {
				return byLabel{"ran": s.Loads, "failed": s.LoadErrors, "shed": s.Shed}
			}),
		},
		{
			Name: "cache.checks", Unit: "{check}", Help: "Hits that were compared with the database.",
			Read: c.perLookup("result", func(s LookupStats) byLabel {
				return byLabel{"ran": s.Checked, "differed": s.Differed}
			}),
		},
		{
			Name: "cache.rejected_entries", Unit: "{entry}", Help: "Entries that could not be read or stored.",
			Read: c.perLookup("reason", func(s LookupStats) byLabel {
				return byLabel{"corrupt": s.Corrupt, "oversized": s.Oversized}
			}),
		},
		{
			Name: "cache.load_time", Unit: metrics.Seconds, Help: "Time spent in loads.",
			Read: func(report metrics.Report) {
				for lookup, s := range c.lookupStats() {
					report(int64(s.LoadTime), "lookup", lookup)
				}
			},
		},
		{
			Name: "cache.invalidations", Unit: "{commit}", Help: "Commits and calls that concerned cached data.",
			Read: func(report metrics.Report) {
				for table, count := range c.coordinator.Invalidator.Reported() {
					report(count, "table", table)
				}
			},
		},
		{
			Name: "cache.scope_evictions", Unit: "{entry}", Help: "Entries removed for the sake of MaxScopeBytes.",
			Read: func(report metrics.Report) { report(c.lookups.ScopeEvictions()) },
		},
	}
}

// perLookup returns a Metric.Read that reports the counts of each lookup, under its name and one more label.
func (c *Cache) perLookup(label string, counts func(LookupStats) byLabel) func(metrics.Report) {
	return func(report metrics.Report) {
		for lookup, s := range c.lookupStats() {
			for value, count := range counts(s) {
				report(count, "lookup", lookup, label, value)
			}
		}
	}
}
