// Package invalidate makes sure that a cached entry stops counting when its
// rows change. It has three mechanisms.
//
// Version keys (version.go) tie an entry to the moment before its load began.
// Write intents (intent.go) cover the time around a commit. Pending
// invalidations (pending.go) cover the reports that did not reach the store.
//
// A version key holds a random version. Every entry depends on a few: the epoch,
// one for its column or its query, and one for its own key.
// A reader takes a snapshot of them before it loads, and stores it in the entry.
// The entry counts only while they are all unchanged. Deleting entries instead
// would lose this race:
//
//  1. A reader misses, and loads the old row.
//  2. A writer commits a new row, and deletes the entry, which is not there yet.
//  3. The reader stores the old row, which is then served until its TTL.
//
// Here the writer deletes version keys, so the entry of step 3 carries a version
// that is gone. Versions are random, and not counters, so that a version key
// that was evicted cannot come back with an old value. The price is that a hit
// reads the version keys as well as the entry, in the same round trip.
//
// The entry of a query also depends on rows that no version key names. Package
// depend covers those, and this one publishes the changes for it.
package invalidate

import (
	"strconv"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Each version key is stored behind the cache's prefix.

// Epoch names the version key that every entry depends on.
const Epoch = "epoch"

// LookupScope names the scope of a lookup whose keys no writer knows, such as a query.
func LookupScope(name string) string { return "=" + name }

// ScopeVersion names the version key of a whole table or column; see cluster.Scope.
func ScopeVersion(scope string) string { return "g:" + scope }

// coversLookup reports whether a version key is that of a whole column or query.
func coversLookup(name string) bool {
	scope, isScope := strings.CutPrefix(name, ScopeVersion(""))
	return isScope && (strings.Contains(scope, ":") || strings.HasPrefix(scope, LookupScope("")))
}

// TableVersion names the version key that every write to a queried table deletes.
func TableVersion(table string) string { return ScopeVersion(cluster.Scope(table, "")) }

// KeyVersion names the version key of one key in a scope.
func KeyVersion(scope, key string) string { return "k:" + scope + ":" + key }

// Snapshot is the versions that an entry depends on, as read at one time. Under
// the zero Snapshot nothing may be cached or served.
type Snapshot struct {
	Shared string // those that all the lookup's entries depend on, joined
	Key    string
	Logged int // the length of the RowLog
}

// Cacheable reports whether every version was there, and none had a write intent.
func (s Snapshot) Cacheable() bool { return s != Snapshot{} }

// String returns the stored form: the versions, and then Logged in decimal unless it is 0.
func (s Snapshot) String() string {
	if s.Logged == 0 {
		return s.Shared + s.Key
	}
	return s.Shared + s.Key + strconv.Itoa(s.Logged)
}

// Matches reports whether a stored snapshot has the same versions, and returns its Logged.
func (s Snapshot) Matches(stored string) (logged int, ok bool) {
	rest, sameShared := strings.CutPrefix(stored, s.Shared)
	rest, sameKey := strings.CutPrefix(rest, s.Key)
	if ok = s.Cacheable() && sameShared && sameKey; !ok || rest == "" {
		return 0, ok
	}
	length, err := strconv.ParseUint(rest, 10, 16)
	return int(length), err == nil
}

// FirstChanged returns the place of the first of some version keys' values that a stored
// snapshot does not have there, or their number if it has them all.
func FirstChanged(stored string, values []string) int {
	for i, value := range values {
		version, _ := cutRowLog(value)
		var same bool
		if stored, same = strings.CutPrefix(stored, version); !same || version == "" {
			return i
		}
	}
	return len(values)
}

// Shared is the state of the version keys that all of a lookup's entries depend on.
type Shared struct {
	versions string // joined; "" if one is missing or has a write intent
	intents  string // the values of those that have write intents
	Rows     RowLog
}

// ParseShared reads the values of those version keys.
func ParseShared(values []string) (s Shared) {
	var versions strings.Builder
	versions.Grow(len(values) * keytext.RandomLen)
	missing := false
	for _, value := range values {
		if store.HasIntent(value) {
			missing, s.intents = true, s.intents+value
			continue
		}
		version, rows := cutRowLog(value)
		missing, s.Rows = missing || version == "", s.Rows+rows
		versions.WriteString(version)
	}
	if !missing {
		s.versions = versions.String()
	}
	return s
}

// CommitInProgress reports whether these version keys, or one key's, hold a write intent.
func (s Shared) CommitInProgress(value string) bool { return s.intents != "" || store.HasIntent(value) }

// CommitEndsSoon reports whether they do, and all those intents are brief.
func (s Shared) CommitEndsSoon(value string) bool {
	if !store.HasIntent(value) {
		value = ""
	}
	intents := s.intents + value
	return intents != "" && !strings.Contains(intents, longIntent)
}

// With completes a snapshot with the value of one key's version key.
func (s Shared) With(value string) Snapshot {
	if s.versions == "" || value == "" || store.HasIntent(value) {
		return Snapshot{}
	}
	return Snapshot{Shared: s.versions, Key: value, Logged: len(s.Rows)}
}
