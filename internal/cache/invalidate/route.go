package invalidate

import (
	"errors"
	"sync"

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
	// Record keeps a change set under a name, or erases it if it is empty; see cluster.Heartbeat.
	Record func(name, changeSet string) (recorded bool, err error)
}

// erase deletes a record if there is one, and moves this instance's mark past all that it has sent.
func (r *Route) erase(name string) error {
	_, err := r.Record(name, "")
	return err
}

// together runs calls side by side, so that they share their round trips.
func together(calls ...func() error) error {
	if len(calls) == 0 {
		return nil
	}
	errs := make([]error, len(calls))
	var others sync.WaitGroup
	for i := 1; i < len(calls); i++ {
		others.Go(func() { errs[i] = calls[i]() })
	}
	errs[0] = calls[0]()
	others.Wait()
	return errors.Join(errs...)
}
