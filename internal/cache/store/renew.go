package store

import (
	"sync"
	"time"
)

// Renew applies ops every third of ttl until the returned function is called.
// That function waits for a renewal in progress, so none can follow it.
func Renew(s Store, ops []Op, ttl time.Duration) (stop func()) {
	var mu sync.Mutex // held through a renewal, and guards timer and stopped
	var timer *time.Timer
	stopped := false
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(ttl/3, func() {
		mu.Lock()
		defer mu.Unlock()
		if !stopped {
			_ = s.Apply(ops) // two more tries come before they expire
			timer.Reset(ttl / 3)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}
