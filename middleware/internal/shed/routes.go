package shed

import "time"

const (
	// memory is the number of latencies that a baseline is roughly the mean of.
	memory = 100
	// guess stands in for the usual latency of a route that has given no answer yet.
	guess = 500 * time.Millisecond
	// cutOffAfter is the number of requests in a row without an answer after which a route can be cut off.
	cutOffAfter = 32
	// resolution is the least latency that a request counts for. Below that, latency depends more on the scheduler
	// than on the load.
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

// usual is the mean latency of the requests that are in progress at any one moment. It is above the mean of all
// requests, since slow requests, such as a cache's misses, stay in progress longer.
func (b *baseline) usual() time.Duration {
	if b.mean == 0 {
		return guess
	}
	return time.Duration(b.meanSquare / b.mean * float64(time.Second))
}

// route is what a Gate knows of one Route. Each has its own baseline, since otherwise a shift of traffic from fast
// routes to slow routes would look like an overload.
type route struct {
	baseline
	recent     time.Duration // the mean of the last few latencies, with their waits
	answeredAt instant       // when a request that was not stuck was last answered
	gap        time.Duration // the mean time between the last few answers
	onlyFails  bool          // requests have ended, but none with an answer

	// These describe the requests that have begun since a request of the route last ended.
	unanswered            int
	firstBegan, lastBegan instant
}

// stuckAfter returns the age at which a request counts as stuck: neither the route's work nor a queue explains it.
func (r *route) stuckAfter() time.Duration {
	if r.onlyFails {
		return 0
	}
	return max(shortestWait/2, 10*r.usual(), 10*r.recent)
}

func (r *route) isPrompt(took time.Duration) bool {
	return float64(took) < congested*float64(r.usual())
}

// isCutOff reports whether the route's requests are refused because the route has stopped answering. As a circuit
// breaker does, it lets single requests try at growing intervals. Any request that ends restores the route.
func (r *route) isCutOff(now instant) bool {
	silence := now - r.firstBegan
	hasStopped := r.unanswered >= cutOffAfter && silence > max(shortestWait, r.stuckAfter(), 10*r.gap)
	trialIsDue := now-r.lastBegan >= silence/2
	return hasStopped && !trialIsDue
}

func (r *route) begin(now instant) {
	if r.unanswered == 0 {
		r.firstBegan = now
	}
	r.unanswered++
	r.lastBegan = now
}

// answer records that a request was answered. It returns the request's latency, and whether that latency says
// anything about the load.
func (r *route) answer(began, now instant) (took time.Duration, isSample bool) {
	took = max(now-began, resolution)
	longest := max(time.Second, r.stuckAfter())
	switch {
	case took > longest && r.answeredAt > began+longest:
		return 0, false // later requests were answered meanwhile, so this is a long poll or the like
	case took > longest:
		took = longest // a request that has hung must not outweigh all the others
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
