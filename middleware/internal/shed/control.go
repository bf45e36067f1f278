package shed

import "time"

// The limit is judged once in each round of requests, by two figures. The slowdown is the time
// that the requests took, over their routes' baselines: at 2, half of those in progress were
// waiting. The capacity is how many were being served at once, which follows from the throughput.
//
// As in TCP's congestion control, the limit first grows fast, until more requests at once only make
// them slower. If there is an overload then, it is held a little above the capacity; see hold.go.

const (
	initialLimit, maxLimit = 8, 10_000
	// Below a slowdown of idle, hardly any request waits. Above congested, many do.
	idle, congested = 1.15, 1.4
	// growth is what each request that ends may add to the limit in a search, if one waits for its place.
	growth = 4
	// backlog bounds a search, to the requests that would end within so many seconds or usual
	// latencies. It is the time that is lost if they all turn out to wait for one connection.
	backlog = 3
	// trustAnswersFor is the time after a prompt answer in which failures are not put down to load.
	trustAnswersFor  = 3 * time.Second
	shortestDeadline = 500 * time.Millisecond
)

type phase int

const (
	searching phase = iota // the limit grows whenever requests wait for it and are no slower
	probing                // it is below the capacity, to measure the baselines again
	holding                // it follows the capacity
)

// control moves the limit.
type control struct {
	limit    int
	phase    phase
	capacity float64
	routes   routes
	round    round
	cutAt    instant // when the limit last fell far

	promptAt    instant // when a request was last answered promptly, or found none running
	promptRoute *route  // of that answer

	wasCongested bool // in the last round of the search
	hold         hold
}

func newControl() control {
	return control{limit: initialLimit, capacity: initialLimit / 2, routes: routes{}}
}

// noteWait starts a round at the first wait, since the requests before it say nothing of the limit.
func (c *control) noteWait(waiting int, now instant) {
	if c.phase == searching && !c.round.wasFull() && c.round.timeouts == 0 {
		c.round = round{began: now}
	}
	c.round.waiting = max(c.round.waiting, waiting)
}

// measure returns the latency of a request that has ended, and whether that says anything of the load.
// A failure seldom does: clients hang up and other services fail, whatever the load.
func (c *control) measure(r *Request, failed bool, now instant) (took time.Duration, isSample bool) {
	r.route.unanswered = 0
	r.route.onlyFails = failed && r.route.samples == 0
	if !failed {
		took, isSample = r.route.answer(r.since, now)
		if isSample && r.route.isPrompt(took) {
			c.promptAt, c.promptRoute = now, r.route
		}
		return took, isSample
	}
	took, usual := now-r.since, r.route.usual()
	if float64(took) < idle*float64(usual) || took > r.route.stuckAfter() {
		return 0, false // it was cut short, or it hung
	}
	// A queue shows in slow answers, unless the deadline leaves no room for them.
	leavesNoRoom := took > shortestDeadline && took < 3*usual && r.route == c.promptRoute
	return took, leavesNoRoom || now-c.promptAt > trustAnswersFor
}

// observe takes a sample, and the number of requests that are still running.
func (c *control) observe(r *Request, took time.Duration, failed bool, running int, now instant) (roundIsOver bool) {
	if !failed && r.route.samples == 0 {
		r.route.learn(took)
	}
	expected := r.route.baseline
	if !failed && c.hadNoWait(r, running) {
		r.route.learn(took)
	}
	if r.since < c.cutAt { // the backlog from before the cut is still there
		c.round = round{began: now}
		return false
	}
	c.round.add(took, &expected, failed, now)
	if c.phase == searching {
		return c.searchIsDue()
	}
	return c.holdIsDue()
}

// hadNoWait is true of a request that ran among no more than the capacity. A new route must
// start somewhere, so it also learns from requests within the initial limit. Its slow requests
// may end after the limit has grown. They count unless all have become slow.
func (c *control) hadNoWait(r *Request, running int) bool {
	if c.phase != searching {
		return false
	}
	if r.route.samples < memory && r.concurrency <= initialLimit {
		return running < initialLimit || !c.round.mostAreSlow()
	}
	return float64(max(r.concurrency, running+1)) <= max(c.capacity+0.5, 1)
}

func (c *control) searchIsDue() bool {
	rd := &c.round
	if !rd.wasFull() {
		return (rd.samples >= enoughSamples || rd.isTimingOut()) && rd.isLongEnough()
	}
	// Requests wait for the verdict, so it comes when most places have been used once, or in time for them.
	usual := rd.usual()
	return rd.samples >= 2 && (rd.samples >= c.limit*3/4 && rd.length() >= usual*3/4 || rd.length() >= maxWait(usual)/2)
}

func (c *control) endRound(overloaded bool, now instant) {
	rd := c.round
	c.round = round{began: now}
	switch {
	case c.phase == probing:
		c.endProbe(&rd, now)
	case c.phase == holding && (overloaded || rd.isTimingOut()):
		c.followCapacity(&rd, now)
	default:
		c.search(&rd, overloaded, now)
	}
}

func (c *control) search(rd *round, overloaded bool, now instant) {
	c.phase, c.capacity, c.wasCongested = searching, rd.capacity(), rd.isCongested()
	limit := float64(c.limit)
	higher := min(limit+growth*float64(min(rd.samples, rd.waiting)), backlog*rd.throughput()*max(rd.usual().Seconds(), 1))
	switch {
	case rd.isTimingOut():
		c.beginProbe(firstProbeShare, now)
	case rd.wasFull() && !c.wasCongested && rd.timeouts == 0 && higher >= limit+1:
		c.set(higher, now)
	case rd.wasFull() && overloaded && (c.wasCongested || rd.mostAreSlow()):
		c.beginProbe(firstProbeShare, now)
	case rd.leastSlowdown() > growth && rd.mostAreSlow():
		// The limit is too high to bring about the overload that there is.
		c.set(min(limit, max(growth*c.capacity, initialLimit)), now)
	}
}

// mayGrowBlindly reports that nothing speaks against a higher limit.
func (c *control) mayGrowBlindly() bool {
	return c.phase == searching && !c.wasCongested && !c.round.isCongested()
}

func (c *control) set(limit float64, now instant) {
	next := int(min(max(limit, 1), maxLimit))
	if float64(next) < gentleFall*float64(c.limit) {
		c.cutAt = now
	}
	c.limit, c.round = next, round{began: now}
}
