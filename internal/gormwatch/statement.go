package gormwatch

import (
	"context"
	"database/sql"
	"errors"
	"sync"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// statement stands in for the connection during one GORM callback, and so sees
// the SQL after GORM has built it and before it runs.
type statement struct {
	gorm.ConnPool
	plugin         *Plugin
	sink           Sink
	db             *gorm.DB
	leavesRowsOpen bool

	journal *journal      // nil if nothing was written
	tx      gorm.ConnPool // the transaction that the statement runs in, if any
	ownTx   bool          // begun here, so that rows can be read before the commit
	tracker *tracker      // nil unless the statement is followed row by row
	settle  func()        // set if the change is held from before the statement
	result  sql.Result
	turn    *sync.Mutex // held, if set
}

func (p *Plugin) watch(db *gorm.DB, next func(*gorm.DB), leavesRowsOpen bool) {
	sink := p.sink.Load()
	if sink == nil || db.Error != nil || db.DryRun {
		next(db)
		return
	}
	s := &statement{ConnPool: db.Statement.ConnPool, plugin: p, sink: *sink, db: db, leavesRowsOpen: leavesRowsOpen}
	db.Statement.ConnPool = s
	panicked := true
	defer func() {
		db.Statement.ConnPool = s.ConnPool
		if s.turn != nil {
			defer s.turn.Unlock()
		}
		if s.journal != nil {
			s.finish(panicked)
		}
	}()
	next(db)
	panicked = false
}

func (s *statement) ExecContext(ctx context.Context, query string, args ...any) (_ sql.Result, err error) {
	conn, err := s.start(ctx, query, args)
	if err != nil {
		return nil, err
	}
	s.result, err = conn.ExecContext(ctx, query, args...)
	return s.result, err
}

func (s *statement) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	conn, err := s.start(ctx, query, args)
	if err != nil {
		return nil, err
	}
	return conn.QueryContext(ctx, query, args...)
}

func (s *statement) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	s.leavesRowsOpen = true
	conn, _ := s.start(ctx, query, args) // only following a statement can fail, and open rows are not followed
	return conn.QueryRowContext(ctx, query, args...)
}

// start returns the connection that the statement is to run on.
func (s *statement) start(ctx context.Context, query string, args []any) (gorm.ConnPool, error) {
	w := sqlscan.Writes(query, args, s.plugin.dialect)
	s.tx = unprepared(s.ConnPool)
	if w.Begins && s.tx == nil {
		s.plugin.handWritten.Store(true)
	}
	commits := w.Commits && s.plugin.dialect == sqlscan.MySQL
	if len(w.Tables) == 0 && !w.Anything && !commits {
		return s.ConnPool, nil
	}
	if ours, ok := s.tx.(*transaction); ok {
		s.turn = &ours.turn
		s.turn.Lock()
		ours.ended = ours.ended || commits
		s.journal = ours.journalFor(s.sink)
	} else {
		s.journal = newJournal(s.sink)
	}
	cached := s.journal.note(w)
	if len(cached) == 0 {
		return s.ConnPool, nil
	}
	var set change.Set
	if w.Plain == nil {
		for _, t := range cached {
			if w.OnlyDeletes {
				set.Deleted(t)
			} else {
				set.Anything(t)
			}
		}
	} else {
		t := &tracker{plain: w.Plain, table: cached[0], dialect: s.plugin.dialect, set: &set}
		if conn, err := s.follow(ctx, t); conn != nil || err != nil {
			return conn, err
		}
		t.after(outcome{}) // all that the SQL alone tells
	}
	s.journal.record(&set)
	if s.tx == nil {
		s.settle = s.journal.hold(s.leavesRowsOpen)
	}
	return s.ConnPool, nil
}

// follow readies the tracker, and returns no connection if it cannot read rows
// in the statement's transaction.
func (s *statement) follow(ctx context.Context, t *tracker) (gorm.ConnPool, error) {
	conn := s.ConnPool
	if s.leavesRowsOpen {
		return nil, nil
	}
	if s.tx == nil {
		if s.plugin.handWritten.Load() || !t.mayNeedRows() {
			return nil, nil
		}
		tx, err := s.plugin.begin(ctx, conn, nil)
		if err == gorm.ErrInvalidTransaction { //nolint:errorlint // GORM's own test for a pool without transactions
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		conn, s.tx, s.ownTx = tx, unprepared(tx), true
		if ours, ok := s.tx.(*transaction); ok {
			ours.journal = s.journal
		}
	}
	t.rows = &rowReader{ctx: ctx, plugin: s.plugin, tx: s.tx, stmt: s.db.Statement, table: t.table, tableSQL: t.plain.TableSQL}
	if err := t.before(s.db.Statement); err != nil {
		return nil, err
	}
	s.tracker = t
	return conn, nil
}

func (s *statement) finish(panicked bool) {
	db := s.db
	// A statement that fails changes nothing, but scanning its rows can fail after it has run.
	failed := db.Error != nil && !errors.Is(db.Error, gorm.ErrRecordNotFound) // First says that of a write
	ran := !failed || db.RowsAffected > 0
	if t := s.tracker; t != nil && ran {
		if panicked || failed {
			t.set.Anything(t.table)
		} else {
			t.after(outcome{known: true, affected: db.RowsAffected, result: s.result, stmt: db.Statement})
			if t.rows.fatal != nil {
				_, ran = db.AddError(t.rows.fatal), false
			}
		}
		s.journal.record(t.set)
	}
	s.end(ran && !panicked)
}

// end settles the journal, unless a commit that the plugin will see does that.
func (s *statement) end(succeeded bool) {
	j := s.journal
	tx, ours := s.tx.(*transaction)
	switch committer, _ := s.tx.(gorm.TxCommitter); {
	case s.ownTx && !succeeded:
		_ = committer.Rollback() // the statement's error is the one to report
	case s.ownTx && ours:
		_ = s.db.AddError(committer.Commit())
	case s.ownTx:
		settle := j.hold(false)
		err := committer.Commit()
		j.settleAfter(settle, err)
		_ = s.db.AddError(err)
	case ours && tx.ended:
		j.hold(false)()
	case ours:
	case s.tx != nil && !j.set.Empty():
		j.settleWhen(j.hold(true), transactionEnded(s.tx), unseenCommit)
	case s.settle != nil && s.leavesRowsOpen && s.db.Error == nil:
		j.settleWhen(s.settle, rowsClosed(s.db.Statement.Dest), 0)
	case s.settle != nil:
		j.settleAfter(s.settle, s.db.Error)
	default: // nothing was cached when the statement began
		j.hold(false)()
	}
}
