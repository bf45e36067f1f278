// Package ratelimit limits how often a key may act, with token buckets kept in process or shared through Redis. It
// knows nothing of HTTP.
//
// A [Limit] describes a bucket: how many tokens it holds, and how fast it refills. [Limiter.Allow] takes a token
// from the bucket of a key and a limit, and returns a [Decision]. On Redis, all instances spend the same buckets.
// Concurrent calls share a round trip, and a refusal is repeated from memory for up to a second, so a flood costs
// Redis little. While Redis is unavailable, [Options.OnOutage] decides.
//
// To read the source, start in limiter.go. The buckets themselves are in internal/bucket.
package ratelimit

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/bucket"
)

// ErrCost is returned for a cost that is negative, or that no bucket of the limit could ever pay.
var ErrCost = bucket.ErrCost

// Decision is the answer to one request. A refusal is a result, not an error.
type Decision struct {
	Allowed bool
	// Degraded is true if Redis was unavailable or refused the call, and Options.OnOutage decided.
	Degraded bool
	// Limit is the limit that was applied, with its Burst filled in.
	Limit Limit
	// Remaining is the number of whole tokens left.
	Remaining int
	// RetryAfter is the wait until the same cost can be paid; 0 if Allowed.
	RetryAfter time.Duration
	// ResetAfter is the wait until the bucket is full.
	ResetAfter time.Duration
}

func decisionOf(d bucket.Decision) Decision {
	return Decision{
		Allowed: d.Allowed, Degraded: d.Degraded, Limit: Limit(d.Limit),
		Remaining: d.Remaining, RetryAfter: d.RetryAfter, ResetAfter: d.ResetAfter,
	}
}

// Limiter admits a key at most burst + rate × time, plus what was refunded:
// summed over all instances while Redis answers and keeps the key, and on each
// instance otherwise. A key has one bucket for each Limit that it is asked with,
// and reaches Redis only as a digest. A Limiter is safe for concurrent use.
type Limiter struct{ store *bucket.Store }

// New returns a Limiter on rdb, or in process if rdb is nil. It succeeds while Redis is down, and the Limiter
// starts to use Redis once it answers.
func New(rdb redis.UniversalClient, opts Options) (*Limiter, error) {
	store, err := bucket.New(rdb, bucket.Options{
		MaxKeys: opts.MaxKeys, Lease: opts.Lease, OnOutage: bucket.Outage(opts.OnOutage),
		Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger, MeterProvider: opts.MeterProvider,
	})
	if err != nil {
		return nil, fmt.Errorf("ratelimit: %w", err)
	}
	return &Limiter{store}, nil
}

// Allow is AllowN at a cost of one token.
func (l *Limiter) Allow(ctx context.Context, key string, limit Limit) (Decision, error) {
	return l.AllowN(ctx, key, limit, 1)
}

// AllowN takes cost tokens from the key's bucket, or none if it holds fewer.
// It fails only for a bad limit, a cost outside 1 to the burst (ErrCost) or a
// context that has already ended. Trouble with Redis is not an error.
func (l *Limiter) AllowN(ctx context.Context, key string, limit Limit, cost int) (Decision, error) {
	q, err := l.quota(ctx, limit)
	if err != nil {
		return Decision{}, err
	}
	if err := q.CheckCost(cost); err != nil {
		return Decision{}, err
	}
	return decisionOf(l.store.Take(q, l.store.Key(key), cost)), nil
}

// Reset refills the key's bucket. Other instances notice within a second.
func (l *Limiter) Reset(ctx context.Context, key string, limit Limit) error {
	if _, err := l.quota(ctx, limit); err != nil {
		return err
	}
	if err := l.store.Reset(l.store.Key(key), bucket.Limit(limit)); err != nil {
		return fmt.Errorf("ratelimit: %w", err)
	}
	return nil
}

// Close stops the Limiter's goroutines and leaves the Redis client open.
// Later calls decide as in an outage.
func (l *Limiter) Close() error { return l.store.Close() }

// quota returns the store's quota for one limit. It fails if the limit is invalid or ctx has ended.
func (l *Limiter) quota(ctx context.Context, limit Limit) (*bucket.Quota, error) {
	if err := cmp.Or(limit.Validate(), ctx.Err()); err != nil {
		return nil, err
	}
	return l.store.Quota(bucket.Spec{Limits: []bucket.Limit{bucket.Limit(limit)}}), nil
}
