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
// When it is full it forgets the oldest changes of the table that has the most. It cannot judge an
// entry of that table from before those, so it calls that changed. It is safe for concurrent use.
type Log struct {
	// revision changes with all that could change a judgement, and is another in each Log.
	revision atomic.Uint64

	mu          sync.RWMutex // guards the fields below
	incarnation string
	floor       Position // every change after it has been applied
	position    Position // of the last that has
	tables      map[string]*tableLog
	size        int // the subjects in all of those
	intents     map[string]*intent
	closed      chan struct{} // is closed with the next intent; nil unless a reader waits for that
}

type intent struct {
	changes  []Change
	openedAt time.Time
}

// NewLog returns a log that is to be told of every change after a position.
func NewLog(from Position) *Log {
	l := &Log{floor: from, position: from, tables: map[string]*tableLog{}, intents: map[string]*intent{}}
	l.revision.Store(rand.Uint64() | 1)
	return l
}

func (l *Log) lock() {
	l.mu.Lock()
	l.revision.Add(2) // which keeps it odd, and so apart from a new Memo's
}

func (l *Log) table(name string) *tableLog {
	t := l.tables[name]
	if t == nil {
		t = newTableLog()
		l.tables[strings.Clone(name)] = t
	}
	return t
}

// Position returns that of the last event.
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
	l.lock()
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

// Open applies an Opening.
func (u Update) Open(o Opening) { u.log.open(o) }

// OpenAhead is Open for an event of this instance's own, unless the log has reached that. It is to be given the
// event again.
func (l *Log) OpenAhead(at Position, o Opening) {
	l.lock()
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
	if o.Slow {
		now = now.Add(-CommitWait)
	}
	l.table(o.Change.Table).block(o.Change, now)
}

// Close ends a write intent, and records all of its subjects.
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

// OpenSince names the intents that were opened before some time.
func (l *Log) OpenSince(before time.Time) (names []string) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for name, in := range l.intents {
		if in.openedAt.Before(before) {
			names = append(names, name)
		}
	}
	return names
}
