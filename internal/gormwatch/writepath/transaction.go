package writepath

import (
	"database/sql"
	"slices"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// maxReadBacks bounds the SELECTs that a transaction runs just before its commit. Further read-backs are widened:
// their columns are recorded as changed in unknown rows.
const maxReadBacks = 1000

// transaction wraps an outermost transaction, so that the plugin sees its commit. Each Statement that runs in it
// adds to one change set, and Commit publishes that set. A write that a savepoint rolls back stays in the set, and
// is invalidated needlessly.
type transaction struct {
	direct
	tx        gorm.Tx // the same as Inner
	isolation sql.IsolationLevel
	wroteRows atomic.Bool // some statement may have written rows, and not only run DDL
	// noSecondConn is true if a second connection cannot read on the transaction's behalf, because an attempt has
	// failed or because that connection would lack the transaction's settings. See secondconn.go.
	noSecondConn atomic.Bool

	// writing is held by a Statement that writes, until its End. Writes must take turns because the connection
	// accepts no statement while the plugin has rows open on it. It guards nonAtomic and updates.
	writing sync.Mutex
	// nonAtomic is true once a write may take effect without the commit: MySQL has committed implicitly, or a
	// table has no transactions. From then on each write is published at once, and again at the commit.
	nonAtomic bool
	updates   cascade.Updates

	mu        sync.Mutex          // guards the fields below
	changes   *changes            // nil until the first write
	readBacks []*rowdiff.ReadBack // to be run just before the commit, as MySQL requires
	// rowsOpen reports whether rows that the program was given may still be open. It may be nil.
	rowsOpen func() bool
	onEnd    []func()            // see afterEnd
	lastUse  func(gorm.ConnPool) // see beforeEnd; may be nil
}

func newTransaction(w *Watcher, tx gorm.Tx, opts *sql.TxOptions) *transaction {
	t := &transaction{direct: direct{watcher: w}, tx: tx}
	t.Inner, t.Outer, t.DB = tx, t, conns.PoolOf(tx)
	if opts != nil {
		t.isolation = opts.Isolation
	}
	return t
}

// Commit completes the change set by running the read-backs that were put off. It then calls changes.around, which
// commits between the intent's Prepare and Finish. A transaction that has written nothing just commits.
func (t *transaction) Commit() error {
	defer t.end()
	t.runLastUse()
	t.mu.Lock()
	c, readBacks, rowsOpen := t.changes, t.readBacks, t.rowsOpen
	t.changes, t.readBacks = nil, nil
	t.mu.Unlock()
	if c == nil {
		return t.tx.Commit()
	}
	// The commit will close any open rows, but a query beside them would break the connection. So there can be
	// neither read-backs nor a row in the journal.
	if rowsOpen != nil && rowsOpen() {
		c.widen(readBacks)
		return c.around(t.tx, nil)
	}
	c.readBack(rowdiff.Tx{Database: &c.database.Rows, Conn: t.tx}, readBacks)
	return c.around(t.tx, t.tx)
}

// Rollback rolls the transaction back, and withdraws what its statements have announced early. No change is
// published.
func (t *transaction) Rollback() error {
	defer t.end()
	t.runLastUse()
	t.mu.Lock()
	c := t.changes
	t.mu.Unlock()
	if c != nil {
		defer c.intent.Cancel()
	}
	return t.tx.Rollback()
}

// beforeEnd has do called with the connection just before the commit or the rollback, unless rows are still open
// then. A later call replaces the function.
func (t *transaction) beforeEnd(do func(gorm.ConnPool)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastUse = do
}

// runLastUse calls the function that was given to beforeEnd, if there is one and the connection is free.
func (t *transaction) runLastUse() {
	t.mu.Lock()
	last, rowsOpen := t.lastUse, t.rowsOpen
	t.lastUse = nil
	t.mu.Unlock()
	if last != nil && (rowsOpen == nil || !rowsOpen()) {
		last(t.tx)
	}
}

// afterEnd has do called once the transaction has ended, whether by a commit, a rollback or a failure.
func (t *transaction) afterEnd(do func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onEnd = append(t.onEnd, do)
}

// end runs after the commit or the rollback. It calls the functions that were given to afterEnd, and closes the
// transaction's prepared writes.
func (t *transaction) end() {
	t.NoteUse() // a scope must not answer for a transaction that has ended
	t.mu.Lock()
	onEnd := t.onEnd
	t.onEnd = nil
	t.mu.Unlock()
	for _, do := range onEnd {
		do()
	}
	t.closeResender()
}

// GetDBConn implements gorm.GetDBConnector.
func (t *transaction) GetDBConn() (*sql.DB, error) { return conns.SQLDB(t.tx) }

// changesOr returns the transaction's change set. At the first write, it calls newChanges to make the set. The
// caller holds t.writing.
func (t *transaction) changesOr(newChanges func() *changes) *changes {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.changes == nil {
		t.changes = newChanges()
	}
	return t.changes
}

// startWrite runs before each write in the transaction. It widens the waiting read-backs whose rows the write could
// hide from them. If nonAtomic is true, it sets t.nonAtomic, and widens them all. The caller holds t.writing.
func (t *transaction) startWrite(w sqlscan.Write, nonAtomic bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.nonAtomic = t.nonAtomic || nonAtomic
	t.rowsOpen = nil
	if w.MayWriteRows() {
		t.wroteRows.Store(true)
	}
	t.readBacks = slices.DeleteFunc(t.readBacks, func(r *rowdiff.ReadBack) bool {
		spoiled := t.nonAtomic || w.Plain != nil && r.SpoiledBy(w.Plain)
		if spoiled {
			t.changes.widen([]*rowdiff.ReadBack{r})
		}
		return spoiled
	})
}

// readBackAtCommit keeps read-backs for Commit to run. It reports false if they cannot wait, or if there are too
// many, and the caller must then widen them. The caller holds t.writing.
func (t *transaction) readBackAtCommit(readBacks []*rowdiff.ReadBack) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.nonAtomic || len(t.readBacks) > maxReadBacks {
		return false
	}
	t.readBacks = append(t.readBacks, readBacks...)
	return true
}

// noteOpenRows remembers the rows that the program has just been given, so that Commit can tell whether the
// connection is free. Nil stands for a *sql.Row, which cannot be asked, and so counts as open.
func (t *transaction) noteOpenRows(rows *sql.Rows) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.rowsOpen = func() bool { return rows == nil || !rowsClosed(rows) }
}
