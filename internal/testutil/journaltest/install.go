package journaltest

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const missingTriggers = "triggers are missing"

// note has the columns that no migration below touches.
type note struct{ ID, Version int64 }

func testMigrations(t *testing.T, database cachetest.Database) {
	for name, migration := range map[string][]string{
		"add":                 {"ALTER TABLE notes ADD COLUMN more bigint"},
		"drop":                {"ALTER TABLE notes DROP COLUMN body"},
		"drop an indexed one": {"DROP INDEX by_slug", "ALTER TABLE notes DROP COLUMN slug"},
		"rename":              {"ALTER TABLE notes RENAME COLUMN slug TO path"},
		"rename and add it again": {
			"ALTER TABLE notes RENAME COLUMN slug TO path",
			"ALTER TABLE notes ADD COLUMN slug varchar(20)",
		},
		"rename and back": {"ALTER TABLE notes RENAME COLUMN id TO nr", "ALTER TABLE notes RENAME COLUMN nr TO id"},
	} {
		t.Run(name, func(t *testing.T) {
			f := NewFleet(t, database,
				"CREATE TABLE notes (id bigint PRIMARY KEY, version bigint, slug varchar(20), body text)",
				"CREATE UNIQUE INDEX by_slug ON notes (slug)",
				"INSERT INTO notes (id, version) VALUES (1, 1), (2, 1), (3, 1), (4, 1)")
			check(t, cacheaside.InstallTriggers(f.Truth, &note{}))
			for _, statement := range migration {
				if f.Truth.Name() == "mysql" && strings.HasPrefix(statement, "DROP INDEX") {
					statement += " ON notes"
				}
				f.Outside(statement)
			}
			notes := must(cacheaside.ByID[note, int64](f.Cache, cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 100}}))
			// First with the triggers as the migration left them, and then with new ones.
			for id := int64(1); id <= 3; id += 2 {
				f.ReadNow()
				cachetest.Ready(t, f.Cache)
				keys := []int64{id, id + 1, id + 10}
				must(notes.GetMany(t.Context(), keys))
				f.Outside(fmt.Sprint("UPDATE notes SET version = 2 WHERE id = ", id),
					fmt.Sprint("DELETE FROM notes WHERE id = ", id+1),
					fmt.Sprintf("INSERT INTO notes (id, version) VALUES (%d, 3)", id+10))
				f.ReadNow()
				got := must(notes.GetMany(t.Context(), keys))
				if len(got) != 2 || got[id].Version != 2 || got[id+10].Version != 3 {
					t.Errorf("got %v", got)
				}
				check(t, errors.Join(
					f.DB.Create(&note{ID: id + 20}).Error,
					f.DB.Delete(&note{ID: id + 20}).Error,
					cacheaside.InstallTriggers(f.Truth, &note{}),
				))
			}
		})
	}
}

func triggerNames(db *gorm.DB) (names []string) {
	err := db.Raw(pick(db,
		"SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = 'items'",
		"SELECT tgname FROM pg_trigger WHERE tgrelid = 'items'::regclass",
		"SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = DATABASE() "+
			"AND event_object_table = 'items'")).Scan(&names).Error
	return must(names, err)
}

func testInstall(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database, "CREATE VIEW shown AS SELECT id FROM items")
	check(t, cacheaside.InstallTriggers(f.DB, Tables...))
	cachetest.CheckStillCached(t, f.Instance, 1)
	if f.Log.Count("WARN") > 0 {
		t.Errorf("logged %s", &f.Log)
	}
	for table, cause := range map[any]string{
		"nothing":           "no such table",
		"shown":             "a view",
		"ginshield_journal": "starts with",
		"items'; --":        "no such table",
		"":                  "",
		7:                   "not a GORM model",
	} {
		if err := cacheaside.InstallTriggers(f.DB, table); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%v: got %v, want %q", table, err, cause)
		}
	}

	for _, name := range triggerNames(f.Truth) {
		f.Outside("DROP TRIGGER " + name + pick(f.Truth, "", " ON items", ""))
	}
	f.Outside("UPDATE items SET stock = 50")
	f.ReadNow()
	if !regexp.MustCompile(missingTriggers + ".*items").MatchString(f.Log.String()) {
		t.Errorf("logged %q", &f.Log)
	}
	check(t, cacheaside.InstallTriggers(f.Truth, &item{}))
	f.Await() // installing invalidates what was written without triggers
	f.Outside("UPDATE items SET stock = 60")
	f.Await()
}

func testConcurrentInstall(t *testing.T, database cachetest.Database) {
	f := &Fleet{Fleet: cachetest.NewFleet(t, database, cachetest.SuiteRows, gorm.Config{}), t: t}
	f.Instance = f.Instances[0]
	var installers sync.WaitGroup
	errs := make([]error, 6)
	for i := range errs {
		db := testutil.Connect(t, f.Connect(), gorm.Config{PrepareStmt: i%2 == 0})
		installers.Go(func() { errs[i] = cacheaside.InstallTriggers(db, Tables...) })
	}
	installers.Wait()
	check(t, errors.Join(append(errs, f.Compare(cachetest.Universe))...))
	f.Outside("UPDATE items SET stock = 50")
	f.Await() // the instance was running, and finds the journal by itself
}

// testInstallBesideWriter has a transaction write two tables in the opposite order to the installer's.
func testInstallBesideWriter(t *testing.T, database cachetest.Database) {
	db := cachetest.NewFleet(t, database, cachetest.SuiteRows).Truth
	if db.Name() != "postgres" {
		return // only PostgreSQL's DDL keeps its locks on several tables
	}
	for _, change := range []func() error{
		func() error { return cacheaside.InstallTriggers(db, "items", "tags") },
		func() error { return cacheaside.RemoveJournal(db) },
	} {
		tx, done := db.Begin(), make(chan error)
		defer tx.Rollback()
		check(t, tx.Exec("UPDATE tags SET id = id").Error)
		go func() { done <- change() }()
		testutil.Eventually(t, "the installer waits", func() bool {
			var waiting int64
			return db.Table("pg_locks").Where("NOT granted").Count(&waiting).Error == nil && waiting > 0
		})
		check(t, errors.Join(tx.Exec("UPDATE items SET id = id").Error, tx.Commit().Error, <-done))
	}
}

func testPrintedSQL(t *testing.T, database cachetest.Database) {
	f := &Fleet{Fleet: cachetest.NewFleet(t, database, cachetest.SuiteRows, gorm.Config{}), t: t}
	f.Instance = f.Instances[0]
	statements := must(cacheaside.JournalSQL(f.Truth, Tables...))
	if f.Truth.Migrator().HasTable("ginshield_journal") {
		t.Error("printing the SQL ran it")
	}
	f.Outside(append(statements, statements...)...)
	f.ReadNow()
	cachetest.Ready(t, f.Cache)
	check(t, errors.Join(f.Compare(cachetest.Universe), cacheaside.InstallTriggers(f.DB, Tables...)))
	cachetest.CheckStillCached(t, f.Instance, 1) // InstallTriggers found nothing to install
	f.Outside("UPDATE items SET stock = 50")
	f.Await()
}

func testRemove(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	check(t, errors.Join(cacheaside.RemoveJournal(f.Truth), cacheaside.RemoveJournal(f.Truth)))
	left := append(triggerNames(f.Truth), must(f.Truth.Migrator().GetTables())...)
	if text := strings.Join(left, " "); strings.Contains(text, "ginshield") {
		t.Errorf("left: %s", text)
	}
	// The instance has not noticed yet.
	check(t, errors.Join(f.DB.Model(&item{ID: 1}).Update("stock", 50).Error, f.Compare(cachetest.Universe)))
	testutil.Eventually(t, "the removal is logged", func() bool { return f.Log.Count("has been removed") == 1 })
}

func testDroppedJournal(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	f.Outside("DROP TABLE ginshield_journal")
	if f.Truth.Name() != "sqlite" { // whose triggers cannot outlive a table that they name
		f.Outside("UPDATE items SET stock = 50")
	}
	check(t, cacheaside.InstallTriggers(f.Truth, Tables...))
	f.Outside("DELETE FROM items WHERE id = 1")
	f.Await()
}
