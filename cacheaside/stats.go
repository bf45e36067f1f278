package cacheaside

import (
	"time"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes the cache on one instance. Its counters run from Open.
type Stats struct {
	// Lookups has the figures of each lookup, by name: "table.column" for ByID and ByColumn, the given name
	// for a Query or a Func, "(scope)" for a scope, and "GET /route" for a cached route. A name that repeats
	// is numbered, as in "(scope)#2".
	Lookups map[string]LookupStats `json:"lookups"`
	// Queries has each shape of query that a scope has seen, and each lookup that has been read, except a
	// Func. They are sorted by DatabaseTime, longest first. Past about 2,000 shapes, the cheapest are
	// forgotten.
	Queries []QueryStats `json:"queries"`
	// WriteHeavyTables names the cached tables that this instance has written at least ten times, and more
	// often than their queries have hit. Caching them gains little; see Rules.Except and Policy.MaxStale.
	WriteHeavyTables []string `json:"write_heavy_tables,omitempty"`

	PeakLoads int64 `json:"peak_loads"` // the most load slots in use at once; see Options.MaxLoads
	Off       bool  `json:"off"`        // see Cache.SetOff
	DryRun    bool  `json:"dry_run"`    // see Options.DryRun

	// Degraded is true while reads go to the database because the store cannot be reached or trusted, and for
	// two seconds after Redis or memcached has refused a call.
	Degraded bool `json:"degraded"`
	// PoolClosed is true if the database's connection pool has been closed before the cache. The cache then
	// stops caching, and is Degraded too.
	PoolClosed bool `json:"pool_closed"`
	// ServerErrors counts the outages and refusals of Redis and memcached.
	ServerErrors int64 `json:"server_errors"`

	// MissingGrants names the grants that the database user lacks, and without which the cache cannot see
	// everything that a write sets off.
	MissingGrants []string `json:"missing_grants,omitempty"`
	// Invalidations counts, by table, this instance's commits and calls of the Invalidate methods that
	// concerned cached data.
	Invalidations map[string]int64 `json:"invalidations,omitempty"`
	// ScopeEvictions counts the entries that were removed to stay within Options.MaxScopeBytes.
	ScopeEvictions int64 `json:"scope_evictions"`
}

// LookupStats describes one lookup, scope or cached route on one instance. Each key that the cache is asked
// for counts in exactly one of the first six fields.
type LookupStats struct {
	Hits      int64 `json:"hits"`       // fresh values, from memory or from the store
	StaleHits int64 `json:"stale_hits"` // values past their TTL; see Policy.Refresh
	NearHits  int64 `json:"near_hits"`  // answers from the near cache; see Policy.Near
	NullHits  int64 `json:"null_hits"`  // cached answers of "not found"
	Filtered  int64 `json:"filtered"`   // keys rejected by the Bloom filter
	Misses    int64 `json:"misses"`     // keys that needed a load

	// MissReasons breaks Misses down by cause.
	MissReasons MissReasons `json:"miss_reasons"`
	// InvalidatedBy breaks MissReasons.Invalidated down by the table that was written. "*" stands for any
	// other cause, such as a purge.
	InvalidatedBy map[string]int64 `json:"invalidated_by,omitempty"`
	// Uncached counts, by reason, the reads that went to the database as if there were no cache,
	// and the misses whose loads could not be cached.
	Uncached map[string]int64 `json:"uncached,omitempty"`

	Loads      int64         `json:"loads"`        // calls of the loader, each for one batch of keys
	LoadTime   time.Duration `json:"load_time_ns"` // total time of the loads, including the cache's own work
	LoadErrors int64         `json:"load_errors"`  // loads that failed; "not found" is no failure
	Shed       int64         `json:"shed"`         // loads of a key that were given up with ErrOverloaded
	Corrupt    int64         `json:"corrupt"`      // stored entries that could not be decoded
	Oversized  int64         `json:"oversized"`    // values over Options.MaxValueBytes

	Checked  int64 `json:"checked"`  // hits compared with the database; see Policy.CheckRate
	Differed int64 `json:"differed"` // checked hits that were wrong

	FilterBuilt bool  `json:"filter_built"` // whether the Bloom filter is built
	FilterKeys  int64 `json:"filter_keys"`  // keys in the filter
	FilterBytes int64 `json:"filter_bytes"` // memory that the filter takes
	FilterScans int64 `json:"filter_scans"` // table scans by this instance to build the filter

	HotKeys []HotKey `json:"hot_keys"` // most requested first; see Policy.HotKeys

	// WholeTables maps each table where any write invalidates a Query's entries to the reason, such as SQL
	// that cannot be analysed. Under "*" it says why a load was not cached at all.
	WholeTables map[string]string `json:"whole_tables,omitempty"`
}

// MissReasons counts misses by their cause. A miss is counted here when its load has ended, so the sum can
// briefly lag behind the count of misses.
type MissReasons struct {
	First       int64 `json:"first"`       // this instance remembers no entry of the key
	Expired     int64 `json:"expired"`     // the entry had outlived its TTL
	Evicted     int64 `json:"evicted"`     // the entry was gone before its TTL, or corrupt
	Invalidated int64 `json:"invalidated"` // a write or a purge had outdated the entry
	Unavailable int64 `json:"unavailable"` // the store was unreachable, or could not be trusted yet
	Uncacheable int64 `json:"uncacheable"` // the result could not be cached; Uncached usually says why
}

// HotKey is one of a lookup's most requested keys; see Policy.HotKeys.
type HotKey struct {
	// Key is the key as fmt prints it, cut to 100 characters. It is a digest if the key may be a secret.
	Key string `json:"key"`
	// Partition is the key's tenant; see Policy.Partition.
	Partition string `json:"partition,omitempty"`
	// Count is the number of requests for the key. It is halved every 10 s.
	Count int64 `json:"count"`
}

// Stats returns the current figures of the whole cache on this instance.
func (c *Cache) Stats() Stats {
	status := c.status()
	s := Stats{
		Lookups:        c.lookupStats(),
		Queries:        c.queryStats(),
		PeakLoads:      c.lookups.Loads.Slots.Peak(),
		Off:            c.off.Load(),
		DryRun:         c.lookups.DryRun,
		Degraded:       status.Degraded,
		PoolClosed:     c.monitor.Closed(),
		ServerErrors:   status.Errors,
		MissingGrants:  c.monitor.MissingGrants(),
		Invalidations:  c.coordinator.Invalidator.Reported(),
		ScopeEvictions: c.lookups.ScopeEvictions(),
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

// status returns the health of the cache's servers. It is also degraded while entries cannot be trusted, and
// once the database's pool is closed.
func (c *Cache) status() breaker.Status {
	return c.coordinator.Servers.Status().Add(breaker.Status{Degraded: !c.coordinator.Trusted() || c.monitor.Closed()})
}

// Stats returns the lookup's current figures on this instance.
func (l *Lookup[V, K]) Stats() LookupStats { return statsOf(l.inner.Figures()) }

func reasonsOf(m *lookup.Misses) MissReasons {
	n := &m.Reasons
	return MissReasons{
		First:       n[lookup.First].Load(),
		Expired:     n[lookup.Expired].Load(),
		Evicted:     n[lookup.Evicted].Load(),
		Invalidated: n[lookup.Invalidated].Load(),
		Unavailable: n[lookup.Unavailable].Load(),
		Uncacheable: n[lookup.Uncacheable].Load(),
	}
}

func statsOf(f lookup.Figures) LookupStats {
	s := LookupStats{
		Hits:          f.Hits.Load(),
		StaleHits:     f.StaleHits.Load(),
		NearHits:      f.NearHits.Load(),
		NullHits:      f.NullHits.Load(),
		Filtered:      f.Filtered.Load(),
		Misses:        f.All.Load(),
		MissReasons:   reasonsOf(&f.Misses),
		InvalidatedBy: f.InvalidatedBy.Counts(),
		Uncached:      f.Uncached.Counts(),
		Loads:         f.Load.Loads.Load(),
		LoadTime:      time.Duration(f.Load.Nanoseconds.Load()),
		LoadErrors:    f.Load.Errors.Load(),
		Shed:          f.Load.Shed.Load(),
		Corrupt:       f.Load.Corrupt.Load(),
		Oversized:     f.Load.Oversized.Load(),
		Checked:       f.Checked.Load(),
		Differed:      f.Differed.Load(),
		FilterBuilt:   f.Filter.Built,
		FilterKeys:    f.Filter.Keys,
		FilterBytes:   f.Filter.Bytes,
		FilterScans:   f.Filter.Scans,
		HotKeys:       []HotKey{},
		WholeTables:   f.WholeTables,
	}
	for _, hot := range f.HotKeys {
		s.HotKeys = append(s.HotKeys, HotKey(hot))
	}
	return s
}
