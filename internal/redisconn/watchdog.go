package redisconn

import (
	"fmt"
	"runtime"
	"time"
)

// budgetChecks is the number of checks that the watchdog makes within one budget.
const budgetChecks = 5

// watch trips when a pipeline has gone unanswered for the budget. It counts
// its own checks rather than reading a clock, so that a pause of this process
// or a long run queue is not held against the server.
func (q *queue) watch() {
	var waits [workers]wait
	interval := q.link.Budget / budgetChecks
	timer := time.NewTimer(interval)
	defer timer.Stop()
	for {
		select {
		case <-q.period.Done():
			q.end()
			return
		case <-timer.C:
		}
		runtime.Gosched()
		for worker := range workers {
			if err := q.check(&waits[worker], q.inFlight[worker].Load()); err != nil {
				q.trip(err)
				return
			}
		}
		timer.Reset(interval)
	}
}

// wait is what the watchdog has seen of one pipeline.
type wait struct {
	batch  *batch
	checks int
	pool   poolCounts // as of the start of the present budget
}

// check returns an error if a worker's pipeline is overdue.
//
// A pipeline may be waiting in line for a connection, behind the program's own work. If that
// line moves, Redis is answering, and the pipeline gets another budget, up to a second in all.
func (q *queue) check(w *wait, b *batch) error {
	if b == nil || b != w.batch {
		*w = wait{batch: b}
	}
	w.checks++
	if w.checks == 2 { // few pipelines get this far
		w.pool = q.link.poolCounts()
	}
	if w.checks%budgetChecks != 0 {
		return nil
	}
	before, waited := w.pool, time.Duration(w.checks/budgetChecks)*q.link.Budget
	w.pool = q.link.poolCounts()
	lineMoves := w.pool.waits != before.waits && w.pool.reuses != before.reuses
	if (lineMoves || q.period.Slow) && waited < q.link.Patience() {
		return nil
	}
	return fmt.Errorf("no answer in %v, with a Budget of %v", waited, q.link.Budget)
}

// poolCounts is how often callers have found the client's pool full, and how often they have got a working connection.
type poolCounts struct{ waits, reuses uint32 }

func (l *link) poolCounts() poolCounts {
	stats := l.client.PoolStats()
	return poolCounts{waits: stats.WaitCount + l.poolRefusals.Load(), reuses: stats.Hits}
}
