package cluster

import (
	"maps"

	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Entries outlive the instances, and a full stop is when people change a database by hand:
//
//  1. The last instance stops.
//  2. A script updates the products.
//  3. A new instance starts, and serves the old ones.
//
// So a new instance trusts the store only once it is established, in one of two ways. In a
// rolling restart it hears from an established peer of its database, and nothing is lost. Otherwise it invalidates
// the tables that have no triggers. Finding a peer in the membership is not enough, since that
// peer may have been killed a moment ago, or may have just started itself.

// arrival is what an instance found at its first tick.
type arrival struct {
	at   int64  // Unix microseconds, by Redis's clock if there is one
	sign string // on memcached alone, the last sign of life there
}

func (a *arrival) hasWaitedEnough(now int64) bool { return now-a.at >= startWait.Microseconds() }

// Arrive waits until the instance is established on a database, or cannot be for now. It follows Start.
// The database is "" if no other instance can have entries for this one.
func (h *Heartbeat) Arrive(database string) {
	h.mu.Lock()
	h.database, h.settled = database, false
	h.arriving = true
	h.mu.Unlock()
	h.tickUntil(h.hasArrived)
}

// hasArrived reports whether this instance is established, and whether members of another protocol have seen it.
func (h *Heartbeat) hasArrived() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.established.Load() && (!h.mixed.Load() || h.applied.Applied >= h.arrival.at)
}

func (h *Heartbeat) establish(v View) error {
	if h.arrival == nil {
		h.arrival = &arrival{at: v.Now}
	}
	switch {
	case !h.arriving && !h.established.Load():
		return nil
	case h.established.Load(), h.database == "", v.heard[h.database] > h.arrival.at:
	case h.mixed.Load(): // which ends in a flush
	case len(v.Members) > 1 && !h.arrival.hasWaitedEnough(v.Now):
		return nil
	default:
		unwatched := &Catalog{Tables: maps.Clone(h.Catalog().Tables)}
		maps.DeleteFunc(unwatched.Tables, func(name string, _ *Table) bool { return h.cfg.Journal.HasTriggersOn(name) })
		if err := h.invalidator.InvalidateTables(unwatched); err != nil {
			return err
		}
	}
	h.established.Store(true)
	return nil
}

// establishAlone is establish without Redis. On memcached, established instances leave a sign
// of life at each tick. There is no catalog to tell the tables apart by, so a cold start flushes all.
func (h *Heartbeat) establishAlone(now int64) error {
	if len(h.cfg.Servers) == 0 { // the store is this process's own
		h.established.Store(true)
		return nil
	}
	if !h.arriving {
		return nil
	}
	key := h.cfg.Prefix + ":alive:" + h.database
	if !h.established.Load() {
		var sign [1]string
		if err := h.cfg.Store.Read([]string{key}, sign[:]); err != nil {
			return err
		}
		if h.arrival == nil {
			h.arrival = &arrival{now, sign[0]}
		}
		if sign[0] == "" || h.arrival.hasWaitedEnough(now) {
			h.invalidator.RequireRetry(FlushAll)
		} else if sign[0] == h.arrival.sign {
			return nil
		}
		if err := h.invalidator.Retry(); err != nil {
			return err
		}
		h.established.Store(true)
	}
	return h.cfg.Store.Apply([]store.Op{{Verb: store.Set, Key: key, Value: keytext.Random(), TTL: startWait}})
}
