// Package shed finds how many requests a program can serve at once, and refuses the rest.
//
// Past that number, more requests in progress bring no more answers. They only wait for the same connections or
// cores, until every answer is too late for its client. So a Gate has a limit on the requests in progress, which
// follows their latency; see control.go. Each request in progress takes one place under that limit.
//
// A request that finds the limit reached waits in a queue, so that a burst is served and not refused. Once a
// request has waited in vain, the gate is overloaded. For priorities up to that request's, the gate then keeps the
// queue short and serves the newest request first, so that both answers and refusals are quick. In either state a
// higher priority goes first.
//
// Start at Gate.Enter and Gate.Leave in shed.go.
package shed

import (
	"sync"
	"time"
)

const (
	// calmAfter is the time without a refusal, besides the longest wait, that ends an overload.
	calmAfter = time.Second
	maxQueue  = 4096
)

// instant is the time since a Gate was made. It takes one read of the clock, where a time.Time takes two.
type instant = time.Duration

// Route is a kind of request with a usual latency of its own. A Gate never forgets a Route, so the program must
// bound the number of different Routes.
type Route struct{ Method, Path string }

// Request is a request that a Gate has admitted, or has in its queue.
type Request struct {
	route       *route
	priority    int
	since       instant // its arrival while it waits, and then its admission
	waited      time.Duration
	verdict     chan bool // receives whether it is admitted; nil unless it had to wait
	concurrency int       // the requests in progress at its admission, including itself
	index       int       // in Gate.running
	isSetAside  bool      // it is stuck, and no longer in Gate.running
}

var requestPool = sync.Pool{New: func() any { return new(Request) }}

// Gate admits requests up to a limit that it adapts to their latency, and queues or refuses the rest. It is safe
// for concurrent use. It has no goroutine, and needs no closing.
type Gate struct {
	made time.Time

	mu      sync.Mutex // guards the fields below, and those of the requests
	control control
	running []*Request // the requests that count against the limit
	queue   queue

	checkIsScheduled  bool
	maxWait           time.Duration // the longest wait in the queue, as of the last check
	progressAt        instant       // the time up to which answers have freed places quickly enough
	overloadEnds      instant
	shedPriority      int // of the last request that waited in vain
	admitted, refused int64
}

// Stats describes a Gate since it was made.
type Stats struct {
	Admitted, Refused int64
	Limit, InFlight   int
}

// New returns a Gate that knows nothing of the program yet.
func New() *Gate { return &Gate{made: time.Now(), control: newControl()} }

// Enter admits a request, after a wait in the queue if the limit is reached. It returns nil if the request is
// refused. Otherwise the caller must pass the result to Leave, once.
func (g *Gate) Enter(kind Route, priority int) *Request {
	r := requestPool.Get().(*Request)
	*r = Request{priority: priority, since: g.now()}
	admitted := g.arrive(r, kind)
	if r.verdict != nil { // the request is in the queue
		admitted = <-r.verdict
	}
	if !admitted {
		return nil
	}
	return r
}

// arrive admits a request, puts it in the queue, or refuses it because its route is cut off.
func (g *Gate) arrive(r *Request, kind Route) (admitted bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.running) == 0 {
		g.progressAt, g.control.promptAt = r.since, r.since
	}
	r.route = g.control.routes.of(kind)
	switch {
	case r.route.isCutOff(r.since):
		g.refused++
	case len(g.running) < g.control.limit:
		g.start(r, r.since)
		return true
	default:
		g.enqueue(r)
	}
	return false
}

// Leave frees a request's place, and learns from its latency. The argument failed is true if the request ended
// without its answer, as at a timeout. Its latency then shows only that the answer would have taken longer.
func (g *Gate) Leave(r *Request, failed bool) {
	defer requestPool.Put(r)
	now := g.now()
	g.mu.Lock()
	defer g.mu.Unlock()
	if !r.isSetAside {
		g.stop(r)
	}
	took, isSample := g.control.measure(r, failed, now)
	waitedInVain := isSample && r.waited > 0 || r.waited > shortestWait && !g.control.mayGrowBlindly()
	if failed && waitedInVain {
		g.shedPriority = r.priority
		g.noteOverload(now)
	}
	if isSample {
		g.noteProgress(r, took, now)
		if roundIsOver := g.control.observe(r, took, failed, len(g.running), now); roundIsOver {
			g.control.endRound(g.overloaded(now), now)
		}
	}
	g.admitWaiting(now)
}

// Stats returns the current figures.
func (g *Gate) Stats() Stats {
	g.mu.Lock()
	defer g.mu.Unlock()
	return Stats{Admitted: g.admitted, Refused: g.refused, Limit: g.control.limit, InFlight: len(g.running)}
}

func (g *Gate) now() instant { return time.Since(g.made) }

func (g *Gate) overloaded(now instant) bool { return now < g.overloadEnds }

// sheds reports whether the short queue of an overload applies to a request. A priority above shedPriority is
// spared, so that such a request can wait until a probe is over.
func (g *Gate) sheds(r *Request, now instant) bool {
	return g.overloaded(now) && r.priority <= g.shedPriority
}

func (g *Gate) noteOverload(now instant) { g.overloadEnds = now + g.maxWait + calmAfter }

func (g *Gate) start(r *Request, now instant) {
	r.index = len(g.running)
	g.running = append(g.running, r)
	r.waited = now - r.since
	r.since = now
	r.concurrency = len(g.running)
	r.route.begin(now)
	g.admitted++
}

// stop removes r from the running requests, by moving the last of them to r's index.
func (g *Gate) stop(r *Request) {
	last := g.running[len(g.running)-1]
	g.running[r.index] = last
	last.index = r.index
	g.running = g.running[:len(g.running)-1]
}

// enqueue puts a request in the queue. While the queue is too long, it refuses the oldest request of the lowest
// priority.
func (g *Gate) enqueue(r *Request) {
	r.verdict = make(chan bool, 1)
	g.queue.push(r)
	g.control.noteWait(len(g.queue), r.since)
	short := max(g.control.limit, initialLimit)
	for len(g.queue) > maxQueue || len(g.queue) > short && g.sheds(g.queue[0], r.since) {
		g.refuse(g.queue.popLeastWanted(), r.since)
	}
	g.scheduleCheck()
}

// admitWaiting gives the free places to requests from the queue.
func (g *Gate) admitWaiting(now instant) {
	for len(g.queue) > 0 && len(g.running) < g.control.limit {
		overloadBegins := !g.overloaded(now) && len(g.queue) > 3*g.control.limit
		newestFirst := overloadBegins || g.sheds(g.queue[len(g.queue)-1], now)
		r := g.queue.popNext(newestFirst)
		g.start(r, now)
		r.verdict <- true
	}
	if len(g.queue) > 0 {
		g.control.noteWait(len(g.queue), now)
	}
}

func (g *Gate) refuse(waiting *Request, now instant) {
	g.noteOverload(now)
	g.refused++
	waiting.verdict <- false
}
