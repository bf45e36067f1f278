package blacklist

import (
	"strings"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes the bans in force, and what this instance has done since it started.
type Stats struct {
	Manual    int `json:"manual"`    // bans in force, made with Ban
	Automatic int `json:"automatic"` // bans in force, earned by strikes
	Imported  int `json:"imported"`  // entries of imported lists, including any unbanned since

	Strikes       int64 `json:"strikes"`        // strikes counted on this instance
	ManualMade    int64 `json:"manual_made"`    // bans made on this instance with Ban
	AutomaticMade int64 `json:"automatic_made"` // automatic bans made on this instance
	Capped        int64 `json:"capped"`         // automatic bans not made because of AutoBan.MaxBans

	// FailingSubscriptions counts the subscriptions whose last fetch failed, on whichever instance,
	// and SubscriptionErrors gives their errors. Blacklist.Sources has the details.
	FailingSubscriptions int    `json:"failing_subscriptions"`
	SubscriptionErrors   string `json:"subscription_errors,omitempty"`

	// Degraded is true while Redis is unavailable or too slow, and for two seconds after it has refused a call.
	Degraded bool `json:"degraded"`
	// ServerErrors counts Redis's outages, and the calls that it has refused.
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
	s.Manual, s.Automatic = b.mirror.count()
	for _, l := range b.mirror.allLists() {
		s.Imported += l.set.Len()
	}
	var causes []string
	for _, sub := range b.subscribers {
		if _, state := sub.current(); state.Failures > 0 {
			causes = append(causes, sub.Source+": "+state.Error)
		}
	}
	s.FailingSubscriptions = len(causes)
	s.SubscriptionErrors = strings.Join(causes, "; ")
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
		{
			Name: "bans.active", Unit: "{ban}", Gauge: true,
			Help: "Bans in force.",
			Read: func(report metrics.Report) {
				s := b.Stats()
				report(int64(s.Manual), "kind", "manual")
				report(int64(s.Automatic), "kind", "automatic")
				report(int64(s.Imported), "kind", "imported")
			},
		},
		{
			Name: "bans.made", Unit: "{ban}",
			Help: "Bans made on this instance.",
			Read: func(report metrics.Report) {
				report(b.counts.manual.Load(), "kind", "manual")
				report(b.counts.automatic.Load(), "kind", "automatic")
			},
		},
		{
			Name: "bans.fetch_failures", Unit: "{fetch}", Gauge: true,
			Help: "A subscription's failed fetches since its last success.",
			Read: func(report metrics.Report) {
				for _, s := range b.subscribers {
					_, state := s.current()
					report(int64(state.Failures), "source", s.Source)
				}
			},
		},
		{
			Name: "strikes", Unit: "{strike}",
			Help: "Strikes counted on this instance.",
			Read: func(report metrics.Report) { report(b.counts.strikes.Load()) },
		},
	}
}
