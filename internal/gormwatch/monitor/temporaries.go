package monitor

import (
	"slices"
	"sync"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// temporaries is the temporary tables and views that this instance has created, which the schema does not list. A
// name stays after its object has gone. It is safe for concurrent use.
type temporaries struct {
	mu sync.RWMutex // guards the fields below
	// tables holds all their names. unread holds those where a write runs a trigger or a rule, or goes through a
	// view, whose definition has not been read.
	tables, unread names
}

// FollowTemporaries keeps track of temporary tables, and must be called for every statement. It returns the names
// that the statement may give to temporary tables. It also reports whether the statement writes to a temporary
// table or view that may pass the write on to other tables.
func (d *Database) FollowTemporaries(w sqlscan.Write) (created []string, writesUnread bool) {
	t := &d.temporaries
	t.mu.RLock()
	altersOne := w.Alters && slices.ContainsFunc(w.Tables, t.tables.has)
	writesUnread = w.MayWriteRows() && slices.ContainsFunc(w.Tables, t.unread.has)
	t.mu.RUnlock()
	if !altersOne && len(w.Temporary)+len(w.GivenTriggers) == 0 {
		return nil, writesUnread
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	created = w.Temporary
	if altersOne {
		created = slices.Concat(created, w.Renamed)
	}
	for _, name := range created {
		t.tables.add(name)
	}
	for _, name := range w.GivenTriggers {
		if t.tables.has(name) {
			t.unread.add(name)
		}
	}
	return created, writesUnread
}
