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

// Arrive waits until the instance is established on a database. It gives up if Redis fails, or after about
// startWait, and the loop then goes on trying. Call it after Start. Pass "" for a database that no other instance
// can have cached.
func (h *Heartbeat) Arrive(database string) {
	unlock := h.lock()
	h.database = database
	h.arriving = true
	unlock()
	h.TickUntil(h.established.Load)
}

// establish marks the instance as established if a view allows that. If no established peer has been heard in
// time, it first invalidates the tables that have no triggers.
func (h *Heartbeat) establish(v View) error {
	if h.arrivedAt == 0 {
		h.arrivedAt = v.Now
	}
	switch {
	case h.established.Load():
	case !h.arriving:
		return nil
	case h.database == "", v.hasHeardFrom(h.database, h.arrivedAt):
	case h.mixed.Load(): // the whole cache is reset when the other protocol has gone
	case len(v.Members) > 1 && v.Now-h.arrivedAt < startWait.Microseconds(): // a peer may still be heard
		return nil
	default:
		tables := slices.Collect(maps.Keys(h.cfg.Needs.Catalog().Tables))
		withoutTriggers := slices.DeleteFunc(tables, h.cfg.Journal.HasTriggersOn)
		if err := h.duties.InvalidateTables(withoutTriggers); err != nil {
			return err
		}
	}
	h.established.Store(true)
	return nil
}
