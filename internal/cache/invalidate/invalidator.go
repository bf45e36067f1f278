// Package invalidate is the writer's side of the cache. A ChangeSet says what a transaction has
// changed. An Intent publishes it around the commit. What could not be published is pending, and is sent later.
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

// Channel carries writes to their readers. The feed is one, and memcached without Redis has another.
type Channel interface {
	// NewName returns one for an intent, which no other in the fleet has.
	NewName() string
	// Begin opens an intent: nothing that it names is served until End. It may be called again with the same name.
	Begin(via Route, name string, r Report) (Receipt, error)
	// End reports what has committed, and then ends some intents. Either may be empty.
	End(via Route, committed Report, names []string) (Receipt, error)
	// EndsLater reports whether a Begin is cheap and lasts, so that it may come early, and its End after the write
	// has returned.
	EndsLater() bool
}

// Route is one of two ways through a Channel.
type Route bool

const (
	// ForRequest fails at once while a server is too slow for the budget.
	ForRequest Route = false
	// InBackground waits for it.
	InBackground Route = true
)

// Receipt is a Channel's answer. It is valid after an error too.
type Receipt struct {
	// Recorded is true if the others will end the intent should this instance die.
	Recorded bool
	// HeardAt is when every read lease from before the call will have run out.
	HeardAt time.Time
}

// Member is this instance's place in the fleet; see fleet.Heartbeat.
type Member interface {
	Current() bool
	Wake()
}

// Config connects an Invalidator to the rest of the cache.
type Config struct {
	Channel Channel
	Needs   *fleet.Needs
	Member  Member
	// Journal writes down a committed change that the others may not have heard of.
	Journal func(*ChangeSet)
	// Finishing runs what is left of a write after its return.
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
	cfg.Needs.OnGrowth = func() { inv.forEachOpen((*Intent).extend) }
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

// Matters reports whether a set may concern cached data.
func (inv *Invalidator) Matters(set *ChangeSet) bool {
	return !set.Empty() || len(set.written) > 0 && !inv.CatalogIsCurrent()
}

// Invalidate reports a change that has already committed. After an error it is pending.
func (inv *Invalidator) Invalidate(set *ChangeSet) error {
	in := inv.NewIntent()
	in.set = set
	return in.Finish()
}

// Forward reports a committed change that is written down elsewhere, as background
// work. After an error it is not pending, and the caller must try again.
func (inv *Invalidator) Forward(set *ChangeSet) error {
	set.rebase(inv.cfg.Needs.Catalog())
	_, err := inv.end(InBackground, set.Report(), nil)
	return err
}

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

// Reported counts, by table, this instance's commits and calls that have concerned cached data.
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

// forEachOpen does not go one by one, which would hold up the heartbeat of an instance that is far from Redis.
func (inv *Invalidator) forEachOpen(do func(*Intent)) {
	var calls sync.WaitGroup
	for _, in := range inv.openIntents() {
		calls.Go(func() { do(in) })
	}
	calls.Wait()
}
