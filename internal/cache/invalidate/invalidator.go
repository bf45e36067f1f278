package invalidate

import (
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// Config connects an Invalidator to the rest of the cache.
type Config struct {
	Store  store.Store
	Prefix string
	// MaxKeys is the most version keys of one scope that the store is to delete one by one.
	MaxKeys int
	// Publish sends events to the other instances, and returns the position of the
	// last. Apply acts on one here.
	Publish func(...Event) (depend.Position, error)
	Apply   func(Event)
	// OnPending is called when an invalidation has failed, and Flush is needed.
	OnPending func()
	Tasks     *background.Group
}

// Invalidator reports changes to the store and to the other instances.
//
// A report that fails never fails the write. It becomes a pending invalidation:
// this instance stops trusting the store, and flushes the whole cache as soon as
// it can, by deleting the epoch. A flush makes good any number of failures, so
// no list of them is kept. An Invalidator is safe for concurrent use.
type Invalidator struct {
	cfg Config
	// A flush is pending while these differ.
	failures, flushed atomic.Uint64
	intents           atomic.Int64 // prepared and not finished
	untracked         atomic.Int64 // those of them whose commit will not be observed
}

// New returns an Invalidator with nothing pending.
func New(cfg Config) *Invalidator { return &Invalidator{cfg: cfg} }

// StoreKey returns the key in the store for a name, such as a version key's.
func (inv *Invalidator) StoreKey(name string) string { return inv.cfg.Prefix + ":" + name }

// MaxKeys returns the most keys of one scope that are invalidated one by one.
func (inv *Invalidator) MaxKeys() int { return inv.cfg.MaxKeys }

// Invalidate reports a change that has already committed. After an error a flush is pending.
func (inv *Invalidator) Invalidate(set *ChangeSet) error { return inv.Prepare(set, Tracked).Finish() }

// InvalidateTables reports that anything in a catalog's tables may have changed.
func (inv *Invalidator) InvalidateTables(c *cluster.Catalog) error {
	var set ChangeSet
	for _, t := range c.Tables {
		set.Anything(t)
	}
	return inv.Invalidate(&set)
}

// CommitsInProgress reports whether any write intent of this instance is unfinished.
func (inv *Invalidator) CommitsInProgress() bool { return inv.intents.Load() > 0 }

// NoUntrackedCommits reports whether the filters here have every key that this
// instance has committed.
func (inv *Invalidator) NoUntrackedCommits() bool { return inv.untracked.Load() == 0 }

// RequireFlush notes that invalidations may have been lost.
func (inv *Invalidator) RequireFlush() { inv.failures.Add(1) }

// FlushPending reports whether a flush is required and not yet done.
func (inv *Invalidator) FlushPending() bool { return inv.failures.Load() != inv.flushed.Load() }

// Flush invalidates the whole cache, if that is required. Calls must not overlap.
func (inv *Invalidator) Flush() error {
	failures := inv.failures.Load()
	if failures == inv.flushed.Load() {
		return nil
	}
	if err := inv.cfg.Store.Apply([]store.Op{{Verb: store.Remove, Key: inv.StoreKey(Epoch)}}); err != nil {
		return err
	}
	if err := inv.broadcast(Event{Kind: Flushed}); err != nil {
		return err
	}
	inv.flushed.Store(failures)
	return nil
}

func (inv *Invalidator) flushLaterIf(err error) error {
	if err != nil {
		inv.RequireFlush()
		inv.cfg.OnPending()
	}
	return err
}

// broadcast sends events to the others, and applies them here without waiting
// for the feed to bring them back. The order matters: a filter that is loading a
// snapshot replays the feed only as far as it then goes.
func (inv *Invalidator) broadcast(events ...Event) error {
	if len(events) == 0 {
		return nil
	}
	at, err := inv.cfg.Publish(events...)
	for _, e := range events {
		e.At = at
		inv.cfg.Apply(e)
	}
	return err
}
