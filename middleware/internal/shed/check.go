package shed

import (
	"slices"
	"time"
)

// The limit learns only from requests that end. While any request waits in the queue, a periodic check deals with
// the requests that do not end.

const (
	checkEvery                = 15 * time.Millisecond
	shortestWait, longestWait = 200 * time.Millisecond, 2 * time.Second
)

// maxWait returns how long a request may wait in the queue behind requests with the given usual latency.
func maxWait(usual time.Duration) time.Duration { return min(max(10*usual, shortestWait), longestWait) }

func (g *Gate) scheduleCheck() {
	if !g.checkIsScheduled && len(g.queue) > 0 {
		g.checkIsScheduled = true
		time.AfterFunc(checkEvery, g.check)
	}
}

// check doubles the limit if the queue has stalled with no sign of congestion, sets stuck requests aside, and
// refuses the requests that have waited too long.
func (g *Gate) check() {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := g.now()
	usual := g.usual()
	g.maxWait = maxWait(usual)
	// Waiting for the end of a round would refuse requests to a healthy program whose requests are slow or long polls.
	queueHasStalled := len(g.queue) > 0 && now-g.progressAt >= g.maxWait/2
	if queueHasStalled && g.control.mayGrowBlindly() {
		g.control.set(2*float64(g.control.limit), now)
		g.progressAt += usual / 4 // the time until the limit may double again
	}
	g.setStuckAside(now)
	g.admitWaiting(now)
	overdue := g.queue.remove(func(r *Request) bool { return now-r.since >= g.maxWait })
	for _, r := range overdue {
		g.shedPriority = r.priority
		g.refuse(r, now)
	}
	g.checkIsScheduled = false
	g.scheduleCheck()
}

// noteProgress moves progressAt on after an answer. While requests wait, a prompt answer moves it only in
// proportion to its one place among all, since slow requests may hold the other places for long.
func (g *Gate) noteProgress(r *Request, took time.Duration, now instant) {
	if len(g.queue) > 0 && r.route.isPrompt(took) {
		now = min(now, g.progressAt+8*took/time.Duration(len(g.running)+1))
	}
	g.progressAt = now
}

// usual is the mean of the usual latencies of the running requests.
func (g *Gate) usual() time.Duration {
	var sum time.Duration
	for _, r := range g.running {
		sum += r.route.usual()
	}
	return sum / time.Duration(max(len(g.running), 1))
}

// setStuckAside keeps stuck requests from counting against the limit. Otherwise
// long polls, or one service that hangs, would leave no place for other requests.
func (g *Gate) setStuckAside(now instant) {
	for _, r := range slices.Backward(g.running) { // backward, because stop moves the last request
		if now-r.since > r.route.stuckAfter() {
			g.stop(r)
			r.isSetAside = true
		}
	}
}
