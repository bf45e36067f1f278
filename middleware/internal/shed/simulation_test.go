package shed

import (
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

var seed = flag.Uint64("shed-seed", 1, "for the simulated traffic")

// job is one request to a simulated app.
type job struct {
	route    string
	work     time.Duration
	priority int
	isPoll   bool          // it waits for something other than the pool, and ends when its client leaves
	patience time.Duration // its client leaves after this time, if it is not 0
	fails    bool          // it is answered with a 5xx status
}

const cached = "cached"

func (j job) needsConnection() bool { return j.route != cached && !j.isPoll }

// deadline is the time within which an answer is of use.
const deadline = time.Second

// workload draws jobs, whose mean time on a connection is mean.
type workload struct {
	mean time.Duration
	draw func(*rand.Rand) job
}

const ms = time.Millisecond

func about(d time.Duration, random *rand.Rand) time.Duration {
	return time.Duration(float64(d) * (0.8 + 0.4*random.Float64()))
}

// oneIn is a workload with two kinds of jobs.
func oneIn(n int, rare, common job, mean time.Duration) workload {
	return workload{mean, func(random *rand.Rand) job {
		j := common
		if random.IntN(n) == 0 {
			j = rare
		}
		j.work = about(j.work, random)
		return j
	}}
}

func even(work time.Duration) workload { return oneIn(1, job{work: work}, job{}, work) }

func exponential(mean time.Duration) workload {
	return workload{mean, func(random *rand.Rand) job {
		return job{work: time.Duration(random.ExpFloat64() * float64(mean))}
	}}
}

var workloads = map[string]workload{
	"even":            even(20 * ms),
	"exponential":     exponential(20 * ms),
	"fast and slow":   oneIn(10, job{route: "slow", work: 110 * ms}, job{work: 10 * ms}, 20*ms),
	"hits and misses": oneIn(2, job{work: 40 * ms}, job{route: cached, work: ms / 10}, 20*ms),
}

// pool serves those who wait in random order, as that of database/sql does.
type pool struct {
	size    int
	inOrder bool // as a channel serves them, instead
	random  *rand.Rand

	mu      sync.Mutex // guards random and the fields below
	inUse   int
	waiting []chan struct{}
}

func (p *pool) take(ctx context.Context) (taken bool) {
	turn := make(chan struct{})
	p.mu.Lock()
	if p.inUse < p.size {
		p.inUse++
		close(turn)
	} else {
		p.waiting = append(p.waiting, turn)
	}
	p.mu.Unlock()
	select {
	case <-turn:
		return true
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	at := slices.Index(p.waiting, turn)
	if at < 0 {
		return true // its turn came at the same moment
	}
	p.waiting = slices.Delete(p.waiting, at, at+1)
	return false
}

func (p *pool) free() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) == 0 {
		p.inUse--
		return
	}
	at := 0
	if !p.inOrder {
		at = p.random.IntN(len(p.waiting))
	}
	close(p.waiting[at])
	p.waiting = slices.Delete(p.waiting, at, at+1)
}

// app has a pool of connections behind a Gate, on a simulated clock.
type app struct {
	*Gate
	workload
	pool     *pool
	slower   time.Duration // by this factor
	timesOut bool          // clients leave at the deadline. A query that has begun runs to its end.
	random   *rand.Rand
	requests sync.WaitGroup

	workInTime atomic.Int64 // since the latest offer began, of earlier requests too
}

func simulate(t *testing.T, poolSize int, w workload, test func(t *testing.T, a *app)) {
	simulateWithSeed(t, *seed, poolSize, w, test)
}

func simulateWithSeed(t *testing.T, seed uint64, poolSize int, w workload, test func(t *testing.T, a *app)) {
	synctest.Test(t, func(t *testing.T) {
		a := &app{Gate: New(), workload: w, slower: 1, random: rand.New(rand.NewPCG(seed, 1))}
		a.pool = &pool{size: poolSize, random: rand.New(rand.NewPCG(seed, 2))}
		test(t, a)
		a.requests.Wait()
		if s := a.Stats(); s.InFlight != 0 || len(a.queue) != 0 {
			t.Errorf("requests are left: %+v", s)
		}
	})
}

func (a *app) serve(j job) (admitted bool) {
	ctx := context.Background()
	if a.timesOut {
		j.patience = deadline
	}
	if j.patience > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, j.patience)
		defer cancel()
	}
	r := a.Enter(Route{Path: j.route}, j.priority)
	if r == nil {
		return false
	}
	a.handle(ctx, j)
	a.Leave(r, ctx.Err() != nil || j.fails)
	return true
}

func (a *app) handle(ctx context.Context, j job) {
	if j.isPoll {
		select {
		case <-time.After(j.work):
		case <-ctx.Done():
		}
		return
	}
	if j.needsConnection() {
		time.Sleep(j.work % time.Microsecond) // orders those admitted at one instant, so that every run is the same
		if ctx.Err() != nil || !a.pool.take(ctx) {
			return
		}
		defer a.pool.free()
	}
	time.Sleep(j.work)
}

// pollUntil is a client that sends one long poll after another, and obeys Retry-After.
func (a *app) pollUntil(end time.Time) {
	for time.Now().Before(end) {
		if admitted := a.serve(job{work: 5 * time.Second, isPoll: true}); !admitted {
			time.Sleep(time.Second)
		}
	}
}

// repeat sends a job at random moments, in the background, and counts its refusals.
func (a *app) repeat(j job, perSecond float64, length time.Duration) (refused *atomic.Int64) {
	refused = new(atomic.Int64)
	random := rand.New(rand.NewPCG(a.random.Uint64(), 3))
	end := time.Now().Add(length)
	a.requests.Go(func() {
		for time.Now().Before(end) {
			next := j
			next.work = about(j.work, random)
			a.requests.Go(func() {
				if admitted := a.serve(next); !admitted {
					refused.Add(1)
				}
			})
			time.Sleep(time.Duration(random.ExpFloat64() * float64(time.Second) / perSecond))
		}
	})
	return refused
}

// result describes the requests that have ended within the time of one offer.
type result struct {
	refused         map[int]int // by priority
	busy            float64     // the share of the pool's time that served them
	goodput         float64     // the share that served them within the deadline
	p99, refusalP99 time.Duration
}

func p99(times []time.Duration) time.Duration {
	slices.Sort(times)
	if len(times) == 0 {
		return 0
	}
	return times[len(times)*99/100]
}

// offer sends requests at random moments, whatever becomes of them, at a multiple of the capacity.
func (a *app) offer(load float64, length time.Duration) result {
	var mu sync.Mutex
	var answers, refusals []time.Duration
	var work time.Duration
	a.workInTime.Store(0)
	refused, end := map[int]int{}, time.Now().Add(length)
	for time.Now().Before(end) {
		j := a.draw(a.random)
		j.work *= a.slower
		a.requests.Go(func() {
			began := time.Now()
			admitted := a.serve(j)
			took := time.Since(began)
			if admitted && j.needsConnection() && took < deadline {
				a.workInTime.Add(int64(j.work))
			}
			mu.Lock()
			defer mu.Unlock()
			if time.Now().After(end) {
				return
			}
			if !admitted {
				refusals = append(refusals, took)
				refused[j.priority]++
				return
			}
			answers = append(answers, took)
			if j.needsConnection() {
				work += j.work
			}
		})
		time.Sleep(time.Duration(a.random.ExpFloat64() * float64(a.mean) / float64(a.pool.size) / load))
	}
	mu.Lock()
	defer mu.Unlock()
	poolTime := float64(length) * float64(a.pool.size)
	return result{
		refused:    refused,
		busy:       float64(work) / poolTime,
		goodput:    float64(a.workInTime.Load()) / poolTime,
		p99:        p99(answers),
		refusalP99: p99(refusals),
	}
}
