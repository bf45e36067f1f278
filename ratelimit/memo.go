package ratelimit

import (
	"math"
	"time"
)

// denialMemory bounds how long a refusal is repeated without asking Redis, and
// so how long a Reset on another instance goes unnoticed.
const denialMemory = int64(time.Second)

// memo is what an instance remembers of a bucket in Redis, to ask it less.
type memo struct {
	// Other instances can only add debt, so a cost that this debt cannot pay is
	// refused without asking, until trustedUntil.
	fullAt       int64
	trustedUntil int64
	roundTrip    time.Duration // by which fullAt may be early

	leased     int32 // tokens paid for and not yet spent
	lastLease  int32 // the size of that lease
	leaseUntil int64

	next *round // non-nil while a call for this bucket is on its way
}

func (m memo) Worth(now int64) float64 {
	if m.next != nil {
		return math.Inf(1)
	}
	return float64(max(m.trustedUntil, m.leaseUntil) - now)
}

// answer decides from memory if it can.
func (m *memo) answer(s shape, cost int, now int64) (Decision, bool) {
	debt := m.fullAt - now
	if now < m.leaseUntil && int(m.leased) >= cost {
		m.leased -= int32(cost)
		return s.admission(debt, s.tokens(debt)+int(m.leased)), true
	}
	if now < m.trustedUntil && s.wait(debt, cost) > 0 {
		d := s.refusal(debt, cost)
		d.RetryAfter += m.roundTrip
		return d, true
	}
	return Decision{}, false
}

// ahead is the number of tokens to lease with the next call. It grows while
// leases are used up in time, and stays within the refill of one lease and a
// quarter of the tokens above half a bucket, so a key near its limit is exact.
func (m *memo) ahead(s shape, lease time.Duration, now int64) int {
	if now >= m.leaseUntil+int64(lease) {
		return 0
	}
	want := 4*int(m.lastLease) + 4
	if now >= m.leaseUntil {
		want = 2 * int(m.lastLease-m.leased)
	}
	spare := (s.tokens(m.fullAt-now) - s.limit.Burst/2) / 4
	return max(0, min(want, spare, int(float64(lease)/s.interval), math.MaxInt32/8))
}
