package breaker

import (
	"sync/atomic"
	"time"
)

// A server can be healthy and still refuse some calls, as Redis does with new keys when its
// memory is full. Tripping would also stop the calls that work, such as invalidations. So a
// refusal fails only its own call, and shows in the status and the log.

const (
	degradedFor = 2 * time.Second
	// quietBetweenLogs is the pause in refusals after which one is logged again.
	quietBetweenLogs = time.Minute
)

type refusals struct {
	count atomic.Int64 // trips too
	last  atomic.Pointer[time.Time]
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
	return Status{s.Degraded || other.Degraded, s.Errors + other.Errors}
}

// Refused notes a call that has failed, though the server may be healthy.
func (b *Breaker) Refused(cause error) {
	now := time.Now()
	b.refusals.count.Add(1)
	if last := b.refusals.last.Swap(&now); last == nil || now.Sub(*last) >= quietBetweenLogs {
		b.Go(func() {
			b.cfg.Logger.Warn("ginshield: server refuses some calls, working without those", "cause", cause)
		})
	}
}

// Status returns the present one.
func (b *Breaker) Status() Status {
	last := b.refusals.last.Load()
	return Status{Degraded: !b.Up() || last != nil && time.Since(*last) < degradedFor, Errors: b.refusals.count.Load()}
}
