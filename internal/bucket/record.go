package bucket

import (
	"math"
	"slices"
)

// A record holds a key's usage under each limit that the key has had lately. If a request has other limits than the
// previous request, the usage is first carried over to the new limits, and then the request is decided. Both happen
// in one atomic step, so instances that disagree about a key's limits still count together.
//
// An override replaces fixed limits, but an instance goes on spending the fixed limits' buckets until it has heard
// of the override. So an overridden key also has a record beside each of those buckets:
//
//  1. If the bucket has been used since the record last saw it, that counts as a change of limits.
//  2. After each request, the record's usage is carried to the bucket.
//
// The second step also leaves the usage in the bucket for when the override ends.

// maxEntries bounds the limits that a record keeps besides a request's own.
const maxEntries = 16

type record struct {
	entries []entry
	refused bool // the last request was refused
}

// entry is a record's usage under one limit.
type entry struct {
	*shape
	fullAt int64
	// current is true if the limit applied to the latest request that is related to it; see part.isRelatedTo.
	current bool
	kinds   Kinds // of the requests that the entry has counted
}

// Worth implements boundedmap.Entry. A record is worth as much as the bucket of its most spent limit would be.
func (r *record) Worth(now int64) (worth float64) {
	for _, e := range r.entries {
		worth = max(worth, localBucket{fullAt: e.fullAt, window: float32(e.window), refused: r.refused}.Worth(now))
	}
	return worth
}

// clone returns a copy of the record's entries, or an empty record if r is nil.
func (r *record) clone() *record {
	if r == nil {
		return &record{}
	}
	return &record{entries: slices.Clone(r.entries)}
}

// entry returns the entry for a limit, and adds one if there is none. The pointer is valid until the next call.
func (r *record) entry(s *shape) *entry {
	for i := range r.entries {
		if r.entries[i].Limit == s.Limit {
			return &r.entries[i]
		}
	}
	r.entries = append(r.entries, entry{shape: s})
	return &r.entries[len(r.entries)-1]
}

// apply does an action under all of a part's limits, or under none. For each limit, it raises toFull to the
// record's time to full. It reports whether the action was allowed, and whether the limits have changed.
func (r *record) apply(p *part, a action, allowedSoFar bool, now int64, toFull []int64) (allowed, changed bool) {
	changed = r.hasOtherLimits(p)
	if changed {
		r.changeLimits(p, now)
	}
	allowed = allowedSoFar
	for i := range p.local {
		e := r.entry(&p.local[i])
		allowed = allowed && a.fits(e.shape, e.toFull(now))
	}
	for i := range p.local {
		e := r.entry(&p.local[i])
		if allowed {
			e.fullAt = now + a.after(e.shape, e.toFull(now))
		}
		if allowed || changed {
			e.kinds |= p.spec.Kind
		}
		toFull[p.first+i] = max(toFull[p.first+i], e.toFull(now))
	}
	r.refused = !allowed
	return allowed, changed
}

func (e *entry) toFull(now int64) int64 { return max(e.fullAt-now, 0) }

// hasOtherLimits reports whether the latest related request had other limits than the part's.
func (r *record) hasOtherLimits(p *part) bool {
	same := 0
	for _, e := range r.entries {
		switch {
		case e.current && p.has(e.Limit):
			same++
		case e.current && p.isRelatedTo(e):
			return true
		}
	}
	return same < len(p.local)
}

// changeLimits makes the part's limits the current ones. Each starts with the highest usage that any related entry
// carries over to it. Other entries are kept, up to maxEntries, while they are current or hold usage.
func (r *record) changeLimits(p *part, now int64) {
	before := r.entries
	r.entries = make([]entry, 0, len(p.local))
	for i := range p.local {
		next := entry{shape: &p.local[i], current: true}
		for _, e := range before {
			if e.Limit == next.Limit {
				next.kinds = e.kinds
			}
			if p.isRelatedTo(e) {
				next.fullAt = max(next.fullAt, now+carried(e.shape, next.shape, e.toFull(now)))
			}
		}
		r.entries = append(r.entries, next)
	}
	for _, e := range before {
		e.current = e.current && !p.isRelatedTo(e)
		stillMatters := e.current || e.fullAt > now
		hasRoom := len(r.entries) < len(p.local)+maxEntries
		if !p.has(e.Limit) && stillMatters && hasRoom {
			r.entries = append(r.entries, e)
		}
	}
}

// carried converts a time to full under the limit from into a time to full under the limit to, with the same tokens
// spent. If the new period is shorter, only its share of the usage counts. A debt lasts no longer than the old
// bucket would take to refill.
func carried(from, to *shape, toFull int64) int64 {
	if from.Limit == to.Limit {
		return toFull
	}
	share := min(1, float64(to.Period)/float64(from.Period))
	spent := float64(toFull) / float64(from.interval) * share
	return int64(min(math.Ceil(spent*float64(to.interval)), float64(to.window+toFull)))
}

// readBucket copies the state of the bucket beside the record into the record. If the bucket has been used since
// the record last saw it, no entry stays current, so the request counts as a change of limits.
func (r *record) readBucket(s *shape, fullAt, now int64) {
	e := r.entry(s)
	hasMoved := max(fullAt, now) != max(e.fullAt, now)
	e.fullAt = fullAt
	if hasMoved {
		for i := range r.entries {
			r.entries[i].current = false
		}
	}
}

// writeBucket carries the record's usage to the fixed limit s after an action. It returns the time at which the
// bucket beside the record is full, for the caller to store.
func (r *record) writeBucket(p *part, s *shape, a action, now int64) (fullAt int64) {
	toFull := r.entry(s).toFull(now)
	if !p.has(s.Limit) {
		if a.tokens < 0 {
			toFull = a.after(s, toFull)
		}
		for i := range p.local {
			toFull = max(toFull, carried(&p.local[i], s, r.entry(&p.local[i]).toFull(now)))
		}
	}
	r.entry(s).fullAt = now + toFull
	return now + toFull
}
