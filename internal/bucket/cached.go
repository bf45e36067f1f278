package bucket

import (
	"math"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
)

const (
	// refusalTTL bounds how long a refusal is repeated without asking Redis, and
	// so how long a reset or a refund on another instance goes unnoticed.
	refusalTTL = int64(time.Second)
	// maxStatesOfKey bounds the quotas of one key that have a cached state.
	maxStatesOfKey = 16
)

// cachedStates is what an instance remembers of the buckets in Redis: refusals that it can repeat, and leases of
// tokens that it can spend. Both save calls to Redis. It is safe for concurrent use.
type cachedStates struct {
	byKey *boundedmap.Map[uint64, statesOfKey]
	lease int64 // Options.Lease
}

func newCachedStates(maxKeys int, lease time.Duration) *cachedStates {
	return &cachedStates{byKey: boundedmap.New[uint64, statesOfKey](maxKeys), lease: int64(lease)}
}

// cachedState is the state of one key's quota as Redis last reported it. Other instances mostly take tokens, so
// Redis seldom holds more than this state does. A cost that this state cannot pay is therefore refused without
// asking Redis, until trustedUntil.
type cachedState struct {
	quota        uint64 // Quota.ID
	toFull       []int64
	askedAt      int64 // earlier than Redis measured toFull, so askedAt+toFull is never later than the truth
	roundTrip    time.Duration
	trustedUntil int64

	leased     int // tokens paid for and not yet spent
	lastLease  int // the tokens that the latest lease began with
	leaseUntil int64
}

type statesOfKey []cachedState

// Worth implements boundedmap.Entry. It is the time until the key's last refusal or lease expires.
func (states statesOfKey) Worth(now int64) float64 {
	var until int64
	for i := range states {
		until = max(until, states[i].trustedUntil, states[i].leaseUntil)
	}
	return float64(until - now)
}

// of returns the cached state of a quota, or nil if there is none.
func (states statesOfKey) of(q *Quota) *cachedState {
	for i := range states {
		if states[i].quota == q.ID {
			return &states[i]
		}
	}
	return nil
}

// answer decides a request from a lease or a cached refusal, if it can. Otherwise it returns the number of future
// callers that the call to Redis should lease tokens for.
func (cs *cachedStates) answer(q *Quota, key Key, cost int) (d Decision, ahead int, answered bool) {
	shard := cs.byKey.Lock(key.Hash)
	defer shard.Unlock()
	states, _ := shard.Get(key.Hash)
	state := states.of(q)
	if state == nil {
		return d, 0, false
	}
	now := monotonic()
	elapsed := int64(math.Ceil(float64(now-state.askedAt) / sharedTick))
	toFull := make([]int64, 0, usualLimits)
	for _, ticks := range state.toFull {
		toFull = append(toFull, max(ticks-elapsed, 0))
	}

	if now < state.leaseUntil && state.leased >= cost {
		state.leased -= cost
		return q.shared.admission(q.shared.without(state.leased, toFull, toFull[:0])), 0, true
	}
	if _, wait := q.shared.longestWait(toFull, cost); wait > 0 && now < state.trustedUntil {
		d = q.shared.refusal(toFull, cost)
		d.RetryAfter += state.roundTrip
		return d, 0, true
	}
	return d, cs.nextLease(q, state, toFull, now) / cost, false
}

// nextLease returns the number of tokens to lease with the next call. The number grows while leases are used up
// before they expire. It is at most the refill during one lease, and at most a quarter of the tokens above half a
// bucket, so that a key near its limit gets no lease and is counted exactly.
func (cs *cachedStates) nextLease(q *Quota, state *cachedState, toFull []int64, now int64) int {
	if now >= state.leaseUntil+cs.lease {
		return 0
	}
	tokens := 4*state.lastLease + 4
	if now >= state.leaseUntil {
		tokens = 2 * (state.lastLease - state.leased)
	}
	for i, s := range q.shared {
		spare := (s.left(toFull[i]) - s.Burst/2) / 4
		refill := int(float64(cs.lease) / s.tick / float64(s.interval))
		tokens = min(tokens, spare, refill)
	}
	return max(tokens, 0)
}

// remember caches the results of a batch's calls. The batch was sent at the monotonic time sent.
func (cs *cachedStates) remember(calls []call, sent int64) {
	roundTrip := time.Duration(monotonic() - sent)
	for i := range calls {
		if c := &calls[i]; c.action.verb == take && c.allowed != needsInherited {
			cs.rememberTake(c, sent, roundTrip)
		}
	}
	// Charges and refunds come last, since the script may have run them after a take that was added later.
	for i := range calls {
		if c := &calls[i]; c.action.verb != take && !c.action.isPeek() {
			cs.rememberChange(c)
		}
	}
}

// rememberTake caches the result of a take: a refusal if the bucket ran out, and a lease if tokens were taken
// ahead.
func (cs *cachedStates) rememberTake(c *call, sent int64, roundTrip time.Duration) {
	refuses := c.allowed < c.callers || c.leavesNoToken()
	shard := cs.byKey.Lock(c.key.Hash)
	defer shard.Unlock()
	states, found := shard.Get(c.key.Hash)
	state := states.of(c.quota)
	if state == nil {
		if !refuses && cs.lease == 0 {
			return
		}
		states = slices.Insert(states[:min(len(states), maxStatesOfKey-1)], 0, cachedState{quota: c.quota.ID})
		state = &states[0]
		shard.Put(c.key.Hash, states, found, sent)
	}

	state.toFull, state.askedAt, state.roundTrip = c.toFull, sent, roundTrip
	state.trustedUntil = 0
	if refuses {
		state.trustedUntil = sent + refusalTTL
	}
	leased := max(c.allowed-c.callers, 0) * int(c.action.tokens)
	keepsOldLease := leased == 0 && state.leased != 0 && sent < state.leaseUntil
	if cs.lease > 0 && !keepsOldLease {
		state.leased, state.lastLease, state.leaseUntil = leased, leased, sent+cs.lease
	}
}

// rememberChange ends a key's cached refusals after a charge or a refund, which has made them out of date.
func (cs *cachedStates) rememberChange(c *call) {
	shard := cs.byKey.Lock(c.key.Hash)
	defer shard.Unlock()
	states, _ := shard.Get(c.key.Hash)
	for i := range states {
		states[i].trustedUntil = 0
		if c.leavesNoToken() {
			states[i].leased = 0 // or leased tokens would admit a key that is in debt
		}
	}
}

func (c *call) leavesNoToken() bool {
	_, wait := c.quota.shared.longestWait(c.toFull, 1)
	return wait > 0
}

func (cs *cachedStates) forget(key Key) { forget(cs.byKey, key.Hash) }
