package inflight

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestBoundsHoldAndNothingIsLeftBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 3
		var slots Slots[int]
		var taken atomic.Int64
		var clients sync.WaitGroup
		for i := range 2000 {
			clients.Go(func() {
				time.Sleep(time.Duration(i/10) * time.Millisecond)
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i%7)*time.Millisecond)
				defer cancel()
				if release, ok := slots.Take(ctx, "k", i, limit); ok {
					defer release()
					taken.Add(1)
					if slots.Running("k") > 2*limit {
						t.Errorf("%d are running", slots.Running("k"))
					}
					time.Sleep(time.Duration(i%5) * time.Millisecond)
				}
			})
		}
		clients.Wait()
		synctest.Wait()
		if len(slots.counts)+len(slots.held) != 0 || taken.Load() < 200 {
			t.Errorf("%d slots were taken, and %v is left", taken.Load(), slots.counts)
		}
		if _, ok := slots.Take(context.Background(), "k", 0, math.MaxInt); !ok {
			t.Error("the largest limit refuses")
		}
	})
}

func TestRequestNeedsOneSlotAndMeetsEachLimit(t *testing.T) {
	var slots Slots[int]
	for request := range 2 {
		release, _ := slots.Take(t.Context(), "k", request, 5)
		defer release()
	}
	again, fits := slots.Take(t.Context(), "k", 1, 2)
	_, fitsTighter := slots.Take(t.Context(), "k", 1, 1)
	if again != nil || !fits || fitsTighter || slots.Running("k") != 2 {
		t.Errorf("it fits %v and %v, and %d are running", fits, fitsTighter, slots.Running("k"))
	}
}
