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
// May an invalidation have been lost? An instance that stops its heartbeats may
// have committed a write that it could not report. So may one that was cut off
// during an outage, and a Redis that was replaced may have forgotten reports.
// Nobody knows which rows those were, so the whole cache is flushed. That is
// what this package gives up: a crash costs one cold cache.
package cluster

import (
	"log/slog"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

const (
	// longOutage is long enough for a writer to start, write and die unseen.
	longOutage = time.Second
	// startWait bounds how long a new instance or lookup waits for the others.
	startWait = 2 * time.Second
	// quickTick is the longest pause between ticks while something is awaited.
	quickTick = 50 * time.Millisecond
)

// Invalidator is what the heartbeat needs of package invalidate.
type Invalidator interface {
	// RequireFlush notes that invalidations may have been lost.
	RequireFlush()
	// FlushPending reports whether a flush is required and not yet done.
	FlushPending() bool
	// Flush invalidates the whole cache, if that is required.
	Flush() error
	// InvalidateTables invalidates all that is cached under the catalog's items.
	InvalidateTables(*Catalog) error
}

// Config connects a Heartbeat to the rest of the cache.
type Config struct {
	Redis       *redisconn.Conn // nil without Redis, when this instance knows no other
	Servers     breaker.Group
	Invalidator Invalidator
	// WakePeers asks the other instances to send their heartbeats now.
	WakePeers func() error
	Tasks     *background.Group
	Logger    *slog.Logger
}

// Heartbeat is the loop that keeps this instance's catalog current, and that
// decides when the store may be believed. It is safe for concurrent use.
type Heartbeat struct {
	cfg          Config
	member       *member // nil without Redis
	declarations declarations
	wake         chan struct{}

	catalog atomic.Pointer[Catalog]
	members atomic.Int64
	// recovered is the count of outages that the whole fleet has recovered from.
	recovered atomic.Uint64

	mu         sync.Mutex // held through a tick, and guards the fields below; no request takes it
	applied    view
	outages    uint64 // those that a heartbeat has followed
	resumedAt  int64  // when that heartbeat ran, until every member has applied a view as new
	peersWoken time.Time
}

// NewHeartbeat returns a Heartbeat that trusts nothing until Start.
func NewHeartbeat(cfg Config) *Heartbeat {
	h := &Heartbeat{cfg: cfg, wake: make(chan struct{}, 1)}
	if cfg.Redis != nil {
		h.member = newMember(cfg.Redis)
	}
	h.catalog.Store(NewCatalog(nil))
	h.recovered.Store(math.MaxUint64)
	return h
}

// Start sends the first heartbeat, and the others in the background.
func (h *Heartbeat) Start() {
	if _, err := h.tick(); err != nil {
		h.cfg.Invalidator.RequireFlush() // without the catalog, this instance's writes go unreported
	}
	if len(h.cfg.Servers) > 0 {
		h.cfg.Tasks.Go(h.loop)
	}
}

// Catalog returns what the fleet caches.
func (h *Heartbeat) Catalog() *Catalog { return h.catalog.Load() }

// HasPeers reports whether the last view held another instance.
func (h *Heartbeat) HasPeers() bool { return h.members.Load() > 1 }

// Trusted reports whether entries in the store may be believed: every server
// answers, no flush is pending, and since the last outage every other instance
// has been heard from or found gone. A reader asks again after its read, in
// case the server was replaced meanwhile.
func (h *Heartbeat) Trusted() bool {
	outages, up := h.cfg.Servers.Health()
	return up && outages == h.recovered.Load() && !h.cfg.Invalidator.FlushPending()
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
	deadline := time.Now().Add(startWait)
	for pause := time.Millisecond; ; pause = min(2*pause, quickTick) {
		if _, err := h.tick(); err != nil || d.Ready() || time.Now().After(deadline) {
			return d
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
// nothing left to report. Otherwise the others find it gone, and flush.
func (h *Heartbeat) Leave(commitsInProgress bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.flush() == nil && !commitsInProgress && h.member != nil {
		_ = h.member.leave() // a failure costs a flush, no more
	}
}

func (h *Heartbeat) loop() {
	for backoff := time.Millisecond; !h.cfg.Tasks.Stopped(); {
		// Twice: the second heartbeat tells the others that the first one's view is applied.
		_, _ = h.tick() // a failure shows in the second too
		if settled, _ := h.tick(); settled {
			backoff = time.Millisecond
			h.pause(HeartbeatEvery)
		} else {
			h.pause(backoff)
			backoff = min(2*backoff, quickTick)
		}
	}
}

// pause waits for the next tick, which comes early at a Wake or when trust is lost.
func (h *Heartbeat) pause(length time.Duration) {
	for ; length > 0; length -= quickTick {
		select {
		case <-h.cfg.Tasks.Context().Done():
			return
		case <-h.wake:
			return
		case <-time.After(min(length, quickTick)):
		}
		if !h.Trusted() {
			return
		}
	}
}

// tick does any pending flush, sends a heartbeat and applies the view that
// comes back. Settled means that nothing is awaited of other instances.
func (h *Heartbeat) tick() (settled bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.cfg.Tasks.Context().Err(); err != nil {
		return false, err
	}
	declared := h.declarations.all()
	if h.member == nil {
		h.setCatalog(itemsOf(declared))
		for _, d := range declared {
			d.since.Store(1)
		}
	}
	outages, _ := h.cfg.Servers.Health()
	if h.cfg.Servers.TakeLongestOutage() >= longOutage {
		h.cfg.Invalidator.RequireFlush()
	}
	// Before the heartbeat, which tells the others that nothing is pending here.
	if err := h.flush(); err != nil {
		return false, err
	}
	if h.member == nil {
		h.recovered.Store(outages)
		return true, nil
	}
	if err := h.exchange(itemsOf(declared), outages); err != nil {
		return false, err
	}
	if h.resumedAt == 0 {
		h.recovered.Store(outages)
	}
	settled = h.resumedAt == 0 && h.applied.flush == ""
	for _, d := range declared {
		settled = d.update(h.applied) && settled
	}
	return settled, h.wakePeersUnless(settled)
}

// exchange sends a heartbeat, and does all that the returned view asks for.
func (h *Heartbeat) exchange(declared []Item, outages uint64) error {
	resumed, first := outages != h.outages, h.applied.now == 0
	v, err := h.member.heartbeat(declared, h.applied, resumed)
	if err != nil {
		h.cfg.Redis.Trip(err) // without heartbeats, nobody would notice a writer that is gone
		return err
	}
	h.setCatalog(slices.Collect(maps.Keys(v.items)))
	h.members.Store(int64(v.members))
	// An instance that started during an outage has been writing without the catalog.
	if v.flush != "" || resumed && first {
		h.cfg.Invalidator.RequireFlush()
		if err := h.flush(); err != nil {
			return err
		}
	}
	if err := h.cleanUpRetired(v); err != nil {
		return err
	}
	h.applied = v
	switch {
	case resumed:
		// The others may have written during the outage. Wait until each has sent
		// a heartbeat since, and so has flushed if it had to, or has been found gone.
		h.outages, h.resumedAt = outages, v.now
		if first {
			h.resumedAt += startWait.Microseconds() // those that started beside it have not joined yet
		}
	case v.applied >= h.resumedAt:
		h.resumedAt = 0
	}
	return nil
}

// flush does any pending flush. The one at a fleet's first start is not worth a log line.
func (h *Heartbeat) flush() error {
	if !h.cfg.Invalidator.FlushPending() {
		return nil
	}
	err := h.cfg.Invalidator.Flush()
	if err == nil && h.applied.now != 0 {
		h.cfg.Logger.Info("ginshield: invalidated the whole cache, because writes may have gone unheard")
	}
	return err
}

// cleanUpRetired invalidates what was cached under retired items, since writers
// no longer do, and then removes them. A lookup that comes back starts cold, and
// the others are untouched.
func (h *Heartbeat) cleanUpRetired(v view) error {
	if len(v.retired) == 0 {
		return nil
	}
	if err := h.cfg.Invalidator.InvalidateTables(v.abandoned()); err != nil {
		return err
	}
	return h.member.remove(v.retired)
}

// wakePeersUnless spares an instance that waits for the others a whole period.
func (h *Heartbeat) wakePeersUnless(settled bool) error {
	if settled {
		h.peersWoken = time.Time{}
	} else if h.HasPeers() && time.Since(h.peersWoken) > HeartbeatEvery/2 {
		h.peersWoken = time.Now()
		return h.cfg.WakePeers()
	}
	return nil
}

// setCatalog keeps the old pointer if nothing changed, which is how writers tell.
func (h *Heartbeat) setCatalog(items []Item) {
	if next := NewCatalog(items); !maps.EqualFunc(next.Tables, h.Catalog().Tables, (*Table).equal) {
		h.catalog.Store(next)
	}
}
