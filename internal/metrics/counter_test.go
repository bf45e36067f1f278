package metrics

import (
	"sync"
	"testing"
)

func TestCounterSumsEveryGoroutine(t *testing.T) {
	var c Counter
	var all sync.WaitGroup
	for range 100 {
		all.Go(func() {
			for range 100 {
				c.Inc()
			}
		})
	}
	all.Wait()
	if c.Load() != 10_000 {
		t.Errorf("got %d", c.Load())
	}
}
