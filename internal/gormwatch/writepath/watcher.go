// Package writepath watches every statement that GORM sends, and invalidates the cached rows that it changes around
// the outermost commit:
//
//  1. Statement. statement.go sees the finished SQL, and package sqlscan reads it.
//  2. Change set. Package rowdiff finds the keys of the changed rows, and package cascade those that foreign keys
//     reach. They are added to the transaction's change set, in changes.go.
//  3. Prepare. A write intent stops those rows from being served. Where the SQL shows them, it is opened before the
//     statement. If that fails, the change set goes into package journal's table.
//  4. Commit. No GORM callback runs after an explicit one, so pool.go wraps the connection pool to see it.
//  5. Finish. The change is published, and the intent ends.
//
// Steps 3 to 5 are changes.around. The package reads SQL rather than GORM's clauses, so every form of write, raw
// ones included, takes this one path. SQL that it does not understand invalidates all that it could reach, by the
// schema that package monitor keeps. Writes that bypass GORM are seen only by the journal's triggers.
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

// Cache is the cache as a writer sees it.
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

// NewWatcher returns one without a Cache.
func NewWatcher(handle *conns.Handle) *Watcher { return &Watcher{handle: handle} }

// Attach has writes reported to cache. It reports false if the Watcher has a Cache already.
func (w *Watcher) Attach(cache *Cache) bool { return w.cache.CompareAndSwap(nil, cache) }

// Detach stops the reports.
func (w *Watcher) Detach() { w.cache.Store(nil) }

// Cache returns the one that is attached, or nil.
func (w *Watcher) Cache() *Cache { return w.cache.Load() }
