package writepath

import (
	"context"

	"github.com/ginshield/ginshield/internal/gormwatch/conns"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// hasJournalOn reports whether a connection reaches the journal. One of dbresolver's may be to another database.
func (c *Cache) hasJournalOn(conn gorm.ConnPool) bool {
	if !c.Journal.Usable() {
		return false
	}
	db, err := conns.SQLDB(conn)
	return err == nil && c.Journal.Serves(db)
}

// mutableTables returns those whose triggers need not report the statement, because the plugin will.
func (s *Statement) mutableTables(w sqlscan.Write) []string {
	if w.Plain == nil || !s.canBeFollowed() || len(s.changes.currentCatalog().Tables) == 0 || !s.cache.hasJournalOn(s.ConnPool) {
		return nil
	}
	if s.doesMore || w.Plain.CallsUnknownFunction() {
		return nil
	}
	return s.cache.Journal.Mutable(append(s.cascadesInto, w.Plain.Table))
}

// mute silences those triggers, if the plugin will see the commit.
func (s *Statement) mute(ctx context.Context, tables []string) (err error) {
	if len(tables) > 0 && s.tracked != nil && !s.tracked.ended {
		s.muted, err = s.cache.Journal.Mute(ctx, s.tx, tables)
	}
	return err
}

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

// beginForJournal gives a lone statement that Redis has not recorded a transaction, which the
// journal's row can join. It returns the connection that the statement is to run on.
func (s *Statement) beginForJournal(ctx context.Context, w sqlscan.Write) gorm.ConnPool {
	unfit := w.Several || w.Anything || w.Alters || w.Commits || s.hasRun || s.immediate // it may end a transaction, or refuse to run in one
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

// noteBegin keeps background work off the pool, and scopes off the cache, from a hand-written BEGIN until noteEnd.
func (s *Statement) noteBegin(w sqlscan.Write) {
	if w.Begins && s.tx == nil {
		s.handle.HandWrittenBegin.Store(true)
	}
	if !w.Opens && !w.Ends || s.tx != nil {
		return
	}
	if conns.PoolOf(s.ConnPool) == nil { // it has a connection to itself
		return
	}
	s.opens, s.ends = w.Opens, !w.Opens
	if s.opens {
		s.handle.InHandWritten.Store(true)
		s.cache.Journal.Pause()
		s.cache.Monitor.Pause()
	}
}

func (s *Statement) noteEnd() {
	if s.ends || s.opens && s.db.Error != nil {
		s.handle.InHandWritten.Store(false)
		s.cache.Journal.Resume()
		s.cache.Monitor.Resume()
	}
}

// JournalChanged has the journal checked again, after it or its triggers were installed or removed on conn.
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
		tx.afterwards(cache.Journal.SchemaChanged)
	}
}
