package fleet

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// maxNeeds bounds what queries add to the catalog from one instance, since a program
// may have a table for each tenant. A query that needs more is not cached.
const maxNeeds = 4096

// Needs holds this instance's, and the catalog. It is safe for concurrent use.
//
// A query's needs are known only as it runs, so each is put in the catalog then, and the
// load waits a moment until every writer has heard. Its stamp is the time at which it
// entered the catalog. An instance that is served an entry takes on its needs too, which
// keeps them there when the instance that loaded it has gone.
type Needs struct {
	// OnGrowth is called when the catalog has grown, before any entry relies on that. Set it before the first need.
	OnGrowth func()

	patience time.Duration
	wake     func() // that of the Heartbeat; nil if there is none, when a need is met at once
	catalog  atomic.Pointer[Catalog]
	revision atomic.Uint64 // changes with any stamp
	growing  sync.Mutex    // held while a need is met without a Heartbeat

	mu    sync.RWMutex // guards the fields below
	own   map[depend.Need]declaration
	unmet map[depend.Need]bool
}

type declaration struct {
	madeAt time.Time
	stamp  depend.Stamp
}

// NewNeeds returns those of an instance whose loads wait so long for a new one.
func NewNeeds(patience time.Duration) *Needs {
	n := &Needs{patience: patience, own: map[depend.Need]declaration{}, unmet: map[depend.Need]bool{}}
	n.catalog.Store(&Catalog{})
	n.revision.Store(1)
	return n
}

// Catalog returns what the fleet caches. It is the same pointer while nothing changes.
func (n *Needs) Catalog() *Catalog { return n.catalog.Load() }

// Met reports whether every writer meets some needs.
func (n *Needs) Met(needs []depend.Need) bool {
	stamps, _ := n.stamps(needs)
	return !slices.Contains(stamps, 0)
}

// Require is as in depend.Tracker.
func (n *Needs) Require(needs []depend.Need) []depend.Stamp {
	stamps, _ := n.stamps(needs)
	if !slices.Contains(stamps, 0) {
		return stamps
	}
	n.add(needs, maxNeeds)
	for ; ; time.Sleep(time.Millisecond) {
		stamps, lastUnmet := n.stamps(needs)
		if time.Since(lastUnmet) >= n.patience {
			return stamps
		}
	}
}

// Declare adds those of a lookup, whatever their number, and does not wait.
func (n *Needs) Declare(needs []depend.Need) { n.add(needs, 0) }

// Hold reports whether writers have met an entry's needs ever since its load.
func (n *Needs) Hold(set depend.Set, memo *depend.Memo) bool {
	revision := n.revision.Load()
	if memo.Needs.Load() == revision {
		return true
	}
	if !n.haveStampsOf(set) {
		needs, stamps := set.AllNeeds()
		return slices.Equal(n.Require(needs), stamps)
	}
	memo.Needs.Store(revision)
	return true
}

func (n *Needs) haveStampsOf(set depend.Set) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for need, stamp := range set.Needs() {
		if n.own[need].stamp != stamp {
			return false
		}
	}
	return true
}

// stamps also returns when the last of those that are not met was added.
func (n *Needs) stamps(needs []depend.Need) (stamps []depend.Stamp, lastUnmet time.Time) {
	stamps = make([]depend.Stamp, len(needs))
	n.mu.RLock()
	defer n.mu.RUnlock()
	for i, need := range needs {
		d := n.own[need]
		stamps[i] = d.stamp
		if d.stamp == 0 && d.madeAt.After(lastUnmet) {
			lastUnmet = d.madeAt
		}
	}
	return stamps, lastUnmet
}

// add takes on the needs that are new, up to a most unless that is 0.
func (n *Needs) add(needs []depend.Need, most int) {
	var added []depend.Need
	n.mu.Lock()
	for _, need := range needs {
		if _, known := n.own[need]; !known && (most == 0 || len(n.own) < most) {
			n.own[need], n.unmet[need] = declaration{madeAt: time.Now()}, true
			added = append(added, need)
		}
	}
	n.mu.Unlock()
	switch {
	case len(added) == 0:
	case n.wake != nil:
		n.wake()
	default:
		n.meetAlone(added)
	}
}

func (n *Needs) meetAlone(needs []depend.Need) {
	n.growing.Lock()
	defer n.growing.Unlock()
	n.setCatalog(n.Catalog().With(needs...))
	n.restamp(needs, func(depend.Need, depend.Stamp) depend.Stamp { return 1 })
}

func (n *Needs) setCatalog(c *Catalog) {
	n.catalog.Store(c)
	n.OnGrowth()
}

// restamp gives each of some needs what a function makes of its stamp.
func (n *Needs) restamp(needs []depend.Need, next func(depend.Need, depend.Stamp) depend.Stamp) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, need := range needs {
		d := n.own[need]
		stamp := next(need, d.stamp)
		if stamp == d.stamp {
			continue
		}
		n.own[need] = declaration{d.madeAt, stamp}
		n.revision.Add(1)
		if stamp == 0 {
			n.unmet[need] = true
		} else {
			delete(n.unmet, need)
		}
	}
}

func (n *Needs) all() []depend.Need {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return slices.Collect(maps.Keys(n.own))
}

func (n *Needs) waiting() []depend.Need {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return slices.Collect(maps.Keys(n.unmet))
}
