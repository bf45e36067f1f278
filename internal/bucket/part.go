package bucket

import (
	"hash/maphash"
	"slices"
	"sync"
)

// part is a piece of a quota that can be changed in one atomic step, even on a Cluster: a bucket, a record, or a
// bucket with the record beside it.
type part struct {
	// local and shared are the limits that the part counts, on the process's clock and on Redis's. They are a run
	// of the quota's limits that starts at the index first.
	local, shared shapes
	first         int
	// fixed is the limit of the part's bucket, or nil if the part is the key's own record.
	fixed     *fixedLimit
	hasRecord bool
	spec      *Spec
	// inRedis returns the JSON that describes the part to spend.lua.
	inRedis func() string
}

// fixedLimit is a limit that has a bucket of its own.
type fixedLimit struct {
	id            uint64
	name          string // in its buckets' keys
	local, shared shape
}

func (s *Store) fixedLimits(limits []Limit) (fixed []*fixedLimit) {
	for _, limit := range InOrder(limits) {
		fixed = append(fixed, &fixedLimit{
			id:     maphash.Comparable(s.seed, limit),
			name:   bucketName(limit),
			local:  localShape(limit),
			shared: sharedShape(limit),
		})
	}
	return fixed
}

// divide gives a quota its parts, the shortest period first. The key's own record comes last.
func (q *Quota) divide() {
	limits := q.spec.Limits
	if !q.spec.Changing {
		for i, fixed := range q.store.fixedLimits(limits) {
			q.addPart(i, i+1, fixed)
		}
		return
	}
	// Each limit is kept in step with the bucket of one limit that it replaces. That is the first replaced limit
	// whose period is no shorter than its own, or else the replaced limit with the longest period.
	replaced := q.store.fixedLimits(q.spec.Replaced)
	first := 0
	for i, fixed := range replaced {
		end := slices.IndexFunc(limits, func(l Limit) bool { return l.Period > fixed.local.Period })
		if end < 0 || i == len(replaced)-1 {
			end = len(limits)
		}
		if end > first {
			q.addPart(first, end, fixed)
			first = end
		}
	}
	q.addPart(0, len(limits), nil)
}

func (q *Quota) addPart(first, end int, fixed *fixedLimit) {
	p := &part{
		local: q.local[first:end], shared: q.shared[first:end], first: first,
		fixed: fixed, hasRecord: q.spec.Changing, spec: &q.spec,
	}
	p.inRedis = sync.OnceValue(func() string { return q.describePart(p, nil) })
	q.parts = append(q.parts, p)
}

func (p *part) has(limit Limit) bool {
	return slices.ContainsFunc(p.local, func(s shape) bool { return s.Limit == limit })
}

// isRelatedTo reports whether an entry's usage counts for the part's limits; see Spec.Kind.
func (p *part) isRelatedTo(e entry) bool {
	if p.spec.Kind == 0 || e.kinds&p.spec.Kind != 0 || p.has(e.Limit) {
		return true
	}
	return (e.kinds == 0 || e.kinds&p.spec.GivenTo != 0) && !slices.Contains(p.spec.Unrelated, e.Limit)
}
