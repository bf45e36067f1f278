package blacklist

import (
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes the bans in force, and what this instance has done since it started.
type Stats struct {
	Manual    int `json:"manual"`    // bans in force, made with Ban
	Automatic int `json:"automatic"` // bans in force, earned by strikes
	Imported  int `json:"imported"`  // entries of imported lists, as imported

	Strikes       int64 `json:"strikes"`
	ManualMade    int64 `json:"manual_made"`
	AutomaticMade int64 `json:"automatic_made"`
	Capped        int64 `json:"capped"` // automatic bans not made because of AutoBan.MaxBans

	// Degraded is true while Redis is unavailable or too slow, and for two seconds after it has refused a call.
	Degraded bool `json:"degraded"`
	// ServerErrors counts its outages and refusals.
	ServerErrors int64 `json:"server_errors"`
}

type counts struct {
	strikes, manual, automatic, capped atomic.Int64
}

// Stats returns the current figures.
func (b *Blacklist) Stats() Stats {
	status := b.status()
	s := Stats{
		Strikes:       b.counts.strikes.Load(),
		ManualMade:    b.counts.manual.Load(),
		AutomaticMade: b.counts.automatic.Load(),
		Capped:        b.counts.capped.Load(),
		Degraded:      status.Degraded,
		ServerErrors:  status.Errors,
	}
	records, lists := b.mirror.snapshot()
	for _, r := range records {
		if r.kind == manual && r.bans() {
			s.Manual++
		} else if r.bans() {
			s.Automatic++
		}
	}
	for _, l := range lists {
		s.Imported += l.set.Len()
	}
	return s
}

func (b *Blacklist) status() breaker.Status {
	if b.syncer == nil {
		return breaker.Status{}
	}
	return b.syncer.conn.Status()
}

func (b *Blacklist) metrics() []metrics.Metric {
	return []metrics.Metric{
		metrics.Health("blacklist", b.status),
		metrics.ServerErrors("blacklist", b.status),
		{Name: "bans.active", Unit: "{ban}", Help: "Bans in force.", Gauge: true, Read: func(report metrics.Report) {
			s := b.Stats()
			report(int64(s.Manual), "kind", "manual")
			report(int64(s.Automatic), "kind", "automatic")
			report(int64(s.Imported), "kind", "imported")
		}},
		{Name: "bans.made", Unit: "{ban}", Help: "Bans made on this instance.", Read: func(report metrics.Report) {
			report(b.counts.manual.Load(), "kind", "manual")
			report(b.counts.automatic.Load(), "kind", "automatic")
		}},
		{Name: "strikes", Unit: "{strike}", Help: "Strikes counted on this instance.", Read: func(report metrics.Report) {
			report(b.counts.strikes.Load())
		}},
	}
}
