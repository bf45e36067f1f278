package middleware

import (
	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/ratelimit"
)

// Stats describes one instance since it started.
type Stats struct {
	Rules        map[string]RuleStats `json:"rules"`
	RefusedByBan int64                `json:"refused_by_ban"`
	Limiter      ratelimit.Stats      `json:"limiter"`
	Blacklist    blacklist.Stats      `json:"blacklist"`
}

// RuleStats counts the requests that one rule has decided.
type RuleStats struct {
	Allowed  int64 `json:"allowed"`
	Refused  int64 `json:"refused"`
	Shadowed int64 `json:"shadowed"` // let through only because the rule is a shadow
}

// Stats returns the current figures.
func (g *Guard) Stats() Stats {
	return Stats{Rules: g.ruleStats(), RefusedByBan: g.banned.Load(), Limiter: g.limiter.Stats(), Blacklist: g.bans.Stats()}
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
		{Name: "requests", Unit: "{request}", Help: "Requests decided, by rule.", Read: func(report metrics.Report) {
			for name, s := range g.ruleStats() {
				report(s.Allowed, "rule", name, "result", "allowed")
				report(s.Refused, "rule", name, "result", "refused")
				report(s.Shadowed, "rule", name, "result", "shadowed")
			}
		}},
		{Name: "requests.banned", Unit: "{request}", Help: "Requests refused by a ban.", Read: func(report metrics.Report) {
			report(g.banned.Load())
		}},
	}
}
