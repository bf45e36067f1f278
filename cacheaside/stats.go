package cacheaside

import (
	"time"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes one instance since it started.
type Stats struct {
	// Lookups are named "table.column", "(scope)", "GET /route", or as their Query or Func is.
	// A name that repeats is numbered.
	Lookups map[string]LookupStats `json:"lookups"`
	// Queries has each shape of query that a scope has seen, and each lookup that has been read, but no Func.
	// Those on which the database has spent most come first. Past about 2,000 shapes, the cheapest are forgotten.
	Queries []QueryStats `json:"queries"`
	// WriteHeavyTables names the cached tables that this instance has written more often than they have hit.
	WriteHeavyTables []string `json:"write_heavy_tables,omitempty"`

	PeakLoads int64 `json:"peak_loads"` // the most load slots in use at once
	Off       bool  `json:"off"`
	DryRun    bool  `json:"dry_run"`

	// Degraded is true while reads go past the store, and for two seconds after a server has refused a call.
	Degraded bool `json:"degraded"`
	// PoolClosed is true if the database's pool has been closed before the cache. That is Degraded too.
	PoolClosed bool `json:"pool_closed"`
	// ServerErrors counts the outages and refusals of Redis and memcached.
	ServerErrors int64 `json:"server_errors"`

	// MissingGrants names the grants without which this role cannot see all that its writes set off.
	MissingGrants []string `json:"missing_grants,omitempty"`
	// Invalidations counts, by table, this instance's commits and calls that concerned cached data.
	Invalidations map[string]int64 `json:"invalidations,omitempty"`
	// ScopeEvictions counts the entries removed for the sake of Options.MaxScopeBytes.
	ScopeEvictions int64 `json:"scope_evictions"`
}

// LookupStats describes one lookup. Each key that the cache is asked for counts in one of the first six fields.
type LookupStats struct {
	Hits      int64 `json:"hits"`       // fresh values, from memory or from the store
	StaleHits int64 `json:"stale_hits"` // values past their TTL
	NearHits  int64 `json:"near_hits"`
	NullHits  int64 `json:"null_hits"`
	Filtered  int64 `json:"filtered"` // rejected by the Bloom filter
	Misses    int64 `json:"misses"`

	MissReasons MissReasons `json:"miss_reasons"`
	// InvalidatedBy divides MissReasons.Invalidated by the table that was written. "*" stands for all else, such as a purge.
	InvalidatedBy map[string]int64 `json:"invalidated_by,omitempty"`
	// Uncached counts, by reason, the reads that went to the database as if there were no cache,
	// and the misses whose loads could not be cached.
	Uncached map[string]int64 `json:"uncached,omitempty"`

	Loads      int64         `json:"loads"`        // calls of the loader, each for one batch of keys
	LoadTime   time.Duration `json:"load_time_ns"` // their sum, with the cache's own work
	LoadErrors int64         `json:"load_errors"`
	Shed       int64         `json:"shed"`      // loads of a key given up with ErrOverloaded
	Corrupt    int64         `json:"corrupt"`   // entries that could not be read
	Oversized  int64         `json:"oversized"` // values over Options.MaxValueBytes

	Checked  int64 `json:"checked"`  // hits compared with the database; see Policy.CheckRate
	Differed int64 `json:"differed"` // those of them that were wrong

	FilterBuilt bool  `json:"filter_built"`
	FilterKeys  int64 `json:"filter_keys"`
	FilterBytes int64 `json:"filter_bytes"`
	FilterScans int64 `json:"filter_scans"` // table scans by this instance

	HotKeys []HotKey `json:"hot_keys"` // hottest first

	// WholeTables names the tables where any write invalidates a Query's entries,
	// each with the reason, such as SQL that cannot be analysed.
	WholeTables map[string]string `json:"whole_tables,omitempty"`
}

// MissReasons divides some misses. Each counts here when its load has ended.
type MissReasons struct {
	First       int64 `json:"first"` // this instance remembers no entry of the key
	Expired     int64 `json:"expired"`
	Evicted     int64 `json:"evicted"` // the entry is gone before its time, or corrupt
	Invalidated int64 `json:"invalidated"`
	Unavailable int64 `json:"unavailable"` // the store could not be read, or not be trusted
	Uncacheable int64 `json:"uncacheable"` // what was loaded could not be cached; Uncached mostly says why
}

// HotKey is one of the most requested keys.
type HotKey struct {
	Key       string `json:"key"` // as fmt prints it, cut to 100 characters; a digest if it may be a secret
	Partition string `json:"partition,omitempty"`
	Count     int64  `json:"count"` // requests, halved every 10 s
}

// Stats returns the current figures.
func (c *Cache) Stats() Stats {
	status := c.status()
	s := Stats{
		Lookups: c.lookupStats(), Queries: c.queryStats(), PeakLoads: c.lookups.Loads.Slots.Peak(),
		Off: c.off.Load(), DryRun: c.lookups.DryRun, Degraded: status.Degraded, PoolClosed: c.monitor.Closed(),
		ServerErrors: status.Errors, MissingGrants: c.monitor.MissingGrants(),
		Invalidations: c.coordinator.Invalidator.Reported(), ScopeEvictions: c.lookups.ScopeEvictions(),
	}
	s.WriteHeavyTables = writeHeavyTables(s.Queries, s.Invalidations)
	return s
}

func (c *Cache) lookupStats() map[string]LookupStats {
	all := map[string]LookupStats{}
	for name, reader := range c.lookups.Readers() {
		all[name] = statsOf(reader.Figures())
	}
	return all
}

func (c *Cache) status() breaker.Status {
	return c.coordinator.Servers.Status().Add(breaker.Status{Degraded: !c.coordinator.Trusted() || c.monitor.Closed()})
}

// Stats returns the current figures.
func (l *Lookup[V, K]) Stats() LookupStats { return statsOf(l.inner.Figures()) }

func reasonsOf(m *lookup.Misses) MissReasons {
	n := &m.Reasons
	return MissReasons{
		First: n[lookup.First].Load(), Expired: n[lookup.Expired].Load(), Evicted: n[lookup.Evicted].Load(),
		Invalidated: n[lookup.Invalidated].Load(), Unavailable: n[lookup.Unavailable].Load(),
		Uncacheable: n[lookup.Uncacheable].Load(),
	}
}

func statsOf(f lookup.Figures) LookupStats {
	s := LookupStats{
		Hits: f.Hits.Load(), StaleHits: f.StaleHits.Load(), NearHits: f.NearHits.Load(), NullHits: f.NullHits.Load(),
		Filtered: f.Filtered.Load(), Misses: f.All.Load(),
		MissReasons: reasonsOf(&f.Misses), InvalidatedBy: f.InvalidatedBy.Counts(), Uncached: f.Uncached.Counts(),
		Loads: f.Load.Loads.Load(), LoadTime: time.Duration(f.Load.Nanoseconds.Load()), LoadErrors: f.Load.Errors.Load(),
		Shed: f.Load.Shed.Load(), Corrupt: f.Load.Corrupt.Load(), Oversized: f.Load.Oversized.Load(),
		Checked: f.Checked.Load(), Differed: f.Differed.Load(),
		FilterBuilt: f.Filter.Built, FilterKeys: f.Filter.Keys, FilterBytes: f.Filter.Bytes, FilterScans: f.Filter.Scans,
		HotKeys: []HotKey{}, WholeTables: f.WholeTables,
	}
	for _, hot := range f.HotKeys {
		s.HotKeys = append(s.HotKeys, HotKey(hot))
	}
	return s
}
