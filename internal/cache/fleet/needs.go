package fleet

import (
	"cmp"
	"maps"
	"slices"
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
	next     *Catalog        // of those; writers get it from update
	metUpTo  depend.Position // every member has had the declarations up to here
}

type declaration struct {
	at      depend.Position // 0 if that is not known, so that it must be declared again
	heardAt time.Time       // of its last renewal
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
		n.Declared(n.metUpTo+1, due...)
		n.update()
		n.meet(n.metUpTo + 1)
	}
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
		if at := n.declared[need].at; at != 0 && at <= n.metUpTo {
			stamps[i] = 1
		} else if n.own[need].After(lastUnmet) {
			lastUnmet = n.own[need]
		}
	}
	return stamps, lastUnmet
}

// Want makes needs this instance's own, while it has fewer than a most. It does not wait for the other instances.
func (n *Needs) Want(most int, needs ...depend.Need) {
	undeclared := false
	n.mu.Lock()
	for _, need := range needs {
		if n.own[need].IsZero() && len(n.own) < most {
			n.own[need] = time.Now()
			undeclared = undeclared || n.declared[need].at == 0
		}
	}
	n.mu.Unlock()
	if undeclared {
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
		n.declared[need] = declaration{cmp.Or(d.at, at), time.Now()}
	}
	if len(added) > 0 {
		n.next = n.next.With(added...)
	}
}

// Retired takes needs out of the catalog.
func (n *Needs) Retired(needs ...depend.Need) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, need := range needs {
		delete(n.declared, need)
	}
	n.next = new(Catalog).With(slices.Collect(maps.Keys(n.declared))...)
}

// Doubt says that a new member may not find the needs in Redis. None is met until it has been declared again.
func (n *Needs) Doubt() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.metUpTo = 0
	for need, d := range n.declared {
		n.declared[need] = declaration{heardAt: d.heardAt}
	}
}

// due returns the needs that this instance should declare, and those that it should retire.
func (n *Needs) due() (declare, retire []depend.Need) {
	n.mu.RLock()
	defer n.mu.RUnlock()
	for need := range n.own {
		if d := n.declared[need]; d.at == 0 || time.Since(d.heardAt) >= renewEvery {
			declare = append(declare, need)
		}
	}
	for need, d := range n.declared {
		if n.own[need].IsZero() && time.Since(d.heardAt) >= needLife {
			retire = append(retire, need)
		}
	}
	return declare, retire
}

// update gives writers the catalog of all that has been declared.
func (n *Needs) update() {
	n.mu.RLock()
	next := n.next
	n.mu.RUnlock()
	if n.catalog.Swap(next) != next {
		n.OnGrowth()
	}
}

// meet takes a position up to which every member has the catalog, and reports whether this instance's needs are met.
// One that is stays so when a member joins, since that reads the catalog before it writes.
func (n *Needs) meet(upTo depend.Position) (all bool) {
	n.mu.Lock()
	n.metUpTo = max(n.metUpTo, upTo)
	own := slices.Collect(maps.Keys(n.own))
	n.mu.Unlock()
	return n.Met(own)
}
