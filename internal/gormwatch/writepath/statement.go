package writepath

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"slices"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/monitor"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/cascade"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/rowdiff"
)

// Call describes the run of a GORM callback that sends a statement.
type Call struct {
	Cache *Cache
	DB    *gorm.DB
	Chain conns.Chain
	Load  *readpath.Load // the load that the statement belongs to, or nil
}

// Statement stands in for the connection during one GORM callback, and so sees the SQL after GORM has built it and
// before it runs. To follow a statement is to learn, inside its transaction, which rows it has changed. There are
// three cases:
//
//   - In a transaction, the statement's rows are added to the transaction's change set, which is published around
//     the commit.
//   - Outside a transaction, if the SQL shows all the keys, the statement is its own commit, and runs between the
//     intent's Prepare and Finish.
//   - Outside a transaction, if keys must be learnt from the database, the plugin begins a transaction for the
//     statement, so that they are known before the commit.
//
// A Statement goes through these steps:
//
//  1. The callback calls ExecContext, QueryContext or QueryRowContext.
//  2. before parses the SQL. plan records what the SQL and the schema show, and follow readies a rowdiff.Diff to
//     learn the rest.
//  3. The SQL runs on the connection that before has returned.
//  4. End adds the rows that the Diff has learnt to the change set. If the plugin will see a later
//     commit, the set waits for transaction.Commit. Otherwise End has it published; see conclude.go.
type Statement struct {
	gorm.ConnPool
	watcher *Watcher
	handle  *conns.Handle
	cache   *Cache
	db      *gorm.DB
	chain   conns.Chain
	load    *readpath.Load // may be nil

	leavesRowsOpen bool // the caller reads the rows after the callback has returned
	hasRun         bool // the SQL ran before the plugin was told of it; see afterwards.go

	database *monitor.Database
	schema   *dbschema.Schema // nil if it is not known
	write    sqlscan.Write    // what the SQL itself says
	sentAt   time.Time

	changes *changes       // the change set that the statement adds to; nil if it writes nothing
	tables  []*fleet.Table // the cached tables among those that the SQL writes
	diff    *rowdiff.Diff  // nil unless the statement is followed in a transaction
	result  sql.Result     // nil unless the statement was sent with Exec

	traceAfter     func()    // reads the cascade's rows once the statement has run; may be nil
	cascadesInto   []string  // the tables that the statement may reach through foreign keys
	muted          bool      // the journal's triggers are silenced until End
	lockErr        error     // why the wait for SQLite's write lock has failed
	immediate      bool      // the statement writes to a table that has no transactions
	doesMore       bool      // it sets off something besides foreign keys, such as a trigger
	endConfiguring func()    // tells the monitor that its change of a setting is over; may be nil
	unreadable     bool      // it runs code that the plugin cannot read; see unreadable.go
	held           *sql.Conn // the connection that is reserved for such code; may be nil
	opens, ends    bool      // it is a hand-written BEGIN on the pool, or the matching COMMIT or ROLLBACK

	tx       gorm.ConnPool // the transaction that the statement runs in, without wrappers; nil outside one
	tracked  *transaction  // the same transaction, if the plugin will see its commit
	ownTx    gorm.ConnPool // the same transaction with its wrapper, if the plugin began it
	prepared bool          // the intent's Prepare came before the statement
	closed   func() bool   // reports whether rows that were left open have been closed; may be nil
}

// NewStatement returns a stand-in for conn, to be used for one statement. The caller must call End when the
// callback has returned, since the Statement may hold its transaction's lock until then.
func (w *Watcher) NewStatement(c Call, conn gorm.ConnPool) *Statement {
	return &Statement{
		ConnPool:       conn,
		watcher:        w,
		handle:         w.handle,
		cache:          c.Cache,
		db:             c.DB,
		chain:          c.Chain,
		load:           c.Load,
		leavesRowsOpen: c.Chain == conns.LeavesRowsOpen,
	}
}

// ExecContext implements gorm.ConnPool. A statement that is followed runs through its Diff, which may add a
// RETURNING clause. Here and below, MarkSeen keeps the plugin's pool from watching the SQL a second time.
func (s *Statement) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	conn, err := s.before(ctx, query, args)
	switch {
	case err != nil:
	case s.diff != nil:
		s.result, err = s.diff.Exec(conns.MarkSeen(ctx), conn, s.sqlToSend(query), args)
	default:
		s.result, err = conn.ExecContext(conns.MarkSeen(ctx), s.sqlToSend(query), args...)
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

// query sends a query on conn. If the caller will read the rows after the callback, it keeps a way to ask whether
// they have been closed.
func (s *Statement) query(ctx context.Context, conn gorm.ConnPool, query string, args []any) (*sql.Rows, error) {
	rows, err := conn.QueryContext(conns.MarkSeen(ctx), s.sqlToSend(query), args...)
	if s.leavesRowsOpen && err == nil {
		s.closed = func() bool { return rowsClosed(rows) }
		s.noteOpenRows(rows)
	}
	return rows, err
}

// QueryRowContext implements gorm.ConnPool. The row is always scanned after the callback has returned, so the
// statement cannot be followed, and only holdConnection can make before fail.
func (s *Statement) QueryRowContext(ctx context.Context, query string, args ...any) (row *sql.Row) {
	s.leavesRowsOpen = true
	conn, err := s.before(ctx, query, args)
	if s.unreadable { // the held connection is released when the rows close, which a *sql.Row does not show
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
		return s.ConnPool.QueryRowContext(conns.MarkSeen(ctx), s.sqlToSend(query), args...)
	}
	row, s.closed = queryRowWatched(conns.MarkSeen(ctx), s.ConnPool, s.sqlToSend(query), args)
	return row
}

// noteOpenRows tells the statement's transaction, if the plugin wraps it, that the program has been given open
// rows.
func (s *Statement) noteOpenRows(rows *sql.Rows) {
	if tx, ok := conns.Unprepared(s.ConnPool).(*transaction); ok {
		tx.noteOpenRows(rows)
	}
}

// sqlToSend returns query, with a space added if it may write and goes through GORM's cache of prepared statements.
// That cache is keyed by the SQL, and the program may send the same SQL to it directly. The program must then get a
// prepared statement that is watched (see prepared.go), while this one is watched already. The space keeps the two
// apart.
func (s *Statement) sqlToSend(query string) string {
	switch s.ConnPool.(type) {
	case *gorm.PreparedStmtDB, *gorm.PreparedStmtTX:
		if !onlyReads(s.write) {
			return query + " "
		}
	}
	return query
}

// before parses the SQL, does all that must come before the statement runs, and returns the connection to run it
// on.
func (s *Statement) before(ctx context.Context, query string, args []any) (gorm.ConnPool, error) {
	conn, err := s.plan(ctx, sqlscan.Writes(query, args, s.handle.Dialect))
	if err != nil || !s.unreadable {
		return conn, err
	}
	return s.holdConnection(ctx, conn)
}

// plan records in the change set what the SQL and the schema show, and readies a Diff to learn the rest. It returns
// the connection to run the statement on, which may be a transaction that the plugin has just begun.
func (s *Statement) plan(ctx context.Context, w sqlscan.Write) (gorm.ConnPool, error) {
	s.write = w
	s.sentAt = time.Now()
	s.tx = conns.BareTx(s.ConnPool)
	s.database = s.handle.DatabaseOn(s.cache.Monitor, s.ConnPool)
	s.noteBegin(w)

	// Add what triggers, functions and foreign keys may do. An ordinary SELECT goes no further than this.
	r := s.reachOf(ctx, &w)
	s.noteSession(w, &r)
	s.noteWrite(ctx, w, r)
	w.Anything = w.Anything || r.Anything
	s.doesMore = r.Fires || r.Anything || len(r.Changes) > 0
	affectsTx := s.tx != nil && (w.Commits || w.Alters)
	if len(w.Tables)+len(r.Changes) == 0 && !w.Anything && !affectsTx {
		return s.ConnPool, nil
	}

	// Record the tables, and the changes whose rows cannot be learnt.
	s.joinChanges()
	if s.tracked != nil {
		mayCommit := w.Commits || r.Anything && s.handle.Dialect == sqlscan.MySQL
		s.tracked.startWrite(w, mayCommit || r.Immediate)
	}
	s.immediate = r.Immediate
	s.tables = s.changes.noteTables(w)
	s.changes.recordReached(r.Changes)
	if w.Anything {
		s.changes.recordTables(s.tables, false)
		w.Plain = nil
	}
	conn, err := s.follow(ctx, w, r.cascade)
	if conn != nil || err != nil {
		return conn, err
	}

	// The statement is not followed. Outside a transaction it is its own commit, so the intent must open now.
	s.prepared = s.tx == nil && s.changes.matters()
	switch {
	case s.prepared && s.leavesRowsOpen:
		s.changes.prepare(invalidate.Untracked) // it commits when its rows are closed
	case s.prepared:
		s.changes.prepare(invalidate.Tracked)
		return s.beginForJournal(ctx, w), nil
	}
	return s.ConnPool, nil
}

// noteSession tells the monitor and the transaction what the statement, its triggers and its functions may do to
// the connection's settings and temporary tables. It sets r.Anything for a write to a temporary table that may pass
// the write on.
func (s *Statement) noteSession(w sqlscan.Write, r *reach) {
	created, writesUnread := s.database.FollowTemporaries(w)
	r.Anything = r.Anything || writesUnread
	s.unreadable = s.unreadable || s.runsUnreadable(w, *r)
	if tx, ok := conns.Unprepared(s.ConnPool).(*transaction); ok && (w.Configures || len(r.Settings) > 0) {
		tx.noSecondConn.Store(true)
	}
	if slices.Contains(w.Settings, "serializable") {
		s.database.Rows.MaySerialize.Store(true)
	}
	settings := slices.Concat(w.Settings, r.Settings)
	temporary := slices.Concat(created, r.Temporary)
	if len(settings)+len(temporary) > 0 {
		s.endConfiguring = s.database.Configuring(settings, temporary)
	}
}

// noteWrite keeps a handler's response from being cached if the handler has sent this statement and it may write.
func (s *Statement) noteWrite(ctx context.Context, w sqlscan.Write, r reach) {
	if s.chain == conns.Writes || len(w.Tables)+len(r.Changes) > 0 {
		s.load.DeclineWriter(ctx)
	}
}

// joinChanges sets s.changes, unless it is set: to the change set of the statement's transaction if the plugin will
// see the commit, and otherwise to a new one. In the first case it locks the transaction's writing mutex, which End
// unlocks.
func (s *Statement) joinChanges() {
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

// canBeFollowed reports whether the plugin can use the connection both just before and just after the statement.
func (s *Statement) canBeFollowed() bool { return !s.leavesRowsOpen && !s.hasRun }

// follow arranges for the rows of the statement and of its cascade to be learnt in a transaction, and returns the
// connection of that transaction. If the statement is to run without being followed, follow records what the SQL
// alone shows, and returns nil.
func (s *Statement) follow(ctx context.Context, w sqlscan.Write, all *cascade.Cascade) (gorm.ConnPool, error) {
	var diff *rowdiff.Diff
	if w.Plain == nil {
		s.changes.recordTables(s.tables, w.OnlyDeletes)
	} else if len(s.tables) > 0 {
		diff = rowdiff.New(w.Plain, s.tables[0], s.handle.Dialect, s.db.Statement)
	}
	caused, traceable := s.planCascade(all)
	traceable = traceable && w.Plain != nil
	toMute := s.tablesToMute(w)
	needsTx := traceable || len(toMute) > 0 || diff != nil && diff.NeedsRows()
	conn, err := s.transactionFor(ctx, needsTx)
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
		waitsForCommit := s.tracked != nil && !s.tracked.nonAtomic
		if waitsForCommit && caused == nil && !diff.NeedsRows() { // the SQL shows every key
			s.changes.expect(diff.Expected())
		}
		s.diff = diff
		err = diff.Before(ctx, s.diffTx())
	}
	err = cmp.Or(err, s.lockErr)
	if err != nil {
		return conn, err
	}
	return conn, s.mute(ctx, toMute)
}

// transactionFor returns the transaction in which the statement is to be followed: the one that it is in, or else a
// new one if needsTx is true. It returns nil if the statement cannot or need not be followed.
func (s *Statement) transactionFor(ctx context.Context, needsTx bool) (gorm.ConnPool, error) {
	switch {
	case !s.canBeFollowed():
		return nil, nil
	case s.tx != nil:
		return s.ConnPool, nil
	case s.handle.HandWrittenBegin.Load() || !needsTx || s.immediate:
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
		s.tracked.writing.Lock()                                  // until End
		s.tracked.changesOr(func() *changes { return s.changes }) // the new transaction takes over the change set
	}
	return conn, nil
}

// diffTx describes the statement's transaction and table to package rowdiff.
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

// End completes the statement. It must be called when the callback has returned or panicked, whether or not any SQL
// was sent. It adds the statement's rows to the change set, and has the set published unless a later commit will do
// that. Errors are added to the call's *gorm.DB.
func (s *Statement) End(panicked bool) {
	if s.tracked != nil {
		defer s.tracked.writing.Unlock()
	}
	if s.endConfiguring != nil {
		s.endConfiguring()
	}
	s.unmute()
	if s.unreadable {
		s.compareSession()
	}
	if s.changes != nil {
		tookEffect := s.after(panicked)
		s.conclude(tookEffect)
	}
	s.noteEnd()
	if s.write.Alters {
		s.schemaChanged(s.write)
	}
}

// after adds the rows of a statement that was followed to the change set, and
// reports whether the statement took effect.
func (s *Statement) after(panicked bool) (tookEffect bool) {
	// First returns ErrRecordNotFound for a write that has succeeded and returned no row.
	failed := s.db.Error != nil && !errors.Is(s.db.Error, gorm.ErrRecordNotFound)
	// A statement that fails changes nothing, if its table has transactions. But the error may also come from
	// scanning the rows of a statement that has run.
	ran := !failed || s.db.RowsAffected > 0 || s.immediate
	switch {
	case s.diff == nil || !ran:
	case panicked || failed:
		s.changes.recordTables(s.tables, false)
	default:
		set, readBacks := s.diff.After(rowdiff.Outcome{RowsAffected: s.db.RowsAffected, Result: s.result})
		s.changes.record(set)
		s.runOrKeep(readBacks)
	}
	if s.traceAfter != nil && ran {
		s.traceAfter()
	}
	return ran && !panicked
}
