// Package inflight bounds the requests that each key has in progress at once.
//
// A client that hangs up gets its slot back at once, although the handler may take long to
// notice. Taken alone, that would undo the bound:
//
//  1. The client starts an export, and hangs up.
//  2. The export goes on, and the slot is free.
//  3. The client repeats this a thousand times.
//
// So requests whose clients have gone still count, against a second bound of twice the size.
package inflight

import (
	"context"
	"sync"
)

// Slots counts each key's requests in progress. R identifies a request. Slots holds nothing for a key without
// requests, so its size is bounded by the server's connections. It is safe for concurrent use, and its zero value
// is ready.
type Slots[R comparable] struct {
	mu     sync.Mutex // guards counts and held
	counts map[string]count
	held   map[slot[R]]bool
}

type slot[R comparable] struct {
	key     string
	request R
}

type count struct {
	running int // requests whose handlers have not returned
	awaited int // running requests whose context has not ended, so that a client still waits for them
}

// Take gives a request one of a key's slots, of which there are limit. It reports false if no slot is free.
// Otherwise the caller must call release once, when the request's handlers have returned. A request needs only one
// slot of a key: if it already has one, Take only checks the limit, and release is nil.
func (s *Slots[R]) Take(ctx context.Context, key string, request R, limit int) (release func(), ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.counts[key]
	own := slot[R]{key, request}
	if s.held[own] {
		return nil, c.awaited <= limit
	}
	if c.awaited >= limit || c.running-limit >= limit { // 2*limit could overflow
		return nil, false
	}
	if s.counts == nil {
		s.counts, s.held = map[string]count{}, map[slot[R]]bool{}
	}
	s.counts[key] = count{running: c.running + 1, awaited: c.awaited + 1}
	s.held[own] = true
	stop := context.AfterFunc(ctx, func() { s.subtract(own, count{awaited: 1}) })
	return func() {
		done := count{running: 1}
		if stop() {
			done.awaited = 1
		}
		s.subtract(own, done)
	}, true
}

// subtract takes done off the counts of a slot's key, and deletes a key that has no requests left.
func (s *Slots[R]) subtract(own slot[R], done count) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if done.running > 0 {
		delete(s.held, own)
	}
	key := own.key
	if c := s.counts[key]; c == done {
		delete(s.counts, key)
	} else {
		s.counts[key] = count{running: c.running - done.running, awaited: c.awaited - done.awaited}
	}
}

// Running counts a key's requests in progress.
func (s *Slots[R]) Running(key string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[key].running
}
