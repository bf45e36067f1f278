package ratelimit

import (
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// Stats describes one instance since it started.
type Stats struct {
	Allowed    int64 `json:"allowed"`
	Refused    int64 `json:"refused"`
	Fallbacks  int64 `json:"fallbacks"` // decisions made without Redis
	RedisCalls int64 `json:"redis_calls"`
	Keys       int   `json:"keys"` // buckets and remembered answers in process

	// Degraded is true while Redis is unavailable or too slow, and for two seconds after it has refused a call.
	Degraded bool `json:"degraded"`
	// ServerErrors counts its outages and refusals.
	ServerErrors int64 `json:"server_errors"`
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
func (l *Limiter) Stats() Stats {
	s := Stats{Allowed: l.counts.allowed.Load(), Refused: l.counts.refused.Load(), Fallbacks: l.counts.fallbacks.Load(), Keys: l.local.states.Len()}
	if l.shared != nil {
		s.Keys += l.shared.cached.Len()
		s.RedisCalls = l.shared.calls.Load()
	}
	status := l.status()
	s.Degraded, s.ServerErrors = status.Degraded, status.Errors
	return s
}

func (l *Limiter) status() breaker.Status {
	if l.shared == nil {
		return breaker.Status{}
	}
	return l.shared.conn.Status()
}

func (l *Limiter) metrics() []metrics.Metric {
	return []metrics.Metric{
		metrics.Health("ratelimit", l.status),
		metrics.ServerErrors("ratelimit", l.status),
		{Name: "limiter.decisions", Unit: "{decision}", Help: "Token bucket decisions.", Read: func(report metrics.Report) {
			s := l.Stats()
			report(s.Allowed, "result", "allowed")
			report(s.Refused, "result", "refused")
		}},
		{Name: "limiter.fallbacks", Unit: "{decision}", Help: "Decisions made without Redis.", Read: func(report metrics.Report) {
			report(l.Stats().Fallbacks)
		}},
	}
}
