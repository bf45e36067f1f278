package cache

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

const (
	// NearLag is how far behind other instances' writes a near cache may be.
	NearLag = time.Second
	// feedPeriod keeps the follower's AsOf within NearLag, with room for three round trips and a tick of Redis's timer.
	feedPeriod = 650 * time.Millisecond
	// followerWait is how long a reader waits for the feed before its filter says "maybe".
	followerWait = 20 * time.Millisecond
	startWait    = 2 * time.Second
)

// Feed carries events between instances, and says how current this one is.
//
// Events arrive a moment after they are published, so a filter alone could hide a row:
//
//  1. Instance A inserts key K, announces it, and returns.
//  2. A reader on B asks for K before the announcement has reached B.
//  3. B's filter says that K is absent.
//
// So a reader whose key is absent fetches the head of the feed along with its
// entry, and believes the filter only once the events up to there are applied.
//
// Without Redis there is no other instance to hear from, and a Feed is always current.
type Feed struct {
	conn     *redisconn.Conn // for background work; nil without Redis, like the next three
	stream   *stream.Feed    // on conn
	requests *stream.Feed    // the same, for what a request waits for
	follower *stream.Follower
	headKey  string
	count    atomic.Uint64 // of the messages so far, which is the position without Redis
}

// newFeed calls onGap before the first event, and whenever events may have been missed.
func newFeed(conn *redisconn.Conn, holdsEntries bool, apply func(invalidate.Event), onGap func(head stream.ID)) *Feed {
	if conn == nil {
		return &Feed{}
	}
	base := conn.Prefix + ":{cache}"
	f := &Feed{conn: conn.Background(), stream: stream.New(conn.Background(), base), requests: stream.New(conn, base)}
	if holdsEntries {
		f.headKey = f.stream.HeadKey()
	}
	onMessage := func(id stream.ID, message string) {
		f.count.Add(1)
		decoded(apply)(id, message)
	}
	f.follower = f.stream.Follow(feedPeriod, onMessage, func(head stream.ID) error { onGap(head); return nil })
	return f
}

// decoded turns a function of events into one of the stream's messages.
func decoded(apply func(invalidate.Event)) func(stream.ID, string) {
	return func(id stream.ID, message string) {
		for e := range invalidate.DecodeEvents(message) {
			e.At = positionOf(id)
			apply(e)
		}
	}
}

func positionOf(id stream.ID) depend.Position { return depend.Position(id.Ordinal()) }

func (f *Feed) publish(via *stream.Feed, events ...invalidate.Event) (depend.Position, error) {
	if f.conn == nil {
		return depend.Position(f.count.Add(1)), nil
	}
	id, err := via.Publish(invalidate.EncodeEvents(events...)...)
	return positionOf(id), err
}

// send publishes events whose position does not matter, as background work.
func (f *Feed) send(events ...invalidate.Event) error {
	_, err := f.publish(f.stream, events...)
	return err
}

// tell sends one that has no keys.
func (f *Feed) tell(kind invalidate.EventKind, scope string) error {
	return f.send(invalidate.Event{Kind: kind, Scope: scope})
}

// position returns one up to which every event has been applied, or was this instance's own.
func (f *Feed) position() depend.Position {
	if f.conn == nil {
		return depend.Position(f.count.Load())
	}
	return positionOf(f.follower.Position())
}

// AwaitStart gives a new instance's follower a moment to find its place in the feed.
func (f *Feed) AwaitStart() {
	if f.conn != nil && f.conn.Up() {
		f.follower.Await("", startWait)
	}
}

// HeadKey returns the key of the feed's head if it can be read along with
// entries, and otherwise "".
func (f *Feed) HeadKey() string { return f.headKey }

// CaughtUp reports whether the filters have every key that was announced before
// the caller's read of the store. Head is the value of HeadKey in that read.
func (f *Feed) CaughtUp(head string) bool {
	return f.conn == nil || f.await(stream.ID(head), min(followerWait, f.conn.Budget/5))
}

// NearCacheFresh reports whether every event published more than NearLag before now is applied.
func (f *Feed) NearCacheFresh(now time.Time) bool {
	return f.conn == nil || now.Sub(f.follower.AsOf()) < NearLag
}

// Now is time.Now at half the price, which counts in a near-cache hit. It reads only the
// monotonic clock, and takes the wall clock from the follower's last reading, if that is recent.
func (f *Feed) Now() time.Time {
	if f.conn != nil {
		asOf := f.follower.AsOf()
		if age := time.Since(asOf); age < NearLag {
			return asOf.Add(age)
		}
	}
	return time.Now()
}

// await waits for the follower to reach head, or the present head if that is empty.
func (f *Feed) await(head stream.ID, patience time.Duration) bool {
	if head == "" {
		head, _ = f.requests.Head() // empty again on an error
	}
	return head != "" && f.follower.Await(head, patience)
}

// share gives the filter of a scope what it needs to exchange snapshots.
func (f *Feed) share(scope string, hasPeers func() bool) *bloom.Shared {
	return &bloom.Shared{
		Conn:     f.conn,
		Position: f.follower.Position,
		CaughtUp: func() bool { return f.await("", time.Second) },
		AskPeers: func() bool {
			return hasPeers() && f.tell(invalidate.WantSnapshot, scope) == nil
		},
		Replay: func(ctx context.Context, from stream.ID, add func([]string)) error {
			return f.replayKeys(ctx, scope, from, add)
		},
	}
}

func (f *Feed) replayKeys(ctx context.Context, scope string, from stream.ID, add func([]string)) error {
	var reset error
	err := f.stream.Replay(ctx, from, decoded(func(e invalidate.Event) {
		if e.Kind == invalidate.Added && e.Scope == scope {
			add(e.Keys)
		} else if e.Kind == invalidate.Flushed || e.Kind == invalidate.KeysLost && e.Scope == scope {
			reset = stream.ErrGap
		}
	}))
	return errors.Join(err, reset)
}
