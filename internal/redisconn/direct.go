package redisconn

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
)

// Handing a batch to a worker, and the answer back, costs a third of a round trip on loopback.
// Callers that come together share that cost. One that comes alone sends its own batch instead.
//
// Nobody can release a goroutine that is blocked on a socket, so that call has the budget as
// its timeout. A timeout, unlike the watchdog, holds a pause of this process against the
// server. Such pauses come with load, so direct calls begin only after a run of lone ones.

// loneRun is the length of that run.
const loneRun = 8

// sendDirectly runs a batch on its caller's goroutine. The watchdog still judges the wait for
// a connection, which ends with the period.
func (q *queue) sendDirectly(b *batch) {
	defer q.inFlight[workers].Store(nil)
	q.send(budgeted{q.period.Context, q.link.Budget}, q.clientWithTimeout(), b)
}

// clientWithTimeout returns a copy of the client, which shares its pool. A copy does not get
// the hooks that are added later, so the watchdog drops it at every check.
func (q *queue) clientWithTimeout() *redis.Client {
	client := q.timed.Load()
	if client == nil {
		client = q.link.plain.WithTimeout(q.link.Budget)
		client.Options().ContextTimeoutEnabled = true
		q.timed.Store(client)
	}
	return client
}

// budgeted gives each read and write on a socket the budget. The client's timeout would do,
// but that is relaxed while a managed Redis announces maintenance.
type budgeted struct {
	context.Context
	budget time.Duration
}

func (c budgeted) Deadline() (time.Time, bool) { return time.Now().Add(c.budget), true }

// goesDirectly notes a caller, and reports whether it is to send its own batch. It needs q.mu.
func (q *queue) goesDirectly() bool {
	q.lone++
	for i := range q.inFlight {
		if b := q.inFlight[i].Load(); len(q.waiting) > 0 || b != nil && !b.isFinished() {
			q.lone = 0
		}
	}
	return q.lone > loneRun && q.link.plain != nil && !q.period.Slow && q.inFlight[workers].Load() == nil
}

// plainClient returns nil for a client that cannot be copied with another timeout: a
// ClusterClient, or a type that embeds a client and may have changed its methods.
func plainClient(client redis.UniversalClient) *redis.Client {
	plain, _ := client.(*redis.Client)
	return plain
}
