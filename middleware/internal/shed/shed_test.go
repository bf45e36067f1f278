package shed

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

func forEachApp(t *testing.T, test func(t *testing.T, a *app)) {
	for name, w := range workloads {
		for _, poolSize := range []int{4, 10} {
			t.Run(fmt.Sprint(name, ", pool of ", poolSize), func(t *testing.T) { simulate(t, poolSize, w, test) })
		}
	}
}

func (a *app) expectNearCapacity(t *testing.T, load float64, unloaded time.Duration) {
	t.Helper()
	a.offer(load, 5*time.Second*a.slower)
	r := a.offer(load, 15*time.Second*a.slower)
	if r.busy < 0.9 || r.p99 > 3*unloaded*a.slower || r.refusalP99 > 2*unloaded*a.slower {
		t.Errorf("unloaded p99 %v, and %d times slower: %+v, %+v", unloaded, a.slower, r, a.Stats())
	}
}

func TestCrowdIsServedAtCapacityAndHalfOfThatInFull(t *testing.T) {
	forEachApp(t, func(t *testing.T, a *app) {
		unloaded := a.offer(0.1, time.Minute).p99
		if r := a.offer(0.5, 30*time.Second); len(r.refused) > 0 {
			t.Errorf("at half of capacity: %+v", r)
		}
		a.expectNearCapacity(t, 5, unloaded)
		a.offer(0.5, 2*time.Second)
		if r := a.offer(0.5, 10*time.Second); len(r.refused) > 0 {
			t.Errorf("after the crowd: %+v", r)
		}
	})
}

func TestDatabaseBecomesSlowerAndRecovers(t *testing.T) {
	simulate(t, 8, workloads["even"], func(t *testing.T, a *app) {
		unloaded := a.offer(0.5, 10*time.Second).p99
		a.slower = 5
		a.expectNearCapacity(t, 1, unloaded)
		a.slower = 1
		a.expectNearCapacity(t, 3, unloaded)
	})
}

func TestLimitFollowsTheCapacity(t *testing.T) {
	simulate(t, 20, even(50*ms), func(t *testing.T, a *app) {
		expectLimit := func(connections int) {
			t.Helper()
			a.offer(2, 10*time.Second)
			var limits []int
			for range 11 {
				a.offer(2, 500*ms)
				limits = append(limits, a.Stats().Limit)
			}
			slices.Sort(limits)
			if limits[5] < connections || limits[5] > 3*connections {
				t.Errorf("with %d connections, the limits are %v", connections, limits)
			}
		}
		expectLimit(20)
		for range 16 {
			a.pool.take(t.Context())
		}
		expectLimit(4)
		for range 16 {
			a.pool.free()
		}
		expectLimit(20)
	})
}

func TestStartInACrowd(t *testing.T) {
	simulate(t, 3, workloads["even"], func(t *testing.T, a *app) { a.expectNearCapacity(t, 5, 24*ms) })
}

func TestCrowdIsAnsweredInTimeWithinTenSeconds(t *testing.T) {
	for _, query := range []time.Duration{20 * ms, 50 * ms, 100 * ms, 300 * ms, 500 * ms} {
		for _, poolSize := range []int{1, 4, 20, 100} {
			capacity := float64(poolSize) / query.Seconds()
			if capacity > 1000 || testing.Short() && (capacity > 100 || poolSize == 4) {
				continue // too many requests to simulate quickly
			}
			for _, start := range []string{"cold", "warm"} {
				for _, clients := range []string{"wait", "time out"} {
					name := fmt.Sprintf("%v, pool of %d, %s, clients %s", query, poolSize, start, clients)
					t.Run(name, func(t *testing.T) {
						expectAnswersInTime(t, poolSize, query, start == "warm", clients == "time out")
					})
				}
			}
		}
	}
}

func expectAnswersInTime(t *testing.T, poolSize int, query time.Duration, isWarm, timesOut bool) {
	simulate(t, poolSize, even(query), func(t *testing.T, a *app) {
		a.timesOut = timesOut
		if isWarm {
			a.offer(0.3, query*time.Duration(5+600/poolSize))
		}
		load := max(3, 200*query.Seconds()/float64(poolSize)) // at least 200 requests a second
		a.offer(load, 10*time.Second)
		r := a.offer(load, 10*time.Second)
		t.Logf("goodput %.2f", r.goodput)
		if r.goodput < 0.7 {
			t.Errorf("%+v, %+v", r, a.Stats())
		}
	})
}

// The requests never reach the limit, as each is gone within a second. And as the pool
// serves the oldest first, each has too little of that second left.
func TestRequestsThatAllTimeOutAreAnOverload(t *testing.T) {
	simulate(t, 1, even(500*ms), func(t *testing.T, a *app) {
		a.timesOut, a.pool.inOrder = true, true
		a.offer(0.1, 5*time.Minute)
		a.control.set(1000, a.now())
		a.offer(10, 10*time.Second)
		if r := a.offer(10, 10*time.Second); r.goodput < 0.7 {
			t.Errorf("%+v, %+v", r, a.Stats())
		}
	})
}

// No request reaches the longest wait here, since those before it have been given up and end at once.
func TestWaitThatUsesUpTheDeadlineIsAnOverload(t *testing.T) {
	simulate(t, 20, even(500*ms), func(t *testing.T, a *app) {
		a.timesOut = true
		a.offer(1.2, 20*time.Second)
		if r := a.offer(1.2, 40*time.Second); r.goodput < 0.8 {
			t.Errorf("%+v, %+v", r, a.Stats())
		}
	})
}

func TestLongPollsLeaveRoomOnTheirRoute(t *testing.T) {
	for _, warmUp := range []time.Duration{0, 3 * time.Second} {
		for _, gap := range []time.Duration{time.Microsecond, 5 * ms, 25 * ms} {
			simulate(t, 10, even(10*ms), func(t *testing.T, a *app) {
				a.offer(0.1, warmUp)
				end := time.Now().Add(15 * time.Second)
				for i := range 200 {
					a.requests.Go(func() {
						time.Sleep(gap * time.Duration(i))
						a.pollUntil(end)
					})
				}
				if r := a.offer(0.1, 15*time.Second); r.refused[0] > 0 {
					t.Errorf("polls %v apart, after %v: %d of about 1,500 others refused", gap, warmUp, r.refused[0])
				}
			})
		}
	}
}

func TestServableLoadIsRefusedNone(t *testing.T) {
	const poolSize = 50
	traffic := map[string]func(a *app){
		"from a cold start": func(a *app) { a.offer(0.7, 100*a.mean) },
		"after a lull": func(a *app) {
			a.offer(0.04, 150*a.mean)
			a.offer(0.7, 100*a.mean)
		},
		"in bursts": func(a *app) {
			for range 3 {
				a.offer(0.04, 100*a.mean)
				a.offer(100, a.mean/100)
			}
		},
	}
	for name, w := range map[string]workload{
		"20 ms":                  even(20 * ms),
		"500 ms":                 even(500 * ms),
		"exponential":            exponential(100 * ms),
		"one in ten of a second": oneIn(10, job{work: time.Second}, job{work: 50 * ms}, 145*ms),
		"one in ten of 200 ms":   oneIn(10, job{work: 200 * ms}, job{work: 2 * ms}, 22*ms),
	} {
		for when, send := range traffic {
			simulate(t, poolSize, w, func(t *testing.T, a *app) {
				send(a)
				a.requests.Wait()
				if s := a.Stats(); s.Refused > 0 {
					t.Errorf("%s, %s: %+v", name, when, s)
				}
			})
		}
	}
}

func TestHealthyAppWithManySlowRequestsIsRefusedNone(t *testing.T) {
	simulate(t, 400, even(2*time.Second), func(t *testing.T, a *app) {
		if r := a.offer(0.5, 20*time.Second); len(r.refused) > 0 {
			t.Errorf("%+v", r)
		}
	})
}

func TestLimitThatAnotherRouteHasRaisedComesDown(t *testing.T) {
	simulate(t, 4, workloads["even"], func(t *testing.T, a *app) {
		unloaded := a.offer(0.2, 10*time.Second).p99
		for range 1500 {
			a.requests.Go(func() { a.serve(job{route: cached, work: 5 * time.Second}) })
			time.Sleep(10 * ms)
		}
		time.Sleep(10 * time.Minute)
		raised := a.Stats().Limit
		if r := a.offer(1.2, 8*time.Second); raised < 500 || len(r.refused) == 0 {
			t.Errorf("under a limit of %d: %+v", raised, r)
		}
		a.expectNearCapacity(t, 5, unloaded)
	})
}

func TestLoadThatRisesSlowlyIsNotTakenForTheBaseline(t *testing.T) {
	simulate(t, 8, workloads["even"], func(t *testing.T, a *app) {
		for load := 0.5; load < 1.3; load += 0.02 {
			a.offer(load, 2*time.Second)
		}
		if r := a.offer(1.3, 10*time.Second); r.busy < 0.9 || a.Stats().Limit > 24 {
			t.Errorf("%+v, %+v", r, a.Stats())
		}
	})
}

func TestOneRequestThatHungIsSoonForgotten(t *testing.T) {
	simulate(t, 4, workloads["even"], func(t *testing.T, a *app) {
		unloaded := a.offer(0.2, 10*time.Second).p99
		a.serve(job{work: time.Hour})
		a.offer(0.5, 10*time.Second)
		a.expectNearCapacity(t, 5, unloaded)
	})
}

func TestHigherPriorityGoesLast(t *testing.T) {
	w := oneIn(10, job{work: 20 * ms, priority: 1}, job{work: 20 * ms}, 20*ms)
	for i := range uint64(8) {
		simulateWithSeed(t, *seed+i, 4, w, func(t *testing.T, a *app) {
			if r := a.offer(5, 20*time.Second); r.refused[0] < 10_000 || r.refused[1] > 20 {
				t.Errorf("seed %d, of about 18,000 and 2,000: %+v", *seed+i, r)
			}
		})
	}
}

func TestHigherPriorityWaitsOutAProbe(t *testing.T) {
	simulate(t, 4, workloads["even"], func(t *testing.T, a *app) {
		a.offer(0.5, 5*time.Second)
		a.offer(5, 5*time.Second)
		a.repeat(job{work: 20 * ms}, 1000, time.Second)
		a.mu.Lock()
		a.control.beginProbe(probeShare, a.now())
		a.mu.Unlock()
		for range 15 {
			a.requests.Go(func() {
				if admitted := a.serve(job{work: 20 * ms, priority: 1}); !admitted {
					t.Error("refused")
				}
			})
		}
	})
}

// The handlers take a microsecond, and so their latency is mostly the wait for a core.
func TestWaitForTheSchedulerIsNoOverload(t *testing.T) {
	simulate(t, 2, even(time.Microsecond), func(t *testing.T, a *app) {
		a.pool.inOrder = true
		a.offer(0.1, ms)
		end := time.Now().Add(500 * ms)
		for range 64 {
			a.requests.Go(func() {
				for i := 1; time.Now().Before(end); i++ {
					j := job{work: 10 * time.Microsecond}
					if i%500 == 0 {
						j.work = 5 * ms // its thread is descheduled
					}
					if admitted := a.serve(j); !admitted {
						time.Sleep(ms)
					}
				}
			})
		}
		a.requests.Wait()
		if s := a.Stats(); s.Refused > 0 {
			t.Errorf("%+v", s)
		}
	})
}

func TestStuckRequestsCloseOnlyTheirOwnRoute(t *testing.T) {
	for _, earlier := range []int{10, 20} {
		simulate(t, 4, workloads["even"], func(t *testing.T, a *app) {
			for range earlier {
				a.serve(job{route: cached, work: ms})
			}
			a.offer(0.5, 5*time.Second)
			var gotIn int64
			for range 6 {
				before := a.Stats().Admitted
				for range 100 {
					a.requests.Go(func() { a.serve(job{route: cached, work: time.Minute}) })
				}
				time.Sleep(time.Second)
				gotIn = a.Stats().Admitted - before
				a.offer(0.5, 2*time.Second)
			}
			if r := a.offer(0.5, 10*time.Second); len(r.refused) > 0 || gotIn > 1 {
				t.Errorf("%d of the last 100 got in; of the others: %+v", gotIn, r)
			}
			time.Sleep(time.Minute)
			if !a.serve(job{route: cached}) {
				t.Error("the route stays closed")
			}
		})
	}
}

func TestFrozenDatabaseGetsFewRequests(t *testing.T) {
	simulate(t, 4, workloads["even"], func(t *testing.T, a *app) {
		a.offer(0.5, 5*time.Second)
		before := a.Stats().Admitted
		a.slower = 10_000
		a.offer(0.5, time.Minute)
		if a.Stats().Admitted-before > 50 {
			t.Errorf("%d of 6,000 got in", a.Stats().Admitted-before)
		}
	})
}

func BenchmarkCalmRequest(b *testing.B) {
	g, route := New(), Route{"GET", "/products/:id"}
	b.ReportAllocs()
	for b.Loop() {
		g.Leave(g.Enter(route, 0), false)
	}
}
