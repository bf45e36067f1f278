package coherence

import (
	"context"
	"errors"
	"time"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/fleet"
	"github.com/ginshield/ginshield/internal/keytext"
)

// markLife outlasts the time that the fleet needs to notice a dead writer, so
// that keys which it never announced are covered until the filters are reset.
const markLife = 2 * fleet.Timeout

// Hold marks the tokens of a change that is about to commit. The function
// that it returns announces the change and removes the tokens. If that fails
// the Keeper makes it good later, and the error is for information.
//
// Unseen says that release will come some time after the commit.
func (k *Keeper) Hold(set *change.Set, unseen bool) (release func(late *change.Set) error) {
	if set.Empty() {
		return func(late *change.Set) error {
			if late.Empty() {
				return nil
			}
			return k.Invalidate(late)
		}
	}
	k.holds.Add(1)
	name := keytext.Random()
	err := k.Store.Apply(k.marks(store.Mark, set, name))
	stopRenewal := store.Renew(k.Store, k.marks(store.Mark, set, name), markLife)
	forget := context.AfterFunc(k.Life, stopRenewal)
	if unseen {
		k.unseen.Add(1)
	}
	// Near caches do not see marks, and the writer may not live to tell them.
	if unseen || set.Near {
		err = errors.Join(err, k.broadcast(events(set)...))
	}
	if unseen {
		_ = k.owe(err) // in other cases the release comes before the write returns
	}
	return func(late *change.Set) (err error) {
		defer k.holds.Add(-1)
		if unseen {
			defer k.unseen.Add(-1)
		}
		forget()
		stopRenewal()
		if !late.Empty() {
			err = k.Invalidate(late)
		}
		// If the marks failed or were evicted, a near cache could refill between the two steps below.
		if set.Near {
			_ = k.Store.Apply(k.marks(store.Mark, set, name))
		}
		// The marks stay if the announcement fails: they keep filters from hiding the rows.
		if announceErr := k.broadcast(events(set)...); announceErr != nil {
			return k.owe(announceErr)
		}
		return errors.Join(err, k.owe(k.Store.Apply(k.marks(store.Unmark, set, name))))
	}
}

// Invalidate reports a change that has already committed.
func (k *Keeper) Invalidate(set *change.Set) error { return k.Hold(set, false)(&change.Set{}) }

func (k *Keeper) marks(verb store.Verb, set *change.Set, name string) []store.Op {
	tokens := set.Tokens()
	ops := make([]store.Op, len(tokens))
	for i, token := range tokens {
		ops[i] = store.Op{Verb: verb, Key: k.Key(token), Value: name, TTL: markLife}
	}
	return ops
}

// owe records that an invalidation failed, if it did.
func (k *Keeper) owe(err error) error {
	if err != nil {
		k.missed.Add(1)
		k.wake()
	}
	return err
}

// NearLag is how far behind other instances' writes a near cache may be.
const NearLag = time.Second

// Current reports whether what this instance holds in process reflects every
// write that returned more than NearLag before now.
func (k *Keeper) Current(now time.Time) bool {
	return k.Trusted() && (k.follower == nil || now.Sub(k.follower.AsOf()) < NearLag)
}

// Announced reports whether the filters have every key of this instance's own commits.
func (k *Keeper) Announced() bool { return k.unseen.Load() == 0 }
