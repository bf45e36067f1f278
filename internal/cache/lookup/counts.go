package lookup

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/metrics"
)

// noTable stands in Misses.InvalidatedBy for a cause that is no write to a table: Invalidate, a purge or a reset.
const noTable = "*"

// Counts holds a lookup's counters; see cacheaside.LookupStats.
type Counts struct {
	Hits, StaleHits, NullHits, NearHits, Filtered metrics.Counter
	Misses
	Checked, Differed atomic.Int64
	Load              load.Counts
}

func (c *Counts) allHits() int64 {
	return c.Hits.Load() + c.StaleHits.Load() + c.NullHits.Load() + c.NearHits.Load() + c.Filtered.Load()
}

// Misses counts the reads that the cache has not answered, of a lookup or of a shape of query.
type Misses struct {
	// All counts a miss at once. Reasons counts it when its load has ended, since only then is the reason known.
	All                     atomic.Int64
	Reasons                 [reasons]atomic.Int64
	InvalidatedBy, Uncached metrics.Tally
}

// Reason is why a read has missed. See cacheaside.MissReasons for the meaning of each.
type Reason int

// The reasons.
const (
	First Reason = iota
	Expired
	Evicted
	Invalidated
	Unavailable
	Uncacheable
	reasons // the number of reasons
)

// missesOf returns the two sets of counters that a miss goes into: the lookup's and the profile's.
func (rd *reader[V, K]) missesOf(p *profile) [2]*Misses {
	return [2]*Misses{&rd.counts.Misses, &p.misses}
}

// countUncached counts a read that an obstacle has kept from being cached.
func (rd *reader[V, K]) countUncached(p *profile, obstacle readset.Obstacle) {
	for _, n := range rd.missesOf(p) {
		n.Uncached.Add(string(obstacle))
	}
}

// countAnswer counts a key that an entry has answered as a hit, and sets r.due if the entry should be reloaded. A
// key that has been counted as a miss is not counted again, and gets FromDatabase as its layer.
func (rd *reader[V, K]) countAnswer(who caller, r *keyRead[V, K], now int64) {
	if r.miss != nil && r.miss.counted {
		r.layer = FromDatabase
		return
	}
	r.due = r.lifetime.Due(r.entry, r.hot, now)
	switch {
	case who.warming:
	case r.entry.Null:
		rd.counts.NullHits.Inc()
	case now >= r.entry.RefreshAt:
		rd.counts.StaleHits.Inc()
	default:
		rd.counts.Hits.Inc()
	}
}

// countFiltered counts a key that the filter has answered, unless the key has been counted as a miss.
func (rd *reader[V, K]) countFiltered(r *keyRead[V, K]) {
	if r.miss == nil || !r.miss.counted {
		rd.counts.Filtered.Inc()
	}
}

// countMiss counts a key as a miss, at most once, before the wait for its load. The reason is counted after the
// wait, by countReasons. Warm's misses are not counted.
func (rd *reader[V, K]) countMiss(who caller, r *keyRead[V, K]) {
	m := r.miss
	counted := m.counted
	m.counted = true
	if counted || who.warming {
		return
	}
	m.reason = m.reasonSoFar()
	m.reasonIsDue = true
	for _, n := range rd.missesOf(who.profile) {
		n.All.Add(1)
	}
}

// reasonSoFar returns the reason for a miss, as far as it is known before the load. If no entry was found, the
// expiry of the last one seen tells whether it has expired or was evicted.
func (m *miss[K]) reasonSoFar() Reason {
	switch {
	case m.why.Reason == load.Unavailable, m.why.Judgement == depend.Judgement{Verdict: depend.Unknown}:
		return Unavailable
	case m.why.Reason == load.Invalidated:
		return Invalidated
	case m.why.Reason == load.Corrupt:
		return Evicted
	case m.why.Reason == load.Expired, m.lastExpiry != 0 && time.Now().UnixMilli() >= m.lastExpiry:
		return Expired
	case m.lastExpiry != 0:
		return Evicted
	}
	return First
}

// noteOutcome records the outcome of a load that a key has waited for: its cost and secrecy in the profile, and in
// the miss whether it could be cached.
func (rd *reader[V, K]) noteOutcome(who caller, m *miss[K], outcome *load.Outcome) {
	if e := outcome.Entry; e != nil {
		who.profile.costs.Add(e.Cost)
		who.profile.entries.Add(1)
		who.profile.secret.CompareAndSwap(false, e.Secret)
	}
	if !m.reasonIsDue {
		return
	}
	if outcome.NotCached && m.reason != Unavailable {
		m.reason = Uncacheable
	}
	if outcome.Obstacle != "" {
		m.obstacle = outcome.Obstacle
	}
}

// countReasons counts the reasons and the obstacles of the misses that countMiss has counted.
func (rd *reader[V, K]) countReasons(who caller, reads []keyRead[V, K]) {
	for i := range reads {
		m := reads[i].miss
		if m == nil || !m.reasonIsDue {
			continue
		}
		m.reasonIsDue = false
		if m.obstacle != "" {
			rd.countUncached(who.profile, m.obstacle)
		}
		table := m.why.Judgement.Table
		if e := reads[i].entry; m.reason == Invalidated && e != nil && e.Set.Spans(table) {
			who.profile.noteSpanned(table)
		}
		for _, n := range rd.missesOf(who.profile) {
			n.count(m.reason, table)
		}
	}
}

// count counts the reason for one miss. Table is the table whose write has caused the miss, or "".
func (n *Misses) count(reason Reason, table string) {
	n.Reasons[reason].Add(1)
	if depend.IsPurges(table) {
		table = noTable
	}
	if reason == Invalidated {
		n.InvalidatedBy.Add(cmp.Or(table, noTable))
	}
}

// Figures is all the statistics of one lookup; see cacheaside.LookupStats.
type Figures struct {
	*Counts
	Filter      bloom.Stats
	HotKeys     []HotKey
	WholeTables map[string]string
}

// HotKey is one of a lookup's most requested keys; see cacheaside.HotKey.
type HotKey struct {
	Key, Partition string
	Count          int64
}

// Figures implements Reader.
func (rd *reader[V, K]) Figures() Figures {
	f := Figures{Counts: rd.counts}
	if rd.source.Reads != nil {
		f.WholeTables = rd.source.Reads.WholeTables()
	}
	if rd.filter != nil {
		f.Filter = rd.filter.Stats()
	}
	if rd.hot == nil {
		return f
	}
	for _, hot := range rd.hot.Top(time.Now()) {
		key := fmt.Sprint(hot.Key.key)
		if rd.keysMayBeSecret() {
			key = keytext.Digest(key)
		}
		f.HotKeys = append(f.HotKeys, HotKey{
			Key: fmt.Sprintf("%.100s", key), Partition: hot.Key.tenant, Count: int64(hot.Count),
		})
	}
	return f
}

// keysMayBeSecret reports whether the statistics must show digests in place of keys. A loader may compare its key
// with any column, so its keys count as secret once any of its entries has been Secret.
func (rd *reader[V, K]) keysMayBeSecret() bool {
	if rd.source.Kind == OfRows {
		return rd.names.hashed
	}
	return rd.policy.SecretKeys || rd.profile.secret.Load()
}
