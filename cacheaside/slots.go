package cacheaside

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// slots bounds the loads that run at once. Waiters are served in order.
type slots struct {
	taken chan struct{}
	peak  atomic.Int64
}

func newSlots(n int) *slots { return &slots{taken: make(chan struct{}, n)} }

// acquire returns a release function that may be called more than once.
func (s *slots) acquire(life context.Context, patience time.Duration) (release func(), err error) {
	select {
	case s.taken <- struct{}{}:
	default:
		timer := time.NewTimer(patience)
		defer timer.Stop()
		select {
		case s.taken <- struct{}{}:
		case <-timer.C:
			return nil, ErrOverloaded
		case <-life.Done():
			return nil, errClosed
		}
	}
	for now, peak := int64(len(s.taken)), s.peak.Load(); now > peak && !s.peak.CompareAndSwap(peak, now); {
		peak = s.peak.Load()
	}
	return sync.OnceFunc(func() { <-s.taken }), nil
}
