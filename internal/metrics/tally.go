package metrics

import (
	"maps"
	"strings"
	"sync"
)

const (
	maxNames = 256
	// Others is the name under which a Tally counts all the names that it has no room for.
	Others = "(others)"
)

// Tally counts by name, such as a table's. A program may have a table for each tenant,
// so it keeps a bounded number of names. The zero Tally is empty. It is safe for concurrent use.
type Tally struct {
	mu     sync.Mutex // guards counts
	counts map[string]int64
}

// Add adds one to the count of name, or to that of Others if name is new and the Tally is full.
func (t *Tally) Add(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int64{}
	}
	if t.counts[name] == 0 && len(t.counts) >= maxNames {
		name = Others
	}
	t.counts[strings.Clone(name)]++ // cloned, so as not to keep alive a large string that name is part of
}

// Counts returns a copy of the counts by name, or nil if nothing has been counted.
func (t *Tally) Counts() map[string]int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.counts)
}
