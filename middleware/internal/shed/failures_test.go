package shed

import (
	"fmt"
	"testing"
	"time"
)

const otherRoute = "other"

// expectNoOverload sends a job that fails beside healthy requests, to an app that is far from its capacity.
// The rates go from a few failures among many answers to one client's flood on a quiet app.
func expectNoOverload(t *testing.T, failing job) {
	const length = 15 * time.Second
	healthy := job{work: 20 * ms}
	rates := []struct{ failing, healthy float64 }{{10, 200}, {100, 200}, {10, 2}, {100, 20}, {500, 20}, {500, 2}}
	if testing.Short() {
		rates = rates[2:4]
	}
	for _, rate := range rates {
		for _, start := range []string{"cold", "warm"} {
			t.Run(fmt.Sprintf("%+v a second, %s", rate, start), func(t *testing.T) {
				simulate(t, 40, even(healthy.work), func(t *testing.T, a *app) {
					if start == "warm" {
						for range 20 {
							a.serve(job{route: failing.route, work: healthy.work})
						}
						a.repeat(healthy, rate.healthy, 5*time.Second)
						a.requests.Wait()
					}
					own := a.repeat(failing, rate.failing, length)
					others := a.repeat(healthy, rate.healthy, length)
					a.requests.Wait()
					// Until its first failure, a route that has stopped answering is one that hangs.
					mayClose := start == "warm" && failing.route == otherRoute && failing.length() > shortestWait
					if others.Load() > 0 || own.Load() > 0 && !mayClose {
						t.Errorf("%d healthy requests refused, and %d others: %+v",
							others.Load(), own.Load(), a.Stats())
					}
				})
			})
		}
	}
}

func (j job) length() time.Duration {
	if j.patience > 0 {
		return min(j.work, j.patience)
	}
	return j.work
}

func TestRouteThatFailsIsNoOverload(t *testing.T) {
	for _, after := range []time.Duration{0, 100 * ms, time.Second, 5 * time.Second} {
		t.Run(fmt.Sprint("after ", after), func(t *testing.T) {
			expectNoOverload(t, job{route: otherRoute, work: after, isPoll: true, fails: true})
		})
	}
}

func TestClientsThatHangUpAreNoOverload(t *testing.T) {
	for where, route := range map[string]string{"the same route": "", "another route": otherRoute} {
		t.Run("on a query of "+where, func(t *testing.T) {
			expectNoOverload(t, job{route: route, work: 20 * ms, patience: 5 * ms})
		})
		for _, after := range []time.Duration{10 * ms, 100 * ms, 700 * ms, 3 * time.Second} {
			t.Run(fmt.Sprint("after ", after, " on a long poll of ", where), func(t *testing.T) {
				expectNoOverload(t, job{route: route, work: time.Minute, isPoll: true, patience: after})
			})
		}
	}
}

func TestSlowServiceThatTimesOutIsNoOverload(t *testing.T) {
	simulate(t, 10, even(20*ms), func(t *testing.T, a *app) {
		a.repeat(job{route: otherRoute, work: 400 * ms, isPoll: true}, 50, 5*time.Second)
		a.offer(0.02, 6*time.Second)
		a.repeat(job{route: otherRoute, work: 900 * ms, isPoll: true, fails: true}, 50, 15*time.Second)
		a.offer(0.02, 15*time.Second)
		if a.Stats().Refused > 0 {
			t.Errorf("%+v", a.Stats())
		}
	})
}

func TestRouteThatOnlyFailsLeavesRoomInAnOverload(t *testing.T) {
	simulate(t, 10, even(20*ms), func(t *testing.T, a *app) {
		a.offer(0.3, 5*time.Second)
		a.repeat(job{route: otherRoute, work: time.Second, isPoll: true, fails: true}, 200, 15*time.Second)
		a.offer(3, 5*time.Second)
		if r := a.offer(3, 10*time.Second); r.busy < 0.9 {
			t.Errorf("%+v, %+v", r, a.Stats())
		}
	})
}

func TestClientThatHangsUpCannotProlongAnOverload(t *testing.T) {
	simulate(t, 10, even(20*ms), func(t *testing.T, a *app) {
		a.offer(0.3, 5*time.Second)
		a.repeat(job{work: time.Minute, isPoll: true, patience: 100 * ms}, 200, 25*time.Second)
		a.offer(3, 5*time.Second)
		a.offer(0.2, 10*time.Second)
		if r := a.offer(0.2, 10*time.Second); len(r.refused) > 0 {
			t.Errorf("%+v, %+v", r, a.Stats())
		}
	})
}
