// Package databases runs the suites of internal/testutil on SQLite, PostgreSQL, MariaDB and MySQL, and adds the tests
// that need a real server: of locks, deadlocks, roles, collations, other plugins and generated SQL.
//
// Each database has one top-level test, which starts its server and runs the cases as subtests. They are listed in
// databases_test.go.
package databases

import (
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/google/uuid"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/journaltest"
	"github.com/ginshield/ginshield/internal/testutil/querytest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

type item = cachetest.Item

var check = cachetest.Check

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

// TestSQLite leaves out most of the suites that cacheaside's own tests run on SQLite.
func TestSQLite(t *testing.T) {
	t.Parallel()
	t.Run("Differential", func(t *testing.T) {
		rdb := testutil.Client(t, testutil.Redis(t).Addr)
		querytest.Differential(t, testutil.SQLite, querytest.Deployment{Redis: rdb})
	})
	t.Run("AddedSelects", func(t *testing.T) {
		testAddedSelects(t, testutil.SQLite, func(pool gorm.ConnPool) gorm.Dialector {
			return sqlite.Dialector{Conn: pool}
		})
	})
	t.Run("ConcurrentForms", func(t *testing.T) { testConcurrentForms(t, testutil.SQLite) })
	t.Run("Grammar", func(t *testing.T) { testGrammar(t, testutil.SQLite) })
	t.Run("Plugins", func(t *testing.T) { testPlugins(t, testutil.SQLite) })
	t.Run("Goose", func(t *testing.T) { testGoose(t, testutil.SQLite) })
	t.Run("TimeZone", func(t *testing.T) { testTimeZones(t, testutil.SQLite, "&_loc=Asia%2FTokyo", "at") })
}

func TestQueriesOnRedisCluster(t *testing.T) {
	t.Parallel()
	d := querytest.Deployment{Redis: servers.NewCluster(t, 3).Client()}
	t.Cleanup(func() { check(t, d.Redis.Close()) })
	querytest.Precision(t, testutil.SQLite, d)
	querytest.Differential(t, testutil.SQLite, d)
}

// server is a database server, and what the tests need to know of its kind.
type server struct {
	database cachetest.Database
	over     func(gorm.ConnPool) gorm.Dialector
	// locks describes the locks that a transaction holds, when it is the only one.
	locks func(*sql.Tx) string
}

func testServer(t *testing.T, s server) {
	cachetest.Run(t, s.database)
	t.Run("Queries", func(t *testing.T) { querytest.Run(t, s.database) })
	t.Run("Safety", func(t *testing.T) { safetytest.Run(t, s.database) })
	t.Run("Grammar", func(t *testing.T) { testGrammar(t, s.database) })
	t.Run("Plugins", func(t *testing.T) { testPlugins(t, s.database) })
	t.Run("Goose", func(t *testing.T) { testGoose(t, s.database) })
	t.Run("Journal", func(t *testing.T) { journaltest.Run(t, s.database) })
	t.Run("LastInsertID", func(t *testing.T) { testTriggersLeaveTheLastInsertID(t, s.database) })
	t.Run("AddedSelects", func(t *testing.T) { testAddedSelects(t, s.database, s.over) })
	t.Run("Phantom", func(t *testing.T) { testPhantom(t, s) })
	t.Run("DroppedColumn", func(t *testing.T) { testDroppedColumn(t, s.database) })
	t.Run("RenameRace", func(t *testing.T) { testRenameRace(t, s.database) })
	t.Run("ChangingArgument", func(t *testing.T) { testArgumentThatChangesBeforeTheCommit(t, s.database) })
	t.Run("ConvertedValues", func(t *testing.T) { testUpsertOnConvertedValues(t, s.database) })
	t.Run("SameLocks", func(t *testing.T) { testSameLocks(t, s) })
	t.Run("Deadlocks", func(t *testing.T) { testDeadlocks(t, s.database) })
	t.Run("ConcurrentForms", func(t *testing.T) { testConcurrentForms(t, s.database) })
	t.Run("CascadeBesideAMigration", func(t *testing.T) { testCascadeBesideAMigration(t, s.database) })
	t.Run("LockTimeout", func(t *testing.T) { testLockTimeoutIsWaitedOnce(t, s) })
	t.Run("OpenRows", func(t *testing.T) { testCommitBesideOpenRows(t, s.database) })
}

func TestPostgres(t *testing.T) {
	t.Parallel()
	database := servers.Postgres(t)
	testServer(t, server{
		database: database,
		over:     func(pool gorm.ConnPool) gorm.Dialector { return postgres.New(postgres.Config{Conn: pool}) },
		locks:    postgresLocks,
	})
	t.Run("TransactionIDs", func(t *testing.T) { testOneTransactionID(t, database) })
	t.Run("ChangedType", func(t *testing.T) { testColumnThatChangesType(t, database) })
	t.Run("KeyOfBytes", func(t *testing.T) { testKeyOfBytes(t, database) })
	t.Run("CascadeUnderOwnLock", func(t *testing.T) { testCascadeUnderTheWritersOwnLock(t, database) })
	t.Run("CascadeInAnotherTimeZone", func(t *testing.T) { testCascadeInAnotherTimeZone(t, database) })
	t.Run("Partitions", func(t *testing.T) { testOtherPartitionsAreLeftAlone(t, database) })
	t.Run("Rights", func(t *testing.T) { testWriterWithFewRights(t, database) })
	t.Run("JournalRights", func(t *testing.T) { testJournalRightsOnPostgres(t, database) })
	t.Run("JournalPartitions", func(t *testing.T) { testTriggersOnPartitions(t, database) })
	t.Run("Redirected", func(t *testing.T) { testRedirectedWrite(t, database) })
	t.Run("Roles", func(t *testing.T) { testRolesOnPostgres(t, database) })
	t.Run("TimeZone", func(t *testing.T) { testTimeZones(t, database, " TimeZone=Asia/Tokyo", "date(at)::text") })
	t.Run("RevokedColumns", func(t *testing.T) { testRevokedColumns(t, database) })
	t.Run("Hooks", func(t *testing.T) { testHooksThatSetTheSearchPath(t, database) })
	t.Run("TrialInATransaction", func(t *testing.T) { testTrialInATransactionOnAFullPool(t, database) })
	t.Run("RowsThatMove", func(t *testing.T) { testRowsThatMove(t, database) })
	t.Run("OutsideDDL", func(t *testing.T) { testChangesOfSchemaByAnotherTool(t, database) })
	t.Run("Collation", func(t *testing.T) {
		testCollationThatEquatesMore(t, database, "a-b", "ab",
			"CREATE COLLATION loose (provider = icu, locale = 'und-u-ka-shifted', deterministic = false)",
			"ALTER TABLE products ALTER name TYPE varchar(8) COLLATE loose")
	})
	t.Run("UUID", func(t *testing.T) { testGeneratedUUID(t, database) })
	t.Run("TwoNames", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 3, gorm.Config{})
		otherwise := postgres.Open(f.Connect().(*postgres.Dialector).DSN + " search_path=public,pg_catalog")
		db := testutil.Connect(t, otherwise, gorm.Config{})
		f.Instances = append(f.Instances, cachetest.NewInstance(t, db, f.Redis, cacheaside.Options{}))
		for i, in := range f.Instances {
			check(t, f.Compare(cachetest.Universe))
			check(t, errors.Join(
				in.DB.Delete(&item{}, i+1).Error,
				in.DB.Create(&item{SKU: cachetest.SKU(10 + i)}).Error,
			))
		}
		check(t, f.Compare(cachetest.Universe))
		if f.Instances[1].ByID.Stats().FilterScans == 0 {
			t.Error("the two were taken for one, so nothing was tested")
		}
	})
	t.Run("SequenceBehind", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 3, gorm.Config{})
		keys := cachetest.Keys{SKUs: []string{"p1"}}
		check(t, errors.Join(f.Truth.Exec("SELECT setval('items_id_seq', 1, false)").Error, f.Compare(keys)))
		check(t, errors.Join(f.Instances[0].DB.Save([]item{{SKU: "takes row 1"}}).Error, f.Compare(keys)))
	})
}

func TestMariaDB(t *testing.T) {
	t.Parallel()
	testInnoDB(t, servers.MariaDB(t))
}

func TestMySQL(t *testing.T) {
	t.Parallel()
	testInnoDB(t, servers.MySQL(t))
}

func testInnoDB(t *testing.T, database cachetest.Database) {
	// This collation is MariaDB's default.
	const ignoreTrailingSpaces = "ALTER TABLE items CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci"
	testServer(t, server{
		database: database,
		over:     func(pool gorm.ConnPool) gorm.Dialector { return mysql.New(mysql.Config{Conn: pool}) },
		locks:    innodbLocks,
	})
	t.Run("Roles", func(t *testing.T) { testRolesOnMySQL(t, database) })
	t.Run("TimeZone", func(t *testing.T) { testTimeZones(t, database, "&loc=Asia%2FTokyo", "at") })
	t.Run("OtherCollation", func(t *testing.T) {
		testCollationThatEquatesMore(t, database, "bär", "baer",
			"ALTER TABLE products MODIFY name varchar(8) COLLATE utf8mb4_german2_ci")
	})
	t.Run("Snapshot", func(t *testing.T) { testSnapshotIsNotFixedEarly(t, database) })
	t.Run("MovedRows", func(t *testing.T) { testRowsThatLeaveTheirCondition(t, database) })
	t.Run("Spellings", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 3, gorm.Config{})
		check(t, f.Truth.Exec(ignoreTrailingSpaces).Error)
		bySKU := f.Instances[0].BySKU
		got := must(bySKU.GetMany(t.Context(), []string{"P1", "p1 ", "P2", "p3", "P4"}))
		if len(got) != 4 || got["p1 "].ID != 1 || got["P2"].ID != 2 {
			t.Errorf("got %v", got)
		}
		for n := range 300 {
			if row := must(bySKU.Get(t.Context(), "p2"+strings.Repeat(" ", n))); row.ID != 2 {
				t.Fatalf("got %+v", row)
			}
		}
		if loads := bySKU.Stats().Loads; loads > 20 {
			t.Errorf("%d loads", loads)
		}
	})
	t.Run("Collation", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 1, gorm.Config{})
		check(t, f.Truth.Exec(ignoreTrailingSpaces).Error)
		in := f.Instances[0]
		found := func() int { return len(must(in.BySKU.GetMany(t.Context(), []string{"CAFE", "cafe ", "cafes"}))) }
		before := found()
		check(t, in.DB.Create(&item{SKU: "café"}).Error)
		during := found()
		check(t, in.DB.Where("sku = ?", "CaFe").Delete(&item{}).Error)
		if after := found(); before != 0 || during != 2 || after != 0 {
			t.Errorf("found %d, %d and %d", before, during, after)
		}
	})
	t.Run("ImplicitCommit", func(t *testing.T) {
		f := cachetest.NewFleet(t, database, 3, gorm.Config{})
		check(t, f.Compare(cachetest.Keys{}))
		_ = f.Instances[0].DB.Transaction(func(tx *gorm.DB) error {
			check(t, errors.Join(
				tx.Create(&item{SKU: "before"}).Error,
				tx.Exec("TRUNCATE makers").Error,
				tx.Delete(&item{}, 1).Error,
			))
			return errors.New("too late to roll back")
		})
		check(t, f.Compare(cachetest.Keys{IDs: []int64{1}}))
	})
}

// testPhantom has one more row come to match at the last moment before the statement.
func testPhantom(t *testing.T, s server) {
	for _, write := range []string{
		"UPDATE items SET category = 'c0' WHERE stock < 2",
		"DELETE FROM items WHERE stock < 2",
	} {
		f := cachetest.NewFleet(t, s.database, 5, gorm.Config{})
		keys, raced := cachetest.Keys{IDs: []int64{5}, SKUs: []string{"p5"}}, false
		pool := &cachetest.HookedPool{DB: must(f.Truth.DB()), Statement: func(query string) {
			if strings.HasPrefix(query, write) {
				raced = true
				check(t, errors.Join(f.Instances[0].DB.Model(&item{ID: 5}).Update("stock", 0).Error, f.Compare(keys)))
			}
		}}
		db := testutil.Connect(t, s.over(pool), gorm.Config{})
		cachetest.Open(t, db, f.Redis, cacheaside.Options{})
		check(t, db.Transaction(func(tx *gorm.DB) error { return tx.Exec(write).Error }, readCommitted))
		check(t, f.Compare(keys))
		if !raced {
			t.Error("the hook did not run")
		}
	}
}

// testDroppedColumn drops a column that the catalog still names.
func testDroppedColumn(t *testing.T, database cachetest.Database) {
	f := cachetest.NewFleet(t, database, 4, gorm.Config{})
	in := f.Instances[0]
	stocks := func() string { // on new connections, which have no plans for the old table
		cache := cachetest.Open(t, testutil.Connect(t, f.Connect(), gorm.Config{}), f.Redis, cacheaside.Options{})
		byID := must(cacheaside.ByID[stockOnly, int64](cache, cacheaside.Policy{}))
		return fmt.Sprint(must(byID.GetMany(t.Context(), []int64{1, 2, 3, 4})))
	}
	stocks()
	check(t, f.Truth.Exec("ALTER TABLE items DROP COLUMN sku").Error)
	check(t, in.DB.Transaction(func(tx *gorm.DB) error {
		for _, write := range []string{
			"UPDATE items SET category = 'x' WHERE stock = 1", "UPDATE items SET stock = 50 WHERE id = 1",
			"DELETE FROM items WHERE id = 2", "DELETE FROM items WHERE stock = 3",
		} {
			if result := tx.Exec(write); result.Error != nil || result.RowsAffected != 1 {
				t.Errorf("%s: %d rows, %v", write, result.RowsAffected, result.Error)
			}
		}
		return nil
	}))
	if got := stocks(); got != "map[1:{1 50} 4:{4 4}]" {
		t.Error(got)
	}
}

type stockOnly struct{ ID, Stock int64 }

func (stockOnly) TableName() string { return "items" }

func testGeneratedUUID(t *testing.T, database cachetest.Database) {
	type note struct {
		ID   string `gorm:"type:uuid;default:gen_random_uuid()"`
		Text string
	}
	db := testutil.Connect(t, database(t)(), gorm.Config{})
	check(t, db.AutoMigrate(&note{}))
	cache := cachetest.Open(t, db, nil, cacheaside.Options{MaxLoads: 1})
	filtered := must(cacheaside.ByID[note, string](cache, cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 1000}}))
	unfiltered := must(cacheaside.ByID[note, string](cache, cacheaside.Policy{}))
	cachetest.Ready(t, cache)
	notes := make([]note, 40)
	check(t, db.Create(notes).Error)
	must(filtered.Get(t.Context(), strings.ToUpper(notes[0].ID)))
	_, err := filtered.Get(t.Context(), uuid.NewString())
	if !errors.Is(err, gorm.ErrRecordNotFound) || filtered.Stats().Filtered != 1 {
		t.Errorf("%v, %+v", err, filtered.Stats())
	}
	var callers sync.WaitGroup
	for i, n := range notes { // with one slot they share queries
		callers.Go(func() {
			if i%4 == 0 {
				n.ID = n.ID[:8]
			}
			if _, err := unfiltered.Get(t.Context(), n.ID); (err != nil) != (i%4 == 0) {
				t.Errorf("%s: %v", n.ID, err)
			}
		})
	}
	callers.Wait()
}
