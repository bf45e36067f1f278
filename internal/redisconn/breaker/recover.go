package breaker

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// A server comes back in two steps. First it must let us connect, however long that
// takes. Then single round trips must be quick: within three quarters of the budget.
// The gap between that and the budget keeps a server near the limit from flapping.
// One that flaps all the same must stay quick through a longer trial each time.

const (
	probeEvery  = 100 * time.Millisecond
	maxConnects = 8 // that may hang at once

	// slowAfter is how long a server may be late, or on trial, before it counts as slow. After a short
	// stall, the other instances must hear nothing from this one until it is up, since
	// they take its heartbeats to mean that it reports its writes in time. But one that has
	// not noticed the stall serves old rows until it hears of them, so the silence must be short.
	slowAfter = time.Second

	shortPeriod  = 5 * time.Second
	freeFlaps    = 2
	firstTrial   = 250 * time.Millisecond
	slowTrial    = 2 * time.Second // for a server that has been slow
	longestTrial = 4 * time.Second
)

// Start connects. A server that is away is no error: the Breaker starts down, and
// picks it up later. A lasting error is returned, and closes the Breaker.
func (b *Breaker) Start() error {
	err := b.within(b.life, b.Patience(), b.cfg.Connect)
	if err != nil && b.cfg.Lasting(err) {
		b.Close()
		return err
	}
	if err == nil {
		err = b.awaitQuickPing()
	}
	if err == nil {
		b.StartUp()
		return nil
	}
	b.outages.Add(1)
	b.refusals.count.Add(1)
	b.warnUnavailable(err)
	b.Go(func() { b.restore(0) })
	return nil
}

// awaitQuickPing tries more than once, since a process is busy as it starts.
func (b *Breaker) awaitQuickPing() error {
	var roundTrip time.Duration
	for range 3 {
		var err error
		roundTrip, err = b.ping()
		if err != nil || b.isQuick(roundTrip) {
			return err
		}
	}
	return fmt.Errorf("a round trip takes %v, and the Budget is %v", roundTrip, b.cfg.Budget)
}

func (b *Breaker) ping() (roundTrip time.Duration, err error) {
	sent := time.Now()
	err = b.within(b.life, b.Patience(), b.cfg.Ping)
	roundTrip = time.Since(sent).Round(10 * time.Microsecond)
	if err == nil && b.isQuick(roundTrip) {
		b.roundTrip.Store(int64(roundTrip))
	}
	return roundTrip, err
}

func (b *Breaker) isQuick(roundTrip time.Duration) bool { return roundTrip < b.cfg.Budget*3/4 }

// trialAfter returns how long the server must stay quick, after it was up for some time.
func (b *Breaker) trialAfter(wasUpFor time.Duration) time.Duration {
	if wasUpFor >= shortPeriod {
		b.flaps.Store(0)
		return 0
	}
	extra := b.flaps.Add(1) - freeFlaps
	if extra <= 0 {
		return 0
	}
	return min(firstTrial<<min(extra-1, 16), longestTrial)
}

func (b *Breaker) warnUnavailable(cause error) {
	b.cfg.Logger.Warn("ginshield: server unavailable, working without it", "cause", cause)
}

func (b *Breaker) recover(cause error, trial time.Duration) {
	b.warnUnavailable(cause)
	b.restore(trial)
}

// restore returns when the server is up again, or the Breaker is closed.
func (b *Breaker) restore(trial time.Duration) {
	for began := time.Now(); b.connect(); b.sleep(probeEvery) {
		if b.passes(trial) {
			b.cfg.Logger.Info("ginshield: server is back", "after", time.Since(began).Round(time.Millisecond))
			b.StartUp()
			return
		}
	}
}

// connect tries until it succeeds. A try on a dead connection can hang for seconds, so the
// next does not wait for it. They come more seldom as more hang, so that some are always left.
func (b *Breaker) connect() (connected bool) {
	succeeded := make(chan struct{}, maxConnects)
	var hanging atomic.Int64
	var named sync.Once
	for {
		earlier := hanging.Load()
		if earlier < maxConnects {
			hanging.Add(1)
			b.Go(func() {
				defer hanging.Add(-1)
				if err := b.cfg.Connect(b.life); err == nil {
					succeeded <- struct{}{}
				} else if b.cfg.Lasting(err) {
					named.Do(func() {
						b.cfg.Logger.Error("ginshield: server stays unavailable until a setting is changed", "cause", err)
					})
				}
			})
		}
		select {
		case <-succeeded:
			return true
		case <-b.life.Done():
			return false
		case <-time.After(probeEvery * time.Duration(1+earlier)):
		}
	}
}

// passes pings until the server has been quick for the length of a trial, or has failed.
// If that takes long, it opens a slow period meanwhile.
func (b *Breaker) passes(trial time.Duration) bool {
	var slow *Period
	defer func() { b.finish(slow, false) }()
	began := time.Now()
	lastLate, warned := began, false
	for slow == nil || slow.Err() == nil {
		roundTrip, err := b.ping()
		switch {
		case err != nil:
			return false
		case !b.isQuick(roundTrip):
			lastLate = time.Now()
		case time.Since(lastLate) >= trial:
			return true
		}
		if slow == nil && time.Since(began) >= slowAfter {
			slow = b.begin(true)
		}
		if !warned && lastLate.Sub(began) >= slowAfter {
			b.cfg.Logger.Warn("ginshield: server is too slow for the Budget, so requests do without it: raise Options.Budget, or the client's PoolSize if its pool is full",
				"round_trip", roundTrip, "budget", b.cfg.Budget)
			warned, trial = true, max(trial, slowTrial)
		}
		b.sleep(max(probeEvery, trial/8))
	}
	return false
}

func (b *Breaker) sleep(length time.Duration) {
	select {
	case <-time.After(length):
	case <-b.life.Done():
	}
}
