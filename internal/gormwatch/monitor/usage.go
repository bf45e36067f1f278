package monitor

import (
	"maps"
	"slices"
	"sync"
)

// maxNames bounds each set of names. A full one is taken to hold every name.
const maxNames = 10_000

type names map[string]bool

func (ns names) has(name string) bool { return ns[name] || len(ns) >= maxNames }

func (ns *names) add(name string) (isNew bool) {
	if ns.has(name) {
		return false
	}
	if *ns == nil {
		*ns = names{}
	}
	(*ns)[name] = true
	return true
}

// usage is the names that this instance has relied on the schema for. It is safe for concurrent use.
type usage struct {
	mu      sync.RWMutex // guards the fields below
	used    names
	written names // or called
	// fresh is those that need no check before their next use, and doubts the unknown ones that have had theirs.
	fresh, doubts names
	// migrated is those of DDL through this instance, since the schema was last read.
	migrated  names
	databases []string
}

// note reports whether some of a statement's names need a check.
func (u *usage) note(list []string, writes bool) (isNew bool) {
	u.mu.RLock()
	known := !slices.ContainsFunc(list, func(name string) bool { return !u.fresh.has(name) || writes && !u.written.has(name) })
	u.mu.RUnlock()
	if known {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, name := range list {
		u.used.add(name)
		u.fresh.add(name)
		if writes {
			u.written.add(name)
		}
	}
	return true
}

func (u *usage) isNewDoubt(text string) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.doubts.add(text)
}

func (u *usage) altered(tables []string, programs bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, table := range tables {
		u.migrated.add(table)
	}
	if programs {
		u.fresh = nil
	}
}

// take returns copies of the sets, for a schema that has just been read.
func (u *usage) take() (used, written, migrated names) {
	u.mu.Lock()
	defer u.mu.Unlock()
	migrated = u.migrated
	u.migrated, u.doubts = nil, nil
	return maps.Clone(u.used), maps.Clone(u.written), migrated
}

func (u *usage) want(databases []string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.databases = append(u.databases, databases...)
}

// wanted adds to a list of databases those that statements have named.
func (u *usage) wanted(databases []string) []string {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, name := range u.databases {
		if !slices.Contains(databases, name) {
			databases = append(slices.Clip(databases), name)
		}
	}
	u.databases = nil
	return databases
}
