package depend

import (
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Capacity is how many subjects a Log remembers. It takes about 36 bytes for each.
const Capacity = 200_000

// Log knows the last position at which each subject changed, and the write intents that are open.
//
// When the log is full, it forgets the oldest changes of the table that has the most. It can no longer judge an
// entry of that table that was loaded before those changes, so it calls such an entry Changed. A Log is safe for
// concurrent use.
type Log struct {
	// revision changes with every update that could change a judgement. It starts at a random value, so that a
	// Memo from one Log does not match another.
	revision atomic.Uint64

	mu          sync.RWMutex // guards the fields below
	incarnation string
	floor       Position // the log has been given every change after this position
	position    Position // of the last event that has been applied
	tables      map[string]*tableLog
	size        int // the number of subjects in all the tables
	intents     map[string]*intent
	closed      chan struct{} // closed when an intent next ends; nil unless a reader is waiting
}

type intent struct {
	changes  []Change
	openedAt time.Time
}

// NewLog returns an empty log. The caller must apply to it every change after the position from.
func NewLog(from Position) *Log {
	l := &Log{floor: from, position: from, tables: map[string]*tableLog{}, intents: map[string]*intent{}}
	l.revision.Store(rand.Uint64() | 1)
	return l
}

// lockForUpdate takes mu and changes the revision, so that no Memo skips the coming update.
func (l *Log) lockForUpdate() {
	l.mu.Lock()
	l.revision.Add(2) // it stays odd, so it never equals the 0 of a new Memo
}

// table returns a table's log, which it creates if there is none. The caller holds mu.
func (l *Log) table(name string) *tableLog {
	t := l.tables[name]
	if t == nil {
		t = newTableLog()
		l.tables[strings.Clone(name)] = t
	}
	return t
}

// Position returns the position of the last event that has been applied.
func (l *Log) Position() Position {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return l.position
}

// Update is the way to change a log. It is valid only within Apply.
type Update struct {
	log *Log
	at  Position
}

// Apply makes all the changes of one position at once. A reader that saw the
// position with only some of them would never look for the rest.
func (l *Log) Apply(at Position, change func(Update)) {
	l.lockForUpdate()
	defer l.mu.Unlock()
	l.position = max(l.position, at)
	change(Update{l, at})
}

// Reset invalidates every entry of another incarnation. The intents stay open.
func (u Update) Reset(incarnation string) { u.log.incarnation = incarnation }

// Opening adds a change to a write intent.
type Opening struct {
	Intent string
	Change Change // which must not be modified afterwards
	// Slow is true if the intent will not end soon, so that no reader should wait for it.
	Slow bool
}

// Open adds a change to an intent, and opens the intent if it is new.
func (u Update) Open(o Opening) { u.log.open(o) }

// OpenAhead applies an Opening that this instance has published at a position, before the feed delivers it. It
// does nothing if the log has already reached that position, since the intent may have ended by then. The caller
// must still apply the event when the feed delivers it.
func (l *Log) OpenAhead(at Position, o Opening) {
	l.lockForUpdate()
	defer l.mu.Unlock()
	if l.position < at {
		l.open(o)
	}
}

func (l *Log) open(o Opening) {
	now := time.Now()
	in := l.intents[o.Intent]
	if in == nil {
		in = &intent{openedAt: now}
		l.intents[o.Intent] = in
	}
	in.changes = append(in.changes, o.Change)
	if o.Slow { // backdate it, so that readers have no time left to wait
		now = now.Add(-CommitWait)
	}
	l.table(o.Change.Table).block(o.Change, now)
}

// Close ends a write intent, and records all of its subjects as changed at the update's position.
func (u Update) Close(name string) {
	l := u.log
	for _, c := range l.remove(name) {
		l.size += l.table(c.Table).record(c, u.at)
	}
	for l.size > Capacity {
		l.size -= l.largestTable().forgetOldest()
	}
}

// Cancel ends a write intent that has changed nothing, or whose changes another intent records.
func (u Update) Cancel(name string) { u.log.remove(name) }

// remove deletes an intent, wakes the readers that wait for a commit, and returns the intent's changes.
func (l *Log) remove(name string) []Change {
	in := l.intents[name]
	if in == nil {
		return nil
	}
	delete(l.intents, name)
	for _, c := range in.changes {
		l.table(c.Table).unblock(c)
	}
	if l.closed != nil {
		close(l.closed)
		l.closed = nil
	}
	return in.changes
}

func (l *Log) largestTable() (largest *tableLog) {
	for _, t := range l.tables {
		if largest == nil || len(t.last) > len(largest.last) {
			largest = t
		}
	}
	return largest
}

// OpenedBefore returns the names of the open intents that were opened before the given time.
func (l *Log) OpenedBefore(before time.Time) (names []string) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for name, in := range l.intents {
		if in.openedAt.Before(before) {
			names = append(names, name)
		}
	}
	return names
}
