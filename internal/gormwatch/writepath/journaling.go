package writepath

import (
	"context"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// hasJournalOn reports whether the journal is usable, and is in conn's database. A connection of dbresolver's may
// be to another database.
func (c *Cache) hasJournalOn(conn gorm.ConnPool) bool {
	if !c.Journal.Usable() {
		return false
	}
	db, err := conns.SQLDB(conn)
	return err == nil && c.Journal.Serves(db)
}

// tablesToMute returns the tables whose journal triggers need not record the statement, because the plugin will
// publish its rows. There are none if the statement may do more than the plugin can follow.
func (s *Statement) tablesToMute(w sqlscan.Write) []string {
	if w.Plain == nil || !s.canBeFollowed() {
		return nil
	}
	nothingIsCached := len(s.changes.currentCatalog().Tables) == 0
	if nothingIsCached || !s.cache.hasJournalOn(s.ConnPool) {
		return nil
	}
	if s.doesMore || w.Plain.CallsUnknownFunction() {
		return nil
	}
	return s.cache.Journal.CanMute(append(s.cascadesInto, w.Plain.Table))
}

// mute silences the journal's triggers on the tables until unmute, but only if the plugin will see the commit.
func (s *Statement) mute(ctx context.Context, tables []string) (err error) {
	if len(tables) > 0 && s.tracked != nil && !s.tracked.nonAtomic {
		s.muted, err = s.cache.Journal.Mute(ctx, s.tx, tables)
	}
	return err
}

// unmute undoes mute. If that fails it rolls the transaction back, since a commit would leave the triggers muted
// for every writer.
func (s *Statement) unmute() {
	if !s.muted {
		return
	}
	s.muted = false
	if err := s.cache.Journal.Unmute(s.tx, s.ownTx != nil); err != nil {
		_ = s.db.AddError(err)
		_ = s.tracked.tx.Rollback() // the error above is the one to report
	}
}

// beginForJournal begins a transaction for a lone statement whose intent Redis has not recorded, so that the
// journal's row can commit together with the statement. It returns the connection to run the statement on, which is
// the original one if no transaction is needed or possible.
func (s *Statement) beginForJournal(ctx context.Context, w sqlscan.Write) gorm.ConnPool {
	// Such a statement may end a transaction, refuse to run in one, or take effect without it.
	unfit := w.Several || w.Anything || w.Alters || w.Commits || s.hasRun || s.immediate
	if unfit || s.handle.HandWrittenBegin.Load() || s.changes.intent.Recorded() || !s.cache.Journal.Usable() {
		return s.ConnPool
	}
	conn, err := s.watcher.begin(ctx, s.ConnPool, nil)
	if err != nil { // the statement reports what is wrong, or is journaled after it has run
		return s.ConnPool
	}
	s.tx, s.ownTx = conns.BareTx(conn), conns.Unprepared(conn)
	return conn
}

// noteBegin watches for a transaction that the program opens by sending BEGIN as SQL. On a pool, such a program
// counts on getting the same connection for each statement. So until noteEnd sees the transaction end, background
// work stays off the pool, and scopes answer nothing.
func (s *Statement) noteBegin(w sqlscan.Write) {
	if w.Begins && s.tx == nil {
		s.handle.HandWrittenBegin.Store(true)
	}
	if !w.Opens && !w.Ends || s.tx != nil {
		return
	}
	if conns.PoolOf(s.ConnPool) == nil { // the statement has a connection of its own, so the pool is not affected
		return
	}
	s.opens, s.ends = w.Opens, !w.Opens
	if s.opens {
		s.handle.InHandWritten.Store(true)
		s.cache.Journal.Pause()
		s.cache.Monitor.Pause()
	}
}

// noteEnd undoes noteBegin once a hand-written transaction has ended, or has failed to begin.
func (s *Statement) noteEnd() {
	if s.ends || s.opens && s.db.Error != nil {
		s.handle.InHandWritten.Store(false)
		s.cache.Journal.Resume()
		s.cache.Monitor.Resume()
	}
}

// JournalChanged has the journal checked again, after its table or its triggers were installed or removed on conn.
func (w *Watcher) JournalChanged(conn gorm.ConnPool) {
	cache := w.Cache()
	if cache == nil {
		return
	}
	cache.Journal.SchemaChanged()
	switch tx := conns.Unprepared(conn).(type) {
	case nil:
		cache.Journal.Refresh()
	case *transaction:
		tx.afterEnd(cache.Journal.SchemaChanged)
	}
}
