// Package cluster keeps track of the instances that share a cache, and of what
// they cache. Both are in one Redis hash, the membership, which every instance
// renews with a heartbeat once a second. It answers two questions.
//
// Has every writer heard of this lookup? A worker has no lookups, and learns
// what to invalidate from the catalog. If a new lookup cached at once:
//
//  1. Instance A declares the lookup and caches row 7.
//  2. Worker B, which has not seen the new catalog, updates row 7.
//  3. Nobody invalidates, and A serves the old row.
//
// So each heartbeat reports the last view that its instance has applied, and a
// lookup caches only when all of them have reached the view that holds it.
//
// May an invalidation have been lost? After an outage, every instance sends what it
// could not send before, and nobody trusts the store until all have. An instance that
// stops its heartbeats has died or is cut off, and the two look alike. With a journal,
// each of its commits was written down first: in Redis, from where another instance
// replays it, or else in the database. Without one, nobody knows what it wrote, and the
// whole cache is flushed. So it is when Redis has lost data, or has gone back in time.
package cluster

import (
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

const (
	// startWait bounds how long a new instance or lookup waits for the others.
	startWait = 2 * time.Second
	// quickTick is the longest pause between ticks while something is awaited.
	quickTick = 50 * time.Millisecond
)

// Invalidator is what the heartbeat needs of package invalidate.
type Invalidator interface {
	RequireRetry(Flush)
	Pending() bool
	Retry() error
	Replay(changeSet string) error
	InvalidateTables(*Catalog) error
	CommitsInProgress() bool
	ExtendUntracked()
	Fence(resetFilters bool) error
}

// Journal is what the heartbeat needs of package journal.
type Journal interface {
	Usable() bool
	HasTriggersOn(table string) bool
	CaughtUp(outages uint64) bool
	CountJoin() (number int64, ok bool)
	Joins() (int64, bool)
}

// Config connects a Heartbeat to the rest of the cache.
type Config struct {
	Redis   *redisconn.Conn // for background work; nil without Redis, when this instance knows no other
	Servers breaker.Group
	// Store and Prefix serve on memcached alone, where there is no membership.
	Store   store.Store
	Prefix  string
	Journal Journal
	// OnView is called with each view that has been applied, and the time at which it was asked for.
	OnView func(v View, asked time.Time)
	// WakePeers asks the other instances to send their heartbeats now.
	WakePeers func() error
	Tasks     *background.Group
	Logger    *slog.Logger
}

// Heartbeat is the loop that keeps this instance's catalog current, and that
// decides when the store may be believed. It is safe for concurrent use.
type Heartbeat struct {
	cfg          Config
	invalidator  Invalidator
	member       *member // nil without Redis
	declarations declarations
	wake         chan struct{}

	catalog atomic.Pointer[Catalog]
	lease   atomic.Pointer[lease]
	// recovered is the count of outages that the whole fleet has recovered from.
	recovered atomic.Uint64
	// established is true once nothing is left in the store from a time without instances; see join.go.
	established atomic.Bool
	// mixed is true while some member speaks another protocol; see protocol.go.
	mixed atomic.Bool

	mu         sync.Mutex // held through a tick, and guards the fields below; no request takes it
	applied    View
	settled    bool   // as of the last tick
	join       int64  // this instance's number from the journal, or 0
	outages    uint64 // those that an applied view has followed
	resumedAt  int64  // the time of that view, until every member has applied one as new
	peersWoken time.Time
	arrival    *arrival // nil before the first tick
	arriving   bool     // Arrive has been called
	database   string   // what Arrive was given
}

// lease is the last heartbeat that Redis answered.
type lease struct {
	view    View
	asked   time.Time
	outages uint64
}

// NewHeartbeat returns a Heartbeat that trusts nothing until Start.
func NewHeartbeat(cfg Config) *Heartbeat {
	h := &Heartbeat{cfg: cfg, wake: make(chan struct{}, 1)}
	if cfg.Redis != nil {
		h.member = newMember(cfg.Redis)
	}
	h.catalog.Store(NewCatalog(nil))
	h.lease.Store(&lease{})
	h.recovered.Store(math.MaxUint64)
	return h
}

// Start sends the first heartbeats, and the others in the background.
func (h *Heartbeat) Start(invalidator Invalidator) {
	h.invalidator = invalidator
	_, _ = h.tickTwice() // the loop tries again
	if len(h.cfg.Servers) > 0 {
		h.cfg.Tasks.Go(h.loop)
	}
}

// ID names this instance among View.Members. It is "" without Redis.
func (h *Heartbeat) ID() string {
	if h.member == nil {
		return ""
	}
	return h.member.id
}

// View returns the last one that this instance was given.
func (h *Heartbeat) View() View { return h.lease.Load().view }

// Current reports whether this instance is surely in the membership still. Only then
// does every new lookup wait for it, so that its catalog has all that is cached.
func (h *Heartbeat) Current() bool {
	if h.member == nil {
		return true
	}
	l := h.lease.Load()
	outages, reachable := h.cfg.Servers.Reach()
	return reachable && outages == l.outages && time.Since(l.asked) < Timeout/2
}

// Mixed reports whether nothing is cached because of an instance that speaks another protocol.
func (h *Heartbeat) Mixed() bool { return h.mixed.Load() }

// Catalog returns what the fleet caches.
func (h *Heartbeat) Catalog() *Catalog { return h.catalog.Load() }

// HasPeers reports whether the last view held another instance.
func (h *Heartbeat) HasPeers() bool { return len(h.View().Members) > 1 }

// Trusted reports whether entries in the store may be believed: every server
// answers, nothing is pending here, and since the last outage the journal has been
// read and every other instance has been heard from or found gone. A reader asks
// again after its read, in case the server was replaced meanwhile.
func (h *Heartbeat) Trusted() bool {
	outages, up := h.cfg.Servers.Health()
	recovered := up && outages == h.recovered.Load() && !h.invalidator.Pending() && h.cfg.Journal.CaughtUp(outages)
	return recovered && h.established.Load() && !h.mixed.Load()
}

// Wake makes the next tick come now.
func (h *Heartbeat) Wake() {
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// Declare adds a lookup's items to the catalog, and gives the other instances
// a moment to hear of them.
func (h *Heartbeat) Declare(items []Item) *Declaration {
	d, isNew := h.declarations.add(items)
	if !isNew {
		return d
	}
	defer h.Wake()
	h.tickUntil(d.Ready)
	return d
}

// tickUntil sends heartbeats until a condition holds, until one fails, or until startWait has passed.
func (h *Heartbeat) tickUntil(done func() bool) {
	deadline := time.Now().Add(startWait + quickTick)
	for pause := time.Millisecond; !done(); pause = min(2*pause, quickTick) {
		late := time.Now().After(deadline)
		_, err := h.tick()
		if err != nil || done() || late {
			return
		}
		time.Sleep(pause)
	}
}

// Add is Declare for a request, which may not wait for Redis. Call Hurry after it.
func (h *Heartbeat) Add(item Item) *Declaration {
	d, _ := h.declarations.add([]Item{item})
	return d
}

// Hurry sends what was added on its way.
func (h *Heartbeat) Hurry() {
	if h.Wake(); len(h.cfg.Servers) == 0 {
		_, _ = h.tick() // in process there is no loop, and nothing fails but a closed cache
	}
}

// Leave ends the membership of an instance whose Tasks have stopped, if it has
// nothing left to report. Otherwise the others find it gone. It reports false if
// invalidations are still pending.
func (h *Heartbeat) Leave() (sent bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.invalidator.Pending() {
		_, _ = h.beat() // Pending tells
	}
	if h.mixed.Load() {
		_ = h.invalidator.Fence(true) // it lapses by itself; if this fails, so does the drop below
	}
	sent = !h.invalidator.Pending()
	if sent && !h.invalidator.CommitsInProgress() && h.member != nil {
		_ = h.member.drop(h.member.id) // otherwise it is found gone
	}
	return sent
}

func (h *Heartbeat) loop() {
	routine := false
	for backoff := time.Millisecond; !h.cfg.Tasks.Stopped(); backoff = min(2*backoff, quickTick) {
		tick := h.tickTwice
		if routine { // nobody is waiting to hear that the view is applied
			tick = h.tick
		}
		settled, err := tick()
		switch routine = false; {
		case err != nil:
			h.cfg.Tasks.Sleep(backoff)
		case settled:
			routine, backoff = h.pause(HeartbeatEvery), time.Millisecond
		default:
			h.pause(backoff)
		}
	}
}

// tickTwice tells the others, with the second heartbeat, that the first one's view is applied.
func (h *Heartbeat) tickTwice() (settled bool, err error) {
	_, _ = h.tick() // a failure shows in the second too
	return h.tick()
}

// pause waits for the next tick. It reports false if that comes early, at a Wake or an outage.
func (h *Heartbeat) pause(length time.Duration) (whole bool) {
	for ; length > 0; length -= quickTick {
		select {
		case <-h.cfg.Tasks.Context().Done():
			return false
		case <-h.wake:
			return false
		case <-time.After(min(length, quickTick)):
		}
		if outages, reachable := h.cfg.Servers.Reach(); !reachable || outages != h.recovered.Load() {
			return false
		}
	}
	return true
}
