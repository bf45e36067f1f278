package cacheaside

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes one instance since it started.
type Stats struct {
	// Lookups are named "table.column", "(scope)", or as their Query or Func is. A name that repeats is numbered.
	Lookups   map[string]LookupStats `json:"lookups"`
	PeakLoads int64                  `json:"peak_loads"` // the most load slots in use at once
	Off       bool                   `json:"off"`

	// Degraded is true while reads go past the store, and for two seconds after a server has refused a call.
	Degraded bool `json:"degraded"`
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
	Hits      int64 `json:"hits"`       // fresh values from the store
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
	LoadTime   time.Duration `json:"load_time_ns"` // their sum
	LoadErrors int64         `json:"load_errors"`
	Shed       int64         `json:"shed"`      // loads of a key given up with ErrOverloaded
	Corrupt    int64         `json:"corrupt"`   // entries that could not be read
	Oversized  int64         `json:"oversized"` // values over Options.MaxValueBytes

	Checked  int64 `json:"checked"`  // hits compared with the database, under Policy.CheckRate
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

// MissReasons divides a lookup's misses.
type MissReasons struct {
	First       int64 `json:"first"` // this instance remembers no entry of the key
	Expired     int64 `json:"expired"`
	Evicted     int64 `json:"evicted"` // the entry is gone before its time, or corrupt
	Invalidated int64 `json:"invalidated"`
	Unavailable int64 `json:"unavailable"` // the store could not be read, or not be trusted
}

// HotKey is one of the most requested keys.
type HotKey struct {
	Key       string `json:"key"` // as fmt prints it, cut to 100 characters; a digest under Policy.SecretKeys
	Partition string `json:"partition,omitempty"`
	Count     int64  `json:"count"` // requests, halved every 10 s
}

type counts struct {
	hits, staleHits, nullHits  atomic.Int64
	nearHits, filtered         metrics.Counter // which may need no round trip
	misses                     [missReasons]atomic.Int64
	corrupt, checked, differed atomic.Int64
	invalidatedBy, uncached    metrics.Tally
	load                       load.Counts
}

func (n *counts) countMiss(m miss) {
	if n.misses[m.reason].Add(1); m.reason == missInvalidated {
		n.invalidatedBy.Add(m.table)
	}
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
	status := c.status()
	s := Stats{Lookups: map[string]LookupStats{}, PeakLoads: c.loads.Slots.Peak(), Off: c.off.Load(), Degraded: status.Degraded, ServerErrors: status.Errors}
	s.Invalidations, s.ScopeEvictions = c.coordinator.Invalidator.Reported(), c.scopes.quota.Removed.Load()
	s.MissingGrants = c.monitor.MissingGrants()
	for name, rd := range c.readers.all() {
		s.Lookups[name] = rd.stats()
	}
	return s
}

func (c *Cache) status() breaker.Status {
	return c.coordinator.Servers().Status().Add(breaker.Status{Degraded: !c.coordinator.Heartbeat.Trusted()})
}

// Stats returns the current figures.
func (l *Lookup[V, K]) Stats() LookupStats { return l.reader.stats() }

func (rd *reader[V, K]) stats() LookupStats {
	n := rd.counts
	why := MissReasons{
		First: n.misses[missFirst].Load(), Expired: n.misses[missExpired].Load(), Evicted: n.misses[missEvicted].Load() + n.misses[missCorrupt].Load(),
		Invalidated: n.misses[missInvalidated].Load(), Unavailable: n.misses[missUnavailable].Load(),
	}
	s := LookupStats{
		Hits: n.hits.Load(), StaleHits: n.staleHits.Load(), NearHits: n.nearHits.Load(), NullHits: n.nullHits.Load(),
		Filtered: n.filtered.Load(), Misses: why.First + why.Expired + why.Evicted + why.Invalidated + why.Unavailable,
		MissReasons: why, InvalidatedBy: n.invalidatedBy.Counts(), Uncached: n.uncached.Counts(), Checked: n.checked.Load(), Differed: n.differed.Load(),
		Loads: n.load.Loads.Load(), LoadTime: time.Duration(n.load.Nanoseconds.Load()), LoadErrors: n.load.Errors.Load(),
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
			key := fmt.Sprint(hot.Key.key)
			if rd.policy.SecretKeys {
				key = keytext.Digest(key)
			}
			s.HotKeys = append(s.HotKeys, HotKey{Key: fmt.Sprintf("%.100s", key), Partition: hot.Key.tenant, Count: int64(hot.Count)})
		}
	}
	return s
}
