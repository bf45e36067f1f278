package writepath

import (
	"cmp"
	"context"
	"database/sql"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// Call is the run of a GORM callback that sends a statement.
type Call struct {
	Cache *Cache
	DB    *gorm.DB
	Chain conns.Chain
	Load  *readpath.Load // the one that the statement belongs to, or nil
}

// Statement stands in for the connection during one GORM callback, and so sees
// the SQL after GORM has built it and before it runs. There are three cases:
//
//   - In a transaction, the statement's rows are added to its change set.
//   - Outside one, if the SQL tells all, the statement is its own commit, and
//     runs between Prepare and Finish.
//   - Outside one, if rows must be learnt from the database, the plugin opens a
//     transaction for it, so that they are known before the commit.
type Statement struct {
	gorm.ConnPool
	watcher *Watcher
	handle  *conns.Handle
	cache   *Cache
	db      *gorm.DB
	kind    conns.Chain
	load    *readpath.Load // may be nil

	leavesRowsOpen bool // the caller reads the rows after the callback has returned
	hasRun         bool // the plugin is told of it only afterwards

	database *monitor.Database
	schema   *dbschema.Schema // nil if it is not known
	write    sqlscan.Write
	sentAt   time.Time

	changes *changes       // nil if nothing was written
	tables  []*fleet.Table // the cached ones among those written
	diff    *rowdiff.Diff  // nil unless the statement is followed in a transaction
	result  sql.Result     // nil unless it was sent with Exec

	afterwards   func()    // reads its cascade's rows once it has run; may be nil
	cascadesInto []string  // the tables within reach of its cascade
	muted        bool      // the journal's triggers are silent
	lockErr      error     // the wait for SQLite's write lock has failed
	immediate    bool      // it writes a table without transactions
	doesMore     bool      // it sets off something besides its foreign keys
	configured   func()    // ends its change of a setting; may be nil
	unread       bool      // it runs code that cannot be read; see unread.go
	held         *sql.Conn // the connection that it has been given for that reason; may be nil
	opens, ends  bool      // it is a hand-written BEGIN or its end, on the pool

	tx       gorm.ConnPool // the transaction that it runs in, if any, without wrappers
	tracked  *transaction  // the same, if the plugin will see its commit
	ownTx    gorm.ConnPool // the same with the wrapper, if the plugin began it
	prepared bool          // the write intents were placed before the statement
	closed   func() bool   // reports whether rows that were left open are closed
}

// NewStatement returns a stand-in for a connection. The callback builds the SQL and calls one of the
// three methods below, each of which starts with before. When the callback returns, End must follow.
func (w *Watcher) NewStatement(c Call, conn gorm.ConnPool) *Statement {
	return &Statement{
		ConnPool:       conn,
		watcher:        w,
		handle:         w.handle,
		cache:          c.Cache,
		db:             c.DB,
		kind:           c.Chain,
		load:           c.Load,
		leavesRowsOpen: c.Chain == conns.HandsOut,
	}
}

// ExecContext implements gorm.ConnPool.
func (s *Statement) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	conn, err := s.before(ctx, query, args)
	switch {
	case err != nil:
	case s.diff != nil:
		s.result, err = s.diff.Exec(conns.MarkSeen(ctx), conn, s.marked(query), args)
	default:
		s.result, err = conn.ExecContext(conns.MarkSeen(ctx), s.marked(query), args...)
	}
	return s.result, err
}

// QueryContext implements gorm.ConnPool.
func (s *Statement) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	conn, err := s.before(ctx, query, args)
	if err != nil {
		return nil, err
	}
	return s.query(ctx, conn, query, args)
}

func (s *Statement) query(ctx context.Context, conn gorm.ConnPool, query string, args []any) (*sql.Rows, error) {
	rows, err := conn.QueryContext(conns.MarkSeen(ctx), s.marked(query), args...)
	if s.leavesRowsOpen && err == nil {
		s.closed = func() bool { return rowsClosed(rows) }
		s.noteOpenRows(rows)
	}
	return rows, err
}

// QueryRowContext implements gorm.ConnPool.
func (s *Statement) QueryRowContext(ctx context.Context, query string, args ...any) (row *sql.Row) {
	s.leavesRowsOpen = true
	conn, err := s.before(ctx, query, args)
	if s.unread { // whose rows must be seen to close
		player := replay.NewPlayer()
		defer player.Close()
		var rows *sql.Rows
		if err == nil {
			rows, err = s.query(ctx, conn, query, args) //nolint:rowserrcheck // the relay does
		}
		if err != nil {
			return player.Row(nil, err)
		}
		return player.Row(readset.Relay(rows), nil)
	}
	s.noteOpenRows(nil)
	if !s.prepared {
		return s.ConnPool.QueryRowContext(conns.MarkSeen(ctx), s.marked(query), args...)
	}
	row, s.closed = queryRowWatched(conns.MarkSeen(ctx), s.ConnPool, s.marked(query), args)
	return row
}

func (s *Statement) noteOpenRows(rows *sql.Rows) {
	if tx, ok := conns.Unprepared(s.ConnPool).(*transaction); ok {
		tx.noteOpenRows(rows)
	}
}

// marked keeps a write apart, in GORM's cache of prepared statements, from the same SQL as the program
// sends it there itself. That one must get a statement that is watched, and this one must not.
func (s *Statement) marked(query string) string {
	switch s.ConnPool.(type) {
	case *gorm.PreparedStmtDB, *gorm.PreparedStmtTX:
		if !onlyReads(s.write) {
			return query + " "
		}
	}
	return query
}

// before reads the SQL, and returns the connection that it is to run on.
func (s *Statement) before(ctx context.Context, query string, args []any) (gorm.ConnPool, error) {
	conn, err := s.plan(ctx, sqlscan.Writes(query, args, s.handle.Dialect))
	if err != nil || !s.unread {
		return conn, err
	}
	return s.holdConnection(ctx, conn)
}

// plan records what the SQL and the schema tell, or readies a Diff to learn the rest.
func (s *Statement) plan(ctx context.Context, w sqlscan.Write) (gorm.ConnPool, error) {
	s.write, s.sentAt = w, time.Now()
	s.tx, s.database = conns.BareTx(s.ConnPool), s.handle.DatabaseOn(s.cache.Monitor, s.ConnPool)
	s.noteBegin(w)
	r := s.reachOf(ctx, &w)
	s.noteSession(w, &r)
	s.noteWrite(ctx, w, r)
	w.Anything = w.Anything || r.Anything
	s.doesMore = r.Fires || r.Anything || len(r.Changes) > 0
	affectsTx := s.tx != nil && (w.Commits || w.Alters)
	if len(w.Tables)+len(r.Changes) == 0 && !w.Anything && !affectsTx {
		return s.ConnPool, nil
	}

	s.join()
	if s.tracked != nil {
		s.tracked.startWrite(w, w.Commits || r.Immediate || r.Anything && s.handle.Dialect == sqlscan.MySQL)
	}
	s.immediate = r.Immediate
	s.tables = s.changes.note(w)
	s.changes.recordReached(r.Changes)
	if w.Anything {
		s.changes.recordTables(s.tables, false)
		w.Plain = nil
	}
	if conn, err := s.follow(ctx, w, r.cascade); conn != nil || err != nil {
		return conn, err
	}
	s.prepared = s.tx == nil && s.changes.matter()
	switch {
	case s.prepared && s.leavesRowsOpen:
		s.changes.prepare(invalidate.Untracked) // it commits when its rows are closed
	case s.prepared:
		s.changes.prepare(invalidate.Tracked)
		return s.beginForJournal(ctx, w), nil
	}
	return s.ConnPool, nil
}

// noteSession follows what the statement, its triggers and its functions may do to its connection.
func (s *Statement) noteSession(w sqlscan.Write, r *reach) {
	created, writesUnread := s.database.FollowTemporaries(w)
	r.Anything = r.Anything || writesUnread
	s.unread = s.unread || s.runsUnread(w, *r)
	if tx, ok := conns.Unprepared(s.ConnPool).(*transaction); ok && (w.Configures || len(r.Settings) > 0) {
		tx.alone.Store(true)
	}
	if slices.Contains(w.Settings, "serializable") {
		s.database.Rows.MaySerialize.Store(true)
	}
	settings, temporary := slices.Concat(w.Settings, r.Settings), slices.Concat(created, r.Temporary)
	if len(settings)+len(temporary) > 0 {
		s.configured = s.database.Configuring(settings, temporary)
	}
}

// noteWrite tells a handler's load of a statement that may change something.
func (s *Statement) noteWrite(ctx context.Context, w sqlscan.Write, r reach) {
	if s.kind == conns.Writes || len(w.Tables)+len(r.Changes) > 0 {
		s.load.DeclineWriter(ctx)
	}
}

// join finds the change set that the statement belongs to, unless it has one.
func (s *Statement) join() {
	if s.changes != nil {
		return
	}
	s.tracked, _ = conns.Unprepared(s.ConnPool).(*transaction)
	if s.tracked == nil {
		s.changes = s.newChanges()
		return
	}
	s.tracked.writing.Lock()
	s.changes = s.tracked.changesOr(s.newChanges)
}

func (s *Statement) canBeFollowed() bool { return !s.leavesRowsOpen && !s.hasRun }

// follow readies the statement's rows, and those of its cascade, to be learnt in a
// transaction, and returns that. If there is none, it records what the SQL tells.
func (s *Statement) follow(ctx context.Context, w sqlscan.Write, all *cascade.Cascade) (gorm.ConnPool, error) {
	var diff *rowdiff.Diff
	if w.Plain == nil {
		s.changes.recordTables(s.tables, w.OnlyDeletes)
	} else if len(s.tables) > 0 {
		diff = rowdiff.New(w.Plain, s.tables[0], s.handle.Dialect, s.db.Statement)
	}
	caused, traceable := s.planCascade(all)
	traceable = traceable && w.Plain != nil
	mutable := s.mutableTables(w)
	conn, err := s.transactionFor(ctx, traceable || len(mutable) > 0 || diff != nil && diff.NeedsRows())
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
		if s.tracked != nil && !s.tracked.ended && caused == nil && !diff.NeedsRows() {
			s.changes.expect(diff.Expected())
		}
		s.diff, err = diff, diff.Before(ctx, s.diffTx())
	}
	err = cmp.Or(err, s.lockErr)
	if err != nil {
		return conn, err
	}
	return conn, s.mute(ctx, mutable)
}

// transactionFor returns a connection in whose transaction the statement's rows
// can be learnt, or nil if they cannot or need not be.
func (s *Statement) transactionFor(ctx context.Context, needsRows bool) (gorm.ConnPool, error) {
	switch {
	case !s.canBeFollowed():
		return nil, nil
	case s.tx != nil:
		return s.ConnPool, nil
	case s.handle.HandWrittenBegin.Load() || !needsRows || s.immediate:
		return nil, nil
	}
	conn, err := s.watcher.begin(ctx, s.ConnPool, nil)
	if err == gorm.ErrInvalidTransaction { //nolint:errorlint // GORM's own test for a pool without transactions
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	s.tx, s.ownTx = conns.BareTx(conn), conns.Unprepared(conn)
	s.tracked, _ = s.ownTx.(*transaction)
	if s.tracked != nil {
		s.tracked.writing.Lock()
		s.tracked.changesOr(func() *changes { return s.changes })
	}
	return conn, nil
}

func (s *Statement) diffTx() rowdiff.Tx {
	tx := rowdiff.Tx{Database: &s.database.Rows, Conn: s.tx, CommitIsSeen: s.tracked != nil}
	if s.tracked != nil {
		tx.Isolation = s.tracked.isolation
	}
	if p := s.write.Plain; s.schema != nil && p != nil {
		tx.Table = s.schema.Find(p.Named)
	}
	return tx
}
