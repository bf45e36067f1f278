package invalidate

import (
	"sync"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/metrics"
)

// Member is this instance's place in the fleet; see cluster.Heartbeat.
type Member interface {
	Catalog() *cluster.Catalog
	Current() bool
	Wake()
}

// Config connects an Invalidator to the rest of the cache.
type Config struct {
	Requests, Background Route
	Prefix               string
	// MaxKeys is the most version keys of one scope that the store is to delete one by one.
	MaxKeys int
	// Apply acts on an event here.
	Apply  func(Event)
	Member Member
	// Shared is true if other instances can find this one gone, and read its records.
	Shared bool
	// KeepsIntents reports whether the store is remote, and is known not to evict.
	KeepsIntents func() bool
	// Journal writes down a committed change that the others may not have heard of.
	Journal func(*ChangeSet)
	Tasks   *background.Group
}

// Invalidator reports changes to the store and to the other instances. A report
// that fails never fails the write; see pending. It is safe for concurrent use.
type Invalidator struct {
	cfg       Config
	pending   pending
	untracked atomic.Int64 // open intents whose commit will not be observed
	byTable   metrics.Tally
	removals  *background.Group // of intents, after their writes have returned

	mu         sync.Mutex // guards the fields below
	open       map[*Intent]bool
	extendable map[*Intent]bool // the untracked ones, even if they name nothing yet
}

// New returns an Invalidator with nothing pending.
func New(cfg Config) *Invalidator {
	return &Invalidator{cfg: cfg, open: map[*Intent]bool{}, extendable: map[*Intent]bool{}, removals: background.NewGroup()}
}

// Drain waits for the removals of intents that are on their way. Later writes wait for their own.
func (inv *Invalidator) Drain() {
	inv.removals.Stop()
	inv.removals.Wait()
}

// StoreKey returns the key in the store for a name, such as a version key's.
func (inv *Invalidator) StoreKey(name string) string { return inv.cfg.Prefix + ":" + name }

// MaxKeys returns the most keys of one scope that are invalidated one by one.
func (inv *Invalidator) MaxKeys() int { return inv.cfg.MaxKeys }

// NewChangeSet returns an empty set for the present catalog.
func (inv *Invalidator) NewChangeSet() *ChangeSet { return NewChangeSet(inv.cfg.Member.Catalog()) }

// CatalogIsCurrent reports whether the catalog has all that any instance may have cached.
func (inv *Invalidator) CatalogIsCurrent() bool { return inv.cfg.Member.Current() }

// NothingIsCached reports whether the catalog is both current and empty.
func (inv *Invalidator) NothingIsCached() bool {
	return inv.CatalogIsCurrent() && len(inv.cfg.Member.Catalog().Tables) == 0
}

// Matters reports whether a set may concern cached data.
func (inv *Invalidator) Matters(set *ChangeSet) bool {
	return !set.Empty() || len(set.written) > 0 && !inv.CatalogIsCurrent()
}

// Invalidate reports a change that has already committed. After an error it is pending.
func (inv *Invalidator) Invalidate(set *ChangeSet) error { return inv.Prepare(set, Tracked).Finish() }

// Forward reports a committed change that is written down elsewhere, as background
// work. After an error it is not pending, and the caller must try again.
func (inv *Invalidator) Forward(set *ChangeSet) error { return inv.forward(&inv.cfg.Background, set) }

func (inv *Invalidator) forward(via *Route, set *ChangeSet) error {
	set.rebase(inv.cfg.Member.Catalog())
	if set.Empty() {
		return nil
	}
	in := inv.newIntent(set, Tracked)
	_ = in.apply(via, store.AddIntent) // a failure of these shows in the next step too
	_ = inv.broadcast(via, in.openingEvents()...)
	return in.report(via)
}

// Replay is Forward for an encoded set.
func (inv *Invalidator) Replay(encoded string) error { return inv.Forward(Decode(encoded)) }

// InvalidateTables is Forward for any change to a catalog's tables.
func (inv *Invalidator) InvalidateTables(c *cluster.Catalog) error {
	var set ChangeSet
	for _, t := range c.Tables {
		set.Anything(t)
	}
	return inv.Forward(&set)
}

// Fence stops every instance from serving or storing entries, for IntentTTL or until a flush.
// Near caches and filters do not look at the store, and can be told to start afresh.
func (inv *Invalidator) Fence(resetFilters bool) error {
	via := &inv.cfg.Background
	err := via.Store.Apply([]store.Op{{Verb: store.AddIntent, Key: inv.StoreKey(Epoch), Value: longIntent + "fence", TTL: IntentTTL}})
	if err != nil || !resetFilters {
		return err
	}
	return inv.broadcast(via, Event{Kind: Flushed})
}

// Reported counts, by table, the change sets that this instance has reported.
func (inv *Invalidator) Reported() map[string]int64 { return inv.byTable.Counts() }

// CommitsInProgress reports whether any write intent of this instance is unfinished.
func (inv *Invalidator) CommitsInProgress() bool { return len(inv.openIntents()) > 0 }

// NoUntrackedCommits reports whether the filters here have every key that this
// instance has committed.
func (inv *Invalidator) NoUntrackedCommits() bool { return inv.untracked.Load() == 0 }

// broadcast sends events to the others, and applies them here without waiting
// for the feed to bring them back. The order matters: a filter that is loading a
// snapshot replays the feed only as far as it then goes.
func (inv *Invalidator) broadcast(via *Route, events ...Event) error {
	if len(events) == 0 {
		return nil
	}
	at, err := via.Publish(events...)
	for _, e := range events {
		e.At = at
		inv.cfg.Apply(e)
	}
	return err
}
