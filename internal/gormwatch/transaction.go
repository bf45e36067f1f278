package gormwatch

import (
	"database/sql"
	"slices"
	"sync"
	"sync/atomic"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/rowdiff"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// maxReadBacks bounds the selects that a transaction runs just before its commit.
const maxReadBacks = 1000

// transaction is an outermost transaction whose commit the plugin sees. What a
// savepoint rolls back stays in its change set, and is invalidated for nothing.
type transaction struct {
	gorm.Tx
	plugin  *Plugin
	diffTx  rowdiff.Tx
	onEnd   func()      // may be nil
	altered atomic.Bool // it has run DDL
	// alone is true if a second connection is of no use to it. One has failed, or would lack its settings.
	alone atomic.Bool

	// writing lets one write at a time use the connection, which takes no
	// statement while the plugin has rows open on it. It guards the next two.
	writing sync.Mutex
	ended   bool // MySQL has committed implicitly, and commits each statement from here on
	updates cascade.Updates

	mu        sync.Mutex // guards the fields below
	changes   *changes   // nil until the first write
	readBacks []*rowdiff.ReadBack
	// busy reports whether rows that the program was given may still be open.
	busy func() bool
}

func newTransaction(p *Plugin, tx gorm.Tx, opts *sql.TxOptions) *transaction {
	t := &transaction{Tx: tx, plugin: p, diffTx: rowdiff.Tx{Database: &p.database, Conn: tx, CommitIsSeen: true}}
	if opts != nil {
		t.diffTx.Isolation = opts.Isolation
	}
	return t
}

// Commit completes the change set, and commits between its Prepare and Finish.
func (t *transaction) Commit() error {
	defer t.end()
	t.mu.Lock()
	c, readBacks, busy := t.changes, t.readBacks, t.busy
	t.changes, t.readBacks = nil, nil
	t.mu.Unlock()
	if c == nil {
		return t.Tx.Commit()
	}
	// Commit closes any open rows, but a query beside them would break the connection.
	if busy != nil && busy() {
		c.widen(readBacks)
		return c.around(t.Tx, nil)
	}
	c.readBack(t.diffTx, readBacks)
	return c.around(t.Tx, t.Tx)
}

func (t *transaction) Rollback() error {
	defer t.end()
	return t.Tx.Rollback()
}

func (t *transaction) end() {
	if t.onEnd != nil {
		t.onEnd()
	}
	if t.altered.Load() {
		t.plugin.schemaChanged(nil)
	}
}

func (t *transaction) GetDBConn() (*sql.DB, error) { return sqlDB(t.Tx) }

// startWrite returns the transaction's changes, and calls newChanges to make them
// at its first write. It widens the read-backs that this write would spoil. The
// caller holds writing.
func (t *transaction) startWrite(w sqlscan.Write, newChanges func() *changes) *changes {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.changes == nil {
		t.changes = newChanges()
	}
	t.busy = nil
	t.readBacks = slices.DeleteFunc(t.readBacks, func(r *rowdiff.ReadBack) bool {
		spoiled := t.ended || w.Plain != nil && r.SpoiledBy(w.Plain)
		if spoiled {
			t.changes.widen([]*rowdiff.ReadBack{r})
		}
		return spoiled
	})
	return t.changes
}

// readBackAtCommit keeps read-backs for Commit, and reports false if it cannot.
// The caller holds writing.
func (t *transaction) readBackAtCommit(readBacks []*rowdiff.ReadBack) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended || len(t.readBacks) > maxReadBacks {
		return false
	}
	t.readBacks = append(t.readBacks, readBacks...)
	return true
}

// noteOpenRows takes the *sql.Rows or *sql.Row that the program was given.
func (t *transaction) noteOpenRows(dest any) {
	t.mu.Lock()
	defer t.mu.Unlock()
	rows, canProbe := dest.(*sql.Rows)
	t.busy = func() bool { return !canProbe || !rowsClosed(rows) }
}
