// Package breaker is a circuit breaker: it keeps requests away from a server that
// has stopped answering.
//
// A Breaker is up or down. A failure trips it, and every call then returns ErrDown
// at once. A usual breaker lets a request through now and then to test the server,
// and that request pays the timeout. Here a background goroutine probes instead,
// until the server answers within the budget. What this gives up is patience: one
// failure is enough to trip it.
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

const (
	probeEvery  = 100 * time.Millisecond
	maxProbes   = 8 // probes that may hang at once, each on its own connection
	shortPeriod = time.Second
	closeWait   = 500 * time.Millisecond
)

// Config describes the server behind a Breaker.
type Config struct {
	Server string // for logs
	Budget time.Duration
	Logger *slog.Logger
	Probe  func(context.Context) error
	// OnUp, if set, runs before each healthy period. The context ends with the period.
	OnUp func(context.Context)
}

// Breaker is safe for concurrent use.
type Breaker struct {
	cfg     Config
	life    context.Context
	end     context.CancelFunc
	period  atomic.Pointer[period] // nil while down
	outages atomic.Uint64
	flaps   atomic.Int64 // short healthy periods in a row

	mu      sync.Mutex // orders Go against Close, and guards closed
	closed  bool
	running sync.WaitGroup
}

type period struct {
	ctx   context.Context
	end   context.CancelFunc
	began time.Time
}

// New returns a Breaker that is down until Start.
func New(cfg Config) *Breaker {
	b := &Breaker{cfg: cfg}
	b.life, b.end = context.WithCancel(context.Background())
	return b
}

// Start begins the first healthy period.
func (b *Breaker) Start() {
	p := &period{began: time.Now()}
	p.ctx, p.end = context.WithCancel(b.life)
	if b.cfg.OnUp != nil {
		b.cfg.OnUp(p.ctx)
	}
	b.period.Store(p)
}

// Up reports whether calls may go to the server.
func (b *Breaker) Up() bool { return b.period.Load() != nil }

// Outages counts the trips so far.
func (b *Breaker) Outages() uint64 { return b.outages.Load() }

// Trip ends the healthy period, if there is one.
func (b *Breaker) Trip(cause error) {
	p := b.period.Swap(nil)
	if p == nil {
		return
	}
	b.outages.Add(1)
	p.end()
	b.Go(func() {
		b.cfg.Logger.Warn("ginshield: server unavailable, working without it", "server", b.cfg.Server, "cause", cause)
		b.recover(time.Since(p.began))
	})
}

func (b *Breaker) recover(wasUpFor time.Duration) {
	began := time.Now()
	if wasUpFor >= shortPeriod {
		b.flaps.Store(0)
	} else if b.flaps.Add(1) > 3 { // the probe passes and requests do not
		select {
		case <-time.After(3 * probeEvery):
		case <-b.life.Done():
		}
	}
	healthy := make(chan struct{}, maxProbes)
	var hanging atomic.Int32
	tick := time.NewTicker(probeEvery)
	defer tick.Stop()
	for {
		if hanging.Load() < maxProbes {
			hanging.Add(1)
			b.Go(func() {
				defer hanging.Add(-1)
				sent := time.Now()
				if b.cfg.Probe(b.life) == nil && time.Since(sent) < b.cfg.Budget {
					healthy <- struct{}{}
				}
			})
		}
		select {
		case <-healthy:
			b.cfg.Logger.Info("ginshield: server is back", "server", b.cfg.Server, "after", time.Since(began).Round(time.Millisecond))
			b.Start()
			return
		case <-b.life.Done():
			return
		case <-tick.C:
		}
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

// Call runs fn on a goroutine of its own and trips if it takes longer than
// limit. After an error fn may still be running, so what it writes must not be read.
func (b *Breaker) Call(limit time.Duration, fn func(context.Context) error) error {
	p := b.period.Load()
	if p == nil {
		return ErrDown
	}
	result := make(chan error, 1)
	b.Go(func() { result <- fn(p.ctx) })
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case err := <-result:
		return err
	case <-timer.C:
		b.Trip(fmt.Errorf("no answer in %v", limit))
	case <-p.ctx.Done():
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
