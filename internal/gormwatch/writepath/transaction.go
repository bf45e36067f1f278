package writepath

import (
	"database/sql"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// maxReadBacks bounds the selects that a transaction runs just before its commit.
const maxReadBacks = 1000

// transaction is an outermost transaction whose commit the plugin sees. What a
// savepoint rolls back stays in its change set, and is invalidated for nothing.
type transaction struct {
	direct
	tx        gorm.Tx // the same as Inner
	isolation sql.IsolationLevel
	wroteRows atomic.Bool
	// alone is true if a second connection is of no use to it. One has failed, or would lack its settings.
	alone atomic.Bool

	// writing lets one write at a time use the connection, which takes no
	// statement while the plugin has rows open on it. It guards the next two.
	writing sync.Mutex
	// ended is true once a write may take effect without the commit: MySQL has committed implicitly, or
	// the table has no transactions. From then on each is reported at once, and again at the commit.
	ended   bool
	updates cascade.Updates

	mu        sync.Mutex // guards the fields below
	changes   *changes   // nil until the first write
	readBacks []*rowdiff.ReadBack
	// busy reports whether rows that the program was given may still be open.
	busy  func() bool
	onEnd []func()
	// last is given the connection just before the end. It may be nil.
	last func(gorm.ConnPool)
}

func newTransaction(w *Watcher, tx gorm.Tx, opts *sql.TxOptions) *transaction {
	t := &transaction{direct: direct{watcher: w}, tx: tx}
	t.Inner, t.Outer, t.DB = tx, t, conns.PoolOf(tx)
	if opts != nil {
		t.isolation = opts.Isolation
	}
	return t
}

// Commit completes the change set, and commits between its Prepare and Finish.
func (t *transaction) Commit() error {
	defer t.end()
	t.runLast()
	t.mu.Lock()
	c, readBacks, busy := t.changes, t.readBacks, t.busy
	t.changes, t.readBacks = nil, nil
	t.mu.Unlock()
	if c == nil {
		return t.tx.Commit()
	}
	// Commit closes any open rows, but a query beside them would break the connection.
	if busy != nil && busy() {
		c.widen(readBacks)
		return c.around(t.tx, nil)
	}
	c.readBack(rowdiff.Tx{Database: &c.database.Rows, Conn: t.tx}, readBacks)
	return c.around(t.tx, t.tx)
}

func (t *transaction) Rollback() error {
	defer t.end()
	t.runLast()
	t.mu.Lock()
	c := t.changes
	t.mu.Unlock()
	if c != nil {
		defer c.intent.Cancel()
	}
	return t.tx.Rollback()
}

// beforeEnd has a function called before the commit or the rollback, unless rows are still open then.
func (t *transaction) beforeEnd(do func(gorm.ConnPool)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last = do
}

func (t *transaction) runLast() {
	t.mu.Lock()
	last, busy := t.last, t.busy
	t.last = nil
	t.mu.Unlock()
	if last != nil && (busy == nil || !busy()) {
		last(t.tx)
	}
}

// afterwards has a function called when the transaction has ended, however it has.
func (t *transaction) afterwards(do func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onEnd = append(t.onEnd, do)
}

func (t *transaction) end() {
	t.NoteUse()
	t.mu.Lock()
	onEnd := t.onEnd
	t.onEnd = nil
	t.mu.Unlock()
	for _, do := range onEnd {
		do()
	}
	t.closeResender()
}

func (t *transaction) GetDBConn() (*sql.DB, error) { return conns.SQLDB(t.tx) }

// changesOr returns the transaction's changes, and calls newChanges to make them at its first write.
// The caller holds writing, as for the next two.
func (t *transaction) changesOr(newChanges func() *changes) *changes {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.changes == nil {
		t.changes = newChanges()
	}
	return t.changes
}

// startWrite widens the read-backs that a write would spoil. Ends is true if the write sets ended.
func (t *transaction) startWrite(w sqlscan.Write, ends bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.ended, t.busy = t.ended || ends, nil
	if w.MayWriteRows() {
		t.wroteRows.Store(true)
	}
	t.readBacks = slices.DeleteFunc(t.readBacks, func(r *rowdiff.ReadBack) bool {
		spoiled := t.ended || w.Plain != nil && r.SpoiledBy(w.Plain)
		if spoiled {
			t.changes.widen([]*rowdiff.ReadBack{r})
		}
		return spoiled
	})
}

// readBackAtCommit keeps read-backs for Commit, and reports false if it cannot.
func (t *transaction) readBackAtCommit(readBacks []*rowdiff.ReadBack) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended || len(t.readBacks) > maxReadBacks {
		return false
	}
	t.readBacks = append(t.readBacks, readBacks...)
	return true
}

// noteOpenRows takes the rows that the program was given, or nil for a *sql.Row, which cannot be asked.
func (t *transaction) noteOpenRows(rows *sql.Rows) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.busy = func() bool { return rows == nil || !rowsClosed(rows) }
}
