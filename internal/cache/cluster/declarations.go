package cluster

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// Declaration is the items of one lookup, on their way to every writer.
type Declaration struct {
	items []Item
	ready atomic.Bool
}

// Ready reports whether every writer knows the items. Nothing may be cached before.
func (d *Declaration) Ready() bool { return d.ready.Load() }

// update works out from a view whether the declaration is ready. Once it is, a
// member that joins does not undo that: it reads the catalog before it writes.
func (d *Declaration) update(v view) (ready bool) {
	inForce, applied := true, true
	for _, item := range d.items {
		added, ok := v.items[item]
		inForce, applied = inForce && ok, applied && added <= v.applied
	}
	ready = inForce && (applied || d.Ready())
	d.ready.Store(ready)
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
	d = &Declaration{items: items}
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
