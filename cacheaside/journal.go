package cacheaside

import (
	"errors"
	"fmt"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/writepath/journal"
)

// InstallJournal creates the table ginshield_journal, unless it exists. Call it with your migrations. Every
// cache on the database uses the table from then on.
//
// A writer that cannot reach Redis records its changes in the journal, in the same transaction as the write.
// So other instances hear of the changes within a second, and an instance that dies invalidates only the rows
// that it was writing, rather than the whole cache. While Redis answers, writes add nothing to the table.
//
// While Redis is away, some writes can be journaled only just after their commit, so a kill in between hides them until
// the TTL:
//   - DDL, CALL, and several statements in one Exec.
//   - A write whose rows are read with Rows or Row.
//   - A transaction that begins with a hand-written BEGIN, that leaves rows open after its last write, or that runs on
//     a source of dbresolver's with a pool of its own.
//   - A write whose insert into the journal fails.
//
// On SQLite, deleting the journal's rows is a write. So a transaction that reads and then writes, and that GORM has not
// begun on the pool, should begin with BEGIN IMMEDIATE. A database in memory uses its journal only if
// SetMaxOpenConns(1) comes before Open.
func InstallJournal(db *gorm.DB) error {
	return changeJournal("InstallJournal", db, nil, journal.Install)
}

// InstallTriggers makes the cache see, within a second, every write to some tables, including the writes of
// other programs, of db.DB(), and of your own triggers. Each table is given as a model or a name. It installs
// the journal too, in which the triggers record the writes.
//
// Call it after each migration. It replaces the triggers that are missing or out of date, and otherwise only
// reads. The triggers of other tables stay as they are.
//
// Creating a table's triggers locks it briefly, and invalidates it once. The triggers run with the installer's rights,
// so do not drop that role. An outside update counts as a change to every column of its row, and a bulk load
// invalidates its whole table. Each database has some limits of its own:
//   - On SQLite, a row that REPLACE deletes through a partial or an expression index is not seen. A column that is
//     renamed can be dropped only after the next InstallTriggers.
//   - On PostgreSQL, a partition that is created later needs InstallTriggers before it is written by its own name. A
//     table with a foreign partition is refused, and attaching one later makes writes to it fail. Logical replication,
//     and session_replication_role = replica, fire no triggers.
//   - On MySQL and MariaDB, TRUNCATE fires no trigger. Nor do cascades, so the tables that cascade into the given ones
//     get triggers too. LOCK TABLES ... WRITE, which mysqldump's files have by default, also locks the journal, and so
//     holds up writes to every table with triggers.
func InstallTriggers(db *gorm.DB, tables ...any) error {
	if len(tables) == 0 {
		return errors.New("cacheaside: InstallTriggers: name at least one table")
	}
	return changeJournal("InstallTriggers", db, tables, journal.Install)
}

// RemoveJournal drops the journal and all its triggers.
func RemoveJournal(db *gorm.DB) error {
	return changeJournal("RemoveJournal", db, nil, func(db *gorm.DB, _ []string) error { return journal.Remove(db) })
}

// JournalSQL returns statements that do what InstallTriggers does, or with no tables what
// InstallJournal does, for a migration tool of your own. It reads the tables' columns
// from db, and changes nothing. The statements may be run more than once.
//
// Send each statement by itself. A trigger's body has semicolons, so the mysql client needs a DELIMITER around it. On a
// busy PostgreSQL, do not run several tables' statements in one transaction, which could deadlock with a writer.
func JournalSQL(db *gorm.DB, tables ...any) (statements []string, err error) {
	names, err := tableNames(db, tables)
	if err == nil {
		statements, err = journal.SQL(db, names)
	}
	if err != nil {
		return nil, fmt.Errorf("cacheaside: JournalSQL: %w", err)
	}
	return statements, nil
}

// changeJournal runs a change to the journal's table or triggers, and tells db's cache of it. function is the
// public function that an error names.
func changeJournal(function string, db *gorm.DB, tables []any, change func(*gorm.DB, []string) error) error {
	names, err := tableNames(db, tables)
	if err == nil {
		err = change(gormwatch.Unwatched(db), names)
		gormwatch.JournalChanged(db)
	}
	if err != nil {
		return fmt.Errorf("cacheaside: %s: %w", function, err)
	}
	return nil
}

// tableNames returns the names of some tables, each given as a model or a name.
func tableNames(db *gorm.DB, tables []any) (names []string, err error) {
	if db == nil {
		return nil, errNilDB
	}
	for _, table := range tables {
		name, isName := table.(string)
		if !isName {
			model, err := parseModel(db, table)
			if err != nil {
				return nil, err
			}
			name = model.Table
		}
		names = append(names, name)
	}
	return names, db.Error
}

// startJournal starts to follow the journal. The instances take turns to read it, by locks whose names start
// with key.
func (c *Cache) startJournal(key string) {
	cache := journal.Cache{
		Invalidator: c.coordinator.Invalidator,
		Turns:       c.coordinator.Locks,
		Key:         key,
		Health:      c.coordinator.InvalidationServer.Reach,
		OwnCatalog:  !c.coordinator.HasRedis(),
		Tasks:       c.coordinator.Tasks,
	}
	if c.coordinator.MemcachedAlone() {
		cache.Startup = time.Second
	}
	c.journal.Start(cache)
}
