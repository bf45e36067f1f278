package cluster

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Declaration is the items of one lookup, on their way to every writer.
type Declaration struct {
	items  []Item
	madeAt time.Time
	since  atomic.Int64
}

// Ready reports whether every writer knows the items. Nothing may be cached before.
func (d *Declaration) Ready() bool { return d.Since() != 0 }

// Since returns when the last of the items came into the catalog, or 0 if they
// are not Ready. It is the same on every instance for as long as they stay there.
func (d *Declaration) Since() int64 { return d.since.Load() }

// Await waits for the declaration to be ready, until it is as old as patience.
func (d *Declaration) Await(patience time.Duration) {
	for !d.Ready() && time.Since(d.madeAt) < patience {
		time.Sleep(time.Millisecond)
	}
}

// update works out from a view whether the declaration is ready. Once it is, a
// member that joins does not undo that: it reads the catalog before it writes.
func (d *Declaration) update(v View) (ready bool) {
	since, inForce := int64(1), true
	for _, item := range d.items {
		added, ok := v.items[item]
		since, inForce = max(since, added), inForce && ok
	}
	if ready = inForce && (since <= v.Applied || since == d.Since()); !ready {
		since = 0
	}
	d.since.Store(since)
	return ready
}

// declarations holds this instance's. Lookups with equal items share one, so
// declaring a lookup again takes no memory.
type declarations struct {
	mu      sync.Mutex // guards byItems
	byItems map[string]*Declaration
}

func (ds *declarations) add(items []Item) (d *Declaration, isNew bool) {
	key := fmt.Sprintf("%#v", items)
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if d = ds.byItems[key]; d != nil {
		return d, false
	}
	if ds.byItems == nil {
		ds.byItems = map[string]*Declaration{}
	}
	d = &Declaration{items: items, madeAt: time.Now()}
	ds.byItems[key] = d
	return d, true
}

func (ds *declarations) all() []*Declaration {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	return slices.Collect(maps.Values(ds.byItems))
}

func itemsOf(declared []*Declaration) (items []Item) {
	for _, d := range declared {
		items = append(items, d.items...)
	}
	return items
}
