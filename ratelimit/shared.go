package ratelimit

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/go-redis/redis_rate/v10"

	"github.com/ginshield/ginshield/internal/breaker"
	"github.com/ginshield/ginshield/internal/link"
	"github.com/ginshield/ginshield/internal/table"
)

// sharedBuckets decides through redis_rate, and asks it as seldom as it can:
// a refusal is remembered, and callers that wait on one bucket share one call.
type sharedBuckets struct {
	link  *link.Link
	rate  *redis_rate.Limiter
	lease time.Duration
	memos *table.Table[uint64, memo]
	calls atomic.Int64
}

// round is the callers of one bucket who go to Redis together. The first of
// them makes the call, when the round before has closed turn.
type round struct {
	costs     []int
	decisions []Decision
	err       error
	turn      chan struct{}
	done      chan struct{}
}

// nobodyWaits marks a bucket whose call is on its way with no round behind it.
var nobodyWaits = &round{}

func newSharedBuckets(l *link.Link, maxKeys int, lease time.Duration) *sharedBuckets {
	return &sharedBuckets{link: l, rate: redis_rate.NewLimiter(scripter{link: l}), lease: lease, memos: table.New[uint64, memo](maxKeys)}
}

func (sb *sharedBuckets) take(b bucket, cost int) (Decision, error) {
	s, now := shapeOf(b.limit), monotonic()
	shard := sb.memos.Lock(b.id)
	m, found := shard.Get(b.id)
	if d, ok := m.answer(s, cost, now); ok {
		if d.Allowed {
			shard.Put(b.id, m, found, now)
		}
		shard.Unlock()
		return d, nil
	}
	if !sb.link.Up() {
		shard.Unlock()
		return Decision{}, breaker.ErrDown
	}
	r := m.next
	switch r {
	case nil:
		r, m.next = &round{}, nobodyWaits
	case nobodyWaits:
		r = &round{turn: make(chan struct{}), done: make(chan struct{})}
		m.next = r
	}
	place := len(r.costs)
	r.costs = append(r.costs, cost)
	ahead := m.ahead(s, sb.lease, now)
	shard.Put(b.id, m, found, now)
	shard.Unlock()

	if place > 0 {
		<-r.done
	} else {
		sb.lead(b, s, r, ahead)
	}
	return r.decisions[place], r.errorFor(place)
}

// errorFor spares the callers who were decided before a later call failed.
func (r *round) errorFor(place int) error {
	if r.decisions[place].Allowed {
		return nil
	}
	return r.err
}

func (sb *sharedBuckets) lead(b bucket, s shape, r *round, ahead int) {
	if r.turn != nil {
		<-r.turn
		defer close(r.done)
	}
	sent := monotonic()
	debt, leased := sb.settle(b, s, r, ahead)

	shard := sb.memos.Lock(b.id)
	defer shard.Unlock()
	m, found := shard.Get(b.id)
	if r.err == nil {
		// Redis measured the debt after sent, so this never overstates it.
		m.fullAt, m.trustedUntil, m.roundTrip = sent+debt, 0, time.Duration(monotonic()-sent)
		if s.tokens(debt) == 0 || !r.decisions[len(r.costs)-1].Allowed {
			m.trustedUntil = sent + denialMemory
		}
		if sb.lease > 0 && (leased > 0 || m.leased == 0 || sent >= m.leaseUntil) {
			m.leased, m.lastLease, m.leaseUntil = int32(leased), int32(leased), sent+int64(sb.lease)
		}
	}
	if m.next == nobodyWaits {
		m.next = nil
	} else if m.next != nil {
		close(m.next.turn)
		m.next = nobodyWaits
	}
	if m.Worth(sent) > 0 {
		shard.Put(b.id, m, found, sent)
	} else {
		shard.Delete(b.id)
	}
}

// settle asks for all the round's tokens at once. Each answer tells how many
// are left, so it asks again for the callers who fit, and refuses the others.
func (sb *sharedBuckets) settle(b bucket, s shape, r *round, ahead int) (debt int64, leased int) {
	r.decisions = make([]Decision, len(r.costs))
	key := b.redisKey(sb.link.Prefix)
	for room := b.limit.Burst; ; ahead = 0 {
		sum := r.eachFitting(room, func(int, int) {})
		if sum == 0 {
			break
		}
		ahead = min(ahead, room-sum)
		sb.calls.Add(1)
		result, err := sb.rate.AllowN(context.Background(), key, s.inRedis, sum+ahead)
		if err != nil {
			r.err = err
			return 0, 0
		}
		debt = int64(result.ResetAfter)
		if result.Allowed == 0 {
			room = min(s.tokens(debt), sum+ahead-1)
			continue
		}
		r.eachFitting(room, func(place, paid int) {
			after := sum + ahead - paid
			r.decisions[place] = s.admission(debt-int64(float64(after)*s.interval), result.Remaining+after)
		})
		room, leased = result.Remaining, leased+ahead
	}
	for place, cost := range r.costs {
		if !r.decisions[place].Allowed {
			r.decisions[place] = s.refusal(debt, cost)
		}
	}
	return debt, leased
}

// eachFitting visits, in order of arrival, the undecided callers whose costs
// fit in room together. It passes the running sum and returns the total.
func (r *round) eachFitting(room int, visit func(place, sum int)) (sum int) {
	for place, cost := range r.costs {
		if !r.decisions[place].Allowed && cost <= room-sum {
			sum += cost
			visit(place, sum)
		}
	}
	return sum
}

func (sb *sharedBuckets) reset(b bucket) error {
	err := sb.link.Do(link.Cmd(1, "del", b.redisKey(sb.link.Prefix)))
	shard := sb.memos.Lock(b.id)
	defer shard.Unlock()
	if m, found := shard.Get(b.id); found {
		shard.Put(b.id, memo{next: m.next}, found, 0)
	}
	return err
}
