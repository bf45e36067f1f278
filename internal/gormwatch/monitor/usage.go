package monitor

import (
	"maps"
	"slices"
	"sync"
)

// maxNames bounds each set of names.
const maxNames = 10_000

// names is a set. A full one is taken to hold every name.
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
	used    names        // the tables and functions of all statements
	written names        // those of the statements that write
	// fresh holds the names that need no check of the schema before their next use.
	fresh names
	// refusals holds the reasons for refusing a SELECT that have had a check since the schema was last read.
	refusals names
	// migrated holds the tables on which this instance has run DDL since the schema was last read.
	migrated  names
	databases []string // on MySQL, the databases to add at the next read
}

// note records a statement's names. It reports whether the schema must be checked first, because one of them is not
// fresh or is written for the first time.
func (u *usage) note(list []string, writes bool) (isNew bool) {
	u.mu.RLock()
	known := !slices.ContainsFunc(list, func(name string) bool {
		return !u.fresh.has(name) || writes && !u.written.has(name)
	})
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

// noteRefusal records why a SELECT was refused, and reports whether that reason is new for this schema.
func (u *usage) noteRefusal(reason string) (isNew bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.refusals.add(reason)
}

// altered records DDL on some tables. After the DDL of a trigger, a rule or a routine, no name is fresh.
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

// take is called when a schema has just been read. It returns copies of the sets, and empties those that count from
// one read to the next.
func (u *usage) take() (used, written, migrated names) {
	u.mu.Lock()
	defer u.mu.Unlock()
	migrated = u.migrated
	u.migrated, u.refusals = nil, nil
	return maps.Clone(u.used), maps.Clone(u.written), migrated
}

// want asks for some of MySQL's databases to be included in the next read of the schema.
func (u *usage) want(databases []string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.databases = append(u.databases, databases...)
}

// wanted returns databases with those added that want has asked for since the last call.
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
