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

// Slots is safe for concurrent use, and its zero value is ready. It holds nothing for a key
// without requests, so the server's own connections bound it. R identifies a request.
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
	running int
	awaited int // those of them whose context has not ended
}

// Take reports false if the key has no free slot. Otherwise release must be called, once. A request
// needs only one slot of a key: if it has one, Take checks only the limit, and release is nil.
func (s *Slots[R]) Take(ctx context.Context, key string, request R, limit int) (release func(), ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, own := s.counts[key], slot[R]{key, request}
	if s.held[own] {
		return nil, c.awaited <= limit
	}
	if c.awaited >= limit || c.running-limit >= limit {
		return nil, false
	}
	if s.counts == nil {
		s.counts, s.held = map[string]count{}, map[slot[R]]bool{}
	}
	s.counts[key], s.held[own] = count{running: c.running + 1, awaited: c.awaited + 1}, true
	stop := context.AfterFunc(ctx, func() { s.subtract(own, count{awaited: 1}) })
	return func() {
		done := count{running: 1}
		if stop() {
			done.awaited = 1
		}
		s.subtract(own, done)
	}, true
}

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
