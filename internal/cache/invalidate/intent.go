package invalidate

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// IntentTTL outlasts the time that the fleet needs to notice a dead writer, so
// that keys which it never announced are covered until another instance has done that.
const IntentTTL = 2 * cluster.Timeout

// Tracking says whether a writer will see its own commit.
type Tracking int

const (
	// Tracked is a commit that Finish follows at once, before the write returns.
	Tracked Tracking = iota
	// Untracked is one that happens out of sight. Finish comes some time after it.
	Untracked
)

// Intent is a write intent: the notice that a change is about to commit.
//
// Deleting version keys only after the commit would leave a gap:
//
//  1. A writer commits a new row.
//  2. It dies, or loses Redis, before it deletes the row's version key.
//  3. The old entry is served until its TTL.
//
// Deleting them only before the commit would let a reader cache the old row
// again in between. So Prepare replaces each version with an intent, before the
// commit. A reader that meets an intent serves no entry, caches nothing and does
// not believe the filter. After the commit, Finish announces the new keys and
// deletes the intents. Those of a dead writer expire.
//
// Queries have no version keys for their rows, so for them the intent is also
// published on the feed, with the same steps.
//
// Beside the intents, Prepare records the whole change set in Redis, and Finish erases
// it. If the writer dies, another instance reports the change from that record.
//
// The price is a round trip before each commit, and one after it that the write need not
// always wait for; see mayRemoveLater. A table that a query reads adds one on either side.
// New keys for a filter add one after it, and a near cache adds three in all.
type Intent struct {
	inv         *Invalidator
	set         *ChangeSet
	versions    []string
	name        string // "" if the set is empty
	commit      Tracking
	madeAt      time.Time
	recorded    bool // Prepare has succeeded
	journaled   bool
	stopRenewal func()

	mu       sync.Mutex // guards the fields below, and the set from its owner while a renewal reads it
	finished bool
	// extensions cover what the catalog has gained since Prepare, up to extendedTo; see untracked.go.
	extensions []*Intent
	extendedTo *cluster.Catalog
}

// An intent's name starts with one of these.
const (
	briefIntent = "brief" // Tracked: it lasts about as long as a commit
	longIntent  = "long"
)

func (inv *Invalidator) newIntent(set *ChangeSet, commit Tracking) *Intent {
	in := &Intent{inv: inv, set: set, commit: commit, madeAt: time.Now(), name: briefIntent + keytext.Random(), versions: set.Versions(inv.cfg.MaxKeys)}
	if commit == Untracked {
		in.name = longIntent + keytext.Random()
	}
	return in
}

// Prepare stops the changed data from being served or cached, until Finish. The
// set must not change in between.
func (inv *Invalidator) Prepare(set *ChangeSet, commit Tracking) *Intent {
	in := inv.prepare(set, commit)
	if commit == Untracked {
		in.followCatalog()
	}
	return in
}

func (inv *Invalidator) prepare(set *ChangeSet, commit Tracking) *Intent {
	current := inv.CatalogIsCurrent() // before the catalog is read
	if set.rebase(inv.cfg.Member.Catalog()); set.Empty() {
		return &Intent{inv: inv, set: set, recorded: current || len(set.written) == 0}
	}
	in := inv.newIntent(set, commit)
	inv.cfg.KeepsIntents() // which asks the store, in time for Finish
	inv.addOpen(in)
	stop := store.Renew(IntentTTL, func() { _ = in.Renew() }) // the outage that fails it is followed by Retry
	forget := context.AfterFunc(inv.cfg.Tasks.Context(), stop)
	in.stopRenewal = func() { forget(); stop() }
	recorded, err := in.place(&inv.cfg.Requests, in.notice())
	// After a tracked commit, Finish makes good a failure before the write returns.
	if in.recorded = recorded && err == nil && current; err != nil && commit == Untracked {
		inv.RequireRetry(cluster.NoFlush)
	}
	return in
}

// Recorded reports whether the fleet will hear of the change even if this process dies now.
func (in *Intent) Recorded() bool { return in.recorded || in.journaled }

// Journaled notes that the change set is in the journal, in the transaction that is about to commit.
func (in *Intent) Journaled() { in.journaled = true }

// Finish lets the changed data be cached again. Call it once, when the
// transaction has ended, however it ended. After an error the change is pending.
func (in *Intent) Finish() error {
	inv, set, via := in.inv, in.set, &in.inv.cfg.Requests
	current := inv.CatalogIsCurrent()
	err := inv.forward(via, set.gained(inv.cfg.Member.Catalog()))
	err = errors.Join(err, in.finishExtensions())
	if in.name != "" {
		defer inv.removeOpen(in)
		in.stopRenewal()
		in.mu.Lock()
		in.finished = true
		in.mu.Unlock()
		err = errors.Join(err, in.report(via))
	}
	if err == nil && (current || len(set.written) == 0) {
		return nil
	}
	if err == nil { // only what the catalog may have gained is left
		set = &ChangeSet{footprint: set.footprint}
	}
	if inv.oweSet(set); !in.journaled {
		inv.cfg.Journal(set)
	}
	return err
}

// notice is what an intent says of its change set.
type notice struct {
	events []Event
	record string
}

func (in *Intent) notice() notice {
	if !in.inv.cfg.Shared {
		return notice{events: in.openingEvents()}
	}
	return notice{in.openingEvents(), in.set.Encode()}
}

func (in *Intent) openingEvents() (events []Event) {
	// Near caches do not see intents, and the writer may not live to tell them later.
	if in.commit == Untracked || in.set.near {
		events = in.set.Events()
	}
	return append(events, in.set.rowEvents(Writing, in.name)...)
}

// place puts the intent in the store and on the feed, and records its change set.
func (in *Intent) place(via *Route, n notice) (recorded bool, err error) {
	recorded, err = via.Record(in.name, n.record, in.ops(store.AddIntent))
	return recorded, errors.Join(err, in.inv.broadcast(via, n.events...))
}

// Renew places the intent again, as background work, unless it has been finished. That
// invalidates whatever was cached while the store lacked it.
//
// Finish does not wait for it, since the store may be slow. If Finish overtakes it, the intent is withdrawn again.
func (in *Intent) Renew() error {
	in.mu.Lock()
	if in.finished || in.name == "" {
		in.mu.Unlock()
		return nil
	}
	n := in.notice()
	in.mu.Unlock()
	_, err := in.place(&in.inv.cfg.Background, n)
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.finished {
		in.abandon()
	}
	return err
}

// abandon has the intent withdrawn later, and lets go of its set.
func (in *Intent) abandon() {
	in.inv.abandon(&Intent{inv: in.inv, name: in.name, versions: in.versions})
}

// report publishes the committed change, and deletes the intent and its record.
func (in *Intent) report(via *Route) error {
	// If the intents failed or were evicted, a near cache could refill from the
	// store between the two steps below.
	if in.set.near {
		_ = in.apply(via, store.AddIntent) // a failure shows in those steps
	}
	events := in.set.Events()
	if written := in.set.rowEvents(Written, in.name); len(written) > 0 {
		events = append(append(events, written...), Event{Kind: Finished, Scope: in.name})
	}
	// The intents stay if the announcement fails: they keep filters from hiding the rows.
	err := in.inv.broadcast(via, events...)
	if err == nil {
		err = in.remove(via)
	}
	if err != nil {
		in.abandon()
		return err
	}
	for table := range in.set.tables() {
		in.inv.byTable.Add(table)
	}
	return nil
}

// remove deletes the intent from the store, and erases its record. The record must
// outlive the old versions, which are gone already if the intent is known to be in place.
func (in *Intent) remove(via *Route) error {
	ops := in.ops(store.RemoveIntent)
	switch {
	case !in.recorded:
		if err := via.Store.Apply(ops); err != nil {
			return err
		}
		return via.erase(in.name)
	case !in.mayRemoveLater():
		return via.erase(in.name, ops...)
	}
	in.inv.removals.Go(func() {
		if in.inv.cfg.Background.erase(in.name, ops...) != nil {
			in.abandon()
		}
	})
	return nil
}

// maxLeftBehind bounds the keys that stay uncached, for IntentTTL, if a program exits right after a write.
const maxLeftBehind = 32

// mayRemoveLater reports whether the write may return while its intent is still in place. The
// intent keeps the old row from being served, and its removal only lets the new one be cached.
// That is not so if the intent may have expired, or in a store that evicts:
//
//  1. The intent is evicted.
//  2. A reader loads the old row, and caches it under a new version.
//  3. The write commits and returns. Only the removal deletes that version.
func (in *Intent) mayRemoveLater() bool {
	small := len(in.versions) <= maxLeftBehind && !slices.ContainsFunc(in.versions, coversLookup)
	return small && time.Since(in.madeAt) < IntentTTL/4 && in.inv.cfg.KeepsIntents()
}

// withdraw takes back an intent whose change has been reported by other means.
func (in *Intent) withdraw() error {
	via := &in.inv.cfg.Background
	return errors.Join(in.inv.broadcast(via, Event{Kind: Finished, Scope: in.name}), via.erase(in.name, in.ops(store.RemoveIntent)...))
}

func (in *Intent) apply(via *Route, verb store.Verb) error { return via.Store.Apply(in.ops(verb)) }

func (in *Intent) ops(verb store.Verb) []store.Op {
	ops := make([]store.Op, len(in.versions))
	for i, name := range in.versions {
		ops[i] = store.Op{Verb: verb, Key: in.inv.StoreKey(name), Value: in.name, TTL: IntentTTL}
	}
	return ops
}

func (inv *Invalidator) addOpen(in *Intent) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	inv.open[in] = true
	if in.commit == Untracked {
		inv.untracked.Add(1)
	}
}

func (inv *Invalidator) removeOpen(in *Intent) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	delete(inv.open, in)
	if in.commit == Untracked {
		inv.untracked.Add(-1)
	}
}

func (inv *Invalidator) openIntents() []*Intent {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	return slices.Collect(maps.Keys(inv.open))
}
