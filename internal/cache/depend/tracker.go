package depend

import (
	"sync/atomic"
	"time"
)

// CommitWait is how long a reader waits for a commit of its rows to end, counted from the start of the commit. A
// result that is loaded during the commit is outdated at once, so without the wait the fleet would load it twice.
const CommitWait = 25 * time.Millisecond

// Tracker is the cache as readers see it: it follows writes, and judges entries by them. It is implemented by
// feed.Feed, and for memcached without Redis by memcached.Versions.
type Tracker interface {
	// Require asks all writers to meet the needs, and waits a moment until they do. It returns a stamp for each
	// need, which is zero if the need is not met yet.
	Require(needs []Need) []Stamp

	// Sync returns a View that knows of every write that has returned before now. It returns nil if it cannot be
	// sure of that.
	Sync(now time.Time) View
}

// View is what a Tracker knows of writes. It is safe for concurrent use.
type View interface {
	// Start returns the state of writes that a load must note before it queries. Known is what the load's entry is
	// sure to depend on.
	Start(known []Dependency) Start

	// Judge says whether the entry that has this set is still valid. The memo is that entry's, or nil.
	Judge(set *Set, memo *Memo, by Strictness) Judgement

	// Batch returns a View that judges these sets with no further round trip.
	Batch(sets []*Set) View

	// AwaitCommit returns once a set is no longer Committing, or after CommitWait.
	AwaitCommit(set *Set)
}

// Strictness says which changes invalidate an entry.
type Strictness bool

// The strictnesses.
const (
	AnyChange  Strictness = false // writes and explicit invalidations
	PurgesOnly Strictness = true  // only explicit invalidations; see Purges
)

// Covers reports whether a write to the table invalidates entries under this strictness.
func (s Strictness) Covers(table string) bool { return s == AnyChange || IsPurges(table) }

// Start is the state of writes before a load.
type Start struct {
	// Incarnation changes when the whole cache is invalidated. Positions compare only within one.
	Incarnation string
	Position    Position
	Time        int64 // Unix milliseconds

	// Version changes with each write to the load's known dependencies, and is 0 while such a write has an open
	// intent. Loads with different versions do not wait for each other.
	Version uint64
	// Verdict is Current unless a known dependency has an open intent.
	Verdict Verdict
}

// Memo remembers when an entry in memory was last found valid, so that the next judgement looks only at later
// changes. That is faster, and it lets the entry outlive the log's memory of older changes.
type Memo struct {
	position atomic.Uint64 // the entry is known to be valid up to this position
	revision atomic.Uint64 // the log's revision at that judgement
}

// Judgement is a verdict, and the table whose write has led to it, if there is one.
type Judgement struct {
	Verdict Verdict
	Table   string
}

// Holds reports whether the entry is still valid.
func (j Judgement) Holds() bool { return j.Verdict == Current }

// Verdict is what has become of an entry.
type Verdict int

// The verdicts. Where several apply to an entry, the greatest is given.
const (
	Current    Verdict = iota // the entry is valid
	Changed                   // a write since its load has invalidated it
	Committing                // a write that concerns it has just begun to commit
	Unknown                   // it cannot be judged, perhaps for seconds
)
