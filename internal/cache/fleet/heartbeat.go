// Package fleet keeps track of the instances that share a Redis, and of what they cache. Once a second, each
// instance sends a heartbeat that renews its place in one hash, the roll, and gets back a View of all the members.
// The views answer two questions which the feed cannot, since they are about what has not been published.
//
// Has every writer heard of this need? A worker has no lookups, and learns
// what to publish from the catalog. If a new lookup cached at once:
//
//  1. Instance A declares the lookup and caches row 7.
//  2. Worker B, which has not seen the new catalog, updates row 7.
//  3. Nobody invalidates, and A serves the old row.
//
// So each heartbeat says how much of the catalog its instance has, and a need is met only when every member has
// it. See needs.go.
//
// May an invalidation have been lost? After an outage, every instance sends what it could not send before, and
// nobody trusts the cache until all have done so. An instance whose heartbeats stop has died or is cut off, and
// the two look alike. With a journal, each of its commits was written down first: in Redis, or else in the
// database. Without a journal, nobody knows what it wrote, and the whole cache is reset. The cache is also reset
// when Redis has lost data. See loss.go.
//
// Start at Heartbeat, in heartbeat.go, and then read one round of its work in tick.go.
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

// Duties is the work that the heartbeat asks of the rest of the cache. All of it is background work.
type Duties interface {
	// RequireRetry notes that Redis may lack this instance's open intents.
	RequireRetry()
	// Retry sends the open intents again if that is required, and the pending invalidations.
	Retry() error
	// RenewIntents sends the open intents again.
	RenewIntents() error
	// Idle reports whether nothing is pending, and no commit is in progress.
	Idle() bool
	// Reset invalidates the whole cache.
	Reset() error
	// Declare publishes that needs enter the catalog, or stay there.
	Declare([]depend.Need) error
	// Retire publishes that needs leave the catalog.
	Retire([]depend.Need) error
	// ReadNeeds passes the needs that are stored in Redis to Needs.Declared.
	ReadNeeds() error
	// Heard returns the place in the feed up to which Needs has been told of every declaration, and the cutoff
	// for Needs.update.
	Heard() (upTo Progress, cutoff time.Time)
	// InvalidateTables invalidates all that is cached of some tables of the catalog.
	InvalidateTables(names []string) error
	// EndOrphans ends the old intents that none of the members is going to end.
	EndOrphans(members []string) error
	// WakePeers asks the other instances to send their heartbeats now.
	WakePeers() error
}

// Journal is what the heartbeat needs of package journal.
type Journal interface {
	// Usable reports whether the journal exists, and this instance may read and write it.
	Usable() bool
	// HasTriggersOn reports whether every write to a table is journaled, whoever makes it.
	HasTriggersOn(table string) bool
	// CountJoin raises the database's count of the instances that have joined the fleet, and returns the new count.
	CountJoin() (number int64, ok bool)
	// Joins returns that count, and whether it could be read.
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

// Heartbeat is the loop that keeps this instance's catalog current, and that decides when the cache may be
// trusted. It is safe for concurrent use.
type Heartbeat struct {
	Member *Member

	cfg    Config
	duties Duties
	wake   chan struct{}

	last   atomic.Pointer[answer]
	doubts atomic.Uint64 // calls of Doubt
	// lossReported is true from ReportLoss until the next tick.
	lossReported atomic.Bool
	// recovered is the number of outages plus doubts that the whole fleet has recovered from.
	recovered atomic.Uint64
	// established is true once nothing is left in the cache from a time without instances; see join.go.
	established atomic.Bool
	// mixed is true while some member speaks another protocol; see protocol.go.
	mixed atomic.Bool

	// ticking is a lock that is held through a tick, and guards the fields below. No request waits for it.
	ticking     chan struct{}
	cataloged   Progress // how far the catalog that writers use has followed the feed
	applied     View     // the last view that has been acted on in full
	lost        bool     // Redis has lost data, and that has not been repaired yet
	joinNumber  int64    // this instance's number from Journal.CountJoin, or 0
	disruptions uint64   // the number of outages plus doubts before the last applied view
	// resumedAt is the time of the first view after the last disruption. It is 0 again once every member has
	// applied a view that is at least as new.
	resumedAt  int64
	backSince  int64     // the time of the first view after the last outage
	peersWoken time.Time // when this instance last called WakePeers
	arrivedAt  int64     // the time of the first view
	arriving   bool      // Arrive has been called
	database   string    // what Arrive was given
}

// answer is the last heartbeat that Redis answered.
type answer struct {
	view    View
	asked   time.Time // when the heartbeat was sent
	outages uint64    // the outage count at that time
}

// NewHeartbeat returns a Heartbeat that trusts nothing until Start and Arrive.
func NewHeartbeat(cfg Config) *Heartbeat {
	h := &Heartbeat{
		Member:  newMember(cfg.Redis),
		cfg:     cfg,
		wake:    make(chan struct{}, 1),
		ticking: make(chan struct{}, 1),
	}
	h.last.Store(&answer{})
	h.recovered.Store(math.MaxUint64)
	cfg.Needs.wake = h.Wake
	return h
}

// Start sends the first two heartbeats, and then starts the loop that sends the rest in the background.
func (h *Heartbeat) Start(duties Duties) {
	h.duties = duties
	_, _ = h.tickTwice() // the loop tries again
	h.cfg.Tasks.Go(h.loop)
}

// Current reports whether this instance is surely still in the roll. Only then does every new need wait for this
// instance, so only then is its catalog sure to cover all that is cached.
func (h *Heartbeat) Current() bool {
	last := h.last.Load()
	return h.cfg.Redis.Reachable() && h.cfg.Redis.Outages() == last.outages && time.Since(last.asked) < Timeout/2
}

// Mixed reports whether nothing is cached because of an instance that speaks another protocol.
func (h *Heartbeat) Mixed() bool { return h.mixed.Load() }

// HasPeers reports whether the last view held another instance.
func (h *Heartbeat) HasPeers() bool { return len(h.last.Load().view.Members) > 1 }

// Recovered reports whether the fleet lets this instance trust the cache, given the present outage count. Every
// other instance must have been heard from or found gone since the last outage or doubt. This instance must also
// be established, and no member may speak another protocol.
func (h *Heartbeat) Recovered(outages uint64) bool {
	return outages+h.doubts.Load() == h.recovered.Load() && h.established.Load() && !h.mixed.Load()
}

// Doubt says that intents may have been lost. As after an outage, the cache is not trusted until every member has
// been heard from.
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

// TickUntil sends heartbeats until done reports true, a heartbeat fails, or about startWait has passed.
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

// Leave removes this instance from the roll, after its Tasks have stopped. An instance that still has something to
// report stays in the roll, so that the others find it gone and make up for what it did not send.
func (h *Heartbeat) Leave() {
	defer h.lock()()
	if !h.duties.Idle() {
		_, _ = h.beat() // Idle shows below whether this has sent everything
	}
	if h.duties.Idle() {
		_ = h.Member.drop(h.Member.ID, math.MaxInt64) // after a failure, the others find this instance gone
	}
}

// lock takes the lock of a tick. The lock is a channel and not a mutex, since the simulated clock of the tests
// stands still while a goroutine waits for a mutex.
func (h *Heartbeat) lock() (unlock func()) {
	h.ticking <- struct{}{}
	return func() { <-h.ticking }
}

// loop ticks until the Tasks stop. It ticks once in HeartbeatEvery while all is settled, and otherwise with a
// short backoff.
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
			routine = h.pause(HeartbeatEvery)
			backoff = time.Millisecond
		default:
			if whole := h.pause(backoff); !whole {
				backoff = time.Millisecond / 2 // the loop doubles it
			}
		}
	}
}

// tickTwice ticks twice, so that the second heartbeat tells the others that the view of the first has been applied.
func (h *Heartbeat) tickTwice() (settled bool, err error) {
	_, _ = h.tick() // a failure shows in the second too
	return h.tick()
}

// pause waits for the given time, and reports whether it has waited in full. A Wake, an outage or the end of the
// Tasks cuts it short.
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
