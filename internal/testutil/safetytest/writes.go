package safetytest

import (
	"cmp"
	"errors"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const (
	stocks      = "SELECT stock FROM products ORDER BY id"
	createSales = "CREATE TABLE sales (id int PRIMARY KEY, product_id bigint)"
	sell        = "INSERT INTO sales (id, product_id) VALUES (1, 1)"
	lower       = "UPDATE products SET stock = stock - 1 WHERE id = 1"
)

func plpgsql(name, returns, body string) string {
	return "CREATE FUNCTION " + name + "() RETURNS " + returns + " LANGUAGE plpgsql AS $$ BEGIN " + body + "; END $$"
}

func onSales(function string) string {
	return "CREATE TRIGGER sell AFTER INSERT ON sales FOR EACH ROW EXECUTE FUNCTION " + function + "()"
}

var (
	partitions = []string{
		"CREATE TABLE events (id int, n int) PARTITION BY RANGE (id)",
		"CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10)",
		"CREATE TABLE late PARTITION OF events FOR VALUES FROM (10) TO (20)",
		"INSERT INTO events VALUES (1, 1), (11, 1)",
	}
	heirs = []string{
		"CREATE TABLE lamps () INHERITS (products)",
		"INSERT INTO lamps (id, name, stock) VALUES (3, 'old', 1)",
	}
	lowers = plpgsql("f", "int", lower+"; RETURN 1")
	shelf  = "CREATE VIEW shelf AS SELECT * FROM products"
)

// A hiddenWrite changes the answer to a query, though its SQL does not name the query's table.
type hiddenWrite struct {
	only    string
	setUp   []string
	query   string   // stocks, unless it is given
	earlier []string // sent by the writer, on its only connection, before the query is cached
	writes  []string
	// rolledBack runs the writes in a transaction that fails.
	rolledBack bool
	// wide is true if the plugin cannot tell what the writes reach, and so may invalidate unrelated tables too.
	wide bool
}

var hiddenWrites = map[string]hiddenWrite{
	"a trigger on SQLite": {
		only:   "sqlite",
		setUp:  []string{createSales, "CREATE TRIGGER sell AFTER INSERT ON sales BEGIN " + lower + "; END"},
		writes: []string{sell},
	},
	"a trigger on MySQL": {
		only:   "mysql",
		setUp:  []string{createSales, "CREATE TRIGGER sell AFTER INSERT ON sales FOR EACH ROW " + lower},
		writes: []string{sell},
	},
	"a trigger on PostgreSQL": {
		only:   "postgres",
		setUp:  []string{createSales, plpgsql("f", "trigger", lower+"; RETURN NULL"), onSales("f")},
		writes: []string{sell},
	},
	"a trigger that builds its SQL": {
		only: "postgres", wide: true, writes: []string{sell},
		setUp: []string{
			createSales,
			plpgsql("f", "trigger", "EXECUTE 'UPDATE prod' || 'ucts SET stock = 0'; RETURN NULL"),
			onSales("f"),
		},
	},
	"a trigger that calls a procedure": {only: "mysql", writes: []string{sell}, setUp: []string{
		createSales,
		"CREATE PROCEDURE take() " + lower,
		"CREATE TRIGGER sell AFTER INSERT ON sales FOR EACH ROW CALL take",
	}},
	"a trigger that a cascade fires": {
		only:   "sqlite",
		writes: []string{"DELETE FROM orders WHERE id = 1"},
		setUp: []string{
			"CREATE TABLE orders (id int PRIMARY KEY)",
			"CREATE TABLE lines (order_id int REFERENCES orders ON DELETE CASCADE)",
			"INSERT INTO orders VALUES (1)",
			"INSERT INTO lines VALUES (1)",
			"CREATE TRIGGER restock AFTER DELETE ON lines BEGIN " + lower + "; END",
		},
	},
	"a cascade that a trigger sets off": {
		only:   "sqlite",
		query:  "SELECT * FROM reviews",
		writes: []string{sell},
		setUp: []string{
			createSales,
			"CREATE TABLE reviews (product_id int REFERENCES products ON DELETE CASCADE)",
			"INSERT INTO reviews VALUES (1)",
			"CREATE TRIGGER sell AFTER INSERT ON sales BEGIN DELETE FROM products WHERE id = 1; END",
		},
	},
	"a trigger that its own transaction has created": {
		only:   "sqlite",
		setUp:  []string{createSales},
		writes: []string{"CREATE TRIGGER sell AFTER INSERT ON sales BEGIN " + lower + "; END", sell},
	},
	"a trigger that a trigger's update of its row fires": {only: "sqlite", writes: []string{sell}, setUp: []string{
		createSales,
		"CREATE TRIGGER touch AFTER INSERT ON sales BEGIN UPDATE sales SET product_id = 2 WHERE id = NEW.id; END",
		"CREATE TRIGGER sell AFTER UPDATE ON sales BEGIN " + lower + "; END",
	}},
	"a trigger with comments": {only: "sqlite", writes: []string{sell}, setUp: []string{
		createSales,
		"CREATE TRIGGER sell AFTER INSERT /* a sale */ ON sales BEGIN -- no update of price\n" + lower + "; END",
	}},
	"OR REPLACE, in a trigger": {
		only:   "sqlite",
		query:  "SELECT * FROM reviews",
		writes: []string{"INSERT OR REPLACE INTO sales VALUES (1, 1)"},
		setUp: []string{
			createSales,
			"CREATE TABLE reviews (product_id int REFERENCES products ON DELETE CASCADE)",
			"INSERT INTO reviews VALUES (1)",
			"CREATE TRIGGER sell AFTER INSERT ON sales BEGIN INSERT INTO products (id, name) VALUES (3, 'lamp'); END",
		},
	},
	"a temporary trigger": {
		only: "sqlite", wide: true, writes: []string{sell},
		earlier: []string{
			"CREATE TEMP TABLE sales (id int, product_id int)",
			"CREATE TEMP TRIGGER sell AFTER INSERT ON sales BEGIN " + lower + "; END",
		},
	},
	"a temporary view": {
		only:    "postgres",
		wide:    true,
		earlier: []string{"CREATE TEMP VIEW shelf AS SELECT * FROM products"},
		writes:  []string{"UPDATE shelf SET stock = 0"},
	},
	"EXPLAIN EXECUTE": {
		only:    "postgres",
		wide:    true,
		earlier: []string{"PREPARE s AS " + lower},
		writes:  []string{"EXPLAIN ANALYZE EXECUTE s"},
	},
	"a function after DDL": {
		only:   "postgres",
		setUp:  []string{createSales, lowers},
		writes: []string{"CREATE INDEX ON sales (product_id); SELECT f()"},
	},
	"a function that is new": {only: "postgres", wide: true, writes: []string{lowers + "; SELECT f()"}},
	"a function in DDL": {
		only:   "postgres",
		setUp:  []string{lowers},
		writes: []string{"CREATE TABLE copied AS SELECT f()"},
	},
	"DO in a function": {
		only:   "postgres",
		wide:   true,
		setUp:  []string{plpgsql("f", "int", "DO 'BEGIN "+lower+"; END'; RETURN 1")},
		writes: []string{"SELECT f()"},
	},
	"an argument's default": {
		only:   "postgres",
		setUp:  []string{lowers, "CREATE FUNCTION g(a int DEFAULT f()) RETURNS int LANGUAGE sql AS 'SELECT a'"},
		writes: []string{"SELECT g()"},
	},
	"a domain's default": {
		only:   "postgres",
		setUp:  []string{lowers, createSales, "CREATE DOMAIN n AS int DEFAULT f()", "ALTER TABLE sales ADD n n"},
		writes: []string{sell},
	},
	"a materialized view": {
		only:   "postgres",
		setUp:  []string{lowers, "CREATE MATERIALIZED VIEW v AS SELECT f() WITH NO DATA"},
		writes: []string{"REFRESH MATERIALIZED VIEW v"},
	},
	"an operator": {only: "postgres", writes: []string{"SELECT !! 1"}, setUp: []string{
		"CREATE FUNCTION f(int) RETURNS int LANGUAGE sql AS '" + lower + " RETURNING 1'",
		"CREATE OPERATOR !! (RIGHTARG = int, FUNCTION = f)",
	}},
	"an event trigger": {only: "postgres", writes: []string{createSales}, setUp: []string{
		plpgsql("f", "event_trigger", lower), "CREATE EVENT TRIGGER g ON ddl_command_end EXECUTE FUNCTION f()",
	}},
	"a rule": {
		only:   "postgres",
		setUp:  []string{createSales, "CREATE RULE sell AS ON INSERT TO sales DO ALSO " + lower},
		writes: []string{sell},
	},
	"a default": {
		only:   "postgres",
		writes: []string{sell},
		setUp:  []string{createSales, lowers, "ALTER TABLE sales ADD n int DEFAULT f()"},
	},
	"ON CONFLICT REPLACE": {
		only:   "sqlite",
		query:  "SELECT code FROM codes WHERE id = 1",
		writes: []string{"INSERT INTO codes (id, code) VALUES (2, 'a')"},
		setUp: []string{
			"CREATE TABLE codes (id integer PRIMARY KEY, code text UNIQUE ON CONFLICT REPLACE)",
			"INSERT INTO codes VALUES (1, 'a')",
		},
	},

	"a partition, by its parent": {
		only:   "postgres",
		setUp:  partitions,
		query:  "SELECT * FROM early",
		writes: []string{"UPDATE events SET n = 2"},
	},
	"a partition that a row enters": {
		only:   "postgres",
		setUp:  partitions,
		query:  "SELECT * FROM early",
		writes: []string{"UPDATE events SET id = 2 WHERE id = 11"},
	},
	"a parent, by its partition": {
		only:   "postgres",
		setUp:  partitions,
		query:  "SELECT sum(n) FROM events",
		writes: []string{"INSERT INTO late (id, n) VALUES (12, 5)"},
	},
	"a partition's TRUNCATE": {
		only:   "postgres",
		setUp:  partitions,
		query:  "SELECT sum(n) FROM events",
		writes: []string{"TRUNCATE late"},
	},
	"a partition's DROP": {
		only:   "postgres",
		setUp:  partitions,
		query:  "SELECT sum(n) FROM events",
		writes: []string{"DROP TABLE late"},
	},
	"a child, by its parent": {
		only:   "postgres",
		setUp:  heirs,
		query:  "SELECT stock FROM lamps",
		writes: []string{"UPDATE products SET stock = 0 WHERE id = 3"},
	},
	"a parent, by its child": {only: "postgres", setUp: heirs, writes: []string{"DELETE FROM lamps WHERE id = 3"}},
	"a view": {
		only:   "postgres mysql",
		setUp:  []string{shelf},
		writes: []string{"UPDATE shelf SET stock = 0 WHERE id = 1"},
	},
	"a view with a trigger": {
		only:   "sqlite",
		setUp:  []string{shelf, "CREATE TRIGGER g INSTEAD OF DELETE ON shelf BEGIN " + lower + "; END"},
		writes: []string{"DELETE FROM shelf WHERE id = 1"},
	},

	"a function on PostgreSQL": {only: "postgres", setUp: []string{lowers}, writes: []string{"SELECT f()"}},
	"a function on MySQL": {
		only:   "mysql",
		setUp:  []string{"CREATE FUNCTION f() RETURNS int BEGIN " + lower + "; RETURN 1; END"},
		writes: []string{"SELECT f()"},
	},
	"a function behind a view": {
		only:   "postgres",
		setUp:  []string{lowers, "CREATE VIEW v AS SELECT f()"},
		writes: []string{"SELECT * FROM v"},
	},

	"a renamed value": {
		only:   "postgres",
		wide:   true,
		query:  "SELECT mood::text FROM faces",
		writes: []string{"ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"},
		setUp: []string{
			"CREATE TYPE mood AS ENUM ('sad')", "CREATE TABLE faces (mood mood)", "INSERT INTO faces VALUES ('sad')",
		},
	},
	"swapped schemas": {
		only:   "postgres",
		wide:   true,
		setUp:  append([]string{"CREATE SCHEMA b", "CREATE TABLE b.notes (id int)"}, otherProducts...),
		writes: []string{"ALTER SCHEMA public RENAME TO old", "ALTER SCHEMA b RENAME TO public"},
	},

	"SET STATEMENT": {
		only:   "mariadb",
		writes: []string{"SET STATEMENT max_statement_time = 9 FOR " + lower},
	},
	"IF": {only: "mariadb", wide: true, writes: []string{"IF 1 THEN " + lower + "; END IF"}},
	"a table without transactions": {
		only:       "mysql",
		rolledBack: true,
		setUp:      []string{"ALTER TABLE products ENGINE = MyISAM"},
		writes:     []string{lower},
	},
	"a procedure that commits": {
		only:       "mysql",
		wide:       true,
		rolledBack: true,
		setUp:      []string{"CREATE PROCEDURE done() COMMIT"},
		writes:     []string{lower, "CALL done()"},
	},
	"a COMMIT by hand": {only: "postgres sqlite", wide: true, rolledBack: true, writes: []string{lower, "COMMIT"}},
}

func testWrites(t *testing.T, database cachetest.Database) {
	applies := appliesTo(t, database)
	for name, c := range hiddenWrites {
		if applies(c.only) {
			t.Run(name, func(t *testing.T) {
				c.run(NewWorld(t, database, append(c.setUp, "CREATE TABLE notes (id int)")...))
			})
		}
	}
	for _, c := range []hiddenWrite{hiddenWrites["a function on PostgreSQL"], hiddenWrites["a function on MySQL"]} {
		if applies(c.only) {
			t.Run("a function in a built query", func(t *testing.T) {
				testFunctionInABuiltQuery(NewWorld(t, database, append(c.setUp, createSales, sell)...))
			})
		}
	}
}

// testFunctionInABuiltQuery calls a function that writes, from a query that GORM builds and that nothing caches.
func testFunctionInABuiltQuery(w *World) {
	reader, writer := w.Open(), w.Open()
	reader.Warm(stocks)
	cachetest.Check(w.T, writer.DB.Table("sales").Select("f() AS n").Find(new([]int)).Error)
	if reader.Read(w.Truth, stocks) {
		w.T.Error("it is still cached")
	}
}

func (c hiddenWrite) run(w *World) {
	const unrelated = "SELECT * FROM notes"
	reader, writer, query := w.Open(), w.Open(), cmp.Or(c.query, stocks)
	if c.earlier != nil {
		writer = w.OpenOn(w.OfOne())
		w.Exec(writer.DB, c.earlier...)
	}
	before := Answer(w.Truth, query)
	reader.Warm(query)
	reader.Warm(unrelated)
	cachetest.Must(reader.Products().GetMany(w.T.Context(), []int64{1, 2, 3}))

	undo := errors.New("undo")
	err := writer.DB.Transaction(func(tx *gorm.DB) error {
		w.Exec(tx, c.writes...)
		if c.rolledBack {
			return undo
		}
		return nil
	})
	if err != nil && !errors.Is(err, undo) || Answer(w.Truth, query) == before {
		w.T.Fatalf("the write has changed nothing: %v", err)
	}

	reader.Read(w.Truth, query)
	reader.compareProducts(reader.Products(), 1, 2, 3)
	if !reader.Read(w.Truth, unrelated) && !c.wide {
		w.T.Error("an unrelated table was invalidated")
	}
}

func (in Instance) compareProducts(lookup *cacheaside.Lookup[Product, int64], ids ...int64) {
	in.T.Helper()
	got := cachetest.Must(lookup.GetMany(in.T.Context(), ids))
	for _, id := range ids {
		var want Product
		cachetest.Check(in.T, in.Truth.Limit(1).Find(&want, id).Error)
		if got[id] != want {
			in.T.Errorf("ByID has %+v, and the database %+v", got[id], want)
		}
	}
}

// assigning gives products a trigger that keeps a count of updates, and one that takes the spaces out of a new name.
var assigning = map[string][]string{
	"sqlite": {
		"CREATE TRIGGER touch AFTER UPDATE OF stock ON products " +
			"BEGIN UPDATE products SET updates = updates + 1 WHERE id = NEW.id; END",
		"CREATE TRIGGER tidy AFTER INSERT ON products " +
			"BEGIN UPDATE products SET name = replace(name, ' ', '-') WHERE id = NEW.id; END",
	},
	"mysql": {
		"CREATE TRIGGER touch BEFORE UPDATE ON products FOR EACH ROW SET NEW.updates = OLD.updates + 1",
		"CREATE TRIGGER tidy BEFORE INSERT ON products FOR EACH ROW SET NEW.name = replace(NEW.name, ' ', '-')",
	},
	"postgres": {
		plpgsql("touch", "trigger", "NEW.updates := OLD.updates + 1; RETURN NEW"),
		plpgsql("tidy", "trigger", "NEW.name := replace(NEW.name, ' ', '-'); RETURN NEW"),
		"CREATE TRIGGER touch BEFORE UPDATE ON products FOR EACH ROW EXECUTE FUNCTION touch()",
		"CREATE TRIGGER tidy BEFORE INSERT ON products FOR EACH ROW EXECUTE FUNCTION tidy()",
	},
}

func testTriggersThatAssign(t *testing.T, database cachetest.Database) {
	w := NewWorld(t, database, "ALTER TABLE products ADD updates int DEFAULT 0", "CREATE TABLE notes (id int)")
	w.Exec(w.Truth, assigning[w.Truth.Name()]...)
	in, filtered := w.Open(), Lasting
	filtered.Bloom.Keys = 1000
	byID, byName := in.Products(), cachetest.Must(cacheaside.ByColumn[Product, string](in.Cache, "name", filtered))
	cachetest.Ready(t, in.Cache)
	in.Warm("SELECT * FROM notes")
	in.Warm("SELECT updates FROM products WHERE id = 1")
	in.compareProducts(byID, 1, 2)

	w.Exec(in.DB, lower)
	in.Read(w.Truth, "SELECT updates FROM products WHERE id = 1")
	in.compareProducts(byID, 2)
	if !in.Read(w.Truth, "SELECT * FROM notes") || byID.Stats().Loads != 1 || !byName.Stats().FilterBuilt {
		t.Errorf("a trigger that sets a column has cost other rows: %+v", in.Cache.Stats())
	}

	cachetest.Check(t, in.DB.Create(&Product{Name: "new lamp"}).Error)
	if _, err := byName.Get(t.Context(), "new-lamp"); err != nil {
		t.Errorf("the name that a trigger gave: %v", err)
	}
	if w.Truth.Name() == "mysql" {
		w.Exec(w.Truth, "DROP TRIGGER tidy")
		testTruncation(w, filtered)
	}
}

// testTruncation has MySQL cut a name to its column's length. The filter must then know the name that was stored.
func testTruncation(w *World, filtered cacheaside.Policy) {
	lax := w.OfOne()
	w.Exec(lax, "SET sql_mode = ''")
	for name, c := range map[string]struct {
		db    *gorm.DB
		write string
	}{
		"abcdefgh": {w.OfOne(), "INSERT IGNORE INTO products (name) VALUES (?)"},
		"bcdefghi": {lax, "INSERT INTO products (name) VALUES (?)"},
		"cdefghij": {w.OfOne(), "UPDATE IGNORE products SET name = ? WHERE id = 2"},
	} {
		in := w.OpenOn(c.db)
		byName := cachetest.Must(cacheaside.ByColumn[Product, string](in.Cache, "name", filtered))
		cachetest.Ready(w.T, in.Cache)
		cachetest.Check(w.T, in.DB.Exec(c.write, name+"XYZ").Error)
		if _, err := byName.Get(w.T.Context(), name); err != nil {
			w.T.Errorf("%s: %v", c.write, err)
		}
	}
}
