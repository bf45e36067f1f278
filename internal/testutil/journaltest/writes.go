package journaltest

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// formsSetUp gives every form something to change.
var formsSetUp = []string{
	"UPDATE items SET deleted_at = updated_at WHERE id = 5",
	"INSERT INTO item_tags (item_id, tag_id) VALUES (1, 1)",
}

func eachForm(t *testing.T, database cachetest.Database, test func(*testing.T, *Fleet, cachetest.Form)) {
	for _, form := range cachetest.FormsOn(testutil.Connect(t, database(t)(), gorm.Config{})) {
		t.Run(form.Name, func(t *testing.T) { test(t, NewFleet(t, database, formsSetUp...), form) })
	}
}

func testOutsideForms(t *testing.T, database cachetest.Database) {
	eachForm(t, database, func(t *testing.T, f *Fleet, form cachetest.Form) {
		check(t, form.Write(f.Truth, cachetest.FormArgs))
		f.ReadNow()
		if form.Name != "update everything" {
			cachetest.CheckStillCached(t, f.Instance, cachetest.SuiteRows)
		}
		check(t, f.Compare(cachetest.Universe))
	})
}

// testOwnForms writes from a worker while nobody reads the journal, so that all its rows stay.
func testOwnForms(t *testing.T, database cachetest.Database) {
	eachForm(t, database, func(t *testing.T, f *Fleet, form cachetest.Form) {
		worker := testutil.Connect(t, f.Connect(), gorm.Config{})
		cachetest.Open(t, worker, f.Redis, cacheaside.Options{})
		check(t, f.Redis.Set(t.Context(), ReadTurn(t, f.Redis), "another 0", 0).Err())
		f.Outside("DELETE FROM ginshield_journal WHERE id > 0")

		check(t, errors.Join(form.Write(worker, cachetest.FormArgs), f.Compare(cachetest.Universe)))
		if rows := Backlog(f.Truth); rows > 0 && form.Wide != cachetest.Wide {
			t.Errorf("a write that the plugin followed added %d rows to the journal", rows)
		}

		// The worker's connection must not stay muted.
		must(must(worker.DB()).ExecContext(t.Context(), "UPDATE items SET stock = stock + 1"))
		f.ReadNow()
		check(t, f.Compare(cachetest.Universe))
	})
}

// testUnseenWrites has the application itself write in ways that the plugin cannot follow.
func testUnseenWrites(t *testing.T, database cachetest.Database) {
	t.Run("the user's trigger", func(t *testing.T) {
		f, body := NewFleet(t, database), "UPDATE items SET stock = stock + 1 WHERE id = 3;"
		f.Outside(pick(f.Truth,
			"CREATE TRIGGER restock AFTER UPDATE ON tags BEGIN "+body+" END",
			"CREATE FUNCTION restock() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "+body+" RETURN NULL; END $$; "+
				"CREATE TRIGGER restock AFTER UPDATE ON tags EXECUTE FUNCTION restock()",
			"CREATE TRIGGER restock AFTER UPDATE ON tags FOR EACH ROW "+body))
		check(t, f.DB.Model(&cachetest.Tag{ID: 1}).Update("name", "green").Error)
		f.Await()
		if stock := must(f.ByID.Get(t.Context(), 3)).Stock; stock != 4 {
			t.Errorf("the stock is %d", stock)
		}
	})
	t.Run("more rows of the statement's own table", func(t *testing.T) { testHiddenWrites(t, database) })
	t.Run("the bare transaction, after a followed write", func(t *testing.T) {
		f := NewFleet(t, database)
		check(t, f.DB.Transaction(func(tx *gorm.DB) error {
			check(t, tx.Model(&item{ID: 1}).Update("stock", 50).Error)
			_, err := tx.Statement.ConnPool.ExecContext(t.Context(), "UPDATE items SET stock = 60 WHERE id = 2")
			return err
		}))
		f.Await()
	})
	t.Run("the pool, after a failed write", func(t *testing.T) {
		f := NewFleet(t, database)
		if f.DB.Create(&item{SKU: "p1"}).Error == nil {
			t.Fatal("the key was not taken")
		}
		must(must(f.DB.DB()).ExecContext(t.Context(), "INSERT INTO items (id, sku) VALUES (20, 'p20')"))
		f.Await()
	})
	t.Run("replace", func(t *testing.T) {
		f := NewFleet(t, database)
		const replace = "REPLACE INTO items (id, sku) VALUES (1, 'p2')" // which deletes two rows
		f.Outside(pick(f.Truth,
			replace+"; UPDATE OR REPLACE items SET sku = 'p4' WHERE id = 3",
			"TRUNCATE items",
			replace))
		f.Await()
	})
}

// testHiddenWrites runs statements that the plugin follows, but that also change row 2 in a way that their SQL does
// not show. The journal's triggers must therefore not stay muted for them.
func testHiddenWrites(t *testing.T, database cachetest.Database) {
	const (
		notes    = "CREATE TABLE notes (id bigint PRIMARY KEY, version bigint)"
		hidden   = "UPDATE notes SET version = 9 WHERE id = 2"
		function = "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN " + hidden +
			"; RETURN NULL; END $$"
		update = "UPDATE notes SET version = 2 WHERE id = 1"
	)
	dialect := database(t)().Name()
	for _, c := range []struct{ name, dialect, before, later, write string }{
		{
			name:    "a new trigger",
			dialect: "sqlite",
			before:  notes,
			later:   "CREATE TRIGGER g AFTER UPDATE ON notes BEGIN " + hidden + "; END",
			write:   update,
		},
		{
			name:    "on conflict replace",
			dialect: "sqlite",
			before:  "CREATE TABLE notes (id bigint PRIMARY KEY, version bigint UNIQUE ON CONFLICT REPLACE)",
			write:   update,
		},
		{
			name:    "a rule",
			dialect: "postgres",
			before:  notes + "; CREATE RULE r AS ON DELETE TO notes DO ALSO " + hidden,
			write:   "DELETE FROM notes WHERE id = 1",
		},
		{
			name:    "a function",
			dialect: "postgres",
			before:  notes + "; CREATE FUNCTION f() RETURNS int LANGUAGE sql AS '" + hidden + " RETURNING 1'",
			write:   "UPDATE notes SET version = f() WHERE id = 1",
		},
		{
			name:    "a partition's trigger",
			dialect: "postgres",
			before: notes + " PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF notes DEFAULT; " + function +
				"; CREATE TRIGGER g AFTER UPDATE ON low FOR EACH ROW WHEN (new.id = 1) EXECUTE FUNCTION f()",
			write: update,
		},
	} {
		if c.dialect != dialect {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			f := NewFleet(t, database, c.before, "INSERT INTO notes VALUES (1, 1), (2, 2)")
			check(t, cacheaside.InstallTriggers(f.DB, &note{}))
			lookup := must(cacheaside.ByID[note, int64](f.Cache, cacheaside.Policy{}))
			cachetest.Ready(t, f.Cache)
			must(lookup.Get(t.Context(), 2))
			if c.later != "" {
				f.Outside(c.later)
			}
			check(t, f.DB.Exec(c.write).Error)
			f.ReadNow()
			if got, _ := lookup.Get(t.Context(), 2); got.Version == 2 {
				t.Errorf("got %v", got)
			}
		})
	}
}

// part is a row that a cascade reaches, two steps from its crate.
type part struct {
	ID    int64
	BoxID *int64
}

func testCascades(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database,
		"CREATE TABLE crates (id bigint PRIMARY KEY, label varchar(10))",
		"CREATE TABLE boxes (id bigint PRIMARY KEY, crate_id bigint, "+
			"FOREIGN KEY (crate_id) REFERENCES crates (id) ON DELETE CASCADE)",
		"CREATE TABLE parts (id bigint PRIMARY KEY, box_id bigint, "+
			"FOREIGN KEY (box_id) REFERENCES boxes (id) ON DELETE CASCADE ON UPDATE CASCADE)",
		"INSERT INTO crates (id) VALUES (1), (2), (3)", "INSERT INTO boxes VALUES (1, 1), (2, 2), (3, 3)",
		"INSERT INTO parts VALUES (1, 1), (2, 2), (3, 3)")
	check(t, cacheaside.InstallTriggers(f.DB, &part{}))
	parts := must(cacheaside.ByID[part, int64](f.Cache, cacheaside.Policy{}))
	expect := func(want string) {
		t.Helper()
		f.ReadNow()
		found, got := must(parts.GetMany(t.Context(), []int64{1, 2, 3})), ""
		for id := range int64(4) {
			if row, exists := found[id]; exists {
				got += fmt.Sprintf("%d in %d;", id, *row.BoxID)
			}
		}
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	expect("1 in 1;2 in 2;3 in 3;")
	f.Outside(
		"UPDATE crates SET label = 'new'",
		"INSERT INTO boxes VALUES (4, 1)",
		"UPDATE boxes SET crate_id = 2 WHERE id = 4",
	)
	expect("1 in 1;2 in 2;3 in 3;")
	if parts.Stats().Loads != 1 {
		t.Error("writes that set off no cascade invalidated the parts")
	}
	f.Outside("DELETE FROM crates WHERE id = 1")
	expect("2 in 2;3 in 3;")
	f.Outside("UPDATE boxes SET id = 7 WHERE id = 2")
	expect("2 in 7;3 in 3;")
	check(t, f.DB.Exec("DELETE FROM crates WHERE id = 3").Error)
	expect("2 in 7;")
}

// testNewForeignKey has another program add a cascade, and set it off at once.
func testNewForeignKey(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database, "CREATE TABLE boxes (id bigint PRIMARY KEY)", "INSERT INTO boxes VALUES (1), (2)")
	check(t, cacheaside.InstallTriggers(f.DB, "boxes"))
	f.Outside("DELETE FROM boxes WHERE id = 2")
	f.ReadNow()
	f.Outside(
		"CREATE TABLE parts (id bigint PRIMARY KEY, box_id bigint, "+
			"FOREIGN KEY (box_id) REFERENCES boxes (id) ON DELETE CASCADE)",
		"INSERT INTO parts VALUES (1, 1)",
	)
	check(t, cacheaside.InstallTriggers(f.Truth, &part{}))
	parts := must(cacheaside.ByID[part, int64](f.Cache, cacheaside.Policy{}))
	f.ReadNow()
	cachetest.Ready(t, f.Cache)
	must(parts.Get(t.Context(), 1))
	f.Outside("DELETE FROM boxes")
	f.ReadNow()
	if got, err := parts.Get(t.Context(), 1); err == nil {
		t.Errorf("got %v", got)
	}
}

func testOddValues(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	skus := []string{"", "a,b=c", `'"\`, "Größe 😀", " padded", strings.Repeat("x", 64)}
	compare := func() {
		t.Helper()
		f.ReadNow()
		check(t, f.Compare(cachetest.Keys{SKUs: skus, IDs: []int64{-1 << 63, 1<<63 - 2}}))
		cachetest.CheckStillCached(t, f.Instance, 1)
	}
	compare()
	for _, sku := range skus {
		check(t, f.Truth.Create(&item{SKU: sku}).Error)
	}
	check(t, f.Truth.Create([]item{{ID: -1 << 63, SKU: "least"}, {ID: 1<<63 - 2, SKU: "most"}}).Error)
	compare()
	f.Outside("DELETE FROM items WHERE id NOT BETWEEN 1 AND 9")
	compare()
}

// BulkInsert returns one statement that adds 10^digits items, with ids from that number on.
func BulkInsert(digits int) string {
	id, from := "1", ""
	for i := range digits {
		id = fmt.Sprintf("(%s) * 10 + d%d.n", id, i)
		from += fmt.Sprintf(", (SELECT 0 AS n UNION SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 "+
			"UNION SELECT 5 UNION SELECT 6 UNION SELECT 7 UNION SELECT 8 UNION SELECT 9) d%d", i)
	}
	return fmt.Sprintf("INSERT INTO items (id, category, deleted_at) SELECT %s, 'bulk', NULL FROM %s", id, from[1:])
}

func testBulkLoad(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	keys := []int64{100_000, 150_000, 199_999}
	must(f.ByID.GetMany(t.Context(), keys))
	before := Commands(t, f.Redis)
	f.Outside(BulkInsert(5))
	// Under the race detector, reading the rows is several seconds of work, which a busy machine stretches.
	testutil.Within(t, 3*time.Minute, "the journal is pruned", func() bool {
		time.Sleep(100 * time.Millisecond) // counting the rows is work too
		return Backlog(f.Truth) == 0
	})
	if sent := Commands(t, f.Redis) - before; sent > 5000 {
		t.Errorf("100,000 rows cost %d Redis commands", sent)
	}
	if found := must(f.ByID.GetMany(t.Context(), keys)); len(found) != len(keys) {
		t.Errorf("found %v", found)
	}
}

// Commands returns how many commands a Redis has run, including those that scripts called.
func Commands(t testing.TB, rdb *redis.Client) (count int) {
	_, rest, _ := strings.Cut(must(rdb.Info(t.Context(), "stats").Result()), "total_commands_processed:")
	must(fmt.Sscan(rest, &count))
	return count
}

func testLaterFormat(t *testing.T, database cachetest.Database) {
	f := NewFleet(t, database)
	for stock, row := range []string{
		"2, 'update', 'tags', 'id=31'",
		"1, 'merge', 'tags', ''",
		"1, 'changes', '', 'garbled'",
		"1, 'update', 'items', 'id=garbled'",
	} {
		check(t, f.Truth.Transaction(func(tx *gorm.DB) error {
			return errors.Join(
				tx.Exec("UPDATE items SET stock = ? WHERE id = 1", 50+stock).Error,
				tx.Exec("DELETE FROM ginshield_journal WHERE id > 0").Error,
				tx.Exec(fmt.Sprintf("INSERT INTO ginshield_journal VALUES (%d, %s)", 1<<60+stock, row)).Error)
		}))
		f.Await()
	}
}

// testCutOffWriter writes from an instance that has lost Redis. There are no triggers, so the other instance learns
// of a write only from the row that the writer itself adds to the journal.
func testCutOffWriter(t *testing.T, database cachetest.Database) {
	for _, cfg := range []gorm.Config{{}, {PrepareStmt: true, SkipDefaultTransaction: true}} {
		f := &Fleet{Fleet: cachetest.NewFleet(t, database, cachetest.SuiteRows, gorm.Config{}), t: t}
		f.Instance = f.Instances[0]
		f.ReadNow()
		db, rdb := testutil.Connect(t, f.Connect(), cfg), testutil.Client(t, f.Redis.Options().Addr)
		cachetest.Open(t, db, rdb, cacheaside.Options{})
		check(t, errors.Join(f.Compare(cachetest.Universe), db.Model(&item{ID: 4}).Update("stock", 40).Error))
		if rows := Backlog(f.Truth); rows > 0 {
			t.Errorf("a write added %d rows to the journal while Redis was healthy", rows)
		}
		check(t, rdb.Close())
		for _, write := range []func() error{
			func() error { return db.Model(&item{ID: 1}).Update("stock", 50).Error },
			func() error { return db.Create(&item{SKU: "p20"}).Error },
			func() error { return db.Exec("DELETE FROM items WHERE id = 2").Error },
			func() error { return db.Transaction(func(tx *gorm.DB) error { return tx.Delete(&item{}, 3).Error }) },
			func() error {
				return db.Connection(func(conn *gorm.DB) error {
					return conn.Transaction(func(tx *gorm.DB) error {
						return tx.Exec("UPDATE items SET sku = 'p21' WHERE id = 4").Error
					})
				})
			},
		} {
			check(t, errors.Join(f.Compare(cachetest.Universe), write()))
			f.ReadNow()
			cachetest.CheckStillCached(t, f.Instance, cachetest.SuiteRows)
			check(t, f.Compare(cachetest.Universe))
		}
	}
}
