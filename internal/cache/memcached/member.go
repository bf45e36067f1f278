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
	// signLife is how long a sign of life lasts, and so how long a new instance waits for a fresh one.
	signLife = 2 * time.Second
)

// Member stands in for fleet.Heartbeat among instances that share only memcached, and so do not know of each other.
//
// After an outage they cannot tell when all have sent what was pending, so they allow a second for it.
// And each leaves a sign of life once a second. One that starts and sees no fresh sign invalidates
// everything, since anything may have been written while no instance ran. It is safe for concurrent use.
type Member struct {
	store       *Store
	prefix      string
	invalidator *invalidate.Invalidator
	tasks       *background.Group
	logger      *slog.Logger

	recovered   atomic.Uint64 // the count of outages that the fleet has recovered from
	established atomic.Bool
	mixed       atomic.Bool // see protocol.go

	mu        sync.Mutex // held through a tick, and guards the fields below
	signKey   string     // "" until Arrive
	firstSign string
	arrivedAt time.Time
	signedAt  time.Time
	renewedAt time.Time
	outages   uint64
	resumedAt time.Time
}

// NewMember returns one that trusts nothing until Start and Arrive.
func NewMember(s *Store, prefix string, tasks *background.Group, logger *slog.Logger) *Member {
	m := &Member{store: s.Background(), prefix: prefix, tasks: tasks, logger: logger}
	m.recovered.Store(math.MaxUint64)
	return m
}

// Start ticks in the background.
func (m *Member) Start(invalidator *invalidate.Invalidator) {
	m.invalidator = invalidator
	m.tasks.Go(func() {
		for m.tasks.Sleep(quickTick) {
			_ = m.tick() // the next one tries again
		}
	})
}

// Arrive waits until the instance is established on a database, or cannot be for now.
func (m *Member) Arrive(database string) {
	m.mu.Lock()
	m.signKey = m.prefix + ":alive:" + database
	m.mu.Unlock()
	for m.tick() == nil && !m.established.Load() && m.tasks.Sleep(quickTick) {
		continue
	}
}

// Recovered reports whether the entries may be believed after so many outages.
func (m *Member) Recovered(outages uint64) bool {
	return outages == m.recovered.Load() && m.established.Load() && !m.mixed.Load()
}

// Current implements invalidate.Member. The catalog is this instance's own.
func (*Member) Current() bool { return true }

// Wake implements invalidate.Member. The next tick is never far.
func (*Member) Wake() {}

// Leave sends what is pending, if it can.
func (m *Member) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.invalidator.Retry() // Pending tells
}

func (m *Member) tick() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.store.Reachable() {
		return breaker.ErrDown
	}
	if outages := m.store.Outages(); outages != m.outages {
		m.outages, m.resumedAt = outages, time.Now()
		m.invalidator.RequireRetry()
	}
	if time.Since(m.renewedAt) >= intentTTL/3 {
		m.renewedAt = time.Now()
		_ = m.invalidator.RenewIntents() // a failure is pending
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

func (m *Member) establish() error {
	var sign [1]string
	if err := m.store.Read([]string{m.signKey}, sign[:]); err != nil {
		return err
	}
	if m.arrivedAt.IsZero() {
		m.arrivedAt, m.firstSign = time.Now(), sign[0]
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
