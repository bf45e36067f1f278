package bucket

import (
	"hash/maphash"
	"slices"
	"sync"
)

// part is what of a quota can be changed in one atomic step, even on a Cluster: a bucket, a record, or one of each.
type part struct {
	// local and shared are the quota's limits that it counts, from the index first on.
	local, shared shapes
	first         int
	// fixed is the bucket's limit, or nil.
	fixed     *fixedLimit
	hasRecord bool
	spec      *Spec
	// inRedis describes the part to spend.lua.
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
		id := maphash.Comparable(s.seed, limit)
		fixed = append(fixed, &fixedLimit{id: id, name: bucketName(limit), local: localShape(limit), shared: sharedShape(limit)})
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
	// Each limit is kept in step with one that it replaces: that with the next period that is no shorter, or else the longest.
	first, replaced := 0, q.store.fixedLimits(q.spec.Replaced)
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
