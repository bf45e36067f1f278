package shed

import (
	"slices"
	"time"
)

// Latencies come only from requests that end. While any request waits, a periodic
// check deals with those that do not.

const (
	checkEvery                = 15 * time.Millisecond
	shortestWait, longestWait = 200 * time.Millisecond, 2 * time.Second
)

// maxWait is how long a request may wait behind others of that usual latency.
func maxWait(usual time.Duration) time.Duration { return min(max(10*usual, shortestWait), longestWait) }

func (g *Gate) scheduleCheck() {
	if !g.checkIsDue && len(g.queue) > 0 {
		g.checkIsDue = true
		time.AfterFunc(checkEvery, g.check)
	}
}

func (g *Gate) check() {
	g.mu.Lock()
	defer g.mu.Unlock()
	now, usual := g.now(), g.usual()
	g.maxWait = maxWait(usual)
	// To wait for a round would refuse a healthy program whose requests are slow, or are long polls.
	if len(g.queue) > 0 && now-g.progressAt >= g.maxWait/2 && g.control.mayGrowBlindly() {
		g.control.set(2*float64(g.control.limit), now)
		g.progressAt += usual / 4 // the time until it doubles again
	}
	g.setStuckAside(now)
	g.admitWaiting(now)
	for _, r := range g.queue.remove(func(r *Request) bool { return now-r.since >= g.maxWait }) {
		g.shedPriority = r.priority
		g.refuse(r, now)
	}
	g.checkIsDue = false
	g.scheduleCheck()
}

// noteProgress counts a prompt answer only for its share of the places, since the others may be held for long.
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
	for _, r := range slices.Backward(g.running) { // backward, as stop moves the last one
		if now-r.since > r.route.stuckAfter() {
			g.stop(r)
			r.isSetAside = true
		}
	}
}
