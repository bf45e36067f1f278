package depend

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// Capacity is how many subjects a Log remembers. It takes about 36 bytes for each.
const Capacity = 200_000

// Log knows the last position at which each subject changed, and the write intents
// that are open. When it is full it forgets the oldest changes. It cannot judge an
// entry from before those, so it calls that changed. It is safe for concurrent use.
type Log struct {
	intentTTL time.Duration

	mu      sync.RWMutex // guards the fields below
	last    map[subject]Position
	latest  Position // the greatest in last
	floor   Position // every change after it is in last
	intents map[string]*intent
	blocked map[subject]blockers
	sweptAt time.Time
}

type intent struct {
	subjects map[subject]bool
	brief    bool
	until    time.Time
}

// blockers counts the open intents on a subject, and those of them that are not brief.
type blockers struct{ all, long int32 }

// NewLog returns a log that is to be told of every change after a position. An intent
// that is neither closed nor opened again lasts for intentTTL, by when the fleet has
// made up for its writer's death.
func NewLog(from Position, intentTTL time.Duration) *Log {
	return &Log{
		intentTTL: intentTTL, floor: from,
		last: map[subject]Position{}, intents: map[string]*intent{}, blocked: map[subject]blockers{},
	}
}

// Empty reports whether no change has been recorded.
func (l *Log) Empty() bool {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return l.latest == 0
}

// Record notes a change that has committed.
func (l *Log) Record(at Position, c Change) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := range c.subjects() {
		l.record(s, at)
	}
}

func (l *Log) record(s subject, at Position) {
	l.last[s], l.latest = max(l.last[s], at), max(l.latest, at)
	if len(l.last) > Capacity {
		l.forgetOldest()
	}
}

// forgetOldest drops about a sixteenth of the changes, which it finds from a sample.
func (l *Log) forgetOldest() {
	const sampleSize, share = 512, 16
	sample := make([]Position, 0, sampleSize)
	for _, at := range l.last { // in random order
		if sample = append(sample, at); len(sample) == sampleSize {
			break
		}
	}
	slices.Sort(sample)
	upTo := sample[sampleSize/share]
	maps.DeleteFunc(l.last, func(_ subject, at Position) bool { return at <= upTo })
	l.floor = max(l.floor, upTo)
}

// Open adds a change to the write intent that has this name, and renews that.
// A brief intent is one that a reader may wait for.
func (l *Log) Open(name string, brief bool, c Change) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sweep()
	in := l.open(name, brief)
	for s := range c.subjects() {
		l.block(in, s)
	}
}

func (l *Log) open(name string, brief bool) *intent {
	if l.intents[name] == nil {
		l.intents[name] = &intent{subjects: map[subject]bool{}, brief: brief}
	}
	l.intents[name].until = time.Now().Add(l.intentTTL)
	return l.intents[name]
}

func (l *Log) block(in *intent, s subject) {
	if !in.subjects[s] {
		in.subjects[s] = true
		l.count(in, s, +1)
	}
}

func (l *Log) count(in *intent, s subject, by int32) {
	b := l.blocked[s]
	if b.all += by; !in.brief {
		b.long += by
	}
	if l.blocked[s] = b; b.all == 0 {
		delete(l.blocked, s)
	}
}

// Close ends a write intent.
func (l *Log) Close(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.close(name)
}

func (l *Log) close(name string) {
	if in := l.intents[name]; in != nil {
		for s := range in.subjects {
			l.count(in, s, -1)
		}
		delete(l.intents, name)
	}
}

func (l *Log) sweepIsDue() bool { return len(l.intents) > 0 && time.Since(l.sweptAt) >= time.Second }

// sweep closes the intents that have expired, once a second.
func (l *Log) sweep() {
	if !l.sweepIsDue() {
		return
	}
	l.sweptAt = time.Now()
	for name, in := range l.intents {
		if l.sweptAt.After(in.until) {
			l.close(name)
		}
	}
}

// rLock takes the read lock, with expired intents gone.
func (l *Log) rLock() {
	if l.mu.RLock(); l.sweepIsDue() {
		l.mu.RUnlock()
		l.mu.Lock()
		l.sweep()
		l.mu.Unlock()
		l.mu.RLock()
	}
}

// Settled returns a position such that a load from there on sees every write that
// has returned. While an intent is open that is Never, since its write may have
// returned without being able to say so.
func (l *Log) Settled() Position {
	l.rLock()
	defer l.mu.RUnlock()
	if len(l.intents) > 0 {
		return Never
	}
	return max(l.latest, l.floor)
}

// Judge says whether the writes in the log leave an entry's answer as it was.
func (l *Log) Judge(set Set) Judgement {
	l.rLock()
	defer l.mu.RUnlock()
	if len(l.blocked) > 0 {
		if table, open := set.touched(func(s subject) bool { return l.blocked[s].all > 0 }); open {
			if _, long := set.touched(func(s subject) bool { return l.blocked[s].long > 0 }); long {
				return Judgement{Unknown, table}
			}
			return Judgement{Committing, table}
		}
	}
	loadedAt := set.Position()
	if loadedAt < l.floor {
		return Judgement{Verdict: Changed}
	}
	if loadedAt < l.latest {
		if table, changed := set.touched(func(s subject) bool { return l.last[s] > loadedAt }); changed {
			return Judgement{Changed, table}
		}
	}
	return Judgement{}
}
