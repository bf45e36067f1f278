package shed

import "time"

const (
	// memory is the number of latencies that a baseline is roughly the mean of.
	memory = 100
	// guess stands in for the usual latency of a route that has given no answer yet.
	guess = 500 * time.Millisecond
	// closeAfter is the number of requests in a row without an answer that can close a route.
	closeAfter = 32
	// resolution is the least latency that a request counts for. Below it, the scheduler decides more than the load.
	resolution = time.Millisecond
	longestGap = time.Second
)

// baseline is the latency of requests that have nothing to wait for.
type baseline struct {
	samples          int
	mean, meanSquare float64 // of seconds
}

func (b *baseline) learn(latency time.Duration) {
	b.samples = min(b.samples+1, memory)
	seconds := latency.Seconds()
	b.mean += (seconds - b.mean) / float64(b.samples)
	b.meanSquare += (seconds*seconds - b.meanSquare) / float64(b.samples)
}

func (b *baseline) scale(factor float64) {
	b.mean, b.meanSquare = b.mean*factor, b.meanSquare*factor*factor
}

// usual is the mean latency of the requests that are in progress at any one moment. It is
// above the mean of all, since the slow ones stay longer: a cache's misses, for instance.
func (b *baseline) usual() time.Duration {
	if b.mean == 0 {
		return guess
	}
	return time.Duration(b.meanSquare / b.mean * float64(time.Second))
}

// route has a baseline of its own, or a shift from fast routes to slow ones would look like overload.
type route struct {
	baseline
	recent     time.Duration // the mean of the last few latencies, with their waits
	answeredAt instant       // by a request that was not stuck
	gap        time.Duration // the mean time between the last few answers
	onlyFails  bool          // requests have ended, but none with an answer

	// These are of the requests that have begun since one last ended.
	unanswered            int
	firstBegan, lastBegan instant
}

// stuckAfter is the age that neither the route's work nor a queue explains.
func (r *route) stuckAfter() time.Duration {
	if r.onlyFails {
		return 0
	}
	return max(shortestWait/2, 10*r.usual(), 10*r.recent)
}

func (r *route) isPrompt(took time.Duration) bool {
	return float64(took) < congested*float64(r.usual())
}

// isClosed is a circuit breaker, for a route that has stopped answering. It lets
// single requests try, at growing intervals, and any that ends opens the route again.
func (r *route) isClosed(now instant) bool {
	silence := now - r.firstBegan
	return r.unanswered >= closeAfter && silence > max(shortestWait, r.stuckAfter(), 10*r.gap) && now-r.lastBegan < silence/2
}

func (r *route) begin(now instant) {
	if r.unanswered == 0 {
		r.firstBegan = now
	}
	r.unanswered++
	r.lastBegan = now
}

// answer returns a request's latency, and whether that says anything of the load.
func (r *route) answer(began, now instant) (took time.Duration, isSample bool) {
	took = max(now-began, resolution)
	longest := max(time.Second, r.stuckAfter())
	switch {
	case took > longest && r.answeredAt > began+longest:
		return 0, false // others have passed it, as they do a long poll
	case took > longest:
		took = longest // one that has hung must not outweigh all the others
	default:
		r.gap += (min(now-r.answeredAt, longestGap) - r.gap) / 8
		r.answeredAt = now
	}
	r.recent += (took - r.recent) / 8
	return took, true
}

type routes map[Route]*route

func (rs routes) of(kind Route) *route {
	r := rs[kind]
	if r == nil {
		r = &route{gap: longestGap}
		rs[kind] = r
	}
	return r
}
