// Package blacklist bans addresses, networks and users: by hand, from imported
// lists, and automatically after repeated strikes. It knows nothing of HTTP.
package blacklist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gaissmai/bart"
	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/ipset"
	"github.com/ginshield/ginshield/internal/metrics"
	"github.com/ginshield/ginshield/internal/redisconn"
)

// ErrNotStored says that a change holds on this instance but has not reached
// Redis. It is sent when Redis is back, if the instance is still running.
var ErrNotStored = errors.New("blacklist: in force on this instance only, until Redis is back")

// Permanent is the duration of a ban that does not end.
const Permanent time.Duration = math.MaxInt64

const (
	maxReason  = 1024
	sweepEvery = 10 * time.Second
)

// Ban is one ban in force.
type Ban struct {
	Subject   Subject   `json:"subject"`
	Reason    string    `json:"reason"`
	Until     time.Time `json:"until,omitzero"` // zero if permanent
	Automatic bool      `json:"automatic"`
	Source    string    `json:"source,omitempty"` // the imported list that holds it, if any
}

// Blacklist holds bans. A ban holds on its own instance when Ban returns, and
// on every instance connected to the same Redis within a second. Checks read a
// local mirror and make no network call. A Blacklist is safe for concurrent use.
type Blacklist struct {
	mirror       *mirror
	allowedNets  bart.Lite
	allowedUsers map[Subject]bool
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
	err := errors.Join(cfgErr, autoErr, b.allow(opts.Allowlist))
	if err != nil {
		return nil, err
	}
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
	if b.stopMetrics, err = metrics.Register(opts.MeterProvider, metrics.Owner{Component: "blacklist", Prefix: cfg.Prefix}, b.metrics()...); err != nil {
		b.halt()
		return nil, err
	}
	return b, nil
}

func (b *Blacklist) allow(entries []string) error {
	b.allowedUsers = map[Subject]bool{}
	for _, entry := range entries {
		s, err := ParseSubject(entry)
		if err != nil {
			return fmt.Errorf("option Allowlist: %q is not an address, a CIDR or user:<id>", entry)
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
	b.every(ctx, sweepEvery, b.mirror.sweep)
	if b.syncer != nil {
		b.syncer.start(ctx)
		if b.strikes != nil {
			b.every(ctx, sendStrikesEvery, b.strikes.sendQueued)
		}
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

// Ban bans s for a duration, or for good with Permanent, replacing any ban of
// the same subject. With ErrNotStored the returned ban is in force here.
func (b *Blacklist) Ban(ctx context.Context, s Subject, duration time.Duration, reason string) (Ban, error) {
	if duration <= 0 {
		return Ban{}, fmt.Errorf("blacklist: duration %v must be positive, or Permanent", duration)
	}
	if len(reason) > maxReason {
		return Ban{}, fmt.Errorf("blacklist: the reason has %d bytes, more than %d", len(reason), maxReason)
	}
	r := record{kind: manual, text: reason}
	if duration != Permanent {
		r.until = time.Now().Add(duration).UnixMilli()
	}
	err := b.put(ctx, s, r)
	if err != nil && !errors.Is(err, ErrNotStored) {
		return Ban{}, err
	}
	b.announce(r.ban(s))
	return r.ban(s), err
}

// Unban lifts the ban of exactly this subject and forgets its strikes. It also
// takes the subject off imported lists, until they are imported again. A wider
// ban that covers the subject stays.
func (b *Blacklist) Unban(ctx context.Context, s Subject) error {
	_, wasBanned := b.mirror.check(s)
	r := record{kind: tombstone, until: time.Now().Add(tombstoneTTL).UnixMilli()}
	for _, l := range b.mirror.allLists() {
		if entry, ok := l.set.Covering(s.network); ok && entry == s.network {
			// It masks the entry for as long as that import stands.
			r.until, r.version = 0, max(r.version, l.record.version+1)
		}
	}
	err := b.put(ctx, s, r)
	if err != nil && !errors.Is(err, ErrNotStored) {
		return err
	}
	b.log.Info("ginshield: ban lifted", "subject", s.String(), "was_banned", wasBanned)
	return err
}

func (b *Blacklist) put(ctx context.Context, s Subject, r record) error {
	if s == (Subject{}) {
		return errors.New("blacklist: the subject is empty")
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	b.notifyUnban(s, r.after(record{}))
	r, _ = b.mirror.update(s, func(old record) (record, bool) { return r.after(old), true })
	b.mirror.exempt(s, r)
	b.strikes.restart(s, r)
	if b.syncer == nil {
		return nil
	}
	if r.exempts() {
		if _, err := b.syncer.save(exemptField+s.String(), r); err != nil {
			return err
		}
	}
	r, err := b.syncer.save(s.String(), r)
	b.mirror.merge(s, r)
	return err
}

// notifyUnban calls the hook for a tombstone that is news, rather than history being loaded.
func (b *Blacklist) notifyUnban(s Subject, r record) {
	if b.onUnban != nil && r.kind == tombstone && time.Since(time.UnixMilli(r.version)) < time.Minute {
		b.onUnban(s)
	}
}

func (b *Blacklist) announce(ban Ban) {
	until := "permanent"
	if !ban.Until.IsZero() {
		until = ban.Until.Format(time.RFC3339)
	}
	if !ban.Automatic {
		b.counts.manual.Add(1)
		b.log.Info("ginshield: banned", "subject", ban.Subject.String(), "until", until, "reason", ban.Reason)
	} else if total, now := b.counts.automatic.Add(1), time.Now().Unix(); b.loggedAt.Swap(now) != now {
		// One line a second at most, or a botnet would write the log.
		b.log.Info("ginshield: banned automatically", "subject", ban.Subject.String(), "until", until, "reason", ban.Reason, "so_far", total)
	}
	if b.onBan != nil {
		b.onBan(ban)
	}
}

// All yields the bans in force in a stable order: single bans by subject, then
// each imported list.
func (b *Blacklist) All() iter.Seq[Ban] {
	return func(yield func(Ban) bool) {
		records, lists := b.mirror.snapshot()
		subjects := slices.SortedFunc(maps.Keys(records), func(x, y Subject) int {
			return cmp.Or(cmp.Compare(x.user, y.user), ipset.Compare(x.network, y.network))
		})
		for _, s := range subjects {
			if r := records[s]; r.bans() && !yield(r.ban(s)) {
				return
			}
		}
		for _, l := range lists {
			for network := range l.set.All() {
				if s := (Subject{network: network}); b.mirror.listed(s, l) && !yield(l.ban(s)) {
					return
				}
			}
		}
	}
}

// Close stops the Blacklist's goroutines and leaves the Redis client open.
func (b *Blacklist) Close() error {
	b.halt()
	return b.stopMetrics()
}

func (b *Blacklist) halt() {
	b.stop()
	if b.syncer != nil {
		b.syncer.follower.Interrupt()
		b.syncer.conn.Close()
	}
	b.running.Wait()
}
