package invalidate

import (
	"slices"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
)

const (
	// earlyLife is how long a transaction may keep its rows from being cached before it commits.
	earlyLife = time.Second
	// maxEarly bounds the statements of a transaction that are announced one by one.
	maxEarly = 8
)

// Tracking says whether a writer will see its own commit.
type Tracking int

const (
	// Tracked is a commit that Finish follows at once, before the write returns.
	Tracked Tracking = iota
	// Untracked is one that happens out of sight. Finish comes some time after it.
	Untracked
)

// Intent is one transaction's notice that a change is about to commit.
//
// Publishing a change only after the commit would leave a gap:
//
//  1. A writer commits a new row.
//  2. It dies, or loses Redis, before it has published that.
//  3. The old entry is served until its TTL.
//
// Publishing it only before would let a reader cache the old row again in between. So Prepare
// opens an intent before the commit, and nothing that it names is served while it is open. Finish
// publishes the change and ends the intent. The write need not wait for that, so it waits for one
// round trip. With Expect, it does so before it has taken any lock.
//
// It is safe for concurrent use.
type Intent struct {
	inv *Invalidator

	mu        sync.Mutex // guards the fields below, and those of the notices
	notices   []*notice
	announced ChangeSet   // the sum of those
	lapse     *time.Timer // nil before Expect
	late      bool        // Expect has no further effect
	// set is the transaction's, from Prepare until Finish. The notices cover it for the catalog of its footprint.
	set       *ChangeSet
	commit    Tracking
	recorded  bool // Prepare has succeeded
	journaled bool
}

// NewIntent returns one that has announced nothing. It must end with Finish or Cancel.
func (inv *Invalidator) NewIntent() *Intent { return &Intent{inv: inv} }

// Expect announces what a statement is about to change. Before is what its transaction has changed so far.
//
// The first statement waits for the answer, since it holds no lock yet. A later one does
// not, and the answer comes while it runs. If the commit is long in coming, all is taken back until then.
func (in *Intent) Expect(before, next *ChangeSet) {
	if !in.inv.cfg.Channel.EndsLater() || next.Empty() {
		return
	}
	n, first := in.addEarly(before, next.Report())
	switch {
	case n == nil:
	case first:
		in.send(ForRequest, n)
	default:
		in.inv.cfg.Finishing.Go(func() { in.send(ForRequest, n) })
	}
}

func (in *Intent) addEarly(before *ChangeSet, r Report) (n *notice, first bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	commitMustWait := len(in.notices) == maxEarly || !in.announced.covers(before.Report())
	in.late = in.late || commitMustWait
	if in.late || in.announced.covers(r) {
		return nil, false
	}
	first = in.lapse == nil
	if first {
		in.lapse = time.AfterFunc(earlyLife, in.takeBack)
		in.inv.setOpen(in, true)
	}
	return in.add(r), first
}

// takeBack ends what Expect has announced, unless Prepare has come since.
func (in *Intent) takeBack() {
	in.mu.Lock()
	var names []string
	if in.set == nil {
		names, in.late = in.takeNames(), true
		in.inv.setOpen(in, false)
	}
	in.mu.Unlock()
	in.inv.endLater(Report{}, names)
}

// Cancel ends the intent of a transaction that is rolled back before Prepare.
func (in *Intent) Cancel() {
	in.stopLapse()
	in.takeBack()
}

func (in *Intent) stopLapse() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.lapse != nil {
		in.lapse.Stop()
	}
}

// Prepare stops the changed data from being served, until Finish. The caller must not change the set from now on.
func (in *Intent) Prepare(set *ChangeSet, commit Tracking) {
	in.stopLapse()
	current := in.inv.CatalogIsCurrent() // before the catalog is read
	in.mu.Lock()
	in.inv.setOpen(in, true) // the same, so that a catalog which grows from here on extends it
	set.rebase(in.inv.cfg.Needs.Catalog())
	in.set, in.commit, in.late = set, commit, true
	var rest *notice
	if r := set.Report(); !in.announced.covers(r) {
		rest = in.add(r)
	}
	notices := slices.DeleteFunc(slices.Clone(in.notices), func(n *notice) bool { return n.renewal && !n.answered })
	awaitsAll := len(notices) == len(in.notices)
	in.mu.Unlock()

	if rest != nil {
		in.send(ForRequest, rest)
	}
	all := await(notices)
	in.mu.Lock()
	in.recorded = all.Recorded && awaitsAll && (current || len(set.written) == 0)
	in.mu.Unlock()
	if commit == Untracked { // which may come at any moment
		time.Sleep(time.Until(all.HeardAt))
	}
}

// extend announces what the catalog has gained since Prepare. Otherwise:
//
//  1. A transaction that is about to commit has updated a table that nothing caches.
//  2. A new query of that table caches the old row.
//  3. The transaction commits, and returns before its change is published.
func (in *Intent) extend() {
	in.mu.Lock()
	var n *notice
	if in.set != nil {
		if r := in.set.gained(in.inv.cfg.Needs.Catalog()).Report(); !in.announced.covers(r) {
			n = in.add(r)
		}
	}
	in.mu.Unlock()
	if n != nil {
		in.send(InBackground, n)
		time.Sleep(time.Until(n.receipt.HeardAt))
	}
}

// Recorded reports whether the fleet will hear of the change even if this process dies now.
func (in *Intent) Recorded() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.recorded || in.journaled
}

// Journaled notes that the change set is in the journal, in the transaction that is about to commit.
func (in *Intent) Journaled() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.journaled = true
}

// Finish publishes the change, and returns once no read can miss it. Call it once after Prepare, when
// the transaction has ended, however it ended. After an error the change is pending.
func (in *Intent) Finish() error {
	inv := in.inv
	current := inv.CatalogIsCurrent() // before the catalog is read
	in.mu.Lock()
	set, journaled := in.set, in.journaled
	set.rebase(inv.cfg.Needs.Catalog())
	committed := set.Report()
	heardAt, standing := in.standing()
	standing = standing && current && in.announced.covers(committed) && inv.cfg.Channel.EndsLater()
	names := in.takeNames()
	in.set = nil
	in.mu.Unlock()
	defer inv.setOpen(in, false)
	inv.count(set)

	if standing {
		inv.endLater(committed, names)
		time.Sleep(time.Until(heardAt))
		return nil
	}
	receipt, err := inv.end(ForRequest, committed, names)
	defer func() { time.Sleep(time.Until(receipt.HeardAt)) }()
	if err == nil && (current || len(set.written) == 0) {
		return nil
	}
	if err == nil { // only what the catalog may have gained is left
		set, names = &ChangeSet{footprint: set.footprint}, nil
	}
	inv.addPending(set, names)
	if !journaled {
		inv.cfg.Journal(set)
	}
	return err
}

// standing reports whether every notice is surely open still, and from when on all readers know of them.
// The others end those of an instance that they find gone.
func (in *Intent) standing() (heardAt time.Time, standing bool) {
	for _, n := range in.notices {
		if !n.answered || !n.receipt.Recorded || time.Since(n.madeAt) >= fleet.Timeout/2 {
			return heardAt, false
		}
		heardAt = later(heardAt, n.receipt.HeardAt)
	}
	return heardAt, true
}
