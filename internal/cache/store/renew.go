package store

import (
	"sync"
	"time"
)

// Renew calls renew every third of ttl until the returned function is called, so
// that a failure is followed by two more tries in time. That function waits for a
// renewal in progress, so none can follow it.
func Renew(ttl time.Duration, renew func()) (stop func()) {
	var mu sync.Mutex // held through a renewal, and guards timer and stopped
	var timer *time.Timer
	stopped := false
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(ttl/3, func() {
		mu.Lock()
		defer mu.Unlock()
		if !stopped {
			renew()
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
