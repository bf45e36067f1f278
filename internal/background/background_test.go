package background

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestStopEndsSleepsAndWaitWaitsForTheWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, began, naps := NewGroup(), time.Now(), 0
		g.Go(func() {
			for g.Sleep(time.Minute) {
				naps++
			}
			time.Sleep(time.Second)
		})
		time.Sleep(150 * time.Second)
		g.Stop()
		g.Wait()
		if naps != 2 || time.Since(began) != 151*time.Second {
			t.Errorf("%d whole sleeps in %v", naps, time.Since(began))
		}
	})
}

func TestWorkAfterStopRunsAtOnce(t *testing.T) {
	g, ran := NewGroup(), false
	g.Stop()
	g.Go(func() { ran = true })
	if !ran {
		t.Error("it had not run when Go returned")
	}
}
