package cache

import (
	"fmt"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

const (
	olderPrefix = "older:"
	olderPoll   = 10 * time.Millisecond
)

// olderWriters covers the writes of releases that do not say which rows they change.
//
// Such a writer publishes only that a table has changed, once before its commit and
// once after, and the two look alike. The second can come seconds after the write has
// returned, if the writer could not see its commit. Meanwhile only its intent in the
// table's version key shows that the write is not over. So each such event opens an
// intent in the log, and a goroutine closes that when the version key is clear.
type olderWriters chan struct{}

func (w olderWriters) wake() {
	select {
	case w <- struct{}{}:
	default:
	}
}

func noteOlderWrite(log *depend.Log, at depend.Position, version string) {
	log.Record(at, depend.Whole(version))
	log.Open(fmt.Sprint(olderPrefix, at, " ", version), false, depend.Whole(version))
}

func (c *Coordinator) awaitOlderWriters() {
	for {
		select {
		case <-c.changes.older:
		case <-c.Tasks.Context().Done():
			return
		}
		for c.closeOlderIntents() && c.Tasks.Sleep(olderPoll) {
			continue
		}
	}
}

// closeOlderIntents reports whether some may be left.
func (c *Coordinator) closeOlderIntents() bool {
	log := c.changes.log.Load()
	var names, keys []string
	for _, name := range log.Intents() {
		if _, version, _ := strings.Cut(name, " "); strings.HasPrefix(name, olderPrefix) {
			names, keys = append(names, name), append(keys, c.Invalidator.StoreKey(version))
		}
	}
	if len(names) == 0 {
		return false
	}
	// A writer publishes its second event before it clears the key. That event must be in the log first.
	values := make([]string, len(keys))
	if c.Store.Read(keys, values) != nil || !c.Feed.await("", time.Second) {
		return true
	}
	for i, name := range names {
		if invalidate.HasOlderIntent(values[i]) {
			log.Open(name, false, depend.Change{})
		} else {
			log.Close(name)
		}
	}
	return true
}
