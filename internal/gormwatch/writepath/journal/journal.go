// Package journal keeps the cache's one table in the database. A row in it says that something
// has changed. The row commits together with that change, so no crash can keep one and lose the other.
//
// Rows (row.go) come from two kinds of writer. An instance that cannot reach Redis adds its
// change set to the transaction (write.go). Triggers add the keys of the rows that
// other programs change (install.go, and a file for each database). Writes that the
// plugin follows are reported through Redis, and are kept from the triggers (mute.go).
//
// The instances take turns (turns.go) to read the table (reader.go). The reader
// reports the changes as a writer would, and then deletes the rows (prune.go). After any failure
// the rows stay in the table, and reporting a change twice costs only a load. A periodic
// survey (survey.go) checks that the table and the triggers are still in place.
//
// Start in row.go, and then at reader.step.
package journal

import (
	"context"
	"database/sql"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/background"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

const (
	// prefix starts the name of all that this package creates in a database.
	prefix    = "ginshield_"
	tableName = prefix + "journal"

	// queryTimeout bounds work in the background, and startWait the work that a caller waits for at start-up.
	queryTimeout = 30 * time.Second
	startWait    = 2 * time.Second
	// writeWait is how long a caller waits for a write to the journal outside its own transaction. After that, the
	// write goes on in the background.
	writeWait = 250 * time.Millisecond
)

// Journal is one instance's use of the table, which may not exist. It is safe for concurrent use.
type Journal struct {
	db      *sql.DB // nil if the pool does not expose its *sql.DB
	dialect sqlscan.Dialect
	logger  *slog.Logger
	writes  *background.Group // the writes in the background, which outlive the cache's own tasks

	state   atomic.Pointer[state]
	altered atomic.Uint64 // counts the DDL that this instance has run
	backlog backlog
	joining chan int64 // the result of a CountJoin that was not waited for; only the heartbeat uses it
	reader  reader

	writeGate, poolGate gate                   // see Begin and Pause
	resume              atomic.Pointer[func()] // leaves poolGate; nil unless paused
}

// Open returns the Journal of a database, and looks for the table. It never fails: if the table is missing, the
// Journal is not Usable, and the cache works without it.
func Open(db *sql.DB, dialect sqlscan.Dialect, logger *slog.Logger) *Journal {
	j := &Journal{db: db, dialect: dialect, logger: logger, writes: background.NewGroup()}
	j.reader.Journal = j
	j.state.Store(&state{})
	ctx, cancel := context.WithTimeout(context.Background(), startWait)
	defer cancel()
	j.survey(ctx)
	if !j.state.Load().exists {
		logger.Info("ginshield: the database has no journal; " +
			"with cacheaside.InstallJournal a crash would not empty the cache, " +
			"and with cacheaside.InstallTriggers it would see other programs' writes")
	}
	return j
}

// Usable reports whether the table exists, and this instance may read and write it.
func (j *Journal) Usable() bool { return j.state.Load().usable }

// HasTriggersOn reports whether every write to a table is journaled, whoever makes it.
func (j *Journal) HasTriggersOn(table string) bool {
	s := j.state.Load()
	isTable := func(name string) bool { return sqlscan.TableName(name) == table }
	return s.usable && s.complete[table] && !slices.ContainsFunc(s.missing, isTable)
}

// Serves reports whether the table is usable, and is in the database of this pool.
func (j *Journal) Serves(db *sql.DB) bool { return db == j.db && j.Usable() }

// Close waits for the writes that have begun.
func (j *Journal) Close() {
	j.writes.Stop()
	j.writes.Wait()
}
