package depend

import "github.com/ginshield/ginshield/internal/cache/codec"

// snapshot is the stored form of a Log. It lets a new instance judge the entries that were loaded before it started.
type snapshot struct {
	incarnation string
	floor       Position
	tables      []tableSnapshot
	intents     map[string][]Change
}

type tableSnapshot struct {
	name      string
	floor     Position
	subjects  []subject
	positions []Position
}

var snapshots = codec.Must[snapshot]()

// Snapshot encodes the log's changes and open intents, for RestoreLog.
func (l *Log) Snapshot() []byte {
	s := l.copy()
	encoded, _ := snapshots.Append(nil, &s) // only a cyclic value fails
	return encoded
}

func (l *Log) copy() snapshot {
	l.mu.RLock()
	defer l.mu.RUnlock()
	s := snapshot{incarnation: l.incarnation, floor: l.floor, intents: map[string][]Change{}}
	for name, t := range l.tables {
		copied := tableSnapshot{
			name:      name,
			floor:     t.floor,
			subjects:  make([]subject, 0, len(t.last)),
			positions: make([]Position, 0, len(t.last)),
		}
		for subject, at := range t.last {
			copied.subjects = append(copied.subjects, subject)
			copied.positions = append(copied.positions, at)
		}
		s.tables = append(s.tables, copied)
	}
	for name, in := range l.intents {
		s.intents[name] = in.changes
	}
	return s
}

// RestoreLog rebuilds a log from the result of Snapshot. The snapshot must hold every change up to the position
// at. Its intents are restored as slow ones, which no reader waits for.
func RestoreLog(encoded string, at Position) (*Log, error) {
	var s snapshot
	if err := snapshots.Decode(encoded, &s); err != nil {
		return nil, err
	}
	l := NewLog(s.floor)
	l.position = max(at, s.floor)
	l.incarnation = s.incarnation
	for _, copied := range s.tables {
		t := l.table(copied.name)
		t.floor = copied.floor
		for i := range min(len(copied.subjects), len(copied.positions)) {
			t.last[copied.subjects[i]] = copied.positions[i]
			t.latest = max(t.latest, copied.positions[i])
		}
		l.size += len(t.last)
	}
	for name, changes := range s.intents {
		for _, c := range changes {
			l.open(Opening{Intent: name, Change: c, Slow: true})
		}
	}
	return l, nil
}
