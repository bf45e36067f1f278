package bucket

import (
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
)

// ErrCost is ratelimit.ErrCost.
var ErrCost = errors.New("ratelimit: impossible cost")

// Kinds is a set, with a bit for each.
type Kinds uint8

// Spec describes a Quota.
type Spec struct {
	// Limits all apply. There must be one at least.
	Limits []Limit
	// Changing keeps the usage in the key's record, where other limits will find it. The fields below need it.
	Changing bool
	// Replaced is the fixed limits in whose place Limits apply.
	Replaced []Limit
	// Kind is the one kind of request, such as a read or a write, if each kind may have limits of its own. Limits that
	// a key has had only for other kinds share its record, but their usage is not carried over. It is carried all the
	// same if Limits are known to be given to one of those kinds too, and the old limit is not among Unrelated.
	Kind Kinds
	// GivenTo is all the kinds that Limits are known to be given to.
	GivenTo Kinds
	// Unrelated is limits that are known only for other kinds.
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

// cachedQuotas is the size of a table in which each hash has one place.
const cachedQuotas = 4096

// Quota returns the quota for a spec. It usually finds one, and then allocates nothing.
func (s *Store) Quota(spec Spec) *Quota {
	hash := maphash.Comparable(s.seed, spec.Changing) + uint64(spec.Kind)<<8 + uint64(spec.GivenTo)
	for _, limits := range [][]Limit{spec.Limits, spec.Replaced, spec.Unrelated, spec.Inherited} {
		hash = s.hash(hash, limits)
	}
	place := &s.quotas[hash%cachedQuotas]
	q := place.Load()
	if q == nil || q.specHash != hash {
		q = s.newQuota(Spec{
			Limits: InOrder(spec.Limits), Changing: spec.Changing, Kind: spec.Kind, GivenTo: spec.GivenTo,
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
	q.divide()
	if spec.Changing || len(spec.Limits) == 1 {
		q.Separate = []*Quota{q}
		return q
	}
	for _, limit := range spec.Limits {
		q.Separate = append(q.Separate, s.Quota(Spec{Limits: []Limit{limit}}))
	}
	return q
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
