package middleware

import (
	"github.com/ginshield/ginshield/internal/bucket"
	"github.com/ginshield/ginshield/ratelimit"
)

// quota is one owner's buckets under one rule.
type quota struct {
	key        bucket.Key
	buckets    *bucket.Quota // nil if there is no limit
	overridden bool
}

// quotaOf returns an owner's quota, with any override applied. The argument own is the limits that the rule itself
// gives the owner, which must be valid.
func (e *enforcer) quotaOf(who owner, own []ratelimit.Limit, method methods) quota {
	g := e.guard
	q := quota{key: g.store.Key(who.bucketKey(e.Name)), buckets: e.fixed}
	overrides := g.overrides.Current().Of(e.Name)
	if overrides == nil && e.LimitsFor == nil {
		return q
	}

	spec := bucket.Spec{Limits: forStore(own)}
	// An address has no plan, since the people who share it may each have their own.
	isPlan := e.LimitsFor != nil && who.by != ByIP
	if isPlan {
		spec.Changing, spec.Kind = true, method
		spec.GivenTo, spec.Unrelated = e.state.knownOf(spec.Limits, method)
	}
	if overrides != nil {
		override, inherited := overrides.Apply(g.overrideName(who))
		if !isPlan && len(override)+len(inherited) > 0 {
			spec.Changing, spec.Replaced = true, spec.Limits
		}
		if override != nil {
			spec.Limits, q.overridden = forStore(override), true
		}
		spec.Inherited = forStore(inherited)
	}
	q.buckets = g.quota(spec)
	return q
}

// quota returns the store's quota for a spec, or nil if the spec has no limits.
func (g *Guard) quota(spec bucket.Spec) *bucket.Quota {
	if len(spec.Limits) == 0 {
		return nil
	}
	return g.store.Quota(spec)
}

// add charges tokens whether the buckets hold them or not, or refunds a negative number of them.
// It returns what is left under each limit.
func (g *Guard) add(q quota, tokens int) (left []ratelimit.Decision) {
	if q.buckets == nil {
		return nil
	}
	for _, d := range g.store.Add(q.buckets, q.key, tokens) {
		left = append(left, decisionOf(d))
	}
	return left
}

func (g *Guard) peek(q quota) []ratelimit.Decision { return g.add(q, 0) }

func forStore(limits []ratelimit.Limit) []bucket.Limit {
	converted := make([]bucket.Limit, 0, 4) // a constant capacity, so that the slice can stay on the caller's stack
	for _, limit := range limits {
		converted = append(converted, bucket.Limit(limit))
	}
	return converted
}

func fromStore(limits []bucket.Limit) (converted []ratelimit.Limit) {
	for _, limit := range limits {
		converted = append(converted, ratelimit.Limit(limit))
	}
	return converted
}

func decisionOf(d bucket.Decision) ratelimit.Decision {
	return ratelimit.Decision{
		Allowed: d.Allowed, Degraded: d.Degraded, Limit: ratelimit.Limit(d.Limit),
		Remaining: d.Remaining, RetryAfter: d.RetryAfter, ResetAfter: d.ResetAfter,
	}
}
