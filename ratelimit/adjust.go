package ratelimit

import (
	"context"
	"fmt"
	"time"
)

// Peek describes the key's bucket without spending from it. The Decision is Allowed if the bucket holds a token.
func (l *Limiter) Peek(ctx context.Context, key string, limit Limit) (Decision, error) {
	return l.Charge(ctx, key, limit, 0)
}

// Charge takes tokens whether the bucket holds them or not, for a cost that is known only after the work is done.
// The tokens that the bucket lacks become a debt, and the key is refused until the refill has paid the debt off.
// The Decision describes the bucket after the charge, as Peek would.
func (l *Limiter) Charge(ctx context.Context, key string, limit Limit, tokens int) (Decision, error) {
	return l.addSpent(ctx, key, limit, tokens, +1)
}

// Refund gives tokens back, but never fills the bucket past its burst. Other instances notice within a second. The
// Decision describes the bucket after the refund, as Peek would.
func (l *Limiter) Refund(ctx context.Context, key string, limit Limit, tokens int) (Decision, error) {
	return l.addSpent(ctx, key, limit, tokens, -1)
}

func (l *Limiter) addSpent(ctx context.Context, key string, limit Limit, tokens, sign int) (Decision, error) {
	q, err := l.quota(ctx, limit)
	if err != nil {
		return Decision{}, err
	}
	if tokens < 0 {
		return Decision{}, fmt.Errorf("%w: %d is negative", ErrCost, tokens)
	}
	return decisionOf(l.store.Add(q, l.store.Key(key), sign*tokens)[0]), nil
}

// Carry keeps a key's usage when its limit changes. The argument from is the old limit, to is the new limit, and
// ago is the time since the change, or 0 if it has just happened. Afterwards the key has spent at least as much
// under the new limit as under the old, less the new limit's refill since the change. So repeating a Carry does no
// harm. The Decision describes the new limit's bucket, as Peek would.
//
// If the new period is shorter, only its share of the usage counts. Usage beyond the new burst is a debt, which
// lasts no longer than the old bucket would have taken to refill.
func (l *Limiter) Carry(ctx context.Context, key string, from, to Limit, ago time.Duration) (Decision, error) {
	q, err := l.quota(ctx, to)
	if err != nil {
		return Decision{}, err
	}
	old, err := l.Peek(ctx, key, from)
	if err != nil {
		return Decision{}, err
	}
	share := min(1, float64(to.Period)/float64(from.Period))
	spent := share * from.refill(old.ResetAfter)
	spent -= max(to.refill(ago)-share*from.refill(ago), 0) // the old bucket has had its own refill
	spent = min(spent, float64(to.burst())+to.refill(old.ResetAfter))
	d := decisionOf(l.store.Raise(q, l.store.Key(key), max(spent, 0))[0])
	d.Degraded = d.Degraded || old.Degraded
	return d, nil
}
