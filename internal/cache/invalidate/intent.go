package invalidate

import (
	"context"
	"errors"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// intentTTL outlasts the time that the fleet needs to notice a dead writer, so
// that keys which it never announced are covered until the filters are reset.
const intentTTL = 2 * cluster.Timeout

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
// The price is a round trip before each commit and one after it. New keys for a
// filter add a third, and a near cache makes it five, two of them before the
// commit. Meanwhile, loads of the changed rows are not shared between instances.
type Intent struct {
	inv         *Invalidator
	set         *ChangeSet
	id          string
	commit      Tracking
	stopRenewal func()
}

// Prepare stops the changed data from being served or cached, until Finish. The
// set must not change in between.
func (inv *Invalidator) Prepare(set *ChangeSet, commit Tracking) *Intent {
	in := &Intent{inv: inv, set: set, commit: commit}
	if set.Empty() {
		return in
	}
	in.id = keytext.Random()
	inv.intents.Add(1)
	err := inv.cfg.Store.Apply(in.ops(store.AddIntent))
	stop := store.Renew(inv.cfg.Store, in.ops(store.AddIntent), intentTTL)
	forget := context.AfterFunc(inv.cfg.Tasks.Context(), stop)
	in.stopRenewal = func() { forget(); stop() }
	if commit == Untracked {
		inv.untracked.Add(1)
	}
	// Near caches do not see intents, and the writer may not live to tell them later.
	if commit == Untracked || set.near {
		err = errors.Join(err, inv.broadcast(set.Events()...))
	}
	// After a tracked commit, Finish makes good a failure before the write returns.
	if commit == Untracked {
		_ = inv.flushLaterIf(err)
	}
	return in
}

// Finish lets the changed data be cached again. Call it once, when the
// transaction has ended, however it ended. After an error a flush is pending.
func (in *Intent) Finish() error {
	if in.set.Empty() {
		return nil
	}
	inv := in.inv
	defer inv.intents.Add(-1)
	if in.commit == Untracked {
		defer inv.untracked.Add(-1)
	}
	in.stopRenewal()
	// If the intents failed or were evicted, a near cache could refill from the
	// store between the two steps below.
	if in.set.near {
		_ = inv.cfg.Store.Apply(in.ops(store.AddIntent)) // a failure shows in those steps
	}
	// The intents stay if the announcement fails: they keep filters from hiding the rows.
	err := inv.broadcast(in.set.Events()...)
	if err == nil {
		err = inv.cfg.Store.Apply(in.ops(store.RemoveIntent))
	}
	return inv.flushLaterIf(err)
}

func (in *Intent) ops(verb store.Verb) []store.Op {
	versions := in.set.Versions()
	ops := make([]store.Op, len(versions))
	for i, name := range versions {
		ops[i] = store.Op{Verb: verb, Key: in.inv.StoreKey(name), Value: in.id, TTL: intentTTL}
	}
	return ops
}
