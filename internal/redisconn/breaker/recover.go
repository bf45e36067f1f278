package breaker

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// A server comes back in two steps. First Config.Connect must succeed, however long that takes.
// Then pings must be quick: within three quarters of the budget. The gap between that and the whole
// budget keeps a server near the limit from flapping between up and down. A server that flaps all
// the same gets a trial, a time throughout which its pings must be quick. The trial doubles with
// each further flap.

const (
	probeEvery  = 100 * time.Millisecond
	maxConnects = 8 // the most calls of Config.Connect that may be running at once

	// slowAfter is how long a server may be late, or on trial, before a slow period begins and
	// background work resumes.
	//
	// It is not zero, because after a short stall the other instances must hear nothing from this
	// one until it is up: they take its heartbeats to mean that it reports its writes in time. It
	// is short, because an instance that has not noticed the stall serves old rows until it hears
	// of this one's writes.
	slowAfter = time.Second

	shortPeriod  = 5 * time.Second // a period that trips sooner than this is a flap
	freeFlaps    = 2               // the flaps in a row that bring no trial
	firstTrial   = 250 * time.Millisecond
	slowTrial    = 2 * time.Second // the shortest trial of a server that has been too slow
	longestTrial = 4 * time.Second
)

// Start connects to the server. A server that is unreachable or slow is no error: the Breaker
// starts down, and keeps probing. If Connect fails with an error that Config.IsPermanent accepts, Start
// closes the Breaker and returns that error.
func (b *Breaker) Start() error {
	err := b.within(b.life, b.BackgroundTimeout(), b.cfg.Connect)
	if err != nil && b.cfg.IsPermanent(err) {
		b.Close()
		return err
	}
	if err == nil {
		err = b.awaitQuickPing()
	}
	if err == nil {
		b.AssumeUp()
		return nil
	}
	b.outages.Add(1)
	b.refusals.count.Add(1)
	b.warnUnavailable(err)
	b.Go(func() { b.restore(0) })
	return nil
}

// awaitQuickPing returns an error unless one of three pings is quick. It tries more than once
// because a process is busy as it starts.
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

// ping times one round trip, and keeps the time for RoundTrip if it was quick.
func (b *Breaker) ping() (roundTrip time.Duration, err error) {
	sent := time.Now()
	err = b.within(b.life, b.BackgroundTimeout(), b.cfg.Ping)
	roundTrip = time.Since(sent).Round(10 * time.Microsecond)
	if err == nil && b.isQuick(roundTrip) {
		b.roundTrip.Store(int64(roundTrip))
	}
	return roundTrip, err
}

func (b *Breaker) isQuick(roundTrip time.Duration) bool { return roundTrip < b.cfg.Budget*3/4 }

// trialAfter counts a period that has tripped after wasUpFor, and returns how long the server's
// pings must stay quick before it is up again.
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

// restore connects and pings until the server passes its trial, and then puts the Breaker up. It
// also returns when the Breaker is closed.
func (b *Breaker) restore(trial time.Duration) {
	began := time.Now()
	for b.connect() {
		if b.passes(trial) {
			b.cfg.Logger.Info("ginshield: server is back", "after", time.Since(began).Round(time.Millisecond))
			b.AssumeUp()
			return
		}
		b.sleep(probeEvery)
	}
}

// connect calls Config.Connect until a call succeeds, and reports false if the Breaker is closed
// first. A call on a dead connection can hang for seconds, so the next call does not wait for it.
// The pause between calls grows with the number that hang, so that maxConnects is not used up early
// in an outage.
func (b *Breaker) connect() (connected bool) {
	succeeded := make(chan struct{}, maxConnects)
	var hanging atomic.Int64
	var logLasting sync.Once
	for {
		earlier := hanging.Load()
		if earlier < maxConnects {
			hanging.Add(1)
			b.Go(func() {
				defer hanging.Add(-1)
				if err := b.cfg.Connect(b.life); err == nil {
					succeeded <- struct{}{}
				} else if b.cfg.IsPermanent(err) {
					logLasting.Do(func() {
						b.cfg.Logger.Error("ginshield: server stays unavailable until a setting is changed",
							"cause", err)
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

// passes pings the server, and reports true once the pings have been quick for the length of the
// trial. It reports false if a ping fails, or if background work trips the Breaker. After slowAfter
// without a verdict it begins a slow period, which lasts until it returns.
func (b *Breaker) passes(trial time.Duration) bool {
	var slow *Period
	defer func() { b.finish(slow, false) }()
	began := time.Now()
	lastLate := began
	warned := false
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
			b.cfg.Logger.Warn("ginshield: server is too slow for the Budget, so requests do without it: "+
				"raise Options.Budget, or the client's PoolSize if its pool is full",
				"round_trip", roundTrip, "budget", b.cfg.Budget)
			warned = true
			trial = max(trial, slowTrial)
		}
		b.sleep(max(probeEvery, trial/8))
	}
	return false
}

// sleep waits for length, or until the Breaker is closed.
func (b *Breaker) sleep(length time.Duration) {
	select {
	case <-time.After(length):
	case <-b.life.Done():
	}
}
