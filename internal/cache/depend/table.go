package depend

import (
	"maps"
	"slices"
	"time"
)

// tableLog is one table's part of a Log, so that a busy table costs the others nothing.
type tableLog struct {
	last    map[subject]Position
	floor   Position // every change after it is in last
	latest  Position // the greatest in last
	blocked map[subject]blockers
}

// blockers is the open intents on a subject.
type blockers struct {
	count int
	since time.Time // there has been one all the time
}

func newTableLog() *tableLog {
	return &tableLog{last: map[subject]Position{}, blocked: map[subject]blockers{}}
}

// record returns the growth in subjects, which may be negative.
func (t *tableLog) record(c Change, at Position) (growth int) {
	before := len(t.last)
	if c.Whole {
		t.last, t.floor = map[subject]Position{}, max(t.floor, at)
	}
	for s := range c.subjects() {
		t.last[s] = max(t.last[s], at)
	}
	t.latest = max(t.latest, at)
	return len(t.last) - before
}

// forgetOldest drops about a sixteenth of the changes, which it finds from a sample. It returns their number.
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
	before, upTo := len(t.last), sample[len(sample)/share]
	maps.DeleteFunc(t.last, func(_ subject, at Position) bool { return at <= upTo })
	t.floor = max(t.floor, upTo)
	return before - len(t.last)
}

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
	if wasLarge && len(t.blocked) == 0 { // a map keeps its memory
		t.blocked = map[subject]blockers{}
	}
}

func (t *tableLog) hasChanged(d *Dependency, since Position) bool {
	if since < t.floor {
		return true
	}
	return since < t.latest && d.touched(func(s subject) bool { return t.last[s] > since })
}

func (t *tableLog) hasRetired(need Need, since Position) bool {
	return since < t.floor || since < t.latest && t.last[subjectOf(need.reliants(), anything)] > since
}

// lastChange returns the position of the last that has touched any of a dependency's subjects.
func (t *tableLog) lastChange(d *Dependency) Position {
	last := t.last[wholeTable]
	d.touched(func(s subject) bool {
		last = max(last, t.last[s])
		return false
	})
	return last
}

func (t *tableLog) judgeByIntents(d *Dependency) Verdict {
	if len(t.blocked) == 0 {
		return Current
	}
	var since time.Time
	isBlocked := func(s subject) bool {
		b, blocked := t.blocked[s]
		since = b.since
		return blocked
	}
	switch {
	case !isBlocked(wholeTable) && !d.touched(isBlocked):
		return Current
	case time.Since(since) < CommitWait:
		return Committing
	}
	return Unknown
}
