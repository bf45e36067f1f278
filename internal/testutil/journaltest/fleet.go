// Package journaltest is the part of the journal's tests that runs on every
// database: on SQLite from package journal, and on the servers from the lab.
//
// Most tests install the triggers, write through a handle without the cache, as another program would, and then
// wait until a warm instance agrees with the database. Start at [Run] and [Fleet], in fleet.go.
package journaltest

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type item = cachetest.Item

var check = cachetest.Check

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

// Tables are those that cachetest.Seed creates.
var Tables = []any{&item{}, &cachetest.Tag{}, &cachetest.Maker{}, "item_tags"}

// Run runs the whole suite on a database.
func Run(t *testing.T, database cachetest.Database) {
	for name, test := range map[string]func(*testing.T, cachetest.Database){
		"OutsideForms":        testOutsideForms,
		"OwnForms":            testOwnForms,
		"UnseenWrites":        testUnseenWrites,
		"Cascades":            testCascades,
		"NewForeignKey":       testNewForeignKey,
		"OddValues":           testOddValues,
		"BulkLoad":            testBulkLoad,
		"LaterFormat":         testLaterFormat,
		"CutOffWriter":        testCutOffWriter,
		"History":             testHistory,
		"CommitOrder":         testCommitOrder,
		"LateCommit":          testLateCommit,
		"HandWrittenBegin":    testHandWrittenBegin,
		"BrokenReader":        testBrokenReader,
		"InstallBesideWriter": testInstallBesideWriter,
		"Contention":          testContention,
		"PruneByHand":         testPruneByHand,
		"Migrations":          testMigrations,
		"Install":             testInstall,
		"ConcurrentInstall":   testConcurrentInstall,
		"PrintedSQL":          testPrintedSQL,
		"Remove":              testRemove,
		"DroppedJournal":      testDroppedJournal,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // they mostly wait for the journal's reader
			test(t, database)
		})
	}
}

// Fleet is one warm instance, on a database with triggers. Its Truth stands for another program.
type Fleet struct {
	*cachetest.Fleet
	*cachetest.Instance
	Log testutil.Log
	t   *testing.T
}

// NewFleet seeds a new database, runs the setUp statements, installs the triggers, and starts and warms an instance.
func NewFleet(t *testing.T, database cachetest.Database, setUp ...string) *Fleet {
	f := &Fleet{Fleet: cachetest.NewFleet(t, database, cachetest.SuiteRows), t: t}
	f.Outside(setUp...)
	check(t, cacheaside.InstallTriggers(f.Truth, Tables...))
	db := testutil.Connect(t, f.Connect(), gorm.Config{})
	f.Instance = cachetest.NewInstance(t, db, f.Redis, cacheaside.Options{Logger: f.Log.Logger()})
	f.Instances = append(f.Instances, f.Instance)
	check(t, f.Compare(cachetest.Universe))
	return f
}

// Outside runs statements as another program.
func (f *Fleet) Outside(statements ...string) {
	f.t.Helper()
	for _, statement := range statements {
		if _, err := must(f.Truth.DB()).ExecContext(f.t.Context(), statement); err != nil {
			f.t.Fatalf("%s: %v", statement, err)
		}
	}
}

// Await waits until the cache agrees with the database. Entries last an hour, so only an invalidation ends the wait.
func (f *Fleet) Await() {
	f.t.Helper()
	var err error
	defer func() { check(f.t, err) }()
	testutil.Eventually(f.t, "the cache has seen the write", func() bool {
		err = f.Compare(cachetest.Universe)
		return err == nil
	})
}

// AwaitPruned waits until the journal holds no change.
func (f *Fleet) AwaitPruned() {
	f.t.Helper()
	testutil.Eventually(f.t, "the journal is pruned", func() bool { return Backlog(f.Truth) == 0 })
}

// ReadNow makes the instance read the journal at once. It calls InstallJournal, since every install ends with a read.
func (f *Fleet) ReadNow() { check(f.t, cacheaside.InstallJournal(f.DB)) }

// ReadTurn returns the key of the turn to read the journal. It waits until an instance has that turn, so the name
// is one that the product uses.
func ReadTurn(t testing.TB, rdb *redis.Client) string {
	t.Helper()
	var keys []string
	testutil.Eventually(t, "an instance has the turn to read", func() bool {
		keys = testutil.Keys(t, rdb, "ginshield:journal:*:read")
		return len(keys) == 1
	})
	return keys[0]
}

// Backlog counts the changes in the journal.
func Backlog(db *gorm.DB) (rows int64) {
	err := db.Table("ginshield_journal").Where("id > 0").Count(&rows).Error
	return must(rows, err)
}

// pick returns the argument that is named after db's dialect.
func pick(db *gorm.DB, sqlite, postgres, mysql string) string {
	return map[string]string{"sqlite": sqlite, "postgres": postgres, "mysql": mysql}[db.Name()]
}
