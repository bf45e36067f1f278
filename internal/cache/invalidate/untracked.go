package invalidate

import (
	"errors"
	"maps"
	"slices"
)

// A tracked commit is prepared for the catalog of its last moment. An untracked one is prepared
// at its statement, and the catalog may grow before it commits:
//
//  1. A transaction whose commit will not be seen updates a table that nothing caches.
//  2. A query of that table caches the old row.
//  3. The transaction commits, and returns some time before Finish.
//
// So its intent is extended whenever the catalog grows, before the new query may cache.

// ExtendUntracked is called when the catalog has changed, before other instances are told that it is applied.
func (inv *Invalidator) ExtendUntracked() {
	inv.mu.Lock()
	intents := slices.Collect(maps.Keys(inv.extendable))
	inv.mu.Unlock()
	_ = forEach(intents, func(in *Intent) error { // what fails is pending
		in.extend()
		return nil
	})
}

func (in *Intent) followCatalog() {
	in.extendedTo = in.set.catalog
	in.inv.mu.Lock()
	in.inv.extendable[in] = true
	in.inv.mu.Unlock()
	in.extend()
}

func (in *Intent) extend() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.extendedTo == nil {
		return
	}
	now, covered := in.inv.cfg.Member.Catalog(), footprint{in.extendedTo, in.set.written}
	gained := covered.gained(now)
	in.extendedTo = now
	if !gained.Empty() {
		in.extensions = append(in.extensions, in.inv.prepare(gained, Untracked))
	}
}

func (in *Intent) finishExtensions() (err error) {
	in.mu.Lock()
	extensions, followed := in.extensions, in.extendedTo != nil
	in.extensions, in.extendedTo = nil, nil
	in.mu.Unlock()
	if !followed {
		return nil
	}
	in.inv.mu.Lock()
	delete(in.inv.extendable, in)
	in.inv.mu.Unlock()
	for _, extension := range extensions {
		err = errors.Join(err, extension.Finish())
	}
	return err
}
