package middleware

import (
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/ratelimit"
)

// Stats describes one instance since it started.
type Stats struct {
	Rules        map[string]RuleStats `json:"rules"`
	RefusedByBan int64                `json:"refused_by_ban"`
	Shedding     ShedStats            `json:"shedding,omitzero"` // zero without Shed
	Limiter      ratelimit.Stats      `json:"limiter"`
	Blacklist    blacklist.Stats      `json:"blacklist"`
}

// RuleStats counts the requests that one rule has decided.
type RuleStats struct {
	Allowed  int64 `json:"allowed"`
	Refused  int64 `json:"refused"`
	Shadowed int64 `json:"shadowed"` // let through only because the rule is a shadow
}

// ShedStats counts the requests that Shed has decided.
type ShedStats struct {
	Admitted int64 `json:"admitted"`
	Refused  int64 `json:"refused"`
	Limit    int   `json:"limit"` // the current limit on requests in progress
	InFlight int   `json:"in_flight"`
}

// Stats returns the current figures.
func (g *Guard) Stats() Stats {
	s := Stats{
		Rules:        g.ruleStats(),
		RefusedByBan: g.banned.Load(),
		Limiter:      ratelimit.Stats(g.store.Stats()),
		Blacklist:    g.bans.Stats(),
	}
	if g.sheds.Load() {
		s.Shedding = ShedStats(g.gate.Stats())
	}
	return s
}

func (g *Guard) ruleStats() map[string]RuleStats {
	stats := map[string]RuleStats{}
	for name, s := range g.ruleStates() {
		stats[name] = RuleStats{Allowed: s.allowed.Load(), Refused: s.refused.Load(), Shadowed: s.shadowed.Load()}
	}
	return stats
}

func (g *Guard) metrics() []metrics.Metric {
	return []metrics.Metric{
		{
			Name: "requests", Unit: "{request}", Help: "Requests decided, by rule.",
			Read: func(report metrics.Report) {
				for name, s := range g.ruleStats() {
					report(s.Allowed, "rule", name, "result", "allowed")
					report(s.Refused, "rule", name, "result", "refused")
					report(s.Shadowed, "rule", name, "result", "shadowed")
				}
			},
		},
		{
			Name: "requests.banned", Unit: "{request}", Help: "Requests refused by a ban.",
			Read: func(report metrics.Report) { report(g.banned.Load()) },
		},
		{
			Name: "requests.shed", Unit: "{request}", Help: "Requests refused in an overload.",
			Read: func(report metrics.Report) { report(g.gate.Stats().Refused) },
		},
		{
			Name: "shed.limit", Unit: "{request}", Help: "Requests that Shed lets be in progress at once.", Gauge: true,
			Read: func(report metrics.Report) {
				if g.sheds.Load() {
					report(int64(g.gate.Stats().Limit))
				}
			},
		},
	}
}

// everyMinute limits a log line that every request could cause to one a minute.
type everyMinute struct{ last atomic.Int64 } // Unix seconds

// due reports whether the line should be logged, and if so starts the next minute.
func (e *everyMinute) due() bool {
	now := time.Now().Unix()
	last := e.last.Load()
	if now-last < 60 {
		return false
	}
	return e.last.CompareAndSwap(last, now)
}
