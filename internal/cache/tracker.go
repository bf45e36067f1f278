package cache

import (
	"hash/fnv"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// maxNeeds bounds what queries add to the catalog from one instance, since a program
// may have a table for each tenant. A query that needs more is not cached.
const maxNeeds = 4096

// rowTracker is the depend.Tracker of a cache that has a feed, or is in process.
//
// A query's needs are known only as it runs, so each is put in the catalog then, and
// the load waits a moment until every writer has heard. Its stamp is the time at which
// it entered the catalog. An instance that is served an entry takes on its needs too,
// which keeps them there when the instance that loaded it has gone.
type rowTracker struct {
	c        *Coordinator
	patience time.Duration

	mu       sync.Mutex // held while declared is replaced
	declared atomic.Pointer[map[depend.Need]*cluster.Declaration]
}

func newRowTracker(c *Coordinator, patience time.Duration) *rowTracker {
	t := &rowTracker{c: c, patience: patience}
	t.declared.Store(&map[depend.Need]*cluster.Declaration{})
	return t
}

// declare returns the declarations of some needs, and of others. One past maxNeeds has none.
func (t *rowTracker) declare(needs []depend.Need) map[depend.Need]*cluster.Declaration {
	declared := *t.declared.Load()
	isNew := func(need depend.Need) bool { return declared[need] == nil && len(declared) < maxNeeds }
	if !slices.ContainsFunc(needs, isNew) {
		return declared
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	grown := maps.Clone(*t.declared.Load())
	declared = grown
	for _, need := range needs {
		if isNew(need) {
			declared[need] = t.c.Heartbeat.Add(cluster.ItemFor(need))
		}
	}
	t.c.Heartbeat.Hurry()
	t.declared.Store(&grown)
	return declared
}

func (t *rowTracker) Require(needs []depend.Need) []depend.Stamp {
	stamps, declared := make([]depend.Stamp, len(needs)), t.declare(needs)
	for i, need := range needs {
		if d := declared[need]; d != nil && t.c.Heartbeat.Trusted() {
			d.Await(t.patience)
			stamps[i] = depend.Stamp(d.Since())
		}
	}
	return stamps
}

func (t *rowTracker) Position() depend.Position { return t.c.Feed.position() }

// CatchUp does not wait for a follower that is far behind.
func (t *rowTracker) CatchUp(head string) bool {
	feed := t.c.Feed
	return feed.conn == nil || feed.NearCacheFresh(time.Now()) && feed.await(stream.ID(head), t.patience)
}

func (t *rowTracker) Settled() depend.Position { return t.c.changes.log.Load().Settled() }

func (t *rowTracker) Judge(set depend.Set) depend.Judgement {
	declared := *t.declared.Load()
	for need, stamp := range set.Needs() {
		if d := declared[need]; (d == nil || depend.Stamp(d.Since()) != stamp) && !stampsHold(t, set) {
			return depend.Judgement{Verdict: depend.Changed}
		}
	}
	return t.c.changes.log.Load().Judge(set)
}

func stampsHold(t depend.Tracker, set depend.Set) bool {
	needs, stamps := set.AllNeeds()
	return slices.Equal(t.Require(needs), stamps)
}

// tableTracker is the depend.Tracker of memcached alone, which has no feed and no
// shared catalog. Writers then delete the version key of every table that they write,
// and that version is the stamp. So any write to a table invalidates its queries, and
// a hit takes a second round trip to read those versions.
type tableTracker struct{ c *Coordinator }

func (t tableTracker) Require(needs []depend.Need) []depend.Stamp {
	stamps, _ := t.stamps(needs)
	return stamps
}

// stamps reads the versions of the needs' tables, and makes those that are missing.
// Known is false if one has a write intent, or if the store has failed.
func (t tableTracker) stamps(needs []depend.Need) (stamps []depend.Stamp, known bool) {
	keys := []string{t.c.Invalidator.StoreKey(invalidate.TableVersion(cluster.AnyTable))} // for a write that names no table
	for _, need := range needs {
		keys = append(keys, t.c.Invalidator.StoreKey(invalidate.TableVersion(need.Table)))
	}
	values, stamps := make([]string, len(keys)), make([]depend.Stamp, len(needs))
	known = t.c.Store.Read(keys, values) == nil
	for i, key := range keys {
		if known && values[i] == "" {
			add := []store.Op{{Verb: store.Add, Key: key, Value: keytext.Random()}}
			known = t.c.Store.Apply(add) == nil
			values[i] = add[0].Current
		}
		known = known && !store.HasIntent(values[i])
	}
	for i := 0; known && i < len(needs); i++ {
		h := fnv.New64a()
		_, _ = h.Write([]byte(values[0] + values[1+i])) // it never fails
		stamps[i] = depend.Stamp(h.Sum64() | 1)
	}
	return stamps, known
}

func (tableTracker) Position() depend.Position { return 0 }

func (tableTracker) CatchUp(string) bool { return true }

func (tableTracker) Settled() depend.Position { return depend.Never }

func (t tableTracker) Judge(set depend.Set) depend.Judgement {
	needs, then := set.AllNeeds()
	now, known := t.stamps(needs)
	if !known {
		return depend.Judgement{Verdict: depend.Unknown}
	}
	for i, need := range needs {
		if now[i] != then[i] {
			return depend.Judgement{Verdict: depend.Changed, Table: need.Table}
		}
	}
	return depend.Judgement{}
}
