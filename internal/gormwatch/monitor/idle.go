package monitor

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
)

// idleAfter is the number of background checks in a row without a statement or a read, after which an instance
// stops checking.
const idleAfter = 5

// activity keeps an idle fleet from querying its database. The first read after an idle time makes one check, in
// place of those that were skipped.
type activity struct {
	used    atomic.Bool   // there has been a statement or a read since the main database's last round
	unused  atomic.Int64  // the rounds in a row without one
	skipped atomic.Bool   // a check has been skipped, and no reader has made up for it
	waking  chan struct{} // holds a value while a reader makes up for the skipped checks
}

func (a *activity) note() {
	if !a.used.Load() { // a store would slow the hits on other cores
		a.used.Store(true)
	}
}

// countRound is called each time that a background check of the main database is due.
func (a *activity) countRound() {
	a.unused.Add(1)
	if a.used.Swap(false) {
		a.unused.Store(0)
	}
}

// skipIfIdle is called when a background check is due. It reports whether to skip the check, and if so notes that
// the next read must make up for it.
func (d *Database) skipIfIdle() (skip bool) {
	a := &d.monitor.activity
	if d == d.monitor.Main {
		a.countRound()
	}
	if a.unused.Load() < idleAfter || d.Current() == nil || d.session.inDoubt.Load() {
		return false
	}
	a.skipped.Store(true)
	return true
}

// wake is called before each read. If background checks have been skipped, it checks the handle's own databases,
// while other readers wait.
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
