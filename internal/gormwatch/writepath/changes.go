package writepath

import (
	"cmp"
	"database/sql"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// changes is the change set of one transaction, or of one statement outside a transaction, together with its write
// intent. It goes through these steps:
//
//  1. Statements add to the set with noteTables and the record methods. expect may announce a part of it early.
//  2. prepare opens the intent, just before the commit. Once their read leases have run out, no instance serves
//     the changed rows.
//  3. journal writes the set into the transaction, but only if Redis has not recorded the intent.
//  4. The database commits.
//  5. finish publishes the set and ends the intent, so that the rows can be cached again.
//
// The method around does steps 2 to 5 for a transaction. See invalidate.Intent for why both 2 and 5 are needed.
type changes struct {
	cache    *Cache
	database *monitor.Database
	db       *sql.DB // the database's pool; nil if it is not known
	intent   *invalidate.Intent

	mu       sync.Mutex // guards the fields below
	prepared bool       // prepare has been called
	set      *invalidate.ChangeSet
}

// newChanges returns an empty change set for the statement's database.
func (s *Statement) newChanges() *changes {
	return newChanges(s.cache, s.database, cmp.Or(conns.PoolOf(s.ConnPool), conns.PoolOf(s.handle.Pool)))
}

func newChanges(cache *Cache, database *monitor.Database, db *sql.DB) *changes {
	return &changes{
		cache:    cache,
		database: database,
		db:       db,
		intent:   cache.Invalidator.NewIntent(),
		set:      cache.Invalidator.NewChangeSet(),
	}
}

// copy returns the changes so far with an intent of their own, so that they can be published before the commit.
func (c *changes) copy() *changes {
	c.mu.Lock()
	defer c.mu.Unlock()
	copied := newChanges(c.cache, c.database, c.db)
	copied.set.Absorb(c.set, copied.set.Catalog())
	return copied
}

// expect opens the intent for what a statement is about to change. That moves the round trip to Redis from the
// commit, when the transaction holds its row locks, to before the statement takes them.
func (c *changes) expect(next *invalidate.ChangeSet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intent.Expect(c.set, next)
}

// matters reports whether the changes may concern cached data.
func (c *changes) matters() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cache.Invalidator.Matters(c.set)
}

// around commits tx between the intent's Prepare and Finish. Conn is the same transaction, on which the journal's
// row is written if one is needed. It is nil if the transaction can take no more statements.
func (c *changes) around(tx gorm.TxCommitter, conn gorm.ConnPool) error {
	c.prepare(invalidate.Tracked)
	err := c.journal(conn)
	began := time.Now()
	if err == nil {
		err = tx.Commit()
	} else {
		_ = tx.Rollback() // the database has rolled back already, and this frees the connection
	}
	c.finishAfter(err, began)
	return err
}

// prepare opens the write intent for the whole set. Calls after the first do nothing.
func (c *changes) prepare(commit invalidate.Tracking) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.prepared {
		c.prepared = true
		c.intent.Prepare(c.set, commit)
	}
}

// journal writes the change set into the journal's table within tx, if Redis has not recorded the intent. Other
// instances then learn of the change even if this one dies after the commit. An error means that the database has
// rolled tx back.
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

// finish publishes the change set and ends the intent. It ignores an error, because the write's outcome is settled,
// and the invalidator keeps what it could not send and sends it later.
func (c *changes) finish() { _ = c.intent.Finish() }

// finishAfter calls finish after a commit that was sent at the given time and returned err. If the answer is
// definite, it does so at once. After a broken connection or a cancelled context the server may still commit, so
// the intent stays open until the server is seen to have ended; see untracked.go.
func (c *changes) finishAfter(err error, sent time.Time) {
	if err == nil || errors.Is(err, sql.ErrTxDone) || !mayStillRun(err) || !c.matters() {
		c.finish()
	} else {
		c.finishWhen(c.serverHasEnded(sent), commitDelay)
	}
}

// noteTables adds the tables and columns that w writes to the set, whether they are cached or not, in case
// something starts to cache them before the commit. It records no rows. It returns the tables that are cached.
func (c *changes) noteTables(w sqlscan.Write) (cached []*fleet.Table) {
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

// recordReached records the changes that triggers and functions make. Their rows are not known, so every row of
// each table counts as changed.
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
		c.set.AnyRowChanged(t) // any row may have changed; the loop adds the columns that may have new keys
		for _, column := range t.Columns {
			if anyValue || change.Assigns(column.Lower()) {
				c.set.AddedUnknown(invalidate.Write{Table: t}, column)
			}
		}
	}
}

// currentCatalog returns the catalog that the set is recorded against, which says what tables and columns are
// cached.
func (c *changes) currentCatalog() *fleet.Catalog {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.set.Catalog()
}

// record adds the changed rows in set to the change set.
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
			c.set.AnyRowChanged(t)
		} else {
			c.set.Anything(t)
		}
	}
}

// readBack runs the read-backs in tx, and records the keys that they find.
func (c *changes) readBack(tx rowdiff.Tx, readBacks []*rowdiff.ReadBack) {
	var set invalidate.ChangeSet
	for _, r := range readBacks {
		r.Run(tx, &set)
	}
	c.record(&set)
}

// widen gives up on the read-backs, and records their columns as changed in rows that are not known.
func (c *changes) widen(readBacks []*rowdiff.ReadBack) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range readBacks {
		r.Widen(c.set)
	}
}
