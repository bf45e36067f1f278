package bucket

import (
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"sync"
)

// ErrCost is ratelimit.ErrCost.
var ErrCost = errors.New("ratelimit: impossible cost")

// Spec describes a Quota.
type Spec struct {
	// Limits all apply. There must be one at least.
	Limits []Limit
	// Changing keeps the usage in the key's record, where other limits will find it. The fields below need it.
	Changing bool
	// Replaced is the fixed limits in whose place Limits apply.
	Replaced []Limit
	// Unrelated is limits that are for other requests of the key. They share its record, but not its usage.
	Unrelated []Limit
	// Inherited is limits whose buckets may hold usage from before there were records; see inherit.go.
	Inherited []Limit
}

// Quota is a set of limits, and the places where a key's usage under them is kept. It never changes.
type Quota struct {
	// ID is the same for two quotas if paying one pays the other.
	ID uint64
	// Separate holds a quota for each bucket that other quotas can share. For a record, that is the quota itself.
	Separate []*Quota

	store         *Store
	spec          Spec // with each list in order
	specHash      uint64
	local, shared shapes // of spec.Limits
	// parts are asked in turn. After one has refused, the rest are only looked at.
	parts []*part
}

// part is what can be changed in one atomic step, even on a Cluster: a bucket, a record, or one of each.
type part struct {
	// first and end give the quota's limits that it counts.
	first, end int
	hasRecord  bool
	// fixed is the bucket's limit, or nil.
	fixed *fixedLimit
	// inRedis describes the part to spend.lua.
	inRedis func() string
}

// fixedLimit is a limit that has a bucket of its own.
type fixedLimit struct {
	id            uint64
	name          string // in its buckets' keys
	local, shared shape
}

// cachedQuotas is the size of a table in which each hash has one place.
const cachedQuotas = 4096

// Quota returns the quota for a spec. It usually finds one, and then allocates nothing.
func (s *Store) Quota(spec Spec) *Quota {
	hash := maphash.Comparable(s.seed, spec.Changing)
	for _, limits := range [][]Limit{spec.Limits, spec.Replaced, spec.Unrelated, spec.Inherited} {
		hash = s.hash(hash, limits)
	}
	place := &s.quotas[hash%cachedQuotas]
	q := place.Load()
	if q == nil || q.specHash != hash {
		q = s.newQuota(Spec{
			Limits: InOrder(spec.Limits), Changing: spec.Changing,
			Replaced: InOrder(spec.Replaced), Unrelated: InOrder(spec.Unrelated), Inherited: InOrder(spec.Inherited),
		})
		q.specHash = hash
		place.Store(q)
	}
	return q
}

// hash continues a hash with a list of limits.
func (s *Store) hash(sum uint64, limits []Limit) uint64 {
	const prime = 1099511628211 // FNV's
	for _, limit := range limits {
		sum = (sum ^ maphash.Comparable(s.seed, limit)) * prime
	}
	return (sum + 1) * prime
}

// InOrder returns a copy of some limits: each once, with its burst, and the shortest period first.
func InOrder(limits []Limit) []Limit {
	ordered := make([]Limit, len(limits))
	for i, limit := range limits {
		ordered[i] = limit.WithBurst()
	}
	slices.SortFunc(ordered, Limit.Compare)
	return slices.Compact(ordered)
}

func (s *Store) newQuota(spec Spec) *Quota {
	q := &Quota{ID: s.hash(maphash.Comparable(s.seed, spec.Changing), spec.Limits), store: s, spec: spec}
	for _, limit := range spec.Limits {
		q.local = append(q.local, localShape(limit))
		q.shared = append(q.shared, sharedShape(limit))
	}
	if spec.Changing {
		// The longest period is the likeliest to refuse, and then nothing has been spent in vain.
		for _, limit := range slices.Backward(s.fixedLimits(spec.Replaced)) {
			q.addPart(part{end: len(spec.Limits), hasRecord: true, fixed: limit})
		}
		q.addPart(part{end: len(spec.Limits), hasRecord: true})
	} else {
		for i, limit := range s.fixedLimits(spec.Limits) {
			q.addPart(part{first: i, end: i + 1, fixed: limit})
		}
	}
	if spec.Changing || len(spec.Limits) == 1 {
		q.Separate = []*Quota{q}
		return q
	}
	for _, limit := range spec.Limits {
		q.Separate = append(q.Separate, s.Quota(Spec{Limits: []Limit{limit}}))
	}
	return q
}

func (s *Store) fixedLimits(limits []Limit) (fixed []*fixedLimit) {
	for _, limit := range InOrder(limits) {
		id := maphash.Comparable(s.seed, limit)
		fixed = append(fixed, &fixedLimit{id: id, name: bucketName(limit), local: localShape(limit), shared: sharedShape(limit)})
	}
	return fixed
}

func (q *Quota) addPart(p part) {
	p.inRedis = sync.OnceValue(func() string { return q.describePart(&p, nil) })
	q.parts = append(q.parts, &p)
}

// CheckCost returns an error that wraps ErrCost, unless each limit could pay the cost.
func (q *Quota) CheckCost(cost int) error {
	for _, limit := range q.spec.Limits {
		if cost < 1 || cost > limit.Burst {
			return fmt.Errorf("%w: %d is not between 1 and the burst of %d", ErrCost, cost, limit.Burst)
		}
	}
	return nil
}
