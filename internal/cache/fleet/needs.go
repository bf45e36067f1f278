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
	// renewEvery is how often a need is declared again, by the first of its instances to find that due.
	renewEvery = time.Minute
	// needLife is how long it stays in the catalog without that. It outlasts a deploy, so that a restart
	// finds its entries still valid.
	needLife = 10*time.Minute + renewEvery
)

// Needs holds this instance's, and the catalog. It is safe for concurrent use.
//
// Needs are declared and retired on the feed. Each heartbeat says up to which position its instance has
// them in its catalog, and a need is met once every member has passed its declaration. A query's
// needs are known only as it runs, so its load waits a moment for that.
type Needs struct {
	// OnGrowth is called when the catalog has grown, before any entry relies on that. Set it before the first need.
	OnGrowth func()

	patience time.Duration
	wake     func() // has new needs declared
	catalog  atomic.Pointer[Catalog]

	mu       sync.RWMutex              // guards the fields below
	own      map[depend.Need]time.Time // and since when
	declared map[depend.Need]declaration
	next     *Catalog // of those; writers get it from update
	met      Progress // of every member
}

// Progress is the place in the feed up to which a catalog has the declarations.
type Progress struct {
	Incarnation string          `json:"incarnation"`
	Position    depend.Position `json:"position"`
}

type declaration struct {
	at      depend.Position // 0 if that is not known, so that it must be declared again
	heardAt time.Time       // of its last renewal, or of its retirement
	retired bool
}

// NewNeeds returns those of an instance whose loads wait so long for a new one.
func NewNeeds(patience time.Duration) *Needs {
	n := &Needs{patience: patience, own: map[depend.Need]time.Time{}, declared: map[depend.Need]declaration{}, next: &Catalog{}}
	n.catalog.Store(n.next)
	var alone sync.Mutex
	n.wake = func() { // until there is a Heartbeat, no other writer has to hear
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

// Met reports whether every writer meets some needs.
func (n *Needs) Met(needs []depend.Need) bool {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return !slices.ContainsFunc(needs, n.isUnmet)
}

func (n *Needs) isUnmet(need depend.Need) bool {
	at := n.declared[need].at
	return at == 0 || at > n.met.Position
}

// Require is as in depend.Tracker.
func (n *Needs) Require(needs []depend.Need) []depend.Stamp {
	n.Want(MaxNeeds, needs...)
	for ; ; time.Sleep(time.Millisecond) {
		stamps, lastUnmet := n.stamps(needs)
		if time.Since(lastUnmet) >= n.patience {
			return stamps
		}
	}
}

// stamps also returns when the last of those that are not met was first wanted.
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

// Want makes needs this instance's own, while it has fewer than a most. It does not wait for the other instances.
func (n *Needs) Want(most int, needs ...depend.Need) {
	isNew := func(need depend.Need) bool { return n.own[need].IsZero() && len(n.own) < most }
	n.mu.RLock()
	anyIsNew := slices.ContainsFunc(needs, isNew)
	n.mu.RUnlock()
	if !anyIsNew {
		return
	}
	n.mu.Lock()
	for _, need := range needs {
		if isNew(need) {
			need.Table, need.Column = strings.Clone(need.Table), strings.Clone(need.Column) // they may be parts of an entry
			n.own[need] = time.Now()
		}
	}
	n.mu.Unlock()
	if !n.Met(needs) {
		n.wake()
	}
}

// Declared takes needs that have been declared at a position, or with 0 at one that is not known.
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

// Retired takes needs that no entry may rely on from now on. They leave the catalog later; see update.
func (n *Needs) Retired(needs ...depend.Need) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, need := range needs {
		if _, known := n.declared[need]; known {
			n.declared[need] = declaration{heardAt: time.Now(), retired: true}
		}
	}
}

// Doubt says that a new member may not find the needs in Redis. None is met until it has been declared again, and
// every member is in this incarnation of the feed.
func (n *Needs) Doubt(incarnation string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.met = Progress{Incarnation: incarnation}
	for need, d := range n.declared {
		d.at = 0
		n.declared[need] = d
	}
}

// due returns the needs that this instance should declare, and those that it should retire. It declares each
// one that it has come to want, since it may not live until the next renewal.
func (n *Needs) due() (declare, retire []depend.Need) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for need, since := range n.own {
		if d := n.declared[need]; d.at == 0 || since.After(d.heardAt) || time.Since(d.heardAt) >= renewEvery {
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

// update gives writers the catalog of all that has been declared. It drops the needs whose retirement was heard
// before a cutoff, which must allow for two things. Another instance may serve by a need until its lease ends.
// And a follower that is behind may not have reached a later declaration, which was met while this was no member.
func (n *Needs) update(cutoff time.Time) {
	n.mu.Lock()
	before := len(n.declared)
	maps.DeleteFunc(n.declared, func(_ depend.Need, d declaration) bool { return d.retired && d.heardAt.Before(cutoff) })
	if len(n.declared) < before {
		n.next = new(Catalog).With(slices.Collect(maps.Keys(n.declared))...)
	}
	next := n.next
	n.mu.Unlock()
	if n.catalog.Swap(next) != next {
		n.OnGrowth()
	}
}

// meet takes the progress of every member, and reports whether this instance's needs are met.
// One that is stays so when a member joins, since that reads the catalog before it writes.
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
