// Package writepath watches every statement that GORM sends, and invalidates the cached rows that it changes around
// the outermost commit:
//
//  1. Statement. A Statement stands in for the connection and sees the finished SQL, which package sqlscan parses.
//  2. Change set. Package rowdiff finds the keys of the changed rows, and package cascade the rows that foreign
//     keys reach. Both are added to the transaction's change set.
//  3. Prepare. A write intent stops those rows from being served. If the SQL shows the rows, the intent is opened
//     before the statement runs. If Redis does not record the intent, the change set goes into the journal's table.
//  4. Commit. No GORM callback runs after an explicit commit, so pool.go wraps the connection pool, and with it
//     each transaction.
//  5. Finish. The change is published, and the intent ends.
//
// Start in statement.go for steps 1 and 2. Then read transaction.Commit in transaction.go, and changes.around in
// changes.go, for steps 3 to 5.
//
// The package reads SQL rather than GORM's clauses, so every form of write, raw ones included, takes this one path.
// SQL that is not understood invalidates all that it could reach, according to the schema that package monitor
// keeps. Writes that bypass GORM are seen only by the journal's triggers.
package writepath

import (
	"log/slog"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
)

// Cache holds the parts of an open cache that a write needs.
type Cache struct {
	Invalidator *invalidate.Invalidator
	Journal     *journal.Journal
	Monitor     *monitor.Monitor
	Tasks       *background.Group
	Logger      *slog.Logger
	// BeginLocks is true if a transaction may take a lock as it begins.
	BeginLocks bool
}

// Watcher follows the writes on one handle, and does nothing while it has no Cache. It is safe for concurrent use.
type Watcher struct {
	handle   *conns.Handle
	cache    atomic.Pointer[Cache]
	prepared preparedWrites
}

// NewWatcher returns a Watcher of handle that has no Cache yet.
func NewWatcher(handle *conns.Handle) *Watcher { return &Watcher{handle: handle} }

// Attach has the Watcher report writes to cache. It returns false, and changes nothing, if a Cache is attached
// already.
func (w *Watcher) Attach(cache *Cache) bool { return w.cache.CompareAndSwap(nil, cache) }

// Detach stops reporting writes to the attached Cache.
func (w *Watcher) Detach() { w.cache.Store(nil) }

// Cache returns the attached Cache, or nil.
func (w *Watcher) Cache() *Cache { return w.cache.Load() }
