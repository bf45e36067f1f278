package invalidate

import (
	"context"
	"errors"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// IntentTTL outlasts the time that the fleet needs to notice a dead writer, so
// that keys which it never announced are covered until the filters are reset.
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
// The price is a round trip before each commit and one after it. A table that a
// query reads makes it four, two of them before the commit. New keys for a filter
// make it three at least, and a near cache five.
type Intent struct {
	inv         *Invalidator
	set         *ChangeSet
	versions    []string
	name        string
	commit      Tracking
	stopRenewal func()
}

// An intent's name starts with one of these, unless an older release made it.
const (
	briefIntent = "brief" // Tracked: it lasts about as long as a commit
	longIntent  = "long"
)

func countIntents(value string) (brief, long, older int) {
	brief, long = strings.Count(value, briefIntent), strings.Count(value, longIntent)
	return brief, long, strings.Count(value, ";") - brief - long
}

// HasOlderIntent reports whether a version key's value holds a write intent that is not on the feed.
func HasOlderIntent(value string) bool {
	_, _, older := countIntents(value)
	return store.HasIntent(value) && older > 0
}

// Prepare stops the changed data from being served or cached, until Finish. The
// set must not change in between.
func (inv *Invalidator) Prepare(set *ChangeSet, commit Tracking) *Intent {
	in := &Intent{inv: inv, set: set, commit: commit}
	if set.Empty() {
		return in
	}
	in.name, in.versions = briefIntent+keytext.Random(), set.Versions(inv.cfg.MaxKeys)
	inv.intents.Add(1)
	if commit == Untracked {
		in.name = longIntent + keytext.Random()
		inv.untracked.Add(1)
	}
	writing := set.rowEvents(Writing, in.name)
	err := in.apply(store.AddIntent)
	stop := store.Renew(IntentTTL, func() { _, _ = in.apply(store.AddIntent), inv.broadcast(writing...) })
	forget := context.AfterFunc(inv.cfg.Tasks.Context(), stop)
	in.stopRenewal = func() { forget(); stop() }
	var news []Event
	// Near caches do not see intents, and the writer may not live to tell them later.
	if commit == Untracked || set.near {
		news = set.Events()
	}
	err = errors.Join(err, inv.broadcast(append(news, writing...)...))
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
		_ = in.apply(store.AddIntent) // a failure shows in those steps
	}
	events := in.set.Events()
	if written := in.set.rowEvents(Written, in.name); len(written) > 0 {
		events = append(append(events, written...), Event{Kind: Finished, Scope: in.name})
	}
	// The intents stay if the announcement fails: they keep filters from hiding the rows.
	err := inv.broadcast(events...)
	if err == nil {
		err = in.apply(store.RemoveIntent)
	}
	return inv.flushLaterIf(err)
}

func (in *Intent) apply(verb store.Verb) error {
	ops := make([]store.Op, len(in.versions))
	for i, name := range in.versions {
		ops[i] = store.Op{Verb: verb, Key: in.inv.StoreKey(name), Value: in.name, TTL: IntentTTL}
	}
	return in.inv.cfg.Store.Apply(ops)
}
