package load

import (
	"context"
	"slices"
	"sync"
	"time"
)

// Slots bounds the loads that an instance runs at once, which is what protects the database when many keys
// miss together. Waiters are served in order, and one that waits too long is shed.
//
// Loads that wait on one locked table must not hold up the others. So after Share, a table's
// loads leave a slot free for every three that they hold. It is safe for concurrent use.
type Slots struct {
	size int

	mu      sync.Mutex // guards the fields below
	shared  bool       // Share has been called
	taken   int
	peak    int
	byTable map[string]int // the slots that each table's loads hold
	waiting []*waiter
}

// waiter is a load in the queue for a slot.
type waiter struct {
	tables  []string
	granted chan struct{}
}

// NewSlots returns n free slots.
func NewSlots(n int) *Slots { return &Slots{size: n, byTable: map[string]int{}} }

// Share says that loads of several tables may come, so that from then on one table's loads leave slots free for the
// others.
func (s *Slots) Share() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shared = true
}

// Peak returns the most slots that have been in use at once.
func (s *Slots) Peak() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return int64(s.peak)
}

// try takes a slot for a load of some tables, if one is free for it, and otherwise returns nil. Release may be
// called more than once.
func (s *Slots) try(tables []string) (release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.hasRoom(tables) {
		return nil
	}
	s.count(tables, +1)
	return s.releaser(tables)
}

// acquire waits for a slot for a load of some tables. It fails with ErrOverloaded after maxWait, and with ErrClosed
// when ctx ends. If lent is closed first, the load runs on another load's slot: acquire succeeds without taking
// one.
func (s *Slots) acquire(
	ctx context.Context, tables []string, maxWait time.Duration, lent <-chan struct{},
) (release func(), err error) {
	w := &waiter{tables, make(chan struct{})}
	s.mu.Lock()
	s.waiting = append(s.waiting, w)
	s.grant()
	s.mu.Unlock()

	timer := time.NewTimer(maxWait)
	defer timer.Stop()
	select {
	case <-w.granted:
	case <-lent:
	case <-timer.C:
		err = ErrOverloaded
	case <-ctx.Done():
		err = ErrClosed
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	at := slices.Index(s.waiting, w)
	if at < 0 { // the slot has been granted, perhaps just after the wait ended
		return s.releaser(tables), nil
	}
	s.waiting = slices.Delete(s.waiting, at, at+1)
	return func() {}, err
}

// releaser returns a function that frees a slot, on its first call only.
func (s *Slots) releaser(tables []string) func() {
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.count(tables, -1)
		s.grant()
	})
}

// hasRoom reports whether a load of some tables may take a slot now. The caller holds mu.
func (s *Slots) hasRoom(tables []string) bool {
	free := s.size - s.taken
	hasItsShare := func(table string) bool { return s.shared && free <= s.byTable[table]/3 }
	return free > 0 && !slices.ContainsFunc(tables, hasItsShare)
}

// count records that a load of some tables has taken a slot (+1) or freed one (-1). The caller holds mu.
func (s *Slots) count(tables []string, by int) {
	s.taken += by
	s.peak = max(s.peak, s.taken)
	for _, table := range tables {
		s.byTable[table] += by
		if s.byTable[table] == 0 {
			delete(s.byTable, table)
		}
	}
}

// grant gives the free slots to the earliest waiters whose tables have room. The caller holds mu.
func (s *Slots) grant() {
	for s.taken < s.size {
		at := slices.IndexFunc(s.waiting, func(w *waiter) bool { return s.hasRoom(w.tables) })
		if at < 0 {
			return
		}
		w := s.waiting[at]
		s.waiting = slices.Delete(s.waiting, at, at+1)
		s.count(w.tables, +1)
		close(w.granted)
	}
}
