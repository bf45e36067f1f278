package shed

import "time"

// The limit is judged once in each round of requests, by two figures. The slowdown is the time that the requests
// took, divided by their routes' baselines: at 2, half of the requests in progress were waiting. The capacity is
// how many requests were being served at once, which follows from the throughput.
//
// As in TCP's congestion control, the limit first grows fast, until more requests at once only make them slower.
// That phase is the search. If there is an overload then, the limit is held a little above the capacity; see
// hold.go.

const (
	initialLimit, maxLimit = 8, 10_000
	// Below a slowdown of idle, hardly any request waits. Above congested, many do.
	idle, congested = 1.15, 1.4
	// growth is how much each request that ends may add to the limit in a search, if another waits for its place.
	growth = 4
	// backlog bounds the limit in a search, to the requests that would end within this many seconds, or this many
	// usual latencies if those are longer. That much time is lost if all of them turn out to wait for one
	// connection.
	backlog = 3
	// trustAnswersFor is the time after a prompt answer in which failures are not put down to load.
	trustAnswersFor = 3 * time.Second
	// shortestDeadline is the shortest latency at which a failure may be taken for a missed deadline.
	shortestDeadline = 500 * time.Millisecond
)

type phase int

const (
	searching phase = iota // the limit grows whenever requests wait for it and are no slower
	probing                // the limit is below the capacity, to measure the baselines again
	holding                // the limit follows the capacity
)

// control adapts the limit to the latencies of the requests that end. Gate.mu guards it.
type control struct {
	limit    int
	phase    phase
	capacity float64
	routes   routes
	round    round
	cutAt    instant // when the limit last fell far

	promptAt    instant // when a request was last answered promptly, or found none running
	promptRoute *route  // the route of the last prompt answer

	wasCongested bool // in the last round of the search
	hold         hold
}

func newControl() control {
	return control{limit: initialLimit, capacity: initialLimit / 2, routes: routes{}}
}

// noteWait records the length of the queue. In a search, the first wait starts a new round, since requests that ran
// before the limit was reached say nothing about the limit.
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
	took = now - r.since
	usual := r.route.usual()
	if float64(took) < idle*float64(usual) || took > r.route.stuckAfter() {
		return 0, false // it was cut short, or it hung
	}
	// A queue normally shows in slow answers, so a failure is a sample only if no answer has been prompt lately.
	// The exception is a deadline so near the usual latency that it leaves no room for slow answers.
	leavesNoRoom := took > shortestDeadline && took < 3*usual && r.route == c.promptRoute
	return took, leavesNoRoom || now-c.promptAt > trustAnswersFor
}

// observe adds a sample to the round, and to its route's baseline if the request had nothing to wait for. The
// argument running is the number of requests that are still in progress.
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

// hadNoWait reports whether a request's latency may be taken for its route's baseline, which is so if no more
// requests than the capacity ran with it. A new route must start somewhere, so it also learns from requests that
// were admitted within the initial limit. The slow ones among them may end after the limit has grown, and still
// count unless most requests have become slow.
func (c *control) hadNoWait(r *Request, running int) bool {
	if c.phase != searching {
		return false
	}
	if r.route.samples < memory && r.concurrency <= initialLimit {
		return running < initialLimit || !c.round.mostAreSlow()
	}
	return float64(max(r.concurrency, running+1)) <= max(c.capacity+0.5, 1)
}

// searchIsDue reports whether a round of the search has enough samples to be judged.
func (c *control) searchIsDue() bool {
	rd := &c.round
	if !rd.wasFull() {
		return (rd.samples >= enoughSamples || rd.isTimingOut()) && rd.isLongEnough()
	}
	// Requests are waiting, so the round ends once most places have been used, or sooner if they would be refused.
	usual := rd.usual()
	mostPlacesUsed := rd.samples >= c.limit*3/4 && rd.length() >= usual*3/4
	return rd.samples >= 2 && (mostPlacesUsed || rd.length() >= maxWait(usual)/2)
}

// endRound judges the round that is over, and starts the next.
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

// search judges a round of the search. It raises the limit while requests wait for it and are no slower, and begins
// a probe at signs of an overload.
func (c *control) search(rd *round, overloaded bool, now instant) {
	c.phase = searching
	c.capacity = rd.capacity()
	c.wasCongested = rd.isCongested()
	limit := float64(c.limit)
	ceiling := backlog * rd.throughput() * max(rd.usual().Seconds(), 1)
	higher := min(limit+growth*float64(min(rd.samples, rd.waiting)), ceiling)
	switch {
	case rd.isTimingOut():
		c.beginProbe(firstProbeShare, now)
	case rd.wasFull() && !c.wasCongested && rd.timeouts == 0 && higher >= limit+1:
		c.set(higher, now)
	case rd.wasFull() && overloaded && (c.wasCongested || rd.mostAreSlow()):
		c.beginProbe(firstProbeShare, now)
	case rd.leastSlowdown() > growth && rd.mostAreSlow():
		// Requests are much slower, but the limit is so high that none is refused, and so the overload goes
		// unnoticed.
		c.set(min(limit, max(growth*c.capacity, initialLimit)), now)
	}
}

// mayGrowBlindly reports whether the limit may grow before the round is judged: the search has seen no congestion.
func (c *control) mayGrowBlindly() bool {
	return c.phase == searching && !c.wasCongested && !c.round.isCongested()
}

// set changes the limit, within its bounds, and starts a new round.
func (c *control) set(limit float64, now instant) {
	next := int(min(max(limit, 1), maxLimit))
	if float64(next) < gentleFall*float64(c.limit) {
		c.cutAt = now
	}
	c.limit = next
	c.round = round{began: now}
}
