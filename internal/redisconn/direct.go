package redisconn

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

// Handing a batch to a worker, and the answer back, costs a third of a round trip on loopback.
// Callers that come together share that cost. One that comes alone sends its own batch instead.
//
// Nobody can release a goroutine that is blocked on a socket, so that call has the budget as
// its timeout. A timeout, unlike the watchdog, holds a pause of this process against the
// server. Such pauses come with load, and a far server leaves little of the budget for them. So
// direct calls begin only after a run of lone ones that were answered quickly.

const (
	// loneRun is the length of that run.
	loneRun = 8
	// quickPerBudget is how many quick answers fit in the budget.
	quickPerBudget = 10
	// copyTTL is how long one copy of the client serves them. It lacks the hooks that are added meanwhile.
	copyTTL = 20 * time.Millisecond
)

// directClient notes a caller, and returns the client for it to send its own batch with, or nil. It needs q.mu.
func (q *queue) directClient(background bool) *redis.Client {
	if background { // no request waits for that, so it is left to the workers, and does not count as a caller
		return nil
	}
	q.lone++
	if q.requests.Load() > 1 {
		q.lone = 0
	}
	if q.lone <= loneRun {
		return nil
	}
	if time.Since(q.copiedAt) > copyTTL {
		q.copied, q.copiedAt = withTimeout(q.link.client, q.link.Budget), time.Now()
	}
	return q.copied
}

// noteAnswer takes the time that a batch has taken, and ends the run if that was long.
func (q *queue) noteAnswer(took time.Duration) {
	if took > q.link.Budget/quickPerBudget {
		q.endLoneRun()
	}
}

func (q *queue) endLoneRun() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.lone = 0
}

// sendDirectly runs a batch on its caller's goroutine. The watchdog still judges the wait for
// a connection, which ends with the period.
func (q *queue) sendDirectly(client *redis.Client, b *batch) {
	defer q.inFlight[workers].Store(nil)
	q.send(budgeted{q.period.Context, q.link.Budget}, client, b)
}

// budgeted gives each read and write on a socket the budget. The client's timeout would do,
// but that is relaxed while a managed Redis announces maintenance.
type budgeted struct {
	context.Context
	budget time.Duration
}

func (c budgeted) Deadline() (time.Time, bool) { return time.Now().Add(c.budget), true }

// withTimeout returns a client that obeys a context's deadline, and otherwise does as the given one does. That is
// nil if there is none. A ClusterClient has no copies, and a type that embeds a client may have changed its methods.
// A client with deadlines switched off may be on a connection that has none, such as a tunnel.
func withTimeout(client redis.UniversalClient, timeout time.Duration) *redis.Client {
	plain, isPlain := client.(*redis.Client)
	switch {
	case !isPlain || min(plain.Options().ReadTimeout, plain.Options().WriteTimeout) < 0:
		return nil
	case plain.Options().ContextTimeoutEnabled:
		return plain
	case !copiesKeepHooks:
		return nil
	}
	copied := plain.WithTimeout(timeout)
	copied.Options().ContextTimeoutEnabled = true
	return copied
}

// copiesKeepHooks is true from go-redis 9.24 on.
var copiesKeepHooks = func() bool {
	var minor int
	_, err := fmt.Sscanf(redis.Version(), "9.%d", &minor)
	return err == nil && minor >= 24
}()
