package writepath

import (
	"cmp"
	"database/sql"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// changes is the change set of one transaction, or of one statement outside any.
type changes struct {
	cache    *Cache
	database *monitor.Database
	db       *sql.DB // its pool; nil if that is not known
	intent   *invalidate.Intent

	mu       sync.Mutex // guards the fields below
	prepared bool
	set      *invalidate.ChangeSet
}

func (s *Statement) newChanges() *changes {
	return newChanges(s.cache, s.database, cmp.Or(conns.PoolOf(s.ConnPool), conns.PoolOf(s.handle.Pool)))
}

func newChanges(cache *Cache, database *monitor.Database, db *sql.DB) *changes {
	return &changes{cache: cache, database: database, db: db, intent: cache.Invalidator.NewIntent(), set: cache.Invalidator.NewChangeSet()}
}

// copy returns the same changes, to be reported apart.
func (c *changes) copy() *changes {
	c.mu.Lock()
	defer c.mu.Unlock()
	copied := newChanges(c.cache, c.database, c.db)
	copied.set.Absorb(c.set, copied.set.Catalog())
	return copied
}

// expect announces a statement's change before the statement takes its locks.
func (c *changes) expect(next *invalidate.ChangeSet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intent.Expect(c.set, next)
}

// matter reports whether they may concern cached data.
func (c *changes) matter() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cache.Invalidator.Matters(c.set)
}

// around commits a transaction between Prepare and Finish. Conn is the same
// transaction, or nil if it can take no more statements.
func (c *changes) around(tx gorm.TxCommitter, conn gorm.ConnPool) error {
	c.prepare(invalidate.Tracked)
	err := c.journal(conn)
	began := time.Now()
	if err == nil {
		err = tx.Commit()
	} else {
		_ = tx.Rollback() // the database has done so already
	}
	c.finishAfter(err, began)
	return err
}

// prepare opens the write intent, unless it is open.
func (c *changes) prepare(commit invalidate.Tracking) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.prepared {
		c.prepared = true
		c.intent.Prepare(c.set, commit)
	}
}

// journal adds the change set to its transaction if Redis has not recorded it. An
// error means that the transaction is lost.
func (c *changes) journal(tx gorm.ConnPool) error {
	if tx == nil || c.intent.Recorded() || !c.cache.hasJournalOn(tx) {
		return nil
	}
	written, err := c.cache.Journal.Write(tx, c.set)
	if written {
		c.intent.Journaled()
	}
	return err
}

// finish ends the intent. The write has succeeded whatever happens here, and what fails is sent later.
func (c *changes) finish() { _ = c.intent.Finish() }

// finishAfter finishes at once after a definite answer to a commit that was sent at some time.
// After a broken connection or a cancelled context, the server may still be at it.
func (c *changes) finishAfter(err error, sent time.Time) {
	if err == nil || errors.Is(err, sql.ErrTxDone) || !mayStillRun(err) || !c.matter() {
		c.finish()
	} else {
		c.finishWhen(c.serverHasEnded(sent), commitDelay)
	}
}

// note remembers the tables of a write, and returns those that are cached.
func (c *changes) note(w sqlscan.Write) (cached []*fleet.Table) {
	c.mu.Lock()
	defer c.mu.Unlock()
	catalog := c.set.Catalog()
	for _, name := range w.Tables {
		switch {
		case w.OnlyDeletes:
			c.set.WroteOnly(name)
		case w.Plain != nil && w.Plain.Verb != sqlscan.Insert:
			c.set.WroteOnly(name, slices.Collect(maps.Keys(w.Plain.Set))...)
		default:
			c.set.Wrote(name)
		}
		if t := catalog.Table(name); t != nil {
			cached = append(cached, t)
		}
	}
	if w.Anything {
		c.set.Wrote(fleet.AnyTable)
		cached = slices.AppendSeq(cached, maps.Values(catalog.Tables))
	}
	return cached
}

// recordReached records changes to any rows of some tables.
func (c *changes) recordReached(reached []sqlscan.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, change := range reached {
		anyValue := change.Inserts || change.Updates && change.Assigned == nil
		if anyValue {
			c.set.Wrote(change.Table)
		} else {
			c.set.WroteOnly(change.Table, change.Assigned...)
		}
		t := c.set.Catalog().Table(change.Table)
		if t == nil {
			continue
		}
		c.set.Deleted(t)
		for _, column := range t.Columns {
			if anyValue || change.Assigns(column.Lower()) {
				c.set.AddedUnknown(invalidate.Write{Table: t}, column)
			}
		}
	}
}

func (c *changes) currentCatalog() *fleet.Catalog {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.set.Catalog()
}

func (c *changes) record(set *invalidate.ChangeSet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.set.Merge(set)
}

// recordTables records that any row of these tables may have changed.
func (c *changes) recordTables(tables []*fleet.Table, onlyDeletes bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range tables {
		if onlyDeletes {
			c.set.Deleted(t)
		} else {
			c.set.Anything(t)
		}
	}
}

func (c *changes) readBack(tx rowdiff.Tx, readBacks []*rowdiff.ReadBack) {
	var set invalidate.ChangeSet
	for _, r := range readBacks {
		r.Run(tx, &set)
	}
	c.record(&set)
}

func (c *changes) widen(readBacks []*rowdiff.ReadBack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range readBacks {
		r.Widen(c.set)
	}
}
