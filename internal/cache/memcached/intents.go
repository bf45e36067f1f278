package memcached

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	// intentTTL is how long the intent of a writer that has died keeps its rows from being cached.
	intentTTL = 16 * time.Second
	// maxRows is the most rows of one table that are invalidated one by one, since each takes round trips of its own.
	maxRows = 1000
	// intentPrefix starts the value of a key that holds intents. "name:deadline;" follows for each intent.
	intentPrefix = "pending:"
)

// NewName implements invalidate.Channel.
func (*Versions) NewName() string { return keytext.Random() }

// Begin implements invalidate.Channel.
func (v *Versions) Begin(via invalidate.Route, name string, r invalidate.Report) (invalidate.Receipt, error) {
	deadline := time.Now().Add(intentTTL)
	if r.Slow { // readers tell an intent's age by its deadline
		deadline = deadline.Add(-depend.CommitWait)
	}
	err := v.changeIntents(via, r, func(intents map[string]time.Time) { intents[name] = deadline })
	return invalidate.Receipt{Recorded: err == nil}, err
}

// End implements invalidate.Channel. It visits only the keys of the committed rows, so an intent on any other rows
// is left to expire.
func (v *Versions) End(via invalidate.Route, committed invalidate.Report, names []string) (invalidate.Receipt, error) {
	err := v.changeIntents(via, committed, func(intents map[string]time.Time) {
		maps.DeleteFunc(intents, func(name string, _ time.Time) bool { return slices.Contains(names, name) })
	})
	return invalidate.Receipt{}, err
}

// EndsLater implements invalidate.Channel. It is false because memcached can evict an intent. A reader may then
// put a version in the intent's place, which only the End deletes.
func (*Versions) EndsLater() bool { return false }

// changeIntents applies change to the intents on each subject of a report. The remaining intents replace the value
// of the subject's key, and the key is deleted if none remain. Either way, the old version is gone.
func (v *Versions) changeIntents(via invalidate.Route, r invalidate.Report, change func(map[string]time.Time)) error {
	memcached := v.Store
	if via == invalidate.InBackground {
		memcached = memcached.Background()
	}
	for s := range subjectsWritten(r) {
		err := memcached.update(v.key(s), func(old string) (store.Item, bool) {
			intents := intentsIn(old)
			change(intents)
			next := itemOf(intents)
			return next, next.Value != old
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// subjectsWritten returns the subjects whose versions a report invalidates.
func subjectsWritten(r invalidate.Report) map[subject]bool {
	count := map[string]int{}
	for _, c := range r.Changes {
		count[c.Table] += len(c.Rows)
	}
	subjects := map[subject]bool{}
	for _, c := range r.Changes {
		if !depend.IsPurges(c.Table) {
			subjects[anyWriteTo(c.Table)] = true
		}
		if c.Whole || count[c.Table] > maxRows+1 { // one of the sets is depend.InTable
			subjects[subject{Table: c.Table}] = true
			continue
		}
		for _, rows := range c.Rows {
			subjects[subject{c.Table, rows}] = true
		}
	}
	return subjects
}

// intentsIn returns the deadline of each unexpired intent in a key's value, by the intent's name.
func intentsIn(value string) map[string]time.Time {
	intents := map[string]time.Time{}
	list, hasIntents := strings.CutPrefix(value, intentPrefix)
	if !hasIntents {
		return intents
	}
	for intent := range strings.SplitSeq(list, ";") {
		name, until, _ := strings.Cut(intent, ":")
		milliseconds, _ := strconv.ParseInt(until, 10, 64)
		if deadline := time.UnixMilli(milliseconds); time.Now().Before(deadline) {
			intents[name] = deadline
		}
	}
	return intents
}

// itemOf encodes intents as an item that lasts until the latest deadline. Without intents the item is empty.
func itemOf(intents map[string]time.Time) (item store.Item) {
	for name, deadline := range intents {
		item.Value += name + ":" + strconv.FormatInt(deadline.UnixMilli(), 10) + ";"
		item.TTL = max(item.TTL, time.Until(deadline))
	}
	if item.Value != "" {
		item.Value = intentPrefix + item.Value
	}
	return item
}
