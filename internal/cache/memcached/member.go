package memcached

import (
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

const (
	// quickTick is the pause between ticks while something is awaited.
	quickTick = 20 * time.Millisecond
	// signLife is the TTL of a sign of life, and so how long a new instance waits for a fresh one.
	signLife = 2 * time.Second
)

// Member stands in for fleet.Heartbeat among instances that share only memcached, and so do not know of each other.
//
// After an outage the instances cannot tell when all of them have sent what was pending, so they allow a second
// for that. Once a second, each also writes a random value, its sign of life, to a key that they share. An
// instance that starts and sees no fresh sign invalidates everything, since anything may have been written while
// no instance ran. A Member is safe for concurrent use.
type Member struct {
	store       *Store
	prefix      string
	invalidator *invalidate.Invalidator
	tasks       *background.Group
	logger      *slog.Logger

	recovered   atomic.Uint64 // the count of outages that the fleet has recovered from
	established atomic.Bool   // nothing is left in the cache from a time without instances
	mixed       atomic.Bool   // see protocol.go

	mu        sync.Mutex // held through a tick, and guards the fields below
	signKey   string     // the key of the signs of life; "" until Arrive
	firstSign string     // the sign that this instance found at first
	arrivedAt time.Time  // when it found that sign
	signedAt  time.Time  // when it last wrote a sign
	renewedAt time.Time  // when it last renewed its open intents
	outages   uint64     // the outage count at the last tick
	resumedAt time.Time  // the time of the first tick after the last outage
}

// NewMember returns a Member that trusts nothing until Start and Arrive.
func NewMember(s *Store, prefix string, tasks *background.Group, logger *slog.Logger) *Member {
	m := &Member{store: s.Background(), prefix: prefix, tasks: tasks, logger: logger}
	m.recovered.Store(math.MaxUint64)
	return m
}

// Start runs the member's ticks in the background, until the tasks stop.
func (m *Member) Start(invalidator *invalidate.Invalidator) {
	m.invalidator = invalidator
	m.tasks.Go(func() {
		for m.tasks.Sleep(quickTick) {
			_ = m.tick() // after a failure, the next tick tries again
		}
	})
}

// Arrive waits until the instance is established on a database. It gives up if memcached fails, and the background
// ticks then go on trying. Call it after Start.
func (m *Member) Arrive(database string) {
	m.mu.Lock()
	m.signKey = m.prefix + ":alive:" + database
	m.mu.Unlock()
	for {
		if err := m.tick(); err != nil || m.established.Load() {
			return
		}
		if !m.tasks.Sleep(quickTick) {
			return
		}
	}
}

// Recovered reports whether entries may be trusted, given the present outage count.
func (m *Member) Recovered(outages uint64) bool {
	return outages == m.recovered.Load() && m.established.Load() && !m.mixed.Load()
}

// Current implements invalidate.Member. It is always true, since the catalog holds only this instance's own needs.
func (*Member) Current() bool { return true }

// Wake implements invalidate.Member. It does nothing, since the next tick is at most quickTick away.
func (*Member) Wake() {}

// Leave sends what is pending, if it can.
func (m *Member) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.invalidator.Retry() // the caller learns of a failure from Pending
}

// tick renews the open intents if that is due, and sends what is pending. About once a second it also looks for
// other protocols, and leaves a sign of life.
func (m *Member) tick() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.store.Reachable() {
		return breaker.ErrDown
	}
	if outages := m.store.Outages(); outages != m.outages {
		m.outages = outages
		m.resumedAt = time.Now()
		m.invalidator.RequireRetry()
	}
	if time.Since(m.renewedAt) >= intentTTL/3 {
		m.renewedAt = time.Now()
		_ = m.invalidator.RenewIntents() // a failure requires a retry, which follows below
	}
	if err := m.invalidator.Retry(); err != nil {
		return err
	}
	if time.Since(m.resumedAt) >= fleet.HeartbeatEvery {
		m.recovered.Store(m.outages)
	}
	if m.signKey == "" || time.Since(m.signedAt) < fleet.HeartbeatEvery {
		return nil
	}
	if err := m.followProtocols(); err != nil {
		return err
	}
	if !m.established.Load() {
		return m.establish()
	}
	return m.sign()
}

// establish marks the instance as established once the sign of life changes, which shows that another instance is
// running. If there is no sign, or it does not change within signLife, establish first invalidates everything.
func (m *Member) establish() error {
	var sign [1]string
	if err := m.store.Read([]string{m.signKey}, sign[:]); err != nil {
		return err
	}
	if m.arrivedAt.IsZero() {
		m.arrivedAt = time.Now()
		m.firstSign = sign[0]
	}
	if sign[0] == "" || time.Since(m.arrivedAt) >= signLife {
		if err := m.invalidateAll(); err != nil {
			return err
		}
	} else if sign[0] == m.firstSign {
		return nil
	}
	m.established.Store(true)
	return m.sign()
}

func (m *Member) invalidateAll() error {
	set := m.invalidator.NewChangeSet()
	set.PurgeAll(everything.Table)
	return m.invalidator.Forward(set)
}

func (m *Member) sign() error {
	m.signedAt = time.Now()
	return m.store.Write(store.Item{Key: m.signKey, Value: keytext.Random(), TTL: signLife})
}
