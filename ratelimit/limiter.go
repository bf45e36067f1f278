// Package ratelimit limits how often a key may act, with token buckets kept in
// process or shared through Redis. It knows nothing of HTTP.
package ratelimit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// ErrCost is returned for a cost that is negative, or that no bucket of the limit could ever pay.
var ErrCost = errors.New("ratelimit: impossible cost")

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

// Limiter admits a key at most burst + rate × time, plus what was refunded:
// summed over all instances while Redis answers and keeps the key, and on each
// instance otherwise. A key has one bucket for each Limit that it is asked with,
// and reaches Redis only as a digest. A Limiter is safe for concurrent use.
type Limiter struct {
	local       *localBuckets
	shared      *sharedBuckets // nil in process
	onOutage    Outage
	seed        maphash.Seed
	counts      counts
	stopMetrics func() error
}

// New returns a Limiter on rdb, or in process if rdb is nil. It succeeds while
// Redis is down, and picks it up later.
func New(rdb redis.UniversalClient, opts Options) (*Limiter, error) {
	cfg, err := redisconn.Config{Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger}.Resolve()
	if err = errors.Join(err, opts.validate()); err != nil {
		return nil, fmt.Errorf("ratelimit: %w", err)
	}
	maxKeys := cmp.Or(opts.MaxKeys, 1_000_000)
	l := &Limiter{local: newLocalBuckets(maxKeys), onOutage: opts.OnOutage, seed: maphash.MakeSeed()}
	if !redisconn.IsNil(rdb) {
		conn, err := redisconn.NewShards(rdb, cfg, needs)
		if err != nil {
			return nil, fmt.Errorf("ratelimit: %w", err)
		}
		l.shared = newSharedBuckets(conn, cfg.Prefix, maxKeys, opts.Lease)
	}
	if l.stopMetrics, err = metrics.Register(opts.MeterProvider, metrics.Owner{Component: "ratelimit", Prefix: cfg.Prefix}, l.metrics()...); err != nil {
		l.disconnect()
		return nil, fmt.Errorf("ratelimit: %w", err)
	}
	return l, nil
}

// Allow is AllowN at a cost of one token.
func (l *Limiter) Allow(ctx context.Context, key string, limit Limit) (Decision, error) {
	return l.AllowN(ctx, key, limit, 1)
}

// AllowN takes cost tokens from the key's bucket, or none if it holds fewer.
// It fails only for a bad limit, a cost outside 1 to the burst (ErrCost) or a
// context that has already ended. Trouble with Redis is not an error.
func (l *Limiter) AllowN(ctx context.Context, key string, limit Limit, cost int) (Decision, error) {
	b, err := l.bucket(ctx, key, limit)
	if err != nil {
		return Decision{}, err
	}
	if cost < 1 || cost > b.limit.Burst {
		return Decision{}, fmt.Errorf("%w: %d is not between 1 and the burst of %v", ErrCost, cost, limit)
	}
	d := l.decide(b, cost)
	l.counts.add(&d)
	return d, nil
}

func (l *Limiter) decide(b bucket, cost int) Decision {
	if l.shared == nil {
		return l.local.take(b, cost, monotonic())
	}
	d, err := l.shared.take(b, cost)
	if err == nil {
		return d
	}
	return l.inOutage(l.local.take(b, cost, monotonic()))
}

// inOutage returns the decision that Options.OnOutage makes of a local one.
func (l *Limiter) inOutage(d Decision) Decision {
	switch l.onOutage {
	case LimitLocally:
	case AllowAll:
		d = Decision{Allowed: true, Limit: d.Limit, Remaining: d.Limit.Burst}
	case DenyAll:
		d = Decision{Limit: d.Limit, RetryAfter: time.Second, ResetAfter: time.Second}
	}
	d.Degraded = true
	return d
}

// Reset refills the key's bucket. Other instances notice within a second.
func (l *Limiter) Reset(ctx context.Context, key string, limit Limit) error {
	b, err := l.bucket(ctx, key, limit)
	if err != nil {
		return err
	}
	l.local.reset(b)
	if l.shared != nil {
		if err := l.shared.reset(b); err != nil {
			return fmt.Errorf("ratelimit: reset on this instance only: redis: %w", err)
		}
	}
	return nil
}

// Close stops the Limiter's goroutines and leaves the Redis client open.
// Later calls decide as in an outage.
func (l *Limiter) Close() error {
	l.disconnect()
	return l.stopMetrics()
}

func (l *Limiter) disconnect() {
	if l.shared != nil {
		l.shared.conn.Close()
	}
}

// bucket identifies one key under one limit.
type bucket struct {
	key   string
	limit Limit  // with Burst filled in
	id    uint64 // a seeded hash of both, so a long key takes no more memory
}

func (l *Limiter) bucket(ctx context.Context, key string, limit Limit) (bucket, error) {
	if err := cmp.Or(limit.Validate(), ctx.Err()); err != nil {
		return bucket{}, err
	}
	limit.Burst = limit.burst()
	return bucket{key: key, limit: limit, id: maphash.String(l.seed, key) ^ maphash.Comparable(l.seed, limit)}, nil
}

// origin anchors monotonic. It lies in the past so that readings are positive.
var origin = time.Now().Add(-50 * 365 * day)

func monotonic() int64 { return int64(time.Since(origin)) }
