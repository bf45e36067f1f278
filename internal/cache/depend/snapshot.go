package depend

import (
	"encoding/binary"
	"time"
)

// A log's snapshot lets a new instance judge the entries that were loaded before it
// started. In the terms of Set, it reads:
//
//	floor    8 bytes
//	changes  a field; for each, its subject and its position
//	intents  to the end; for each, a field with its name and one with its subjects

// AppendSnapshot appends all that the log knows.
func (l *Log) AppendSnapshot(b []byte) []byte {
	l.rLock()
	defer l.mu.RUnlock()
	b = binary.LittleEndian.AppendUint64(b, uint64(l.floor))
	b = binary.AppendUvarint(b, uint64(16*len(l.last)))
	for s, at := range l.last {
		b = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(b, uint64(s)), uint64(at))
	}
	for name, in := range l.intents {
		b = binary.AppendUvarint(appendField(b, name), uint64(8*len(in.subjects)))
		for s := range in.subjects {
			b = binary.LittleEndian.AppendUint64(b, uint64(s))
		}
	}
	return b
}

// RestoreLog returns the log of a snapshot. None of its intents counts as brief.
func RestoreLog(snapshot string, intentTTL time.Duration) *Log {
	c := cursor(snapshot)
	l := NewLog(Position(c.uint64()), intentTTL)
	for changes := c.field(); changes != ""; {
		l.record(subject(changes.uint64()), Position(changes.uint64()))
	}
	for c != "" {
		in := l.open(string(c.field()), false)
		for subjects := c.field(); subjects != ""; {
			l.block(in, subject(subjects.uint64()))
		}
	}
	return l
}
