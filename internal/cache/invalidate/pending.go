package invalidate

import (
	"errors"
	"sync"
	"sync/atomic"
)

// maxPendingNames bounds the intents that are ended after an outage. The first of an outage are kept,
// since later ones were never sent. Any others are ended when they are seen to stay open.
const maxPendingNames = 1024

var (
	errOldCatalog = errors.New("the catalog is out of date")
	errNotRenewed = errors.New("an open intent could not be announced again")
)

// pending is what this instance has failed to publish.
//
// The change sets are merged into one. That bounds them, since a set that grows too
// large stands for whole tables. While anything is pending this instance does not trust the
// cache, and the heartbeat calls Retry. So an outage costs the rows that were written during it, and no others.
type pending struct {
	// Something is pending while these differ.
	noted, retried atomic.Uint64

	mu    sync.Mutex // guards the fields below
	set   *ChangeSet // may be nil
	names []string   // of intents that may be open, and whose changes are in set
}

// addPending takes a committed change, and intents that are to be ended after it.
func (inv *Invalidator) addPending(set *ChangeSet, names []string) {
	p := &inv.pending
	p.mu.Lock()
	if p.set == nil {
		p.set = inv.NewChangeSet()
	}
	p.set.Absorb(set, inv.cfg.Needs.Catalog())
	p.names = append(p.names, names[:min(len(names), maxPendingNames-len(p.names))]...)
	p.mu.Unlock()
	inv.RequireRetry()
}

// RequireRetry notes that the channel may lack the intents that are open.
func (inv *Invalidator) RequireRetry() {
	inv.pending.noted.Add(1)
	inv.cfg.Member.Wake()
}

// Pending reports whether the channel may lack something from this instance.
func (inv *Invalidator) Pending() bool { return inv.pending.noted.Load() != inv.pending.retried.Load() }

// Retry announces the open intents again, and sends what is pending. Calls must not overlap.
func (inv *Invalidator) Retry() error {
	if !inv.Pending() {
		return nil
	}
	if !inv.CatalogIsCurrent() {
		return errOldCatalog
	}
	p := &inv.pending
	noted := p.noted.Load()
	if err := inv.RenewIntents(); err != nil {
		return err
	}
	p.mu.Lock()
	set, names := p.set, p.names
	p.set, p.names = nil, nil
	p.mu.Unlock()
	if set != nil {
		set.rebase(inv.cfg.Needs.Catalog())
		if _, err := inv.end(InBackground, set.Report(), names); err != nil {
			inv.addPending(set, names)
			return err
		}
	}
	p.retried.Store(noted)
	return nil
}

// RenewIntents announces those that are open again.
func (inv *Invalidator) RenewIntents() error {
	var failed atomic.Bool
	inv.forEachOpen(func(in *Intent) {
		if in.Renew() != nil {
			failed.Store(true)
		}
	})
	if failed.Load() {
		return errNotRenewed
	}
	return nil
}
