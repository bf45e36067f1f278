package databases

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/journaltest"
)

func wantError(t *testing.T, err error, causes ...string) {
	t.Helper()
	for _, cause := range causes {
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
}

// checkRoleWithoutRights takes a handle that may use the cached tables, and not the journal.
func checkRoleWithoutRights(t *testing.T, f *journaltest.Fleet, db *gorm.DB) {
	check(t, errors.Join(
		db.Exec("UPDATE items SET stock = 50 WHERE id = 1").Error,
		db.Exec("INSERT INTO items (id, sku) VALUES (20, 'p20')").Error,
	))
	f.Await()

	cache := cachetest.Open(t, db, f.Redis, cacheaside.Options{})
	check(t, errors.Join(db.Exec("DELETE FROM items WHERE id = 2").Error, f.Compare(cachetest.Universe), cache.Close()))
}

func testJournalRightsOnPostgres(t *testing.T, database cachetest.Database) {
	f := journaltest.NewFleet(t, database,
		"CREATE ROLE other LOGIN",
		"GRANT ALL ON items, tags, makers, item_tags TO other",
		"CREATE TABLE notes (id bigint)")
	db := testutil.Connect(t, postgres.Open(f.Connect().(*postgres.Dialector).DSN+" user=other"), gorm.Config{})
	checkRoleWithoutRights(t, f, db)
	wantError(t, cacheaside.InstallTriggers(db, "notes"), "permission denied", "JournalSQL")
	check(t, cacheaside.InstallTriggers(db, journaltest.Tables...)) // there is nothing to do

	var log testutil.Log
	cachetest.Open(t, db, f.Redis, cacheaside.Options{Logger: log.Logger()})
	if log.Count("this role needs") != 1 {
		t.Errorf("logged %q", &log)
	}
}

func TestJournalRightsOnMySQL(t *testing.T) {
	t.Parallel()
	f := journaltest.NewFleet(t, servers.MySQL(t, "--log-bin", "--sync-binlog=0"),
		"CREATE TABLE notes (id bigint)",
		"CREATE USER other, app",
		"GRANT SELECT, INSERT, UPDATE, DELETE ON items TO other",
		"GRANT ALL ON test1.* TO app")
	as := func(user string) *gorm.DB {
		dsn := strings.Replace(f.Connect().(*mysql.Dialector).DSN, "root", user, 1)
		return testutil.Connect(t, mysql.Open(dsn), gorm.Config{})
	}
	checkRoleWithoutRights(t, f, as("other"))

	app := as("app")
	wantError(t, cacheaside.InstallTriggers(app, "notes"), "log_bin_trust_function_creators", "JournalSQL")
	f.Outside("INSERT INTO notes VALUES (1)")
	f.Outside(must(cacheaside.JournalSQL(app, "notes"))...)
	check(t, cacheaside.InstallTriggers(app, "notes"))
}

func testTriggersLeaveTheLastInsertID(t *testing.T, database cachetest.Database) {
	f, query := journaltest.NewFleet(t, database), "SELECT LAST_INSERT_ID()"
	if f.Truth.Name() == "postgres" {
		query = "SELECT lastval()"
	}
	var id int64
	check(t, f.Truth.Transaction(func(tx *gorm.DB) error {
		return errors.Join(tx.Exec("INSERT INTO items (sku) VALUES ('new')").Error, tx.Raw(query).Scan(&id).Error)
	}))
	if id != cachetest.SuiteRows+1 {
		t.Errorf("got %d", id)
	}
}

func testTriggersOnPartitions(t *testing.T, database cachetest.Database) {
	type part struct{ ID, Stock int64 }
	f := journaltest.NewFleet(t, database,
		"CREATE TABLE parts (id bigint PRIMARY KEY, stock bigint) PARTITION BY RANGE (id)",
		"CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (10)",
		"CREATE TABLE high PARTITION OF parts DEFAULT")
	check(t, cacheaside.InstallTriggers(f.DB, &part{}))
	parts := must(cacheaside.ByID[part, int64](f.Cache, cacheaside.Policy{}))
	for _, step := range []struct {
		write string
		rows  []part
	}{
		{"SELECT 1", nil},
		{"INSERT INTO low VALUES (1, 1)", []part{{1, 1}}},
		{"UPDATE parts SET id = 11", []part{{11, 1}}},
		{"UPDATE high SET stock = 2", []part{{11, 2}}},
		{"TRUNCATE high", nil},
	} {
		f.Outside(step.write)
		f.ReadNow()
		got := slices.Collect(maps.Values(must(parts.GetMany(t.Context(), []int64{1, 11}))))
		if !slices.Equal(got, step.rows) {
			t.Errorf("after %s: got %v", step.write, got)
		}
	}
	f.Outside(
		"CREATE FOREIGN DATA WRAPPER w",
		"CREATE SERVER s FOREIGN DATA WRAPPER w",
		"CREATE FOREIGN TABLE far () INHERITS (tags) SERVER s",
	)
	wantError(t, cacheaside.InstallTriggers(f.DB, "tags"), "far is a foreign table")
}
