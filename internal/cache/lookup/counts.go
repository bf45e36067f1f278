package lookup

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/metrics"
)

// noTable stands in Counts.InvalidatedBy for Invalidate, a purge or a reset.
const noTable = "*"

// Counts is a lookup's figures; see cacheaside.LookupStats.
type Counts struct {
	Hits, StaleHits, NullHits, NearHits, Filtered metrics.Counter
	// These are the misses.
	First, Expired, Evicted, Invalidated, Unavailable atomic.Int64

	Checked, Differed       atomic.Int64
	InvalidatedBy, Uncached metrics.Tally
	Load                    load.Counts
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

func (rd *reader[V, K]) countMiss(who caller, r *keyRead[V, K]) {
	n, why, counted := rd.counts, r.miss.why, r.miss.counted
	r.miss.counted = true
	switch {
	case counted || who.warming:
	case why.Reason == load.Unavailable, why.Judgement == depend.Judgement{Verdict: depend.Unknown}:
		n.Unavailable.Add(1)
	case why.Reason == load.Invalidated:
		n.Invalidated.Add(1)
		if depend.IsPurges(why.Judgement.Table) {
			why.Judgement.Table = noTable
		}
		n.InvalidatedBy.Add(cmp.Or(why.Judgement.Table, noTable))
	case why.Reason == load.Corrupt:
		n.Evicted.Add(1)
	case why.Reason == load.Expired, r.miss.lastExpiry != 0 && time.Now().UnixMilli() >= r.miss.lastExpiry:
		n.Expired.Add(1)
	case r.miss.lastExpiry != 0:
		n.Evicted.Add(1)
	default:
		n.First.Add(1)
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
		if rd.policy.SecretKeys {
			key = keytext.Digest(key)
		}
		f.HotKeys = append(f.HotKeys, HotKey{fmt.Sprintf("%.100s", key), hot.Key.tenant, int64(hot.Count)})
	}
	return f
}
