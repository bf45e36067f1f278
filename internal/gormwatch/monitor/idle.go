package monitor

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
)

// idleAfter is the number of checks without a statement or a read, after which an instance makes no more.
const idleAfter = 5

// activity keeps an idle fleet from querying its database. The first read afterwards makes up for the checks that were left out.
type activity struct {
	used    atomic.Bool  // since the main database's last turn to be checked
	unused  atomic.Int64 // such turns in a row
	skipped atomic.Bool
	waking  chan struct{} // holds a value while a reader makes up for them
}

func (a *activity) note() {
	if !a.used.Load() { // a store would slow the hits on other cores
		a.used.Store(true)
	}
}

func (a *activity) countTurn() {
	a.unused.Add(1)
	if a.used.Swap(false) {
		a.unused.Store(0)
	}
}

// skipsCheck is called at each turn in the background.
func (d *Database) skipsCheck() bool {
	a := &d.monitor.activity
	if d == d.monitor.Main {
		a.countTurn()
	}
	if a.unused.Load() < idleAfter || d.Current() == nil || d.session.inDoubt.Load() {
		return false
	}
	a.skipped.Store(true)
	return true
}

// wake comes before each read.
func (m *Monitor) wake(ctx context.Context) {
	a := &m.activity
	a.note()
	if !a.skipped.Load() || m.paused.Load() {
		return
	}
	select {
	case a.waking <- struct{}{}:
		defer func() { <-a.waking }()
	case <-ctx.Done():
		return
	}
	if !a.skipped.Load() {
		return
	}
	a.unused.Store(0)
	m.mu.RLock()
	own := slices.Collect(maps.Values(m.own))
	m.mu.RUnlock()
	for _, d := range own {
		d.checkFor(ctx, IfFree, true)
	}
	a.skipped.Store(false)
}
