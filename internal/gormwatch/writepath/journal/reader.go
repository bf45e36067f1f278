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
	// One instance reads the table every readEvery, or every second one, and one surveys the database every surveyEvery.
	readEvery   = 300 * time.Millisecond
	surveyEvery = 5 * time.Second

	// A page has more rows than are invalidated one by one, so that the first of a bulk load is widened.
	pageRows  = invalidate.MaxKeys + 5000
	pageBytes = 16 << 20
)

// Cache is the cache as the reader sees it.
type Cache struct {
	Invalidator *invalidate.Invalidator
	// Turns holds the keys, starting with Key, by which the instances take turns.
	Turns store.Store
	Key   string
	// Health counts the outages of the cache's servers, and reports whether background work can reach them.
	Health func() (outages uint64, up bool)
	// OwnCatalog is true without Redis, where the catalog has only this instance's lookups.
	OwnCatalog bool
	// Startup is how long it may then take to declare those that have entries from before.
	Startup time.Duration
	Tasks   *background.Group
}

// reader reports the table's rows, and deletes them.
//
// It reads from the lowest id each time, since ids do not commit in order. While it has
// rows left to delete, it reads the gaps between those and goes on from the last.
type reader struct {
	*Journal
	cache   Cache
	name    string
	started time.Time
	// caughtUp is one more than the count of outages since which the whole table has been read.
	caughtUp atomic.Uint64

	mu       sync.Mutex // held through a step, and guards the fields below
	surveyed time.Time
	failing  bool
	rested   bool // it did not ask for the turn at the last step
	outages  uint64
	after    int64 // the last id that was read
	reported reported
	batches  batcher
}

// Start reads what is waiting in the table, and goes on doing so in the background.
func (j *Journal) Start(cache Cache) {
	r := &j.reader
	r.cache, r.name, r.started, r.surveyed = cache, keytext.Random(), time.Now(), time.Now()
	r.step(startWait, false)
	cache.Tasks.Go(func() {
		for cache.Tasks.Sleep(readEvery) {
			j.poolGate.between(0, func() { r.step(queryTimeout, false) })
		}
	})
}

// Refresh takes note at once of what Install or Remove has done.
func (j *Journal) Refresh() { j.reader.step(startWait, true) }

// CaughtUp reports whether the table has been read since so many outages. Until
// then it may hold changes from an instance that died during the last.
func (j *Journal) CaughtUp(outages uint64) bool {
	return !j.Usable() || j.reader.caughtUp.Load() == outages+1
}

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

// hasNoLookups is true of a process that only writes, and has no Redis to pass changes on
// through. It leaves the rows to the process that has the lookups.
func (r *reader) hasNoLookups() bool {
	return r.cache.OwnCatalog && r.cache.Invalidator.NothingIsCached()
}

// readAll reports the rows that this instance has not, a page at a time.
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
		if sent, err := r.report(ctx, s, page); !sent {
			return false, err
		}
	}
	return true, nil
}

// report sends the changes of a page. It gives no error for the cache's own servers, which log theirs.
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
	if len(r.reported.ids) > 0 { // another reader would report them again
		r.seizeTurn("read", strconv.FormatInt(r.after, 10), 2*readEvery)
	}
	return true, nil
}

// readPage returns rows after the last one read, and those that a further condition adds.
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
	query := fmt.Sprintf("SELECT id, format, kind, table_name, data FROM %s WHERE id > %s%s ORDER BY id LIMIT %d", s.table(), s.placeholder(), or, pageRows)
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
		page, size = append(page, next), size+len(next.data)
	}
	return page, len(page) == pageRows || size >= pageBytes, rows.Err()
}
