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
	// Tracked is a commit that the writer sees, so that it calls Finish at once, before the write returns.
	Tracked Tracking = iota
	// Untracked is a commit that the writer does not see. Finish is called some time after it.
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
// Publishing the change only before the commit would let a reader cache the old row again in between. So Prepare
// opens an intent before the commit, and nothing that the intent names is served while it is open. Finish
// publishes the change and ends the intent. The write need not wait for the answer to that, so it waits for only
// one round trip in all. With Expect, that wait comes before the transaction has taken any database lock.
//
// It is safe for concurrent use.
type Intent struct {
	inv *Invalidator

	mu          sync.Mutex // guards the fields below, and those of the notices
	notices     []*notice
	announced   ChangeSet   // the sum of the notices' reports
	earlyTimer  *time.Timer // calls withdraw after earlyLife; nil before Expect
	earlyClosed bool        // Expect has no further effect
	// set is the transaction's change set, from Prepare until Finish. The notices cover it, as it was last widened
	// for the catalog; see footprint.go.
	set       *ChangeSet
	commit    Tracking
	recorded  bool // Prepare has succeeded
	journaled bool // Journaled has been called
}

// NewIntent returns an Intent that has announced nothing. The caller must end it with Finish or Cancel.
func (inv *Invalidator) NewIntent() *Intent { return &Intent{inv: inv} }

// Expect announces what a statement is about to change. Before is what its transaction has changed so far.
//
// The transaction's first statement waits for the channel's answer, since no database lock is held yet. A later
// statement does not wait, and the answer comes while it runs. If Prepare does not follow within earlyLife, the
// announcements are withdrawn, and Prepare makes them again.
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

// addEarly returns the notice that Expect must send for a report, and whether it is the transaction's first. The
// notice is nil if the report is already announced, or if the commit will have to wait for a notice anyway.
func (in *Intent) addEarly(before *ChangeSet, r Report) (n *notice, first bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	commitMustWait := len(in.notices) == maxEarly || !in.announced.covers(before.Report())
	in.earlyClosed = in.earlyClosed || commitMustWait
	if in.earlyClosed || in.announced.covers(r) {
		return nil, false
	}
	first = in.earlyTimer == nil
	if first {
		in.earlyTimer = time.AfterFunc(earlyLife, in.withdraw)
		in.inv.setOpen(in, true)
	}
	return in.add(r), first
}

// withdraw ends what Expect has announced, unless Prepare has been called since.
func (in *Intent) withdraw() {
	in.mu.Lock()
	var names []string
	if in.set == nil {
		names = in.takeNames()
		in.earlyClosed = true
		in.inv.setOpen(in, false)
	}
	in.mu.Unlock()
	in.inv.endLater(Report{}, names)
}

// Cancel ends the intent of a transaction that is rolled back before Prepare.
func (in *Intent) Cancel() {
	in.stopEarlyTimer()
	in.withdraw()
}

func (in *Intent) stopEarlyTimer() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.earlyTimer != nil {
		in.earlyTimer.Stop()
	}
}

// Prepare stops the changed data from being served, until Finish. Call it just before the commit. The caller must
// not modify the set from now on.
func (in *Intent) Prepare(set *ChangeSet, commit Tracking) {
	in.stopEarlyTimer()
	current := in.inv.CatalogIsCurrent() // asked before the catalog is read
	in.mu.Lock()
	in.inv.setOpen(in, true) // also before the catalog is read, so that any later growth extends this intent
	set.rebase(in.inv.cfg.Needs.Catalog())
	in.set, in.commit = set, commit
	in.earlyClosed = true
	var rest *notice
	if r := set.Report(); !in.announced.covers(r) {
		rest = in.add(r)
	}
	// A request must not wait for a renewal, which is background work.
	notices := slices.DeleteFunc(slices.Clone(in.notices), func(n *notice) bool { return n.renewal && !n.answered })
	awaitsAll := len(notices) == len(in.notices)
	in.mu.Unlock()

	if rest != nil {
		in.send(ForRequest, rest)
	}
	all := await(notices)
	in.mu.Lock()
	isComplete := current || len(set.written) == 0 // an old catalog may lack needs on the written tables
	in.recorded = all.Recorded && awaitsAll && isComplete
	in.mu.Unlock()
	if commit == Untracked { // the write may return at any moment, so the read leases must run out first
		time.Sleep(time.Until(all.LeasesEndAt))
	}
}

// extend announces what the written tables have gained in the catalog since Prepare. Otherwise:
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
		time.Sleep(time.Until(n.receipt.LeasesEndAt))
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

// Finish publishes the change, and returns once no read can miss it. Call it once after Prepare, when the
// transaction has ended, however it ended. After an error the change is pending.
//
// If the intent is surely open and covers the whole change, it already keeps readers from the old rows, and the
// End is sent in the background. Otherwise Finish waits for the End.
func (in *Intent) Finish() error {
	inv := in.inv
	current := inv.CatalogIsCurrent() // asked before the catalog is read
	in.mu.Lock()
	set, journaled := in.set, in.journaled
	set.rebase(inv.cfg.Needs.Catalog())
	committed := set.Report()
	heardAt, stillOpen := in.surelyOpen()
	canEndLater := stillOpen && current && in.announced.covers(committed) && inv.cfg.Channel.EndsLater()
	names := in.takeNames()
	in.set = nil
	in.mu.Unlock()
	defer inv.setOpen(in, false)
	inv.count(set)

	if canEndLater {
		inv.endLater(committed, names)
		time.Sleep(time.Until(heardAt))
		return nil
	}
	receipt, err := inv.end(ForRequest, committed, names)
	defer func() { time.Sleep(time.Until(receipt.LeasesEndAt)) }()
	if err == nil && (current || len(set.written) == 0) {
		return nil
	}
	if err == nil { // the change is published, except for needs that the old catalog may lack
		set, names = &ChangeSet{footprint: set.footprint}, nil
	}
	inv.addPending(set, names)
	if !journaled {
		inv.cfg.Journal(set)
	}
	return err
}

// surelyOpen reports whether every notice is sure to be open still, and if so, from when on all readers know of
// them. An old notice is not, since the other instances end the intents of an instance that they find gone. The
// caller holds mu.
func (in *Intent) surelyOpen() (heardAt time.Time, open bool) {
	for _, n := range in.notices {
		if !n.answered || !n.receipt.Recorded || time.Since(n.madeAt) >= fleet.Timeout/2 {
			return heardAt, false
		}
		heardAt = later(heardAt, n.receipt.LeasesEndAt)
	}
	return heardAt, true
}
