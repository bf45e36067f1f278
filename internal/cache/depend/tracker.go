package depend

// Tracker is the cache as queries see it: it follows writes, and judges entries by them.
type Tracker interface {
	// Require has writers meet some needs, and waits a moment for that. It returns
	// a stamp for each, which is zero if the need is not met yet.
	Require(needs []Need) []Stamp

	// Position returns the position that a load which begins now is to note.
	Position() Position

	// CatchUp makes sure that Judge and Settled know of every write that has returned.
	// Head is the feed's head if the caller has just read it, and otherwise "".
	CatchUp(head string) bool

	// Settled returns a position such that the caller may be given the result of any
	// load that began there or later, even if that has been invalidated meanwhile.
	Settled() Position

	// Judge says whether an entry still counts.
	Judge(Set) Judgement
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
	Committing         // a write that concerns it is committing, and will soon be done
	Unknown            // it cannot be judged, perhaps for seconds
)
