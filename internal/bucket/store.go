// Package bucket keeps token buckets, in process or on Redis. Packages ratelimit and middleware validate their
// users' input, and leave the counting to a Store.
//
// A bucket's whole state is the time at which it is full again, so refilling takes no work. The code calls the wait
// until that time the "time to full". A time to full means a number of tokens only under one limit. So a fixed
// limit has a bucket of its own, and limits that can change are kept together in a usage record, which carries
// usage from one limit to another; see record.go.
//
// Start at Store.Take in store.go. A request is decided in these steps:
//
//  1. Store.Quota turns the request's limits into a Quota, and divides it into parts that can each be changed
//     atomically (quota.go, part.go).
//  2. Without Redis, or while Redis is unavailable, the buckets in process decide (local.go).
//  3. With Redis, a cached refusal or a lease of tokens may answer without a call (cached.go).
//  4. Otherwise the request joins a batch (batch.go), which spend.lua decides (script.go). A lone request
//     for one bucket goes to the redis_rate library instead (lone.go).
package bucket

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/metric"

	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// Options configures a Store. Its fields are documented in ratelimit.Options.
type Options struct {
	MaxKeys       int
	Lease         time.Duration
	OnOutage      Outage
	Prefix        string
	Budget        time.Duration
	Logger        *slog.Logger
	MeterProvider metric.MeterProvider
}

// Outage says how requests are decided while Redis is unavailable.
type Outage int

// These constants must have the same values as those of ratelimit.Outage, which is converted to Outage.
const (
	LimitLocally Outage = iota
	AllowAll
	DenyAll
)

func (o Options) validate() error {
	switch {
	case o.MaxKeys < 0:
		return fmt.Errorf("option MaxKeys %d: must not be negative", o.MaxKeys)
	case o.Lease < 0:
		return fmt.Errorf("option Lease %v: must not be negative", o.Lease)
	case o.OnOutage < LimitLocally || o.OnOutage > DenyAll:
		return fmt.Errorf("option OnOutage %d: want LimitLocally, AllowAll or DenyAll", o.OnOutage)
	}
	return nil
}

// Store holds the buckets and usage records of all keys. Trouble with Redis is not an error to its callers: the
// buckets in process and Options.OnOutage decide instead. A Store is safe for concurrent use.
type Store struct {
	local       *localBuckets
	shared      *sharedBuckets // nil in process
	onOutage    Outage
	seed        maphash.Seed
	quotas      [cachedQuotas]atomic.Pointer[Quota]
	counts      counts
	stopMetrics func() error
}

// New returns a Store on rdb, or in process if rdb is nil.
func New(rdb redis.UniversalClient, opts Options) (*Store, error) {
	cfg, err := redisconn.Config{Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger}.Resolve()
	err = errors.Join(err, opts.validate())
	if err != nil {
		return nil, err
	}
	maxKeys := cmp.Or(opts.MaxKeys, 1_000_000)
	s := &Store{local: newLocalBuckets(maxKeys), onOutage: opts.OnOutage, seed: maphash.MakeSeed()}
	if !redisconn.IsNil(rdb) {
		conn, err := redisconn.NewShards(rdb, cfg, needs)
		if err != nil {
			return nil, err
		}
		s.shared = newSharedBuckets(conn, cfg.Prefix, maxKeys, opts.Lease)
	}
	owner := metrics.Owner{Component: needs.Component, Prefix: cfg.Prefix}
	s.stopMetrics, err = metrics.Register(opts.MeterProvider, owner, s.metrics()...)
	if err != nil {
		s.disconnect()
		return nil, err
	}
	return s, nil
}

// Conn returns the Store's connection to Redis, or nil in process. Other code that calls Redis during a request
// should use this connection: it then shares the circuit breaker, and the request waits for one budget only.
func (s *Store) Conn() *redisconn.Shards {
	if s.shared == nil {
		return nil
	}
	return s.shared.conn
}

// Close stops the Store's goroutines and metrics. Later calls are decided as in an outage.
func (s *Store) Close() error {
	s.disconnect()
	return s.stopMetrics()
}

func (s *Store) disconnect() {
	if s.shared != nil {
		s.shared.conn.Close()
	}
}

// Key names the owner of some buckets.
type Key struct {
	Text string
	// Hash stands for the text in process, so that a long key takes no more memory.
	Hash uint64
}

// Key returns the Key for a text. Its Hash is valid only in this Store.
func (s *Store) Key(text string) Key { return Key{Text: text, Hash: maphash.String(s.seed, text)} }

// Take takes cost tokens under each of the quota's limits, if the buckets hold them. The cost must have passed
// Quota.CheckCost. An admission describes the limit with the fewest tokens left, and a refusal describes the limit
// with the longest wait.
func (s *Store) Take(q *Quota, key Key, cost int) Decision {
	d := s.decide(q, key, cost)
	s.counts.add(&d)
	return d
}

func (s *Store) decide(q *Quota, key Key, cost int) Decision {
	if s.shared == nil {
		return s.local.take(q, key, cost, monotonic())
	}
	d, err := s.shared.take(q, key, cost)
	if err == nil {
		return d
	}
	return s.inOutage(s.local.take(q, key, cost, monotonic()))
}

// Add charges tokens whether the buckets hold them or not. A negative number is a refund, and 0 reads the buckets
// without changing them. Add returns a Decision for each limit, which is Allowed if a token is left.
func (s *Store) Add(q *Quota, key Key, tokens int) []Decision {
	return s.adjust(q, key, action{verb: add, tokens: float64(tokens)})
}

// Raise charges each bucket just enough for its spent tokens to reach spent, and returns Decisions as Add does. The
// quota must have fixed limits: Spec.Changing must be false.
func (s *Store) Raise(q *Quota, key Key, spent float64) []Decision {
	return s.adjust(q, key, action{verb: raise, tokens: spent})
}

// adjust applies an action that cannot be refused: in Redis if it answers, and otherwise in process.
func (s *Store) adjust(q *Quota, key Key, a action) []Decision {
	if s.shared != nil {
		if toFull, err := s.shared.adjust(q, key, a); err == nil {
			return q.shared.describe(toFull)
		}
	}
	toFull := make([]int64, len(q.local))
	s.local.apply(q, key, a, monotonic(), toFull)
	decisions := q.local.describe(toFull)
	if s.shared != nil {
		for i, d := range decisions {
			decisions[i] = s.inOutage(d)
		}
	}
	return decisions
}

// inOutage applies Options.OnOutage to a decision of the buckets in process, and marks the result as Degraded.
func (s *Store) inOutage(d Decision) Decision {
	switch s.onOutage {
	case LimitLocally:
	case AllowAll:
		d = Decision{Allowed: true, Limit: d.Limit, Remaining: d.Limit.Burst}
	case DenyAll:
		d = Decision{Limit: d.Limit, RetryAfter: time.Second, ResetAfter: time.Second}
	}
	d.Degraded = true
	return d
}

// Reset refills a key's buckets under the given fixed limits, and deletes the records beside those buckets.
func (s *Store) Reset(key Key, limits ...Limit) error { return s.reset(key, s.fixedLimits(limits)) }

// ResetAll does what Reset does, and also deletes the key's own record. If canHavePlan is true, it takes one more
// round trip to find the buckets that a new record would inherit from, and refills them too; see inherit.go.
func (s *Store) ResetAll(key Key, limits []Limit, canHavePlan bool) error {
	if s.shared != nil && canHavePlan {
		plan, _ := s.shared.storedPlan(key) // if Redis fails here, the reset below reports the failure
		limits = slices.Concat(limits, plan)
	}
	return s.reset(key, append(s.fixedLimits(limits), nil))
}

// reset deletes a key's bucket and record under each limit. A nil limit stands for the key's own record.
func (s *Store) reset(key Key, limits []*fixedLimit) error {
	s.local.reset(key, limits)
	if s.shared == nil {
		return nil
	}
	if err := s.shared.reset(key, limits); err != nil {
		return fmt.Errorf("reset on this instance only: redis: %w", err)
	}
	return nil
}

// LastLimits returns the limits under which a key's record was last used, or none.
func (s *Store) LastLimits(key Key) []Limit {
	if s.shared != nil {
		if limits, err := s.shared.lastLimits(key); err == nil {
			return limits
		}
	}
	return s.local.lastLimits(key)
}

// origin is the zero of the monotonic clock. It lies in the past so that readings are positive.
var origin = time.Now().Add(-50 * 365 * 24 * time.Hour)

// monotonic returns the nanoseconds since origin. Changes of the wall clock do not affect it.
func monotonic() int64 { return int64(time.Since(origin)) }
