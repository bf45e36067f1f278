package journal

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/store"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/keytext"
)

const (
	// One instance reads the table every readEvery, or at every second such step; see turns.go. One instance
	// surveys the database every surveyEvery.
	readEvery   = 300 * time.Millisecond
	surveyEvery = 5 * time.Second

	// A page holds more rows than are invalidated one by one, so that even the first page of a bulk load
	// invalidates the whole table.
	pageRows  = invalidate.MaxKeys + 5000
	pageBytes = 16 << 20
)

// Cache is the cache as the reader sees it.
type Cache struct {
	Invalidator *invalidate.Invalidator
	// Turns holds the keys by which the instances take turns. Their names start with Key.
	Turns store.Store
	Key   string
	// Health counts the outages of the cache's servers, and reports whether background work can reach them.
	Health func() (outages uint64, up bool)
	// OwnCatalog is true without Redis, where the catalog has only this instance's lookups.
	OwnCatalog bool
	// Startup is how long the reader waits before its first read. With OwnCatalog, that gives the program time to
	// declare the lookups whose entries are still in the store from an earlier run.
	Startup time.Duration
	Tasks   *background.Group
}

// reader reports the changes in the table's rows to the cache, and then deletes the rows.
//
// It reads from the lowest id each time, since ids do not commit in order. While it has reported rows left to
// delete, it reads only the gaps between their ids and the rows after the last.
type reader struct {
	*Journal
	cache   Cache
	name    string
	started time.Time
	// caughtUp is one more than the count of outages at the last read of the whole table, or 0 if there has been no
	// such read.
	caughtUp atomic.Uint64

	mu       sync.Mutex // held through a step, and guards the fields below
	surveyed time.Time
	failing  bool   // the last step could not read or prune the table
	rested   bool   // the last step did not ask for the turn
	outages  uint64 // the count of outages at the last read
	after    int64  // the last id that was read
	reported reported
	batches  batcher
}

// Start reports the rows that are waiting in the table, and then keeps reading it in the background.
func (j *Journal) Start(cache Cache) {
	r := &j.reader
	r.cache = cache
	r.name = keytext.Random()
	r.started, r.surveyed = time.Now(), time.Now()
	r.step(startWait, false)
	cache.Tasks.Go(func() {
		for cache.Tasks.Sleep(readEvery) {
			j.poolGate.between(0, func() { r.step(queryTimeout, false) })
		}
	})
}

// Refresh surveys the database at once, so that the Journal sees what Install or Remove has just done.
func (j *Journal) Refresh() { j.reader.step(startWait, true) }

// CaughtUp reports whether the whole table has been read since the count of outages reached the given number. Until
// then the table may hold changes from an instance that died during the last outage. Without a usable table it
// reports true.
func (j *Journal) CaughtUp(outages uint64) bool {
	return !j.Usable() || j.reader.caughtUp.Load() == outages+1
}

// step does one round of the reader's work: it surveys the database if that is due or refresh is true, reads the
// table if it is this instance's turn, and deletes the rows that have been reported.
func (r *reader) step(timeout time.Duration, refresh bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ctx, cancel := context.WithTimeout(r.cache.Tasks.Context(), timeout)
	defer cancel()
	old := r.state.Load()
	switch {
	case old.private && !refresh:
	case refresh || old.exists && old.altered != r.altered.Load():
		r.survey(ctx)
	case time.Since(r.surveyed) >= surveyEvery:
		r.surveyInTurn(ctx)
	}
	s := r.state.Load()
	if !s.usable || refresh {
		r.caughtUp.Store(0)
	}
	if !s.usable {
		r.reported = reported{}
		return
	}
	err := r.readInTurn(ctx, s)
	if !r.hasNoLookups() {
		err = errors.Join(err, r.deleteReported(ctx, s))
	}
	if err != nil && !r.failing && ctx.Err() == nil {
		r.logger.Warn("ginshield: the journal cannot be read or pruned; trying again", "error", err)
	}
	r.failing = err != nil
}

// hasNoLookups reports whether this process only writes, and has no Redis through which to pass changes on. Such a
// process leaves the rows to the one that has the lookups.
func (r *reader) hasNoLookups() bool {
	return r.cache.OwnCatalog && r.cache.Invalidator.NothingIsCached()
}

// readAll reports, a page at a time, the rows that this instance has not reported yet. whole is true if it has
// reached the end of the table.
func (r *reader) readAll(ctx context.Context, s *state) (whole bool, err error) {
	late := ""
	if len(r.reported.ids) > 0 && s.dialect != sqlscan.SQLite {
		late = " OR " + r.reported.gaps()
	}
	for more := true; more; late = "" {
		var page []row
		page, more, err = r.readPage(ctx, s, late)
		if err != nil {
			return false, err
		}
		sent, err := r.report(ctx, s, page)
		if !sent {
			return false, err
		}
	}
	return true, nil
}

// report sends the changes of a page to the cache, and reports whether they were sent. It returns no error for a
// failure of the cache's own servers, since those are logged elsewhere.
func (r *reader) report(ctx context.Context, s *state, page []row) (sent bool, err error) {
	if !r.cache.Invalidator.CatalogIsCurrent() {
		return false, nil
	}
	if len(page) > 0 {
		set := r.cache.Invalidator.NewChangeSet()
		if err := r.batches.add(ctx, r.db, s, page, set); err != nil {
			return false, err
		}
		if r.cache.Invalidator.Forward(set) != nil {
			return false, nil
		}
		r.after = max(r.after, page[len(page)-1].id)
		r.reported.add(page)
	}
	if len(r.reported.ids) > 0 { // keep the turn, since another reader would report these rows again
		r.seizeTurn("read", strconv.FormatInt(r.after, 10), 2*readEvery)
	}
	return true, nil
}

// readPage returns a page of the rows after the last one read, and reports whether more may follow. or is "", or "
// OR " and a condition that selects further rows.
func (r *reader) readPage(ctx context.Context, s *state, or string) (page []row, more bool, err error) {
	var conn gorm.ConnPool = r.db
	if s.serializable {
		tx, err := r.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return nil, false, err
		}
		defer tx.Rollback() //nolint:errcheck // it has only read
		conn = tx
	}
	query := fmt.Sprintf("SELECT id, format, kind, table_name, data FROM %s WHERE id > %s%s ORDER BY id LIMIT %d",
		s.table(), s.placeholder(), or, pageRows)
	rows, err := conn.QueryContext(ctx, query, r.after)
	if err != nil {
		return nil, false, err
	}
	defer rows.Close()
	size := 0
	for size < pageBytes && rows.Next() {
		var next row
		if err := rows.Scan(&next.id, &next.format, &next.kind, &next.table, &next.data); err != nil {
			return nil, false, err
		}
		page = append(page, next)
		size += len(next.data)
	}
	return page, len(page) == pageRows || size >= pageBytes, rows.Err()
}
