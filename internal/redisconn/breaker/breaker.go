// Package breaker is a circuit breaker: it keeps requests away from a server that has stopped
// answering, or that answers too late for them.
//
// A Breaker is up, slow or down. A failure trips it, and every call then returns ErrDown at once. A
// usual breaker lets a request through now and then to test the server, and that request pays the
// timeout. Here a background goroutine probes instead. The trade-off is that no failure is
// tolerated: a single one trips the Breaker.
//
// A server that answers, but not well within the budget, is slow. Requests do without it, while
// background work goes on, so that the other instances still hear from this one.
//
// Start in breaker.go, which has the states. recover.go brings a server back, and refusals.go
// counts the failures that do not trip the Breaker.
package breaker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// ErrDown is returned in place of a call to a server that is not answering.
var ErrDown = errors.New("server unavailable")

// closeWait is the longest that Close waits for the goroutines.
const closeWait = 500 * time.Millisecond

// Config describes the server behind a Breaker.
type Config struct {
	Server string // for logs
	Budget time.Duration
	Logger *slog.Logger
	// Connect opens connections, and checks that the server can do all that is needed. How long it
	// takes does not count against the budget.
	Connect func(context.Context) error
	// IsPermanent reports whether an error of Connect will stay until somebody changes a setting.
	IsPermanent func(error) bool
	// Ping makes one round trip.
	Ping func(context.Context) error
	// OnPeriod, if set, runs before each period in which calls may go to the server.
	OnPeriod func(*Period)
}

// BackgroundTimeout returns how long background work waits for an answer: a second, or the budget if that is longer.
func (c Config) BackgroundTimeout() time.Duration { return max(time.Second, c.Budget) }

// Period is a stretch of time in which the server is up throughout, or slow throughout. While the
// server is down there is no Period.
type Period struct {
	context.Context // ends with the period
	Slow            bool

	end   context.CancelFunc
	began time.Time
}

// Breaker tracks whether one server is up, slow or down. It is safe for concurrent use.
type Breaker struct {
	cfg       Config
	life      context.Context // ends at Close
	end       context.CancelFunc
	period    atomic.Pointer[Period] // nil while down
	outages   atomic.Uint64
	flaps     atomic.Int64 // how many periods in a row have tripped within shortPeriod
	refusals  refusals
	roundTrip atomic.Int64 // the duration of the last quick ping

	mu      sync.Mutex // orders Go against Close, and guards closed
	closed  bool
	running sync.WaitGroup
}

// New returns a Breaker that is down until Start or AssumeUp.
func New(cfg Config) *Breaker {
	b := &Breaker{cfg: cfg}
	b.cfg.Logger = cfg.Logger.With("server", cfg.Server)
	b.life, b.end = context.WithCancel(context.Background())
	return b
}

// AssumeUp puts the Breaker in the up state, without probing the server.
func (b *Breaker) AssumeUp() { b.begin(false) }

// begin starts a period. OnPeriod runs before any caller can see it.
func (b *Breaker) begin(slow bool) *Period {
	p := &Period{Slow: slow, began: time.Now()}
	p.Context, p.end = context.WithCancel(b.life)
	if b.cfg.OnPeriod != nil {
		b.cfg.OnPeriod(p)
	}
	b.period.Store(p)
	return p
}

// finish ends a period, and reports false if it had ended already. A failure is counted before the
// period's context ends, so that the callers who are released by that find the failure in the
// Status.
func (b *Breaker) finish(p *Period, failed bool) bool {
	if p == nil {
		return false
	}
	if !b.period.CompareAndSwap(p, nil) {
		return false
	}
	b.outages.Add(1)
	if failed {
		b.refusals.count.Add(1)
	}
	p.end()
	return true
}

// Up reports whether requests may go to the server.
func (b *Breaker) Up() bool {
	p := b.period.Load()
	return p != nil && !p.Slow && p.Err() == nil
}

// Reachable reports whether background work may go to the server, which is when it is up or slow.
func (b *Breaker) Reachable() bool {
	p := b.period.Load()
	return p != nil && p.Err() == nil
}

// IsIn reports whether p is the present period: it has begun, and has not ended.
func (b *Breaker) IsIn(p *Period) bool { return b.period.Load() == p }

// RoundTrip returns how long the last quick ping took, or 0 if there has been none.
func (b *Breaker) RoundTrip() time.Duration { return time.Duration(b.roundTrip.Load()) }

// Outages counts the periods that have ended, and a Start that failed. A caller compares two counts
// to learn whether it may have missed something in between.
func (b *Breaker) Outages() uint64 { return b.outages.Load() }

// BackgroundTimeout returns how long background work waits for an answer; see Config.BackgroundTimeout.
func (b *Breaker) BackgroundTimeout() time.Duration { return b.cfg.BackgroundTimeout() }

// Trip ends the present period, if there is one, and starts to probe the server. It ignores
// ErrDown, which only says that an earlier period has ended.
func (b *Breaker) Trip(cause error) {
	if !errors.Is(cause, ErrDown) {
		b.TripIn(b.period.Load(), cause)
	}
}

// TripIn is Trip for a failure that happened in the period p. It does nothing if p has already
// ended, so that a late failure cannot end a later period.
func (b *Breaker) TripIn(p *Period, cause error) {
	ended := b.finish(p, true)
	if ended && !p.Slow { // a slow period belongs to a recovery that is still running
		b.Go(func() { b.recover(cause, b.trialAfter(time.Since(p.began))) })
	}
}

// Go runs fn in a goroutine that Close waits for. After Close it does nothing.
func (b *Breaker) Go(fn func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.closed {
		b.running.Go(fn)
	}
}

// Timeout is the error of a call that has outlasted its limit.
type Timeout time.Duration

func (t Timeout) Error() string { return fmt.Sprint("no answer in ", time.Duration(t)) }

// Call runs fn with the present period's context, and waits for it no longer than limit. It returns
// ErrDown if there is no period or the period ends, and a Timeout at the limit. After an error fn
// may still be running, so what it writes must not be read.
func (b *Breaker) Call(limit time.Duration, fn func(context.Context) error) error {
	p := b.period.Load()
	if p == nil {
		return ErrDown
	}
	return b.within(p, limit, fn)
}

// within runs fn in a goroutine, and waits until fn returns, limit passes or ctx ends.
func (b *Breaker) within(ctx context.Context, limit time.Duration, fn func(context.Context) error) error {
	result := make(chan error, 1)
	b.Go(func() { result <- fn(ctx) })
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case err := <-result:
		if ctx.Err() == nil {
			return err
		}
	case <-timer.C:
		return Timeout(limit)
	case <-ctx.Done():
	}
	return ErrDown
}

// Close stops the goroutines. It does not wait for one that is blocked on a
// frozen server, which ends at its client's timeout.
func (b *Breaker) Close() {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	b.end()
	b.period.Store(nil)
	done := make(chan struct{})
	go func() {
		b.running.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(closeWait):
	}
}
