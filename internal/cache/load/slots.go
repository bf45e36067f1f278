package load

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Slots bounds the loads that an instance runs at once, which is what protects
// the database when many keys miss together. Waiters are served in order, and
// one that waits too long is shed.
type Slots struct {
	taken chan struct{}
	peak  atomic.Int64
}

// NewSlots returns n free slots.
func NewSlots(n int) *Slots { return &Slots{taken: make(chan struct{}, n)} }

// Peak returns the most slots that have been in use at once.
func (s *Slots) Peak() int64 { return s.peak.Load() }

// acquire returns a release function that may be called more than once.
func (s *Slots) acquire(ctx context.Context, patience time.Duration) (release func(), err error) {
	select {
	case s.taken <- struct{}{}:
	default:
		timer := time.NewTimer(patience)
		defer timer.Stop()
		select {
		case s.taken <- struct{}{}:
		case <-timer.C:
			return nil, ErrOverloaded
		case <-ctx.Done():
			return nil, ErrClosed
		}
	}
	for now, peak := int64(len(s.taken)), s.peak.Load(); now > peak && !s.peak.CompareAndSwap(peak, now); {
		peak = s.peak.Load()
	}
	return sync.OnceFunc(func() { <-s.taken }), nil
}
