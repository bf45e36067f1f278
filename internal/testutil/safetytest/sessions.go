package safetytest

import (
	"database/sql"
	"errors"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const firstProduct = "SELECT name FROM products WHERE id = 1"

// OfOne returns a handle whose pool has one connection.
func (w *World) OfOne() *gorm.DB {
	db := testutil.Connect(w.T, w.Connect(), gorm.Config{})
	cachetest.Must(db.DB()).SetMaxOpenConns(1)
	return db
}

var (
	otherProducts = []string{
		"CREATE TABLE b.products (id bigint PRIMARY KEY, name varchar(8), stock bigint)",
		"INSERT INTO b.products VALUES (1, 'of b', 1)",
	}
	ownProducts = []string{
		"CREATE TEMPORARY TABLE products (id bigint PRIMARY KEY, name varchar(8), stock bigint)",
		"INSERT INTO products VALUES (1, 'own', 1)",
	}
)

// sessions lists statements that change what a connection's queries see, so that its instance must stop caching.
var sessions = map[string]struct {
	only          string
	setUp, change []string
	undo          string // a statement after which the instance caches again; may be ""
}{
	"a search path": {
		only:   "postgres",
		setUp:  append([]string{"CREATE SCHEMA b"}, otherProducts...),
		change: []string{"SET search_path = b"},
		undo:   "RESET search_path",
	},
	"set_config": {
		only:   "postgres",
		setUp:  append([]string{"CREATE SCHEMA b"}, otherProducts...),
		change: []string{"SELECT set_config('search_path', 'b', false)"},
	},
	"a function that sets it": {
		only: "postgres",
		setUp: append([]string{
			"CREATE SCHEMA b",
			"CREATE FUNCTION enter() RETURNS void LANGUAGE plpgsql AS 'BEGIN SET search_path = b; END'",
		}, otherProducts...),
		change: []string{"SELECT enter()"},
	},
	"another database": {
		only:   "mysql",
		setUp:  append([]string{"DROP DATABASE IF EXISTS b", "CREATE DATABASE b"}, otherProducts...),
		change: []string{"USE b"},
	},
	"a temporary table": {change: ownProducts},
	"pg_settings": {
		only:   "postgres",
		setUp:  append([]string{"CREATE SCHEMA b"}, otherProducts...),
		change: []string{"UPDATE pg_settings SET setting = 'b' WHERE name = 'search_path'"},
	},
	"a procedure's temporary table": {
		only:   "mysql",
		setUp:  []string{"CREATE PROCEDURE stage() " + ownProducts[0]},
		change: []string{"CALL stage()", ownProducts[1]},
	},
	"a renamed temporary table": {
		change: []string{
			strings.Replace(ownProducts[0], "products", "x", 1),
			"ALTER TABLE x RENAME TO products",
			ownProducts[1],
		},
	},
}

// harmless lists, for each dialect, settings that must not stop an instance from caching.
var harmless = map[string][]string{
	"sqlite": {"PRAGMA foreign_keys = ON", "PRAGMA busy_timeout = 100"},
	"postgres": {
		"SET statement_timeout = 5000",
		"SET work_mem TO '8MB'",
		"SET app.role = 'admin'",
		"SELECT set_config('app.request', 'x', false)",
	},
	"mysql": {"SET innodb_lock_wait_timeout = 5", "SET @role = 'admin'", "SET foreign_key_checks = 1"},
}

func testSessions(t *testing.T, database cachetest.Database) {
	applies := appliesTo(t, database)
	for name, c := range sessions {
		if !applies(c.only) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			w := NewWorld(t, database, c.setUp...)
			changed, other, twin := w.OpenOn(w.OfOne()), w.Open(), w.OfOne()
			changed.Warm(firstProduct)
			cachetest.Must(changed.Products().Get(t.Context(), 1))
			w.Exec(twin, c.change...)
			w.Exec(changed.DB, c.change...)

			for range 3 {
				changed.Read(twin, firstProduct)
				changed.Read(twin, "SELECT stock FROM products")
				other.Read(w.Truth, "SELECT stock FROM products")
			}
			if got := cachetest.Must(changed.Products().Get(t.Context(), 1)); got.Stock != 1 {
				t.Errorf("ByID has %+v", got)
			}
			if got := cachetest.Must(other.Products().Get(t.Context(), 1)); got.Stock != 10 {
				t.Errorf("ByID on another instance has %+v", got)
			}
			if n := changed.Stats().Uncached["changed session"]; n != 6 {
				t.Errorf("%d reads were counted: %+v", n, changed.Stats())
			}
			if c.undo != "" {
				w.Exec(changed.DB, c.undo)
				testutil.Eventually(t, "it caches again", func() bool { return changed.Read(w.Truth, firstProduct) })
			}
		})
	}
	t.Run("harmless settings", func(t *testing.T) {
		w := NewWorld(t, database)
		in := w.OpenOn(w.OfOne())
		in.Warm(firstProduct)
		w.Exec(in.DB, harmless[w.Truth.Name()]...)
		w.Exec(in.DB, "CREATE TEMPORARY TABLE staging (id int)", "INSERT INTO staging SELECT id FROM products")
		if !in.Read(w.Truth, firstProduct) {
			t.Errorf("they have stopped the cache: %+v", in.Stats())
		}
	})
}

// testSessionsThatUnreadCodeChanges runs a SET that is given as text, in each way that a statement can be sent.
func testSessionsThatUnreadCodeChanges(t *testing.T, database cachetest.Database) {
	applies := appliesTo(t, database)
	if !applies("postgres mysql") {
		return
	}
	create := "CREATE PROCEDURE run(code text) BEGIN SET @code = code; PREPARE s FROM @code; EXECUTE s; END"
	run, harmless, change := "CALL run(?)", "SET @n = 1", "SET time_zone = '+09:00'"
	if applies("postgres") {
		create = "CREATE FUNCTION run(code text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE code; RETURN 1; END'"
		run, harmless, change = "SELECT run(?)", "SET work_mem = '8MB'", "SET search_path = public, b"
	}
	exec := func(db *gorm.DB, code string) error { return db.Exec(run, code).Error }
	scan := func(db *gorm.DB, code string) error { return db.Raw(run, code).Scan(new([]int)).Error }
	for name, send := range map[string]func(*gorm.DB, string) error{
		"Exec": exec, "Scan": scan,
		"Find": func(db *gorm.DB, code string) error { return db.Raw(run, code).Find(new([]int)).Error },
		"Row": func(db *gorm.DB, code string) error {
			if err := db.Raw(run, code).Row().Scan(new(int)); !errors.Is(err, sql.ErrNoRows) {
				return err
			}
			return nil
		},
		"Exec in a transaction": func(db *gorm.DB, code string) error {
			return db.Transaction(func(tx *gorm.DB) error { return exec(tx, code) })
		},
		"Scan in a transaction": func(db *gorm.DB, code string) error {
			return db.Transaction(func(tx *gorm.DB) error { return scan(tx, code) })
		},
		"Exec on a connection": func(db *gorm.DB, code string) error {
			return db.Connection(func(conn *gorm.DB) error { return exec(conn, code) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := NewWorld(t, database, create)
			in := w.OpenOn(w.OfOne())
			in.Warm(stocks)
			cachetest.Check(t, send(in.DB, harmless))
			testutil.Eventually(t, "it caches again", func() bool { return in.Read(w.Truth, stocks) })
			if n := in.Stats().Uncached["changed session"]; n > 0 {
				t.Errorf("a harmless setting has stopped %d reads", n)
			}

			cachetest.Check(t, send(in.DB, change))
			for range 3 {
				if in.Read(in.DB, stocks) {
					t.Error("it still caches")
				}
			}
			w.Open().Read(w.Truth, stocks)
		})
	}
}
