package depend

import (
	"sync/atomic"
	"time"
)

// CommitWait is how long a reader waits for a commit of its rows to end, counted from the start of that.
// What is loaded meanwhile is outdated at once, so the fleet would load it twice.
const CommitWait = 25 * time.Millisecond

// Tracker is the cache as readers see it: it follows writes, and judges entries by them. The feed is
// one, and memcached without Redis has another.
type Tracker interface {
	// Require has writers meet some needs, and waits a moment for that. It returns
	// a stamp for each, which is zero if the need is not met yet.
	Require(needs []Need) []Stamp

	// Sync returns a View that knows of every write that has returned before now, or nil if there is none.
	Sync(now time.Time) View
}

// View is what a Tracker knows of writes. It is safe for concurrent use.
type View interface {
	// Start comes before a load. Known is what its entry is sure to depend on.
	Start(known []Dependency) Start

	// Judge says whether an entry still counts. The Memo is that entry's, or nil.
	Judge(set *Set, memo *Memo, by Strictness) Judgement

	// Batch returns a View that judges these sets with no further round trip.
	Batch(sets []*Set) View

	// AwaitCommit returns once a set is no longer Committing, or after CommitWait.
	AwaitCommit(set *Set)
}

// Strictness says which changes end an entry.
type Strictness bool

// The strictnesses.
const (
	AnyChange  Strictness = false
	PurgesOnly Strictness = true
)

// Minds reports whether a write to a table is such a change.
func (s Strictness) Minds(table string) bool { return s == AnyChange || IsPurges(table) }

// Start is the state of writes before a load.
type Start struct {
	// Incarnation changes when the whole cache is invalidated. Positions compare only within one.
	Incarnation string
	Position    Position
	Time        int64 // Unix milliseconds

	// Version changes with each write to what is known, and is 0 during one. Loads that differ in it do not wait
	// for each other.
	Version uint64
	// Verdict is Current unless what is known has an open intent.
	Verdict Verdict
}

// Memo lets an entry that stays in memory be judged only by what has come since its last
// judgement. That is faster, and the entry outlives the log's memory of older changes.
type Memo struct {
	position atomic.Uint64 // the entry is known to count up to here
	revision atomic.Uint64 // of the log, when it did
}

// Judgement is a verdict, and the table whose write has led to it, if there is one.
type Judgement struct {
	Verdict Verdict
	Table   string
}

// Holds reports whether the entry still counts.
func (j Judgement) Holds() bool { return j.Verdict == Current }

// Verdict is what has become of an entry.
type Verdict int

// The verdicts.
const (
	Current    Verdict = iota
	Changed            // by a write since its load
	Committing         // a write that concerns it has just begun to commit
	Unknown            // it cannot be judged, perhaps for seconds
)
