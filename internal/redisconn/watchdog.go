package redisconn

import (
	"fmt"
	"runtime"
	"time"
)

const (
	// budgetChecks is the number of checks that the watchdog makes within one budget.
	budgetChecks = 5
	// connectTrips is the number of round trips in TCP's and TLS's handshakes and go-redis's greetings.
	connectTrips = 6
)

// watch runs the watchdog, which trips the breaker when a pipeline has gone unanswered for the
// budget. It counts its own checks rather than reading a clock, so that the server is not blamed
// for a pause of this process or a long run queue.
func (q *queue) watch() {
	dog := watchdog{queue: q, interval: q.link.Budget / budgetChecks, pool: q.link.poolCounts()}
	timer := time.NewTimer(dog.interval)
	defer timer.Stop()
	for {
		select {
		case <-q.period.Done():
			q.end()
			return
		case <-timer.C:
		}
		runtime.Gosched()
		if err := dog.check(); err != nil {
			q.trip(err)
			return
		}
		timer.Reset(dog.interval)
	}
}

// watchdog is what watch remembers from one check to the next.
type watchdog struct {
	*queue
	interval time.Duration     // between checks
	pool     poolCounts        // as of the last check
	waits    [workers + 1]wait // one for each element of queue.inFlight
}

// wait is what the watchdog has seen of one pipeline.
type wait struct {
	batch     *batch
	checks    int        // checks that have found the batch in flight
	allowed   int        // the number of checks at which it is overdue
	dials     dialCounts // as of the last check before the batch was sent
	connected bool       // the batch has been given extra time to open a connection
	pool      poolCounts // as of the start of the present budget
}

// check returns an error if a pipeline is overdue.
func (d *watchdog) check() error {
	before := d.pool
	d.pool = d.link.poolCounts()
	for i := range d.waits {
		w, b := &d.waits[i], d.inFlight[i].Load()
		if b == nil || b != w.batch {
			*w = wait{batch: b, allowed: budgetChecks, dials: before.dials}
		}
		w.checks++
		if w.checks == 2 {
			w.pool = d.pool
		}
		if w.checks < w.allowed {
			continue
		}
		waited := time.Duration(w.checks) * d.interval
		w.allowed += d.furtherChecks(w)
		if w.checks == w.allowed || waited >= d.link.BackgroundTimeout() {
			return fmt.Errorf("no answer in %v, with a Budget of %v", waited, d.link.Budget)
		}
	}
	return nil
}

// furtherChecks returns how many more checks a late pipeline is allowed, because the delay may not
// be the server's fault or is to be expected:
//
//   - The pipeline may be waiting in line for a connection, behind the program's own work. If that
//     line moves, Redis is answering, and the pipeline gets another budget.
//   - In a slow period only background work is sent, which also gets another budget.
//   - The client may be opening a connection for the pipeline, which takes long only if Redis is far
//     away. The pipeline gets the time of connectTrips round trips, once.
func (d *watchdog) furtherChecks(w *wait) int {
	lineMoves := d.pool.waits != w.pool.waits && d.pool.reuses != w.pool.reuses
	w.pool = d.pool
	switch {
	case lineMoves || d.period.Slow:
		return budgetChecks
	case d.pool.dials != w.dials && !w.connected:
		w.connected = true
		return int(connectTrips * d.link.roundTrip() / d.interval)
	}
	return 0
}
