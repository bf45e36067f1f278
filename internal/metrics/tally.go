package metrics

import (
	"maps"
	"strings"
	"sync"
)

const (
	maxNames = 256
	// Others is the name under which a Tally counts those that it has no room for.
	Others = "(others)"
)

// Tally counts by name, such as a table's. A program may have a table for each tenant,
// so it keeps a bounded number of names. The zero Tally is empty. It is safe for concurrent use.
type Tally struct {
	mu     sync.Mutex // guards counts
	counts map[string]int64
}

// Add counts one.
func (t *Tally) Add(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int64{}
	}
	if t.counts[name] == 0 && len(t.counts) >= maxNames {
		name = Others
	}
	t.counts[strings.Clone(name)]++ // the name may be part of a large string
}

// Counts returns a copy of them, which is nil if there are none.
func (t *Tally) Counts() map[string]int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.counts)
}
