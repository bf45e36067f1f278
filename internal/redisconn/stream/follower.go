package stream

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// retryAfter is the pause after a step that has failed.
const retryAfter = 50 * time.Millisecond

// Follower applies a feed's events in order. Its methods are safe for concurrent use.
type Follower struct {
	feed   *Feed
	period time.Duration
	apply  func(id ID, event string)
	reset  func(head ID) error
	state  atomic.Pointer[progress]
}

// progress is how far a Follower has come. It is replaced, never changed.
type progress struct {
	at    ID
	asOf  time.Time     // every event published before this has been applied
	moved chan struct{} // closed when a newer progress replaces this one
}

// Follow returns a Follower, which does nothing until Run. The Follower calls reset at the start
// and after every gap, so that the owner can rebuild its state as of the given head. It then calls
// apply for every event after that head.
//
// Events are applied as soon as they arrive. While none arrive, the Follower checks once in each
// period that none was lost, which costs two commands.
func (f *Feed) Follow(period time.Duration, apply func(id ID, event string), reset func(head ID) error) *Follower {
	fl := &Follower{feed: f, period: period, apply: apply, reset: reset}
	fl.state.Store(&progress{moved: make(chan struct{})})
	return fl
}

// Run follows the feed until ctx ends. A blocking read does not end with ctx, so call Interrupt to
// make Run return promptly.
func (fl *Follower) Run(ctx context.Context) {
	for ctx.Err() == nil {
		err := fl.step(ctx)
		if errors.Is(err, ErrGap) {
			fl.feed.conn.Logger.Info("ginshield: change feed has a gap, resynchronising", "feed", fl.feed.stream)
			fl.advance("", time.Time{})
		} else if err != nil {
			select {
			case <-ctx.Done():
			case <-time.After(retryAfter):
			}
		}
	}
}

// Interrupt ends the blocking read of a Run whose context has ended, by sending an empty event.
func (fl *Follower) Interrupt() {
	if fl.feed.conn.Up() {
		_, _ = fl.feed.Publish("") // otherwise the read ends within a period
	}
}

// step makes one read of the feed and applies its events, or calls start if the follower has no
// position. It returns ErrGap if events are missing.
func (fl *Follower) step(ctx context.Context) error {
	last := fl.state.Load()
	asked := time.Now()
	if last.at == "" {
		return fl.start()
	}
	// Block only until AsOf is a period old. If an event ends the read sooner, AsOf moves to when
	// the read was sent and not to when it returned, since the answer may have been slow on its
	// way.
	block := max(0, fl.period-asked.Sub(last.asOf)).Truncate(time.Millisecond)
	messages, err := fl.feed.read(ctx, last.at, block)
	if err != nil {
		return err
	}
	if len(messages) == 0 {
		// An empty read does not prove that nothing was published, since the stream may be gone.
		// The head key shows whether the follower is at the end.
		asked = time.Now()
		head, err := fl.feed.Head()
		if err != nil {
			return err
		}
		if head != last.at {
			messages, err = fl.feed.read(ctx, last.at, 0)
			if err != nil {
				return err
			} else if len(messages) == 0 {
				return ErrGap
			}
		}
	}
	at, err := walk(last.at, messages, fl.apply)
	if err != nil {
		return err
	}
	if len(messages) == pageSize {
		asked = last.asOf // a full page may have more events behind it, so AsOf stays
	}
	fl.advance(at, asked)
	return nil
}

// start has the owner rebuild its state, and takes the feed's head as the position. If the feed has
// no head, start only publishes an empty event to create one, and the next step starts again.
func (fl *Follower) start() error {
	asked := time.Now()
	head, err := fl.feed.Head()
	if err != nil {
		return err
	}
	if head == "" {
		_, err := fl.feed.Publish("")
		return err
	}
	if err := fl.reset(head); err != nil {
		return err
	}
	fl.advance(head, asked)
	return nil
}

// advance sets the follower's progress, and wakes the callers of Await.
func (fl *Follower) advance(at ID, asOf time.Time) {
	previous := fl.state.Swap(&progress{at: at, asOf: asOf, moved: make(chan struct{})})
	close(previous.moved)
}

// Position returns the ID of the last event applied, or "" while the follower is starting or resynchronising.
func (fl *Follower) Position() ID { return fl.state.Load().at }

// AsOf returns a time before which every published event has been applied.
func (fl *Follower) AsOf() time.Time { return fl.state.Load().asOf }

// Await waits up to patience for the follower to reach id, and reports whether it did. With the
// empty ID, it waits for the follower to have any position.
func (fl *Follower) Await(id ID, patience time.Duration) bool {
	var timeout <-chan time.Time
	for {
		p := fl.state.Load()
		if p.at != "" && (p.at == id || p.at.compare(id) > 0) {
			return true
		}
		if timeout == nil {
			timeout = time.After(patience)
		}
		select {
		case <-p.moved:
		case <-timeout:
			return false
		}
	}
}
