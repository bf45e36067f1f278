package safetytest

import (
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// ProductV2 is Product after a deploy.
type ProductV2 struct {
	ID      int64
	Name    string `gorm:"uniqueIndex;size:8"`
	Stock   int64
	Credits int64 `gorm:"default:500"`
}

// TableName implements schema.Tabler.
func (ProductV2) TableName() string { return "products" }

const addCredits = "ALTER TABLE products ADD credits bigint DEFAULT 500"

// WarmFirst caches product 1 through the scope.
func (in Instance) WarmFirst() {
	in.T.Helper()
	before := in.Stats().Hits
	for range 3 {
		cachetest.Check(in.T, in.Scoped.First(new(Product), 1).Error)
	}
	if in.Stats().Hits == before {
		in.T.Fatalf("it is not cached: %+v", in.Stats())
	}
}

// ExpectCredits reads product 1 in each way, saves it, and checks that nothing was lost.
func (in Instance) ExpectCredits(want int64) {
	in.T.Helper()
	var scoped, stored ProductV2
	byID := cachetest.Must(cacheaside.ByID[ProductV2, int64](in.Cache, Lasting))
	looked := cachetest.Must(byID.Get(in.T.Context(), 1))
	cachetest.Check(in.T, in.Scoped.First(&scoped, 1).Error)
	cachetest.Check(in.T, in.DB.Save(&scoped).Error)
	cachetest.Check(in.T, testutil.Connect(in.T, in.Connect(), gorm.Config{}).First(&stored, 1).Error)
	if scoped.Credits != want || looked.Credits != want || stored.Credits != want {
		in.T.Errorf("the scope has %d credits, ByID %d, and the database then %d; want %d",
			scoped.Credits, looked.Credits, stored.Credits, want)
	}
}

func testMigrations(t *testing.T, database cachetest.Database) {
	for name, deploy := range map[string]func(w *World, v1 Instance){
		"a rolling deploy that migrates first": func(w *World, _ Instance) {
			cachetest.Check(w.T, w.Truth.AutoMigrate(&ProductV2{}))
			w.Open().ExpectCredits(500)
		},
		"a full stop": func(w *World, v1 Instance) {
			cachetest.Check(w.T, v1.Cache.Close())
			cachetest.Check(w.T, w.Truth.AutoMigrate(&ProductV2{}))
			w.Open().ExpectCredits(500)
		},
		"a deploy that opens first": func(w *World, _ Instance) {
			v2 := w.Open()
			cachetest.Check(w.T, v2.DB.AutoMigrate(&ProductV2{}))
			v2.ExpectCredits(500)
		},
		"a deploy that opens and reads before another tool migrates": func(w *World, _ Instance) {
			db := testutil.Connect(w.T, w.Connect(), gorm.Config{})
			cachetest.Must(db.DB()).SetMaxIdleConns(0) // pgx would keep a plan for the old table
			v2 := w.OpenOn(db)
			for range 3 {
				cachetest.Check(w.T, v2.Scoped.First(new(ProductV2), 1).Error)
				byID := cachetest.Must(cacheaside.ByID[ProductV2, int64](v2.Cache, Lasting))
				cachetest.Must(byID.Get(w.T.Context(), 1))
			}
			w.Exec(w.Truth, addCredits)
			v2.ExpectCredits(500)
		},
		"a backfill after the old version has seen the new column": func(w *World, v1 Instance) {
			const query = "SELECT * FROM products ORDER BY id"
			cachetest.Must(v1.DB.DB()).SetMaxIdleConns(0)
			v1.Warm(query)
			w.Exec(w.Truth, addCredits)
			w.Truth = testutil.Connect(w.T, w.Connect(), gorm.Config{})
			testutil.Eventually(w.T, "it has seen the column", func() bool {
				return Answer(v1.Scoped, query) == Answer(w.Truth, query)
			})
			testutil.Eventually(w.T, "it caches again", func() bool { return v1.Read(w.Truth, query) })
			v1.WarmFirst()
			w.Exec(w.Truth, "UPDATE products SET credits = 700")
			v2 := w.Open()
			v1.Read(w.Truth, query)
			v2.ExpectCredits(700)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := NewWorld(t, database, "CREATE TABLE notes (id int)")
			v1 := w.Open()
			v1.WarmFirst()
			v1.Warm("SELECT * FROM notes")
			deploy(w, v1)
			if name != "a full stop" && w.Kind != "sqlite" && !v1.Read(w.Truth, "SELECT * FROM notes") {
				t.Error("another table was invalidated")
			}
		})
	}
}

// testMigrationsThatKeepTheColumns has another tool change the stocks, in ways that leave the same names and types.
func testMigrationsThatKeepTheColumns(t *testing.T, database cachetest.Database) {
	for name, statements := range map[string][]string{
		"a replaced column": {
			"ALTER TABLE products ADD COLUMN cents bigint", "UPDATE products SET cents = stock * 100",
			"ALTER TABLE products DROP COLUMN stock", "ALTER TABLE products RENAME COLUMN cents TO stock",
		},
		"a new index": {"UPDATE products SET stock = id", "CREATE UNIQUE INDEX one_each ON products (stock)"},
	} {
		t.Run(name, func(t *testing.T) {
			w := NewWorld(t, database)
			if name == "a replaced column" { // run it beforehand too, so that the second run keeps the definition
				w.Exec(w.Truth, statements...)
			}
			w.Open().Warm(stocks)
			if name == "a replaced column" && w.Truth.Name() == "mysql" {
				w.Exec(w.Truth, "DO SLEEP(1)") // MySQL dates a table in whole seconds
			}
			w.Exec(w.Truth, statements...)
			w.Open().Read(w.Truth, stocks)
		})
	}
}

// testMigrationsOfAddOns has another tool change a PostgreSQL extension or text search object that a query uses.
func testMigrationsOfAddOns(t *testing.T, database cachetest.Database) {
	if !appliesTo(t, database)("postgres") {
		return
	}
	const words = "SELECT to_tsvector('words', name || 's')::text FROM products ORDER BY id"
	for migration, query := range map[string]string{
		"DROP EXTENSION unaccent": "SELECT unaccent(name) FROM products ORDER BY id",
		"ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH english_stem": words,
		"ALTER TEXT SEARCH DICTIONARY plain (Accept = false)":                                 words,
	} {
		t.Run(migration, func(t *testing.T) {
			w := NewWorld(t, database, "CREATE EXTENSION unaccent",
				"CREATE TEXT SEARCH DICTIONARY plain (TEMPLATE = simple)",
				"CREATE TEXT SEARCH CONFIGURATION words (COPY = simple)",
				"ALTER TEXT SEARCH CONFIGURATION words ALTER MAPPING FOR asciiword WITH plain")
			w.Open().Warm(query)
			w.Exec(w.Truth, migration)
			w.Open().Read(w.Truth, query)
		})
	}
}

func testStopBesideAnotherDatabase(t *testing.T, database cachetest.Database) {
	w, other := NewWorld(t, database), NewWorld(t, database)
	other.Redis = w.Redis
	other.Open()
	last := w.Open()
	last.Warm(stocks)
	cachetest.Check(t, last.Cache.Close())
	w.Exec(w.Truth, lower)
	w.Open().Read(w.Truth, stocks)
}

func testStops(t *testing.T, database cachetest.Database) {
	const names, notes = "SELECT name FROM products ORDER BY id", "SELECT * FROM notes"
	w := NewWorld(t, database, "CREATE TABLE notes (id int PRIMARY KEY)")
	cachetest.Check(t, cacheaside.InstallTriggers(w.Truth, "notes"))
	warm := func(in Instance) {
		in.Warm(names)
		in.Warm(notes)
		cachetest.Must(in.Products().Get(t.Context(), 1))
	}
	old := w.Open()
	warm(old)

	next := w.Open()
	cachetest.Check(t, old.Cache.Close())
	cachetest.Must(next.Products().Get(t.Context(), 1))
	if !next.Read(w.Truth, names) || !next.Read(w.Truth, notes) || next.Products().Stats().Loads > 0 {
		t.Errorf("a rolling restart has cost a load: %+v", next.Cache.Stats())
	}

	cachetest.Check(t, next.Cache.Close())
	w.Exec(w.Truth, "UPDATE products SET name = upper(name)")
	last := w.Open()
	last.Read(w.Truth, names)
	if got := cachetest.Must(last.Products().Get(t.Context(), 1)).Name; got != "LAMP" {
		t.Errorf("ByID has %q", got)
	}
	if !last.Read(w.Truth, notes) {
		t.Error("a table that triggers vouch for has started cold")
	}
}
