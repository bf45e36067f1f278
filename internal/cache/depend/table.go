package depend

import (
	"maps"
	"slices"
	"time"
)

// tableLog is one table's part of a Log, so that a busy table costs the others nothing.
type tableLog struct {
	last    map[subject]Position // the position of each subject's last change
	floor   Position             // every change after this position is in last
	latest  Position             // the greatest position in last
	blocked map[subject]blockers
}

// blockers counts the open intents on a subject.
type blockers struct {
	count int
	since time.Time // the subject has had an open intent ever since this time
}

func newTableLog() *tableLog {
	return &tableLog{last: map[subject]Position{}, blocked: map[subject]blockers{}}
}

// record notes that a change's subjects changed at a position. It returns the growth in the number of subjects,
// which may be negative, since a Whole change replaces all earlier ones.
func (t *tableLog) record(c Change, at Position) (growth int) {
	before := len(t.last)
	if c.Whole {
		t.last = map[subject]Position{}
		t.floor = max(t.floor, at)
	}
	for s := range c.subjects() {
		t.last[s] = max(t.last[s], at)
	}
	t.latest = max(t.latest, at)
	return len(t.last) - before
}

// forgetOldest drops roughly the oldest sixteenth of the changes, and returns how many it dropped. It estimates
// the cutoff from a sample.
func (t *tableLog) forgetOldest() (forgotten int) {
	const sampleSize, share = 512, 16
	sample := make([]Position, 0, sampleSize)
	for _, at := range t.last { // in random order
		sample = append(sample, at)
		if len(sample) == sampleSize {
			break
		}
	}
	slices.Sort(sample)
	upTo := sample[len(sample)/share]
	before := len(t.last)
	maps.DeleteFunc(t.last, func(_ subject, at Position) bool { return at <= upTo })
	t.floor = max(t.floor, upTo)
	return before - len(t.last)
}

// block counts one more open intent on each of a change's subjects. unblock undoes that.
func (t *tableLog) block(c Change, since time.Time) {
	for s := range c.subjects() {
		b := t.blocked[s]
		if b.count == 0 || since.Before(b.since) {
			b.since = since
		}
		b.count++
		t.blocked[s] = b
	}
}

func (t *tableLog) unblock(c Change) {
	wasLarge := len(t.blocked) > 1000
	for s := range c.subjects() {
		b := t.blocked[s]
		b.count--
		t.blocked[s] = b
		if b.count == 0 {
			delete(t.blocked, s)
		}
	}
	if wasLarge && len(t.blocked) == 0 { // an emptied map does not free its memory
		t.blocked = map[subject]blockers{}
	}
}

// hasChanged reports whether a dependency may have changed after a position.
func (t *tableLog) hasChanged(d *Dependency, since Position) bool {
	if since < t.floor {
		return true
	}
	return since < t.latest && d.touched(func(s subject) bool { return t.last[s] > since })
}

// hasRetired reports whether a need may have been retired after a position.
func (t *tableLog) hasRetired(need Need, since Position) bool {
	if since < t.floor {
		return true
	}
	return since < t.latest && t.last[subjectOf(need.dependents(), anything)] > since
}

// lastChange returns the position of the last change to the whole table, or to a subject of the dependency's first
// domain. One domain is enough, since a change that concerns the dependency touches them all.
func (t *tableLog) lastChange(d *Dependency) Position {
	last := t.last[wholeTable]
	d.touched(func(s subject) bool {
		last = max(last, t.last[s])
		return false
	})
	return last
}

// judgeByIntents returns Current if no open intent concerns a dependency. Otherwise it returns Committing while
// the intent is younger than CommitWait, and Unknown after that.
func (t *tableLog) judgeByIntents(d *Dependency) Verdict {
	if len(t.blocked) == 0 {
		return Current
	}
	var since time.Time // of the last subject that isBlocked has looked at
	isBlocked := func(s subject) bool {
		b, blocked := t.blocked[s]
		since = b.since
		return blocked
	}
	blocked := isBlocked(wholeTable)
	if !blocked {
		blocked = d.touched(isBlocked)
	}
	switch {
	case !blocked:
		return Current
	case time.Since(since) < CommitWait:
		return Committing
	}
	return Unknown
}
