package invalidate

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// maxAbandoned bounds the intents that are deleted after an outage. Others expire.
// The first of an outage are kept, since later ones never reached the store.
const maxAbandoned = 256

var errOldCatalog = errors.New("the catalog is out of date")

// pending is what this instance still owes the fleet, after reports that failed.
//
// The change sets are merged into one. That bounds them, since a set that grows too
// large stands for whole columns and tables. While anything is pending this instance
// does not trust the store, and the heartbeat calls Retry. So an outage costs the rows
// that were written during it, and no others.
type pending struct {
	// Something is pending while these differ.
	noted, retried atomic.Uint64

	mu sync.Mutex // guards debt
	debt
}

type debt struct {
	set       ChangeSet
	abandoned []*Intent // those that may still be in the store
	flush     cluster.Flush
}

// owe changes the debt, and has it paid soon.
func (inv *Invalidator) owe(change func(*debt)) {
	p := &inv.pending
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.debt)
	p.noted.Add(1)
	inv.cfg.Member.Wake()
}

func (inv *Invalidator) oweSet(set *ChangeSet) {
	inv.owe(func(d *debt) { d.set.Absorb(set, inv.cfg.Member.Catalog()) })
}

func (inv *Invalidator) abandon(intents ...*Intent) {
	inv.owe(func(d *debt) {
		d.abandoned = append(d.abandoned, intents[:min(len(intents), maxAbandoned-len(d.abandoned))]...)
	})
}

// RequireRetry notes that the store may lack the intents that are open, and that
// it may have to be flushed.
func (inv *Invalidator) RequireRetry(flush cluster.Flush) {
	inv.owe(func(d *debt) { d.flush = max(d.flush, flush) })
}

// Pending reports whether the store may lack something that this instance owes it.
func (inv *Invalidator) Pending() bool { return inv.pending.noted.Load() != inv.pending.retried.Load() }

// Retry sends what is pending, for the present catalog. Calls must not overlap.
func (inv *Invalidator) Retry() error {
	if !inv.Pending() {
		return nil
	}
	p := &inv.pending
	p.mu.Lock()
	noted, d := p.noted.Load(), p.debt
	p.debt = debt{}
	p.mu.Unlock()
	err := inv.pay(&d)
	if err != nil {
		inv.oweSet(&d.set)
		inv.abandon(d.abandoned...)
		inv.RequireRetry(d.flush)
	}
	p.retried.Store(noted)
	return err
}

// pay takes from the debt each part that it has sent.
func (inv *Invalidator) pay(d *debt) error {
	if !inv.CatalogIsCurrent() {
		return errOldCatalog
	}
	if err := forEach(inv.openIntents(), (*Intent).Renew); err != nil {
		return err
	}
	if err := inv.flush(d.flush); err != nil {
		return err
	}
	d.flush = cluster.NoFlush
	if err := inv.Forward(&d.set); err != nil {
		return err
	}
	d.set = ChangeSet{}
	return forEach(d.abandoned, (*Intent).withdraw)
}

// forEach does not go one by one, which would hold up the heartbeat of an instance that is far from Redis.
func forEach(intents []*Intent, do func(*Intent) error) error {
	errs := make([]error, len(intents))
	var calls sync.WaitGroup
	for i, in := range intents {
		calls.Go(func() { errs[i] = do(in) })
	}
	calls.Wait()
	return errors.Join(errs...)
}

// flush invalidates the whole cache, by deleting the epoch.
func (inv *Invalidator) flush(kind cluster.Flush) error {
	e := Event{Kind: Flushed}
	switch kind {
	case cluster.NoFlush:
		return nil
	case cluster.FlushEntries:
		e.Scope = DataLost
	}
	via := &inv.cfg.Background
	if err := via.Store.Apply([]store.Op{{Verb: store.Remove, Key: inv.StoreKey(Epoch)}}); err != nil {
		return err
	}
	return errors.Join(inv.broadcast(via, e), via.erase(""))
}
