// Package fleet keeps track of the instances that share a Redis, and of what they cache.
// Each renews its place in one hash, the roll, with a heartbeat once a second. That answers two
// questions which the feed cannot, since they are about what has not been published.
//
// Has every writer heard of this need? A worker has no lookups, and learns
// what to publish from the catalog. If a new lookup cached at once:
//
//  1. Instance A declares the lookup and caches row 7.
//  2. Worker B, which has not seen the new catalog, updates row 7.
//  3. Nobody invalidates, and A serves the old row.
//
// So each heartbeat says how much of the catalog its instance has, and a need is met only when all have it.
//
// May an invalidation have been lost? After an outage, every instance sends what it
// could not send before, and nobody trusts the cache until all have. An instance that
// stops its heartbeats has died or is cut off, and the two look alike. With a journal,
// each of its commits was written down first: in Redis, or else in the database. Without one,
// nobody knows what it wrote, and the whole cache is reset. So it is when Redis has lost data.
package fleet

import (
	"log/slog"
	"math"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/redisconn"
)

const (
	// startWait bounds how long a new instance or lookup waits for the others.
	startWait = 2 * time.Second
	// quickTick is the longest pause between ticks while something is awaited.
	quickTick = 50 * time.Millisecond
)

// Duties is what a view can ask of the rest of the cache. All of it is background work.
type Duties interface {
	// RequireRetry notes that Redis may lack the intents that are open. Retry sends those, and what else is pending.
	RequireRetry()
	Retry() error
	RenewIntents() error
	// Idle reports whether nothing is pending, and no commit is in progress.
	Idle() bool
	// Reset invalidates the whole cache.
	Reset() error
	// Declare and Retire publish needs. ReadNeeds passes those that Redis has to Needs.Declared.
	Declare([]depend.Need) error
	Retire([]depend.Need) error
	ReadNeeds() error
	// Heard returns how far Needs has been told of every declaration, and the cutoff for Needs.update.
	Heard() (upTo Progress, cutoff time.Time)
	InvalidateTables(names []string) error
	// EndOrphans ends the intents that none of the members will.
	EndOrphans(members []string) error
	// WakePeers asks the other instances to send their heartbeats now.
	WakePeers() error
}

// Journal is what the heartbeat needs of package journal.
type Journal interface {
	Usable() bool
	HasTriggersOn(table string) bool
	CountJoin() (number int64, ok bool)
	Joins() (int64, bool)
}

// Config connects a Heartbeat to the rest of the cache.
type Config struct {
	Redis   *redisconn.Conn // for background work
	Needs   *Needs
	Journal Journal
	Tasks   *background.Group
	Logger  *slog.Logger
}

// Heartbeat is the loop that keeps this instance's catalog current, and that
// decides when the cache may be believed. It is safe for concurrent use.
type Heartbeat struct {
	Member *Member

	cfg    Config
	duties Duties
	wake   chan struct{}

	last   atomic.Pointer[answer]
	doubts atomic.Uint64 // calls of Doubt
	// lossReported is true from ReportLoss until the next tick.
	lossReported atomic.Bool
	// recovered is the sum of the outages and doubts that the whole fleet has recovered from.
	recovered atomic.Uint64
	// established is true once nothing is left in the cache from a time without instances; see join.go.
	established atomic.Bool
	// mixed is true while some member speaks another protocol; see protocol.go.
	mixed atomic.Bool

	ticking    chan struct{} // holds a value through a tick, and guards the fields below; no request waits for it
	cataloged  Progress
	applied    View
	lost       bool   // Redis has lost data, and that has not been repaired yet
	join       int64  // this instance's number from the journal, or 0
	troubles   uint64 // the outages and doubts that an applied view has followed
	resumedAt  int64  // the time of that view, until every member has applied one as new
	backSince  int64  // the time of the first view after the last outage
	peersWoken time.Time
	arrivedAt  int64  // the time of the first view
	arriving   bool   // Arrive has been called
	database   string // what Arrive was given
}

// answer is the last heartbeat that Redis answered.
type answer struct {
	view    View
	asked   time.Time
	outages uint64
}

// NewHeartbeat returns a Heartbeat that trusts nothing until Start and Arrive.
func NewHeartbeat(cfg Config) *Heartbeat {
	h := &Heartbeat{cfg: cfg, Member: newMember(cfg.Redis), wake: make(chan struct{}, 1), ticking: make(chan struct{}, 1)}
	h.last.Store(&answer{})
	h.recovered.Store(math.MaxUint64)
	cfg.Needs.wake = h.Wake
	return h
}

// Start sends the first heartbeats, and the others in the background.
func (h *Heartbeat) Start(duties Duties) {
	h.duties = duties
	_, _ = h.tickTwice() // the loop tries again
	h.cfg.Tasks.Go(h.loop)
}

// Current reports whether this instance is surely in the roll still. Only then
// does every new need wait for it, so that its catalog has all that is cached.
func (h *Heartbeat) Current() bool {
	last := h.last.Load()
	return h.cfg.Redis.Reachable() && h.cfg.Redis.Outages() == last.outages && time.Since(last.asked) < Timeout/2
}

// Mixed reports whether nothing is cached because of an instance that speaks another protocol.
func (h *Heartbeat) Mixed() bool { return h.mixed.Load() }

// HasPeers reports whether the last view held another instance.
func (h *Heartbeat) HasPeers() bool { return len(h.last.Load().view.Members) > 1 }

// Recovered reports whether every other instance has been heard from or found gone, since so many outages.
func (h *Heartbeat) Recovered(outages uint64) bool {
	return outages+h.doubts.Load() == h.recovered.Load() && h.established.Load() && !h.mixed.Load()
}

// Doubt says that intents may have been lost. As after an outage, the cache is not believed until every member has
// been heard.
func (h *Heartbeat) Doubt() {
	h.doubts.Add(1)
	h.Wake()
}

// Wake makes the next tick come now.
func (h *Heartbeat) Wake() {
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

// TickUntil sends heartbeats until a condition holds, until one fails, or for two seconds.
func (h *Heartbeat) TickUntil(done func() bool) {
	deadline := time.Now().Add(startWait + quickTick)
	for pause := time.Millisecond; !done(); pause = min(2*pause, quickTick) {
		late := time.Now().After(deadline)
		_, err := h.tickTwice()
		if err != nil || done() || late {
			return
		}
		time.Sleep(pause)
	}
}

// Leave ends the membership of an instance whose Tasks have stopped, if it has
// nothing left to report. Otherwise the others find it gone.
func (h *Heartbeat) Leave() {
	defer h.lock()()
	if !h.duties.Idle() {
		_, _ = h.beat() // Idle tells
	}
	if h.duties.Idle() {
		_ = h.Member.drop(h.Member.ID, math.MaxInt64) // otherwise it is found gone later
	}
}

// lock is not a mutex, since a simulated clock stands still for a goroutine that waits for one.
func (h *Heartbeat) lock() (unlock func()) {
	h.ticking <- struct{}{}
	return func() { <-h.ticking }
}

func (h *Heartbeat) loop() {
	routine := false
	for backoff := time.Millisecond; !h.cfg.Tasks.Stopped(); backoff = min(2*backoff, quickTick) {
		tick := h.tickTwice
		if routine { // nobody is waiting to hear that the view is applied
			tick = h.tick
		}
		settled, err := tick()
		routine = false
		switch {
		case err != nil:
			h.cfg.Tasks.Sleep(backoff)
		case settled:
			routine, backoff = h.pause(HeartbeatEvery), time.Millisecond
		case !h.pause(backoff):
			backoff = time.Millisecond / 2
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
	outages := h.last.Load().outages
	for ; length > 0; length -= quickTick {
		select {
		case <-h.cfg.Tasks.Context().Done():
			return false
		case <-h.wake:
			return false
		case <-time.After(min(length, quickTick)):
		}
		if h.cfg.Redis.Outages() != outages {
			return false
		}
	}
	return true
}
