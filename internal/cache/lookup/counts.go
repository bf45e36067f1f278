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

// noTable stands in Misses.InvalidatedBy for Invalidate, a purge or a reset.
const noTable = "*"

// Counts is a lookup's figures; see cacheaside.LookupStats.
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
	// All counts a miss at once, and Reasons when its load has ended.
	All                     atomic.Int64
	Reasons                 [reasons]atomic.Int64
	InvalidatedBy, Uncached metrics.Tally
}

// Reason is as in cacheaside.MissReasons.
type Reason int

// The reasons.
const (
	First Reason = iota
	Expired
	Evicted
	Invalidated
	Unavailable
	Uncacheable
	reasons
)

// missesOf returns the two places where a caller's misses count.
func (rd *reader[V, K]) missesOf(p *profile) [2]*Misses {
	return [2]*Misses{&rd.counts.Misses, &p.misses}
}

func (rd *reader[V, K]) countUncached(p *profile, obstacle readset.Obstacle) {
	for _, n := range rd.missesOf(p) {
		n.Uncached.Add(string(obstacle))
	}
}

// countAnswer counts a key that an entry has answered, unless it has been counted as a miss, and notes whether the
// entry is due.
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

func (rd *reader[V, K]) countFiltered(r *keyRead[V, K]) {
	if r.miss == nil || !r.miss.counted {
		rd.counts.Filtered.Inc()
	}
}

// countMiss comes before the wait for a load, and countReasons after it.
func (rd *reader[V, K]) countMiss(who caller, r *keyRead[V, K]) {
	m, counted := r.miss, r.miss.counted
	m.counted = true
	if counted || who.warming {
		return
	}
	m.reason, m.reasonIsDue = m.reasonSoFar(), true
	for _, n := range rd.missesOf(who.profile) {
		n.All.Add(1)
	}
}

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

// noteOutcome takes that of a load which a key has waited for.
func (rd *reader[V, K]) noteOutcome(who caller, m *miss[K], outcome *load.Outcome) {
	if e := outcome.Entry; e != nil {
		who.profile.costs.Add(e.Cost)
		who.profile.entries.Add(1)
		who.profile.secret.CompareAndSwap(false, e.Secret)
	}
	if !m.reasonIsDue {
		return
	}
	if outcome.Unkept && m.reason != Unavailable {
		m.reason = Uncacheable
	}
	if outcome.Obstacle != "" {
		m.obstacle = outcome.Obstacle
	}
}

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

// count takes the table whose write has caused a miss, if there is one.
func (n *Misses) count(reason Reason, table string) {
	n.Reasons[reason].Add(1)
	if depend.IsPurges(table) {
		table = noTable
	}
	if reason == Invalidated {
		n.InvalidatedBy.Add(cmp.Or(table, noTable))
	}
}

// Figures is all that a lookup says of itself.
type Figures struct {
	*Counts
	Filter      bloom.Stats
	HotKeys     []HotKey
	WholeTables map[string]string
}

// HotKey is as in package cacheaside.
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
		f.HotKeys = append(f.HotKeys, HotKey{fmt.Sprintf("%.100s", key), hot.Key.tenant, int64(hot.Count)})
	}
	return f
}

// keysMayBeSecret is true of a loader's keys once it has had to do with any secret.
func (rd *reader[V, K]) keysMayBeSecret() bool {
	if rd.source.Kind == OfRows {
		return rd.names.hashed
	}
	return rd.policy.SecretKeys || rd.profile.secret.Load()
}
