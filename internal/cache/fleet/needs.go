package fleet

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

const (
	// MaxNeeds bounds what queries add to the catalog from one instance, since a program
	// may have a table for each tenant. A query that needs more is not cached.
	MaxNeeds = 4096
	// renewEvery is how often a need is declared again. Of the instances that want the need, the first to find the
	// renewal due sends it.
	renewEvery = time.Minute
	// needLife is how long a need stays in the catalog without a renewal. It outlasts a deploy, so that a
	// restarted instance finds its entries still valid.
	needLife = 10*time.Minute + renewEvery
)

// Needs holds the needs that this instance wants, and the fleet's catalog. It is safe for concurrent use.
//
// Needs are declared and retired on the feed. Each heartbeat says up to which position its instance's catalog has
// followed the feed, and a need is met once every member has passed its declaration. A query's needs are known
// only as it runs, so its load waits a moment for them to be met.
type Needs struct {
	// OnChange is called when the catalog has changed, before any entry relies on what it has gained. Set it
	// before the first need is wanted.
	OnChange func()

	patience time.Duration // how long Require waits for a new need
	wake     func()        // causes the new needs to be declared
	catalog  atomic.Pointer[Catalog]

	mu       sync.RWMutex              // guards the fields below
	own      map[depend.Need]time.Time // the needs that this instance wants, and since when
	declared map[depend.Need]declaration
	next     *Catalog // the catalog of the declared needs, which update gives to writers
	met      Progress // the progress that every member has reached
}

// Progress is the place in the feed up to which a catalog has every declaration.
type Progress struct {
	Incarnation string          `json:"incarnation"`
	Position    depend.Position `json:"position"`
}

// declaration is what this instance has heard of one need on the feed.
type declaration struct {
	at      depend.Position // where the need was declared; if 0, that is unknown, and it must be declared again
	heardAt time.Time       // when its last renewal, or its retirement, was heard
	retired bool
}

// NewNeeds returns an empty Needs. Patience is how long a load waits for a new need to be met.
func NewNeeds(patience time.Duration) *Needs {
	n := &Needs{
		patience: patience,
		own:      map[depend.Need]time.Time{},
		declared: map[depend.Need]declaration{},
		next:     &Catalog{},
	}
	n.catalog.Store(n.next)
	var alone sync.Mutex
	n.wake = func() { // without a Heartbeat, which replaces this, no other writer has to hear of a need
		alone.Lock()
		defer alone.Unlock()
		due, _ := n.due()
		next := Progress{n.met.Incarnation, n.met.Position + 1}
		n.Declared(next.Position, due...)
		n.update(time.Now())
		n.meet(next)
	}
	return n
}

// Catalog returns what the fleet caches. It is the same pointer while nothing changes.
func (n *Needs) Catalog() *Catalog { return n.catalog.Load() }

// Met reports whether every writer meets all of the needs.
func (n *Needs) Met(needs []depend.Need) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return !slices.ContainsFunc(needs, n.isUnmet)
}

func (n *Needs) isUnmet(need depend.Need) bool {
	at := n.declared[need].at
	return at == 0 || at > n.met.Position
}

// Require wants the needs and returns their stamps; see depend.Tracker. It waits for an unmet need only until the
// patience has passed since the need was first wanted, so later loads do not wait again.
func (n *Needs) Require(needs []depend.Need) []depend.Stamp {
	n.Want(MaxNeeds, needs...)
	for ; ; time.Sleep(time.Millisecond) {
		stamps, lastUnmet := n.stamps(needs)
		if time.Since(lastUnmet) >= n.patience {
			return stamps
		}
	}
}

// stamps returns a stamp for each need, and the latest time at which one of the unmet needs was first wanted.
func (n *Needs) stamps(needs []depend.Need) (stamps []depend.Stamp, lastUnmet time.Time) {
	stamps = make([]depend.Stamp, len(needs))
	n.mu.RLock()
	defer n.mu.RUnlock()
	for i, need := range needs {
		if !n.isUnmet(need) {
			stamps[i] = 1
		} else if n.own[need].After(lastUnmet) {
			lastUnmet = n.own[need]
		}
	}
	return stamps, lastUnmet
}

// Want adds needs to this instance's own, as long as it has fewer than limit, and has them declared. It does not
// wait for the other instances.
func (n *Needs) Want(limit int, needs ...depend.Need) {
	isNew := func(need depend.Need) bool { return n.own[need].IsZero() && len(n.own) < limit }
	n.mu.RLock()
	anyIsNew := slices.ContainsFunc(needs, isNew)
	n.mu.RUnlock()
	if !anyIsNew {
		return
	}
	n.mu.Lock()
	for _, need := range needs {
		if isNew(need) {
			// The names may be substrings of a stored entry, which they would keep in memory.
			need.Table, need.Column = strings.Clone(need.Table), strings.Clone(need.Column)
			n.own[need] = time.Now()
		}
	}
	n.mu.Unlock()
	if !n.Met(needs) {
		n.wake()
	}
}

// Declared records that needs were declared at a position of the feed. The position is 0 if it is not known.
func (n *Needs) Declared(at depend.Position, needs ...depend.Need) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var added []depend.Need
	for _, need := range needs {
		d, known := n.declared[need]
		if !known {
			added = append(added, need)
		}
		n.declared[need] = declaration{at: cmp.Or(d.at, at), heardAt: time.Now()}
	}
	if len(added) > 0 {
		n.next = n.next.With(added...)
	}
}

// Retired records that no entry may rely on these needs from now on. They leave the catalog later; see update.
func (n *Needs) Retired(needs ...depend.Need) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, need := range needs {
		if _, known := n.declared[need]; known {
			n.declared[need] = declaration{heardAt: time.Now(), retired: true}
		}
	}
}

// Doubt says that a new member may not find the needs in Redis. No need is met until it has been declared again,
// and every member has reached the given incarnation of the feed.
func (n *Needs) Doubt(incarnation string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.met = Progress{Incarnation: incarnation}
	for need, d := range n.declared {
		d.at = 0
		n.declared[need] = d
	}
}

// due returns the needs that this instance should declare, and the needs that it should retire. An instance
// declares a need when it first wants it, even if the need is in the catalog, since the need might otherwise be
// retired before the next renewal.
func (n *Needs) due() (declare, retire []depend.Need) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for need, since := range n.own {
		d := n.declared[need]
		newlyWanted := since.After(d.heardAt)
		if d.at == 0 || newlyWanted || time.Since(d.heardAt) >= renewEvery {
			declare = append(declare, need)
		}
	}
	for need, d := range n.declared {
		if !d.retired && n.own[need].IsZero() && time.Since(d.heardAt) >= needLife {
			retire = append(retire, need)
		}
	}
	return declare, retire
}

// update gives writers the catalog of all the declared needs. It drops the needs whose retirement was heard before
// the cutoff, which must allow for two things. Another instance may serve entries that rely on a need until its
// read lease ends. And a follower that is behind may not have reached a later declaration of the need, which was
// met while this instance was not a member.
func (n *Needs) update(cutoff time.Time) {
	n.mu.Lock()
	before := len(n.declared)
	maps.DeleteFunc(n.declared, func(_ depend.Need, d declaration) bool {
		return d.retired && d.heardAt.Before(cutoff)
	})
	if len(n.declared) < before {
		n.next = new(Catalog).With(slices.Collect(maps.Keys(n.declared))...)
	}
	next := n.next
	n.mu.Unlock()
	if previous := n.catalog.Swap(next); previous != next {
		n.OnChange()
	}
}

// meet records the progress that every member has reached, and reports whether all of this instance's needs are
// met. A need that is met stays met when a member joins, since a new member reads the catalog before it writes.
func (n *Needs) meet(all Progress) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if all.Incarnation == n.met.Incarnation {
		n.met.Position = max(n.met.Position, all.Position)
	}
	for need := range n.own {
		if n.isUnmet(need) {
			return false
		}
	}
	return true
}
