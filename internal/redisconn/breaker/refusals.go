package breaker

import (
	"sync/atomic"
	"time"
)

// A server can be healthy and still refuse some calls, as Redis does with new keys when its
// memory is full. Tripping would also stop the calls that work, such as invalidations. So a
// refusal fails only its own call, and shows in the status and the log.

const (
	// degradedFor is how long the Status stays degraded after a refusal.
	degradedFor = 2 * time.Second
	// quietBetweenLogs is how long there must have been no refusal for the next refusal to be logged.
	quietBetweenLogs = time.Minute
)

type refusals struct {
	count atomic.Int64              // refusals and trips
	last  atomic.Pointer[time.Time] // the time of the last refusal
}

// Status is what users see of a server.
type Status struct {
	// Degraded is true while requests do without the server, or it has just refused a call.
	Degraded bool
	// Errors counts trips and refusals.
	Errors int64
}

// Add returns the status of two servers together.
func (s Status) Add(other Status) Status {
	return Status{Degraded: s.Degraded || other.Degraded, Errors: s.Errors + other.Errors}
}

// Refused counts a call that has failed although the server may be healthy, and logs the first of a
// series. It does not trip the Breaker.
func (b *Breaker) Refused(cause error) {
	now := time.Now()
	b.refusals.count.Add(1)
	last := b.refusals.last.Swap(&now)
	if last == nil || now.Sub(*last) >= quietBetweenLogs {
		b.Go(func() {
			b.cfg.Logger.Warn("ginshield: server refuses some calls, working without those", "cause", cause)
		})
	}
}

// Status returns the server's present status.
func (b *Breaker) Status() Status {
	last := b.refusals.last.Load()
	refusedLately := last != nil && time.Since(*last) < degradedFor
	return Status{Degraded: !b.Up() || refusedLately, Errors: b.refusals.count.Load()}
}
