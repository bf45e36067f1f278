// Package feed tells every instance of every write, in one order.
//
//  1. Writers publish events (event.go) to a Redis stream; see publish.go.
//  2. Each instance follows the stream into a depend.Log, by which it judges its entries; see log.go.
//  3. A read lease lets an instance be sure of its log without a round trip for each read; see lease.go.
//
// The stream drops its old messages. What must outlast them is kept in a hash beside it (state.go), and in
// snapshots (snapshot.go). Without Redis there is no other instance, and an event is applied as it is published.
//
// Start at Feed, in feed.go.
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
	// period is how often an idle follower proves that it has missed nothing. It keeps the follower's AsOf within
	// NearLag, with room for three round trips and a tick of Redis's timer.
	period = 650 * time.Millisecond
	// startWait bounds AwaitStart.
	startWait = 2 * time.Second
)

// Config connects a Feed to the rest of the cache.
type Config struct {
	Redis     *redisconn.Conn  // nil in process
	Heartbeat *fleet.Heartbeat // nil in process
	Needs     *fleet.Needs
	Tasks     *background.Group
	// OnEvent is called with each event before the log applies it. It is also called with a Reset whenever events
	// may have been missed.
	OnEvent func(Event)
}

// Feed publishes this instance's events and follows those of all instances. It implements depend.Tracker for
// readers, and invalidate.Channel for writers. It is safe for concurrent use.
type Feed struct {
	cfg    Config
	view   atomic.Pointer[view]
	names  atomic.Uint64 // counts the calls of NewName
	member string        // this instance's member ID; "" in process

	mu       sync.Mutex      // in process, held while events are applied
	position depend.Position // guarded by mu

	conn     *redisconn.Conn // for background work; nil in process, as are stream and follower
	stream   *stream.Feed
	follower *stream.Follower
	leases   leases
	unsaved  atomic.Int64 // messages since the log's last snapshot
	started  bool         // resynchronise has succeeded before; only the follower uses this
}

// New returns a Feed. With Redis, the caller must then call Start.
func New(cfg Config) *Feed {
	f := &Feed{cfg: cfg}
	f.setLog(depend.NewLog(0))
	if cfg.Redis != nil {
		f.conn = cfg.Redis.Background()
		f.member = cfg.Heartbeat.Member.ID
		f.stream = stream.New(f.conn, fleet.Base(f.conn.Prefix))
		f.follower = f.stream.Follow(period, f.onMessage, f.resynchronise)
	}
	return f
}

// Start follows the feed on Redis until the Tasks stop.
func (f *Feed) Start() {
	f.cfg.Tasks.Go(func() { f.follower.Run(f.cfg.Tasks.Context()) })
}

// Interrupt ends the follower's blocking read, so that its goroutine can exit. Call it after the Tasks have stopped.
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

// onMessage applies one message that the follower has read from the stream.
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

// awaitsHeartbeat reports whether an event calls for a heartbeat at once, since other instances may be waiting to
// hear that this one has applied it.
func awaitsHeartbeat(e Event) bool {
	switch e.(type) {
	case WantHeartbeat, Declare, Retire, Reset:
		return true
	}
	return false
}

func (f *Feed) apply(at depend.Position, events []Event) {
	for _, e := range events {
		f.dispatch(at, e)
	}
	applyTo(f.view.Load().Log, at, events...)
}

// dispatch passes an event to the catalog and to OnEvent. The caller updates the log afterwards.
func (f *Feed) dispatch(at depend.Position, e Event) {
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

// Position returns the ID of the last message that has been applied, or "" while there is none. It needs Redis.
func (f *Feed) Position() stream.ID { return f.follower.Position() }

// CatchUp waits up to a second for the follower to reach the present head, and reports whether it has. It needs Redis.
func (f *Feed) CatchUp() bool {
	head, _ := f.stream.Head() // empty on an error
	if head == "" {
		return false
	}
	return f.follower.Await(head, time.Second)
}

// Replay calls apply with every event after a position, at least up to the present head. It fails if the stream
// lacks some of those events. It needs Redis.
func (f *Feed) Replay(ctx context.Context, from stream.ID, apply func(depend.Position, Event)) error {
	return f.stream.Replay(ctx, from, func(id stream.ID, message string) {
		events, _ := decode(message) // a message of another protocol is skipped, since a Reset follows it
		for _, e := range events {
			apply(positionOf(id), e)
		}
	})
}
