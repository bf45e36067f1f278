package bucket

import (
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
)

// ErrCost is the error for a cost that can never be paid. Package ratelimit exports it.
var ErrCost = errors.New("ratelimit: impossible cost")

// Kinds is a set of kinds of request, with a bit for each kind. The middleware's kinds are HTTP methods.
type Kinds uint8

// Spec describes a Quota.
type Spec struct {
	// Limits all apply. There must be at least one.
	Limits []Limit
	// Changing keeps the usage in the key's record, so that it carries over when the key's limits change. The
	// fields below count only if Changing is true.
	Changing bool
	// Replaced lists the fixed limits that an override replaces with Limits.
	Replaced []Limit
	// Kind is the request's kind, such as a read or a write, if each kind may have limits of its own. Otherwise it
	// is 0.
	//
	// An old limit that the key has had only for other kinds shares the key's record, but its usage is not carried
	// over to Limits. The exception is a change of plan: the usage is carried over if GivenTo has one of those
	// other kinds, and the old limit is not in Unrelated.
	Kind Kinds
	// GivenTo is all the kinds that Limits are known to be given to.
	GivenTo Kinds
	// Unrelated lists limits that are known to be given only to kinds other than Kind.
	Unrelated []Limit
	// Inherited lists limits whose buckets may hold usage that release 399d22c stored; see inherit.go.
	Inherited []Limit
}

// Quota is a set of limits, and the places where a key's usage under them is kept. It never changes.
type Quota struct {
	// ID is the same for two quotas if paying one pays the other.
	ID uint64
	// Separate splits the quota into a quota for each bucket, since other quotas can share single buckets with it.
	// A quota with one limit, or with a record, is not split: Separate holds only the quota itself.
	Separate []*Quota

	store         *Store
	spec          Spec // with each list in order
	specHash      uint64
	local, shared shapes // of spec.Limits
	// parts are asked in turn. After one part has refused, the later parts are read but not charged.
	parts []*part
}

// cachedQuotas is the size of Store.quotas, a direct-mapped cache in which each spec's hash has one place.
const cachedQuotas = 4096

// Quota returns the quota for a spec. The quota is usually cached, and then the call allocates nothing.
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

// hash mixes a list of limits into the hash sum.
func (s *Store) hash(sum uint64, limits []Limit) uint64 {
	const prime = 1099511628211 // FNV's
	for _, limit := range limits {
		sum = (sum ^ maphash.Comparable(s.seed, limit)) * prime
	}
	return (sum + 1) * prime
}

// InOrder returns a sorted copy of limits, with the shortest period first, default bursts filled in and no
// duplicates.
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

// CheckCost returns an error that wraps ErrCost, unless the cost is between 1 and the burst of every limit.
func (q *Quota) CheckCost(cost int) error {
	for _, limit := range q.spec.Limits {
		if cost < 1 || cost > limit.Burst {
			return fmt.Errorf("%w: %d is not between 1 and the burst of %d", ErrCost, cost, limit.Burst)
		}
	}
	return nil
}
