package redisconn

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

// Handing a batch to a worker, and the answer back, costs a third of a round trip on loopback.
// Callers that come together share that cost. A lone caller avoids it with a direct call: it sends
// its own batch, on its own goroutine.
//
// Nobody can release a goroutine that is blocked on a socket, so a direct call has the budget as
// its socket timeout. Unlike the watchdog, a timeout blames the server for a pause of this process.
// Such pauses come with load, and a distant server leaves little of the budget to absorb them. So
// direct calls begin only after a run of lone calls that were all answered quickly.

const (
	// loneRun is how many lone calls in a row must come before a direct call.
	loneRun = 8
	// An answer is quick if it takes at most the budget divided by quickPerBudget.
	quickPerBudget = 10
	// copyTTL is how long direct calls use one copy of the client. A copy lacks the hooks that the
	// program adds to its client later, so it is renewed often.
	copyTTL = 20 * time.Millisecond
)

// directClient counts a caller towards the run of lone calls. It returns the client for a direct
// call, or nil if the caller's batch must go to the workers. The caller holds q.mu.
func (q *queue) directClient(background bool) *redis.Client {
	if background { // no request waits for it, so it goes to the workers, and does not affect the run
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
		q.copied = withTimeout(q.link.client, q.link.Budget)
		q.copiedAt = time.Now()
	}
	return q.copied
}

// noteAnswer ends the run of lone calls if a batch was not answered quickly.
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

// sendDirectly sends a batch on its caller's goroutine. The socket's timeout does not cover the
// wait for a connection. The watchdog still judges that wait, and cancels it by ending the period.
func (q *queue) sendDirectly(client *redis.Client, b *batch) {
	defer q.inFlight[workers].Store(nil)
	q.send(budgeted{q.period.Context, q.link.Budget}, client, b)
}

// budgeted is a context whose deadline is always one budget away, so that each read and write on a
// socket gets the whole budget. The client's own timeout would do the same, but go-redis relaxes it
// while a managed Redis announces maintenance.
type budgeted struct {
	context.Context
	budget time.Duration
}

func (c budgeted) Deadline() (time.Time, bool) { return time.Now().Add(c.budget), true }

// withTimeout returns a client that obeys a context's deadline, and otherwise behaves like the
// given one. It returns nil if it cannot make one:
//
//   - A ClusterClient cannot be copied, and a type that embeds a client may have changed its methods.
//   - A client with deadlines switched off may be on a connection that has none, such as a tunnel.
//   - In older versions of go-redis, a copy loses the client's hooks.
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

// copiesKeepHooks is true if Client.WithTimeout keeps the client's hooks, as it does from go-redis 9.24 on.
var copiesKeepHooks = func() bool {
	var minor int
	_, err := fmt.Sscanf(redis.Version(), "9.%d", &minor)
	return err == nil && minor >= 24
}()
