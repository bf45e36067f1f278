// Package feed tells every instance of every write, in one order. Writers publish events (publish.go) to a
// Redis stream. Each instance follows that into a log, by which it judges its entries (log.go). A read lease
// lets it be sure of that log without a round trip for each read (lease.go).
//
// Without Redis there is no other instance, and an event is applied as it is published.
package feed

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

const (
	// NearLag is how far behind other instances' writes a read without a lease may be.
	NearLag = time.Second
	// period keeps the follower's AsOf within NearLag, with room for three round trips and a tick of Redis's timer.
	period    = 650 * time.Millisecond
	startWait = 2 * time.Second
)

// Config connects a Feed to the rest of the cache.
type Config struct {
	Redis     *redisconn.Conn // nil in process, like the next
	Heartbeat *fleet.Heartbeat
	Needs     *fleet.Needs
	Tasks     *background.Group
	// OnEvent is given each event before the log is, and a Reset whenever some may have been missed.
	OnEvent func(Event)
}

// Feed is a depend.Tracker and an invalidate.Channel. It is safe for concurrent use.
type Feed struct {
	cfg    Config
	view   atomic.Pointer[view]
	names  atomic.Uint64
	member string // "" in process

	mu       sync.Mutex      // in process, held while events are applied
	position depend.Position // guarded by mu

	conn     *redisconn.Conn // for background work; nil in process, like the next two
	stream   *stream.Feed
	follower *stream.Follower
	leases   leases
	unsaved  atomic.Int64 // messages since the log's last snapshot
	started  bool         // only the follower uses it
}

// New returns a Feed for Start.
func New(cfg Config) *Feed {
	f := &Feed{cfg: cfg}
	f.setLog(depend.NewLog(0))
	if cfg.Redis != nil {
		f.conn, f.member = cfg.Redis.Background(), cfg.Heartbeat.Member.ID
		f.stream = stream.New(f.conn, fleet.Base(f.conn.Prefix))
		f.follower = f.stream.Follow(period, f.onMessage, f.resynchronise)
	}
	return f
}

// Start follows the feed on Redis until the Tasks stop.
func (f *Feed) Start() {
	f.cfg.Tasks.Go(func() { f.follower.Run(f.cfg.Tasks.Context()) })
}

// Interrupt ends the follower's wait, once the Tasks have stopped.
func (f *Feed) Interrupt() {
	if f.conn != nil {
		f.follower.Interrupt()
	}
}

// AwaitStart gives a new instance's follower a moment to find its place in the feed.
func (f *Feed) AwaitStart() {
	if f.conn != nil && f.conn.Up() {
		f.follower.Await("", startWait)
	}
}

func positionOf(id stream.ID) depend.Position { return depend.Position(id.Ordinal()) }

func (f *Feed) onMessage(id stream.ID, message string) {
	events, understood := decode(message)
	if !understood && !f.cfg.Heartbeat.Mixed() { // an instance of another release has come
		f.cfg.Heartbeat.Doubt()
	}
	f.apply(positionOf(id), events)
	if slices.ContainsFunc(events, awaitsHeartbeat) {
		f.cfg.Heartbeat.Wake()
	}
	if f.unsaved.Add(1) >= saveEvery {
		f.unsaved.Store(0)
		f.cfg.Tasks.Go(f.saveLog)
	}
}

func awaitsHeartbeat(e Event) bool {
	switch e.(type) {
	case WantHeartbeat, Declare, Retire, Reset:
		return true
	}
	return false
}

func (f *Feed) apply(at depend.Position, events []Event) {
	for _, e := range events {
		f.hear(at, e)
	}
	applyTo(f.view.Load().Log, at, events...)
}

// hear passes an event to all but the log, which comes last.
func (f *Feed) hear(at depend.Position, e Event) {
	switch e := e.(type) {
	case Declare:
		f.cfg.Needs.Declared(at, e.Needs...)
	case Retire:
		f.cfg.Needs.Retired(e.Needs...)
	case Reset:
		f.cfg.Needs.Doubt(e.Incarnation)
	case LogSaved:
		f.unsaved.Store(0)
	}
	f.cfg.OnEvent(e)
}

// Position returns that of the last message that has been applied, or "" while there is none. Like the next two,
// it needs Redis.
func (f *Feed) Position() stream.ID { return f.follower.Position() }

// CatchUp waits a moment for the follower to reach the present head, and reports whether it has.
func (f *Feed) CatchUp() bool {
	head, _ := f.stream.Head() // empty on an error
	return head != "" && f.follower.Await(head, time.Second)
}

// Replay passes on every event after a position, at least up to the present head. It fails if some are missing.
func (f *Feed) Replay(ctx context.Context, from stream.ID, apply func(depend.Position, Event)) error {
	return f.stream.Replay(ctx, from, func(id stream.ID, message string) {
		events, _ := decode(message) // another release's are followed by a Reset
		for _, e := range events {
			apply(positionOf(id), e)
		}
	})
}
