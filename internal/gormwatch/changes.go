package gormwatch

import (
	"database/sql"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/rowdiff"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// changes is the change set of one transaction, or of one statement outside any.
//
// It also remembers which tables were written, cached or not, because a lookup
// can be declared while a transaction is open:
//
//  1. A transaction updates a row of a table that nothing caches.
//  2. An instance declares a lookup of that table, and caches the old row.
//  3. The transaction commits, with nothing in its change set.
//
// So what the catalog has gained on a table since the first write is
// invalidated whole.
type changes struct {
	cache  *Cache
	intent *invalidate.Intent // set by prepare

	mu       sync.Mutex       // guards the fields below
	catalog  *cluster.Catalog // what set was recorded against
	set      invalidate.ChangeSet
	written  map[string]bool
	anything bool // any table may have been written
}

func newChanges(cache *Cache) *changes {
	return &changes{cache: cache, catalog: cache.Catalog(), written: map[string]bool{}}
}

// around runs a commit between Prepare and Finish.
func (c *changes) around(commit func() error) error {
	c.prepare(invalidate.Tracked)
	err := commit()
	c.finishAfter(err)
	return err
}

// prepare places the write intents.
func (c *changes) prepare(commit invalidate.Tracking) {
	c.record(c.newlyCached())
	c.intent = c.cache.Invalidator.Prepare(&c.set, commit)
}

// finish deletes them. The write has succeeded whatever happens here, and a
// failure leaves a flush pending.
func (c *changes) finish() {
	_ = c.cache.Invalidator.Invalidate(c.newlyCached())
	_ = c.intent.Finish()
}

// finishAfter finishes at once after a definite answer to the commit. After a
// broken connection or a cancelled context, the commit may still be on its way.
func (c *changes) finishAfter(err error) {
	if err == nil || c.set.Empty() || errors.Is(err, sql.ErrTxDone) || !mayStillRun(err) {
		c.finish()
	} else {
		c.finishWhen(func() bool { return true }, commitDelay)
	}
}

// note remembers the tables of a write, and returns those that are cached.
func (c *changes) note(w sqlscan.Write) (cached []*cluster.Table) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.anything = c.anything || w.Anything
	for _, name := range w.Tables {
		c.written[name] = true
		if t := c.catalog.Table(name); t != nil {
			cached = append(cached, t)
		}
	}
	if w.Anything {
		for _, t := range c.catalog.Tables {
			cached = append(cached, t)
		}
	}
	return cached
}

func (c *changes) currentCatalog() *cluster.Catalog {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.catalog
}

func (c *changes) record(set *invalidate.ChangeSet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.set.Merge(set)
}

// recordTables records that any row of these tables may have changed.
func (c *changes) recordTables(tables []*cluster.Table, onlyDeletes bool) {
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
		r.Widen(&c.set)
	}
}

// newlyCached covers the written tables that have gained a lookup since the last call.
func (c *changes) newlyCached() *invalidate.ChangeSet {
	c.mu.Lock()
	defer c.mu.Unlock()
	late := &invalidate.ChangeSet{}
	if now := c.cache.Catalog(); now != c.catalog {
		names := slices.Collect(maps.Keys(c.written))
		if c.anything {
			names = slices.AppendSeq(names, maps.Keys(now.Tables))
		}
		for _, name := range names {
			if gained := now.Table(name).Since(c.catalog.Table(name)); gained != nil {
				late.Anything(gained)
			}
		}
		c.catalog = now
	}
	return late
}
