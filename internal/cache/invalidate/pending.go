package invalidate

import (
	"errors"
	"sync"
	"sync/atomic"
)

// maxPendingNames bounds the intents that are remembered, to be ended after an outage. The first intents of an
// outage are kept, since later ones never reached the server. Any others are ended as orphans, once they are seen
// to stay open.
const maxPendingNames = 1024

var (
	errOldCatalog = errors.New("the catalog is out of date")
	errNotRenewed = errors.New("an open intent could not be announced again")
)

// pending is what this instance has failed to publish.
//
// The change sets are merged into one. That bounds their size, since a set that grows too large stands for whole
// tables. While anything is pending, this instance does not trust the cache, and the heartbeat calls Retry. So an
// outage invalidates the rows that were written during it, and no others.
type pending struct {
	// noted counts the calls of RequireRetry, and retried is the count that the last successful Retry has covered.
	// Something is pending while they differ.
	noted, retried atomic.Uint64

	mu    sync.Mutex // guards the fields below
	set   *ChangeSet // may be nil
	names []string   // of intents that may be open, and whose changes are in set
}

// addPending keeps a committed change for Retry, with the names of the intents to end once it has been published.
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

// RequireRetry notes that the channel may lack this instance's open intents. Pending is true until a Retry succeeds.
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

// RenewIntents announces every open intent again.
func (inv *Invalidator) RenewIntents() error {
	var failed atomic.Bool
	inv.forEachOpen(func(in *Intent) {
		if err := in.Renew(); err != nil {
			failed.Store(true)
		}
	})
	if failed.Load() {
		return errNotRenewed
	}
	return nil
}
