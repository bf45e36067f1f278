package stream

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

const retryAfter = 50 * time.Millisecond

// Follower applies a feed's events in order. Its methods are safe for concurrent use.
type Follower struct {
	feed   *Feed
	period time.Duration
	apply  func(id ID, event string)
	reset  func(head ID) error
	state  atomic.Pointer[progress]
}

type progress struct {
	at    ID
	asOf  time.Time     // every event published before this has been applied
	moved chan struct{} // closed when a newer progress replaces this one
}

// Follow returns a Follower for Run. It calls reset at the start and after
// every gap, and then apply for every event after the head that reset was given.
//
// Events arrive at once. While there are none, it proves once in each period that none
// was lost, which costs two commands.
func (f *Feed) Follow(period time.Duration, apply func(id ID, event string), reset func(head ID) error) *Follower {
	fl := &Follower{feed: f, period: period, apply: apply, reset: reset}
	fl.state.Store(&progress{moved: make(chan struct{})})
	return fl
}

// Run follows until ctx ends. It may then be waiting for an event still; see Interrupt.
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

func (fl *Follower) step(ctx context.Context) error {
	last, asked := fl.state.Load(), time.Now()
	if last.at == "" {
		return fl.start()
	}
	// The read ends when AsOf is a period old. An event that ends it sooner may have been slow on its way.
	block := max(0, fl.period-asked.Sub(last.asOf)).Truncate(time.Millisecond)
	messages, err := fl.feed.read(ctx, last.at, block)
	if err != nil {
		return err
	}
	if len(messages) == 0 {
		// Silence is no proof: the stream may be gone. The head key tells.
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
		asked = last.asOf
	}
	fl.advance(at, asked)
	return nil
}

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

func (fl *Follower) advance(at ID, asOf time.Time) {
	close(fl.state.Swap(&progress{at: at, asOf: asOf, moved: make(chan struct{})}).moved)
}

// Position is the last event applied, or "" while resynchronising.
func (fl *Follower) Position() ID { return fl.state.Load().at }

// AsOf returns a time before which every published event has been applied.
func (fl *Follower) AsOf() time.Time { return fl.state.Load().asOf }

// Await reports whether the follower reaches id within patience.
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
