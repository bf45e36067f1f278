package invalidate

import (
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/store"
)

// Route is a way to the store and to the other instances. There are two. A write takes the
// one that fails at once while a server is too slow for the budget. What it leaves pending
// takes the other, which waits.
type Route struct {
	Store store.Store
	// Publish sends events to the other instances, and returns the position of the last.
	Publish func(...Event) (depend.Position, error)
	// Record applies ops to the store, and keeps a change set under a name, or erases it if it is
	// empty; see cluster.Heartbeat. If the store is Redis, the two share a round trip.
	Record func(name, changeSet string, ops []store.Op) (recorded bool, err error)
}

// erase deletes a record if there is one, and moves this instance's mark past all that it has sent.
func (r *Route) erase(name string, ops ...store.Op) error {
	_, err := r.Record(name, "", ops)
	return err
}
