// Package blacklist bans addresses, networks and users: by hand, from imported lists, and
// automatically after repeated strikes. It knows nothing of HTTP. Start with [New], [Blacklist.Ban]
// and [Blacklist.Check].
//
// It works like this:
//
//  1. Each instance keeps a copy of all bans in memory, the mirror. A check reads only the mirror.
//  2. A ban or an unban is a record with a version. It goes into the mirror first. One script then
//     stores it in Redis and publishes it on a feed, which the other instances follow.
//  3. After an outage, a gap in the feed or a loss of Redis's data, an instance compares its mirror
//     with Redis, and each side gets the records that it lacks.
//
// An imported list is one record, which names the list's entries stored in chunks. Strikes are
// counted in memory and summed in Redis, where a script makes the ban.
//
// In the source, start in blacklist.go, and go on to record.go, mirror.go and syncer.go.
package blacklist

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gaissmai/bart"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// sweepEvery is how often expired records are removed, from the mirror and from Redis.
const sweepEvery = 10 * time.Second

// Blacklist holds bans. A ban holds on its own instance when Ban returns, and
// on every instance connected to the same Redis within a second. Checks read a
// local mirror and make no network call. A Blacklist is safe for concurrent use.
type Blacklist struct {
	mirror       *mirror
	allowedNets  bart.Lite
	allowedUsers map[Subject]bool
	own          []ownNetworks // an import that covers any of these gets a warning
	subscribers  []*subscriber
	strikes      *strikes // nil if automatic bans are off
	syncer       *syncer  // nil without Redis
	onBan        func(Ban)
	onUnban      func(Subject)
	log          *slog.Logger
	counts       counts
	loggedAt     atomic.Int64 // Unix seconds of the last log line about an automatic ban
	importing    sync.Mutex   // held while a list changes; checks never take it

	stop        context.CancelFunc
	running     sync.WaitGroup
	subscribing *background.Group
	stopMetrics func() error
}

// New returns a Blacklist that shares its bans through rdb, or keeps them in process if rdb is nil.
// It loads the stored bans before it returns. If Redis is down, New still succeeds, and the
// Blacklist connects and loads them when Redis is back.
func New(rdb redis.UniversalClient, opts Options) (*Blacklist, error) {
	b, err := build(rdb, opts)
	if err != nil {
		return nil, fmt.Errorf("blacklist: %w", err)
	}
	return b, nil
}

// build is New without the package's name in front of its errors.
func build(rdb redis.UniversalClient, opts Options) (*Blacklist, error) {
	cfg, cfgErr := redisconn.Config{Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger}.Resolve()
	auto, autoErr := opts.AutoBan.resolve()
	b := &Blacklist{mirror: newMirror(), onBan: opts.OnBan, onUnban: opts.OnUnban, log: cfg.Logger}
	subscribers, subscribersErr := newSubscribers(b, opts.Subscriptions)
	allowlistErr := b.setAllowlist(opts.Allowlist)
	err := errors.Join(cfgErr, autoErr, subscribersErr, allowlistErr)
	if err != nil {
		return nil, err
	}
	b.subscribers = subscribers
	b.own = newOwnNetworks(opts.TrustedProxies, slices.Collect(b.allowedNets.All()))
	if auto.Strikes > 0 {
		b.strikes = newStrikes(b, auto)
	}
	if !redisconn.IsNil(rdb) {
		conn, err := redisconn.New(rdb, cfg, needs)
		if err != nil {
			return nil, err
		}
		b.syncer = newSyncer(b, conn)
	}
	b.start()
	owner := metrics.Owner{Component: "blacklist", Prefix: cfg.Prefix}
	b.stopMetrics, err = metrics.Register(opts.MeterProvider, owner, b.metrics()...)
	if err != nil {
		b.halt()
		return nil, err
	}
	return b, nil
}

func (b *Blacklist) setAllowlist(entries []string) error {
	b.allowedUsers = map[Subject]bool{}
	for _, entry := range entries {
		s, err := parseSubject(entry)
		if err != nil {
			return fmt.Errorf("option Allowlist: %w", err)
		}
		if s.network.IsValid() {
			b.allowedNets.Insert(s.network)
		} else {
			b.allowedUsers[s] = true
		}
	}
	return nil
}

func (b *Blacklist) start() {
	ctx, stop := context.WithCancel(context.Background())
	b.stop = stop
	b.subscribing = background.NewGroup()
	b.every(ctx, sweepEvery, b.mirror.sweep)
	if b.syncer != nil {
		b.syncer.start(ctx)
		if b.strikes != nil {
			b.every(ctx, sendStrikesEvery, b.strikes.sendQueued)
		}
	}
	for _, s := range b.subscribers {
		b.subscribing.Go(func() { s.run(b.subscribing) })
	}
}

// every starts a goroutine that calls work once in each period, until ctx ends.
func (b *Blacklist) every(ctx context.Context, period time.Duration, work func()) {
	b.running.Go(func() {
		tick := time.NewTicker(period)
		defer tick.Stop()
		for {
			select {
			case <-tick.C:
				work()
			case <-ctx.Done():
				return
			}
		}
	})
}

// Check reports whether s is banned, and returns the ban, which may be on a wider network. A
// subject on the allowlist is never banned. Check makes no network call.
func (b *Blacklist) Check(s Subject) (Ban, bool) {
	ban, banned := b.mirror.check(s)
	if !banned || b.allowed(s) {
		return Ban{}, false
	}
	return ban, true
}

// allowed reports whether the allowlist covers all of s.
func (b *Blacklist) allowed(s Subject) bool {
	if s.network.IsValid() {
		return b.allowedNets.LookupPrefix(s.network)
	}
	return b.allowedUsers[s]
}

// Close stops the Blacklist's goroutines and leaves the Redis client open.
func (b *Blacklist) Close() error {
	b.halt()
	return b.stopMetrics()
}

// halt stops the goroutines and waits for them.
func (b *Blacklist) halt() {
	b.stop()
	b.subscribing.Stop()
	b.subscribing.Wait() // subscribers need the connection to give up their claims, so it closes later
	if b.syncer != nil {
		b.syncer.follower.Interrupt()
		b.syncer.conn.Close()
	}
	b.running.Wait()
}
