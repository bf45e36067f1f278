package bucket

import (
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes a Store since it was made. Its fields are documented in ratelimit.Stats.
type Stats struct {
	Allowed      int64
	Refused      int64
	Fallbacks    int64
	RedisCalls   int64
	Keys         int
	Degraded     bool
	ServerErrors int64
}

type counts struct{ allowed, refused, fallbacks metrics.Counter }

func (c *counts) add(d *Decision) {
	if d.Allowed {
		c.allowed.Inc()
	} else {
		c.refused.Inc()
	}
	if d.Degraded {
		c.fallbacks.Inc()
	}
}

// Stats returns the current figures.
func (s *Store) Stats() Stats {
	status := s.status()
	stats := Stats{
		Allowed: s.counts.allowed.Load(), Refused: s.counts.refused.Load(), Fallbacks: s.counts.fallbacks.Load(),
		Keys: s.local.buckets.Len() + s.local.records.Len(), Degraded: status.Degraded, ServerErrors: status.Errors,
	}
	if s.shared != nil {
		stats.Keys += s.shared.cached.byKey.Len()
		stats.RedisCalls = s.shared.calls.Load()
	}
	return stats
}

func (s *Store) status() breaker.Status {
	if s.shared == nil {
		return breaker.Status{}
	}
	return s.shared.conn.Status()
}

func (s *Store) metrics() []metrics.Metric {
	return []metrics.Metric{
		metrics.Health(needs.Component, s.status),
		metrics.ServerErrors(needs.Component, s.status),
		{
			Name: "limiter.decisions", Unit: "{decision}", Help: "Token bucket decisions.",
			Read: func(report metrics.Report) {
				report(s.counts.allowed.Load(), "result", "allowed")
				report(s.counts.refused.Load(), "result", "refused")
			},
		},
		{
			Name: "limiter.fallbacks", Unit: "{decision}", Help: "Decisions made without Redis.",
			Read: func(report metrics.Report) { report(s.counts.fallbacks.Load()) },
		},
	}
}
