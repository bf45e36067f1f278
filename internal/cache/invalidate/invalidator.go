// Package invalidate is the writer's side of the cache.
//
//  1. A ChangeSet collects what a transaction has changed; see changeset.go.
//  2. An Intent publishes the set on a Channel, before the commit and again after it; see intent.go.
//  3. What could not be published is pending, and is sent when the server is back; see pending.go.
//
// Start at Intent, in intent.go. The Invalidator makes the intents, and keeps track of the open ones.
package invalidate

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/metrics"
)

// Channel carries writes to their readers. It is implemented by feed.Feed, and for memcached without Redis by
// memcached.Versions.
type Channel interface {
	// NewName returns a name for an intent that no other intent in the fleet has.
	NewName() string
	// Begin opens an intent: nothing that it names is served until End. It may be called again with the same name.
	Begin(via Route, name string, r Report) (Receipt, error)
	// End publishes a committed change, and then ends the named intents. Either of the two may be empty.
	End(via Route, committed Report, names []string) (Receipt, error)
	// EndsLater reports whether a Begin is cheap and cannot be evicted. If so, a Begin may be sent early, and its
	// End after the write has returned.
	EndsLater() bool
}

// Route says whether a request waits for a call of a Channel.
type Route bool

const (
	// ForRequest fails at once while a server is too slow for the budget.
	ForRequest Route = false
	// InBackground waits for a slow server.
	InBackground Route = true
)

// Receipt is a Channel's answer. It is valid after an error too.
type Receipt struct {
	// Recorded is true if the intent will be ended even if this instance dies.
	Recorded bool
	// LeasesEndAt is when every read lease from before the call will have run out.
	LeasesEndAt time.Time
}

// Member is this instance's place in the fleet; see fleet.Heartbeat.
type Member interface {
	// Current reports whether this instance's catalog is sure to cover all that is cached.
	Current() bool
	// Wake asks for the next heartbeat, and so the next Retry, to come now.
	Wake()
}

// Config connects an Invalidator to the rest of the cache.
type Config struct {
	Channel Channel
	Needs   *fleet.Needs
	Member  Member
	// Journal writes down a committed change that the others may not have heard of.
	Journal func(*ChangeSet)
	// Finishing runs the work that is left of a write after the write has returned.
	Finishing *background.Group
}

// Invalidator reports changes to the other instances. A report that fails never
// fails the write; see pending. It is safe for concurrent use.
type Invalidator struct {
	cfg     Config
	pending pending
	byTable metrics.Tally

	mu   sync.Mutex // guards open
	open map[*Intent]bool
}

// New returns an Invalidator with nothing pending.
func New(cfg Config) *Invalidator {
	inv := &Invalidator{cfg: cfg, open: map[*Intent]bool{}}
	cfg.Needs.OnChange = func() { inv.forEachOpen((*Intent).extend) }
	return inv
}

// NewChangeSet returns an empty set for the present catalog.
func (inv *Invalidator) NewChangeSet() *ChangeSet { return NewChangeSet(inv.cfg.Needs.Catalog()) }

// CatalogIsCurrent reports whether the catalog has all that any instance may have cached.
func (inv *Invalidator) CatalogIsCurrent() bool { return inv.cfg.Member.Current() }

// NothingIsCached reports whether the catalog is both current and empty.
func (inv *Invalidator) NothingIsCached() bool {
	return inv.CatalogIsCurrent() && len(inv.cfg.Needs.Catalog().Tables) == 0
}

// Matters reports whether a set may concern cached data. While the catalog is out of date, any write may.
func (inv *Invalidator) Matters(set *ChangeSet) bool {
	return !set.Empty() || len(set.written) > 0 && !inv.CatalogIsCurrent()
}

// Invalidate publishes a change that has already committed. After an error the change is pending.
func (inv *Invalidator) Invalidate(set *ChangeSet) error {
	in := inv.NewIntent()
	in.set = set
	return in.Finish()
}

// Forward publishes, as background work, a committed change that is written down elsewhere. After an error the
// change is not pending, and the caller must try again.
func (inv *Invalidator) Forward(set *ChangeSet) error {
	set.rebase(inv.cfg.Needs.Catalog())
	_, err := inv.end(InBackground, set.Report(), nil)
	return err
}

// end calls Channel.End, unless there is nothing to send.
func (inv *Invalidator) end(via Route, committed Report, names []string) (Receipt, error) {
	if len(committed.Changes)+len(committed.Keys)+len(names) == 0 {
		return Receipt{}, nil
	}
	return inv.cfg.Channel.End(via, committed, names)
}

func (inv *Invalidator) count(set *ChangeSet) {
	for table := range set.rows.Tables() {
		if !depend.IsPurges(table) {
			inv.byTable.Add(table)
		}
	}
}

// Reported returns, for each table, how many of this instance's commits and calls have concerned its cached data.
func (inv *Invalidator) Reported() map[string]int64 { return inv.byTable.Counts() }

// Idle reports whether nothing is pending, and no intent is open.
func (inv *Invalidator) Idle() bool { return !inv.Pending() && len(inv.openIntents()) == 0 }

// IsOpen reports whether an intent is this instance's, and has not been finished.
func (inv *Invalidator) IsOpen(name string) bool {
	return slices.ContainsFunc(inv.openIntents(), func(in *Intent) bool { return in.has(name) })
}

func (inv *Invalidator) setOpen(in *Intent, open bool) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	if open {
		inv.open[in] = true
	} else {
		delete(inv.open, in)
	}
}

func (inv *Invalidator) openIntents() []*Intent {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return slices.Collect(maps.Keys(inv.open))
}

// forEachOpen calls do for every open intent, and waits for the calls. They run concurrently, since a round trip
// for one intent after another would hold up the heartbeat of an instance that is far from Redis.
func (inv *Invalidator) forEachOpen(do func(*Intent)) {
	var calls sync.WaitGroup
	for _, in := range inv.openIntents() {
		calls.Go(func() { do(in) })
	}
	calls.Wait()
}
