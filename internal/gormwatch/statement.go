package gormwatch

import (
	"cmp"
	"context"
	"database/sql"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/rowdiff"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// statement stands in for the connection during one GORM callback, and so sees
// the SQL after GORM has built it and before it runs. There are three cases:
//
//   - In a transaction, the statement's rows are added to its change set.
//   - Outside one, if the SQL tells all, the statement is its own commit, and
//     runs between Prepare and Finish.
//   - Outside one, if rows must be learnt from the database, the plugin opens a
//     transaction for it, so that they are known before the commit.
type statement struct {
	gorm.ConnPool
	plugin         *Plugin
	cache          *Cache
	db             *gorm.DB
	leavesRowsOpen bool // the caller reads the rows after the callback has returned

	changes *changes         // nil if nothing was written
	tables  []*cluster.Table // the cached ones among those written
	diff    *rowdiff.Diff    // nil unless the statement is followed in a transaction
	result  sql.Result       // nil unless it was sent with Exec

	afterwards   func()   // reads its cascade's rows once it has run; may be nil
	cascadesInto []string // the tables within reach of its cascade
	muted        bool     // the journal's triggers are silent
	lockErr      error    // the wait for SQLite's write lock has failed
	alters       bool     // it is DDL
	opens, ends  bool     // it is a hand-written BEGIN or its end, on the pool

	tx       gorm.ConnPool // the transaction that it runs in, if any
	tracked  *transaction  // the same, if the plugin will see its commit
	ownTx    bool          // the plugin began it
	prepared bool          // the write intents were placed before the statement
	closed   func() bool   // reports whether rows that were left open are closed
}

// watch runs a GORM callback with a statement in place of its connection. The
// callback builds the SQL and calls one of the three methods below, each of which
// starts with before. When the callback returns, after and conclude follow.
func (p *Plugin) watch(db *gorm.DB, next func(*gorm.DB), leavesRowsOpen bool) {
	cache := p.cache.Load()
	if cache == nil || db.Error != nil || db.DryRun {
		next(db)
		return
	}
	s := &statement{ConnPool: db.Statement.ConnPool, plugin: p, cache: cache, db: db, leavesRowsOpen: leavesRowsOpen}
	db.Statement.ConnPool = s
	panicked := true
	defer func() {
		db.Statement.ConnPool = s.ConnPool
		if s.tracked != nil {
			defer s.tracked.writing.Unlock()
		}
		if s.unmute(); s.changes != nil {
			s.conclude(s.after(panicked))
		}
		if s.alters {
			p.schemaChanged(s.tx)
		}
		s.noteEnd()
	}()
	next(db)
	panicked = false
}

func (s *statement) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	conn, err := s.before(ctx, query, args)
	switch {
	case err != nil:
	case s.diff != nil:
		s.result, err = s.diff.Exec(ctx, conn, query, args)
	default:
		s.result, err = conn.ExecContext(ctx, query, args...)
	}
	return s.result, err
}

func (s *statement) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	conn, err := s.before(ctx, query, args)
	if err != nil {
		return nil, err
	}
	rows, err := conn.QueryContext(ctx, query, args...)
	if s.leavesRowsOpen && err == nil {
		s.closed = func() bool { return rowsClosed(rows) }
	}
	return rows, err
}

func (s *statement) QueryRowContext(ctx context.Context, query string, args ...any) (row *sql.Row) {
	s.leavesRowsOpen = true
	_, _ = s.before(ctx, query, args) // only following a statement can fail, and open rows are not followed
	if !s.prepared {
		return s.ConnPool.QueryRowContext(ctx, query, args...)
	}
	row, s.closed = queryRowWatched(ctx, s.ConnPool, query, args)
	return row
}

// before reads the SQL, records what it tells or readies a Diff to learn the
// rest, and returns the connection that it is to run on.
func (s *statement) before(ctx context.Context, query string, args []any) (gorm.ConnPool, error) {
	dialect := s.plugin.database.Dialect
	w := sqlscan.Writes(query, args, dialect)
	if s.tx = unprepared(s.ConnPool); w.Begins && s.tx == nil {
		s.plugin.handWrittenBegin.Store(true)
	}
	if tx, ok := s.tx.(*transaction); ok && w.Configures {
		tx.alone.Store(true)
	}
	s.alters = w.Alters
	s.noteBegin(w)
	commits := w.Commits && dialect == sqlscan.MySQL
	if len(w.Tables) == 0 && !w.Anything && !commits {
		return s.ConnPool, nil
	}
	s.join(w, commits)
	s.tables = s.changes.note(w)
	if conn, err := s.follow(ctx, w); conn != nil || err != nil {
		return conn, err
	}
	if s.prepared = s.tx == nil && s.changes.matter(); s.prepared && s.leavesRowsOpen {
		s.changes.prepare(invalidate.Untracked) // it commits when its rows are closed
	} else if s.prepared {
		s.changes.prepare(invalidate.Tracked)
		return s.beginForJournal(ctx, w), nil
	}
	return s.ConnPool, nil
}

// join finds the change set that the statement belongs to.
func (s *statement) join(w sqlscan.Write, commitsImplicitly bool) {
	own := func() *changes {
		if s.changes == nil {
			return newChanges(s.cache)
		}
		return s.changes
	}
	if s.tracked, _ = s.tx.(*transaction); s.tracked == nil {
		s.changes = own()
		return
	}
	s.tracked.writing.Lock()
	s.tracked.ended = s.tracked.ended || commitsImplicitly
	s.changes = s.tracked.startWrite(w, own)
}

// follow readies the statement's rows, and those of its cascade, to be learnt in a
// transaction, and returns that. If there is none, it records what the SQL tells.
func (s *statement) follow(ctx context.Context, w sqlscan.Write) (gorm.ConnPool, error) {
	var diff *rowdiff.Diff
	if w.Plain == nil {
		s.changes.recordTables(s.tables, w.OnlyDeletes)
	} else if len(s.tables) > 0 {
		diff = rowdiff.New(w.Plain, s.tables[0], s.plugin.database.Dialect, s.db.Statement)
	}
	caused, traceable := s.planCascade(ctx, w)
	if s.lockErr != nil {
		return nil, s.lockErr
	}
	mutable := s.mutableTables(w)
	conn, err := s.transactionFor(ctx, w, traceable || len(mutable) > 0 || diff != nil && diff.NeedsRows())
	if err != nil {
		return nil, err
	}
	if conn != nil && traceable {
		s.traceCascade(ctx, caused, w)
	} else if caused != nil {
		s.changes.record(caused.Widen())
	}
	switch {
	case diff == nil || s.lockErr != nil:
	case conn == nil:
		s.changes.record(diff.FromSQL())
	default:
		s.diff, err = diff, diff.Before(ctx, s.diffTx())
	}
	if err = cmp.Or(err, s.lockErr); err != nil {
		return conn, err
	}
	return conn, s.mute(ctx, mutable)
}

// transactionFor returns a connection in whose transaction the statement's rows
// can be learnt, or nil if they cannot or need not be.
func (s *statement) transactionFor(ctx context.Context, w sqlscan.Write, needsRows bool) (gorm.ConnPool, error) {
	switch {
	case s.leavesRowsOpen:
		return nil, nil
	case s.tx != nil:
		return s.ConnPool, nil
	case s.plugin.handWrittenBegin.Load() || !needsRows:
		return nil, nil
	}
	conn, err := s.plugin.begin(ctx, s.ConnPool, nil)
	if err == gorm.ErrInvalidTransaction { //nolint:errorlint // GORM's own test for a pool without transactions
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	s.tx, s.ownTx = unprepared(conn), true
	s.join(w, false)
	return conn, nil
}

func (s *statement) diffTx() rowdiff.Tx {
	if s.tracked != nil {
		return s.tracked.diffTx
	}
	return rowdiff.Tx{Database: &s.plugin.database, Conn: s.tx}
}

// after adds the rows of a statement that was followed to the change set, and
// reports whether the statement took effect.
func (s *statement) after(panicked bool) (tookEffect bool) {
	failed := s.db.Error != nil && !errors.Is(s.db.Error, gorm.ErrRecordNotFound) // First says that of a write
	// A statement that fails changes nothing, but scanning its rows can fail after it has run.
	ran := !failed || s.db.RowsAffected > 0
	switch {
	case s.diff == nil || !ran:
	case panicked || failed:
		s.changes.recordTables(s.tables, false)
	default:
		set, readBacks := s.diff.After(rowdiff.Outcome{RowsAffected: s.db.RowsAffected, Result: s.result})
		s.changes.record(set)
		if !s.plugin.database.ReadsBackAtCommit() {
			s.changes.readBack(s.diffTx(), readBacks)
		} else if len(readBacks) > 0 && !s.tracked.readBackAtCommit(readBacks) { // there are none unless it is tracked
			s.changes.widen(readBacks)
		}
	}
	if s.afterwards != nil && ran {
		s.afterwards()
	}
	return ran && !panicked
}

// conclude sees to it that the change set is prepared and finished.
func (s *statement) conclude(tookEffect bool) {
	c := s.changes
	switch tx, _ := s.tx.(gorm.TxCommitter); {
	case s.ownTx:
		s.endOwnTransaction(tx, tookEffect)
	case s.tracked != nil && !s.tracked.ended:
		// The usual case: transaction.Commit will do both.
	case s.tracked == nil && s.tx != nil && c.matter():
		// The transaction will commit out of sight, so the intents are placed now.
		if c.prepare(invalidate.Untracked); tookEffect && !s.leavesRowsOpen {
			_ = s.db.AddError(c.journal(s.tx))
		}
		c.finishWhen(transactionEnded(s.tx), commitDelay)
	case s.prepared && s.closed != nil:
		// A lone statement that commits when the program closes its rows.
		c.finishWhen(s.closed, 0)
	case s.prepared:
		// A lone statement that has committed.
		c.finishAfter(s.db.Error)
	default:
		// MySQL has committed implicitly, or the table was not cached when the
		// statement began, and may be by now.
		c.prepare(invalidate.Tracked)
		c.finish()
	}
}

func (s *statement) endOwnTransaction(tx gorm.TxCommitter, commit bool) {
	switch {
	case !commit:
		_ = tx.Rollback() // the statement's error is the one to report
		if s.prepared {
			s.changes.finish()
		}
	case s.tracked != nil:
		_ = s.db.AddError(tx.Commit())
	default: // it was begun for the journal, or is of a type that cannot be wrapped
		_ = s.db.AddError(s.changes.around(tx, s.tx))
	}
}
