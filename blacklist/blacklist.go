// Package blacklist bans addresses, networks and users: by hand, from imported
// lists, and automatically after repeated strikes. It knows nothing of HTTP.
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

const sweepEvery = 10 * time.Second

// Blacklist holds bans. A ban holds on its own instance when Ban returns, and
// on every instance connected to the same Redis within a second. Checks read a
// local mirror and make no network call. A Blacklist is safe for concurrent use.
type Blacklist struct {
	mirror       *mirror
	allowedNets  bart.Lite
	allowedUsers map[Subject]bool
	own          []ownNetworks // that an import warns of
	subscribers  []*subscriber
	strikes      *strikes // nil if automatic bans are off
	syncer       *syncer  // nil in process
	onBan        func(Ban)
	onUnban      func(Subject)
	log          *slog.Logger
	counts       counts
	loggedAt     atomic.Int64 // Unix seconds of the last line about an automatic ban
	importing    sync.Mutex   // one change of the lists at a time; checks never take it

	stop        context.CancelFunc
	running     sync.WaitGroup
	subscribing *background.Group
	stopMetrics func() error
}

// New returns a Blacklist on rdb, or in process if rdb is nil. It loads the
// stored bans before it returns. It succeeds while Redis is down, and picks it
// up later.
func New(rdb redis.UniversalClient, opts Options) (*Blacklist, error) {
	b, err := build(rdb, opts)
	if err != nil {
		return nil, fmt.Errorf("blacklist: %w", err)
	}
	return b, nil
}

func build(rdb redis.UniversalClient, opts Options) (*Blacklist, error) {
	cfg, cfgErr := redisconn.Config{Prefix: opts.Prefix, Budget: opts.Budget, Logger: opts.Logger}.Resolve()
	auto, autoErr := opts.AutoBan.resolve()
	b := &Blacklist{mirror: newMirror(), onBan: opts.OnBan, onUnban: opts.OnUnban, log: cfg.Logger}
	subscribers, err := newSubscribers(b, opts.Subscriptions)
	err = errors.Join(cfgErr, autoErr, err, b.allow(opts.Allowlist))
	if err != nil {
		return nil, err
	}
	b.subscribers, b.own = subscribers, newOwnNetworks(opts.TrustedProxies, slices.Collect(b.allowedNets.All()))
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
	b.stopMetrics, err = metrics.Register(opts.MeterProvider, metrics.Owner{Component: "blacklist", Prefix: cfg.Prefix}, b.metrics()...)
	if err != nil {
		b.halt()
		return nil, err
	}
	return b, nil
}

func (b *Blacklist) allow(entries []string) error {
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
	b.stop, b.subscribing = stop, background.NewGroup()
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

// Check returns the ban that covers s, if there is one and s is not allowlisted.
func (b *Blacklist) Check(s Subject) (Ban, bool) {
	ban, banned := b.mirror.check(s)
	if !banned || b.allowed(s) {
		return Ban{}, false
	}
	return ban, true
}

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

func (b *Blacklist) halt() {
	b.stop()
	b.subscribing.Stop()
	b.subscribing.Wait() // they give up their claims over the connection
	if b.syncer != nil {
		b.syncer.follower.Interrupt()
		b.syncer.conn.Close()
	}
	b.running.Wait()
}
