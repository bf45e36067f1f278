package fleet

import (
	"maps"
	"slices"
)

// Entries outlive the instances, and a full stop is when people change a database by hand:
//
//  1. The last instance stops.
//  2. A script updates the products.
//  3. A new instance starts, and serves the old ones.
//
// So a new instance trusts the cache only once it is established, in one of two ways. In a rolling
// restart it hears from an established peer of its database, and nothing is lost. Otherwise it
// invalidates the tables that have no triggers. Finding a peer in the roll is not enough, since
// that peer may have been killed a moment ago, or may have just started itself.

// Arrive waits until the instance is established on a database, or cannot be for now. It follows Start.
// The database is "" if no other instance can have entries for this one.
func (h *Heartbeat) Arrive(database string) {
	unlock := h.lock()
	h.database, h.arriving = database, true
	unlock()
	h.TickUntil(h.established.Load)
}

func (h *Heartbeat) establish(v View) error {
	if h.arrivedAt == 0 {
		h.arrivedAt = v.Now
	}
	switch {
	case h.established.Load():
	case !h.arriving:
		return nil
	case h.database == "", v.hasHeardFrom(h.database, h.arrivedAt):
	case h.mixed.Load(): // which ends in a reset
	case len(v.Members) > 1 && v.Now-h.arrivedAt < startWait.Microseconds():
		return nil
	default:
		tables := slices.Collect(maps.Keys(h.cfg.Needs.Catalog().Tables))
		if err := h.duties.InvalidateTables(slices.DeleteFunc(tables, h.cfg.Journal.HasTriggersOn)); err != nil {
			return err
		}
	}
	h.established.Store(true)
	return nil
}
