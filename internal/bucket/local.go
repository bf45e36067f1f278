package bucket

import (
	"github.com/ginshield/ginshield/internal/boundedmap"
)

// localBuckets keeps buckets and records in process. It does what spend.lua does in Redis, and
// TestProcessAndRedisAgree checks that the two give the same results.
type localBuckets struct {
	buckets *boundedmap.Map[uint64, localBucket]
	records *boundedmap.Map[uint64, *record]
}

func newLocalBuckets(maxKeys int) *localBuckets {
	return &localBuckets{
		buckets: boundedmap.New[uint64, localBucket](maxKeys),
		records: boundedmap.New[uint64, *record](maxKeys),
	}
}

type localBucket struct {
	fullAt  int64
	window  float32 // the time to full of an empty bucket
	refused bool    // the last request was refused
}

// Worth implements boundedmap.Entry. It is the share of the bucket that is spent, plus one for a client that is
// being refused, since evicting that client's bucket would hand it a new burst.
func (b localBucket) Worth(now int64) float64 {
	spent := float64(b.fullAt-now) / float64(b.window)
	if b.refused && spent > 0 {
		return spent + 1
	}
	return spent
}

// localID returns the map key of a key's bucket under a limit, and of the record beside that bucket. For a nil
// limit it returns the map key of the key's own record.
func (f *fixedLimit) localID(key Key) uint64 {
	if f == nil {
		return key.Hash
	}
	return key.Hash ^ f.id
}

// usualLimits is the number of limits for which a decision allocates nothing.
const usualLimits = 4

func (l *localBuckets) take(q *Quota, key Key, cost int, now int64) Decision {
	toFull := append(make([]int64, 0, usualLimits), make([]int64, len(q.local))...)
	if l.apply(q, key, action{verb: take, tokens: float64(cost)}, now, toFull) {
		return q.local.admission(toFull)
	}
	return q.local.refusal(toFull, cost)
}

// apply does an action on each part of a quota in turn, and reports whether all parts allowed it. It writes each
// limit's resulting time to full into toFull.
func (l *localBuckets) apply(q *Quota, key Key, a action, now int64, toFull []int64) bool {
	allowed := true
	for _, p := range q.parts {
		if p.hasRecord {
			allowed = l.applyToRecord(p, key, a, allowed, now, toFull)
		} else {
			toFull[p.first], allowed = l.applyToBucket(p, key, a, allowed, now)
		}
	}
	return allowed
}

// applyToBucket does an action on a part that is one bucket. If an earlier part has refused, it only reads the
// bucket.
func (l *localBuckets) applyToBucket(
	p *part, key Key, a action, allowedSoFar bool, now int64,
) (toFull int64, allowed bool) {
	s, id := &p.fixed.local, p.fixed.localID(key)
	shard := l.buckets.Lock(id)
	defer shard.Unlock()
	now = shard.Advance(now)
	b, found := shard.Get(id)
	toFull = max(b.fullAt-now, 0)
	if !allowedSoFar || a.isPeek() {
		return toFull, allowedSoFar
	}
	allowed = a.fits(s, toFull)
	if allowed {
		toFull = a.after(s, toFull)
	}
	if allowed || !b.refused {
		shard.Put(id, localBucket{fullAt: now + toFull, window: float32(s.window), refused: !allowed}, found, now)
	}
	return toFull, allowed
}

// applyToRecord does an action on a part that has a record, and reports whether the action is still allowed. A peek
// works on a copy of the record, so that peeking under other limits changes nothing.
func (l *localBuckets) applyToRecord(p *part, key Key, a action, allowedSoFar bool, now int64, toFull []int64) bool {
	id := p.fixed.localID(key)
	shard := l.records.Lock(id)
	defer shard.Unlock()
	now = shard.Advance(now)
	r, found := shard.Get(id)
	if !found || a.isPeek() {
		r = r.clone()
	}
	var allowed bool
	if p.fixed == nil {
		allowed, _ = r.apply(p, a, allowedSoFar, now, toFull)
	} else {
		allowed = l.applyBesideBucket(r, p, id, a, allowedSoFar, now, toFull)
	}
	if !found && !a.isPeek() {
		shard.Put(id, r, found, now)
	}
	return allowed
}

// applyBesideBucket is record.apply for a record that is kept in step with a fixed limit's bucket.
func (l *localBuckets) applyBesideBucket(
	r *record, p *part, id uint64, a action, allowedSoFar bool, now int64, toFull []int64,
) bool {
	s := &p.fixed.local
	shard := l.buckets.Lock(id)
	defer shard.Unlock()
	now = shard.Advance(now)
	b, found := shard.Get(id)
	r.readBucket(s, b.fullAt, now)
	allowed, changed := r.apply(p, a, allowedSoFar, now, toFull)
	if (allowed || changed) && !a.isPeek() {
		fullAt := r.writeBucket(p, s, a, now)
		shard.Put(id, localBucket{fullAt: fullAt, window: float32(s.window), refused: !allowed}, found, now)
	}
	return allowed
}

func (l *localBuckets) reset(key Key, limits []*fixedLimit) {
	for _, limit := range limits {
		forget(l.records, limit.localID(key))
		forget(l.buckets, limit.localID(key))
	}
}

func forget[V boundedmap.Entry](m *boundedmap.Map[uint64, V], id uint64) {
	shard := m.Lock(id)
	defer shard.Unlock()
	shard.Delete(id)
}

func (l *localBuckets) lastLimits(key Key) (limits []Limit) {
	shard := l.records.Lock(key.Hash)
	defer shard.Unlock()
	r, found := shard.Get(key.Hash)
	if !found {
		return nil
	}
	for _, e := range r.entries {
		if e.current {
			limits = append(limits, e.Limit)
		}
	}
	return limits
}
