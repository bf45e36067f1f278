package querytest

import (
	"database/sql"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// unusual lists queries, each with a write that changes it in a way that is easy to miss.
var unusual = map[string]struct{ only, setUp, query, write string }{
	"IN before a table": {
		only:  "sqlite",
		setUp: "CREATE TABLE featured (product_id integer)",
		query: "SELECT id FROM products WHERE id IN featured",
		write: "INSERT INTO featured (product_id) VALUES (2)",
	},
	"EXISTS of a difference": {
		query: "SELECT EXISTS (SELECT * FROM tags EXCEPT SELECT * FROM authors)",
		write: "UPDATE tags SET name = 'x' WHERE id = 1",
	},
	"an order by a name that the database gave": {
		only:  "postgres",
		query: "SELECT id, lower(name) FROM products ORDER BY lower LIMIT 2",
		write: "UPDATE products SET name = 'a' WHERE id = 9",
	},
	"a field of a column": {
		only:  "postgres",
		setUp: "CREATE TYPE address AS (city text, zip text); ALTER TABLE brands ADD home address",
		query: "SELECT home FROM brands WHERE id = 1",
		write: "UPDATE brands SET home.city = 'Rome' WHERE id = 1",
	},
	"a text in double quotes": {
		only:  "mysql",
		query: "SELECT name FROM brands WHERE id = 1",
		write: `UPDATE brands SET name = "name" WHERE id = 1`,
	},
	"a foreign key that sets one of its columns to null": {
		only: "postgres",
		setUp: `CREATE TABLE users (tenant int, id int, PRIMARY KEY (tenant, id));
			CREATE TABLE tasks (id int PRIMARY KEY, tenant int, owner int, ` +
			`FOREIGN KEY (tenant, owner) REFERENCES users ON DELETE SET NULL (owner));
			INSERT INTO users VALUES (1, 1); INSERT INTO tasks VALUES (1, 1, 1)`,
		query: "SELECT id FROM tasks WHERE tenant = 1 AND owner IS NULL",
		write: "DELETE FROM users WHERE id IN (SELECT 1)",
	},
	"a foreign key to a generated column": {
		setUp: `CREATE TABLE users (id int PRIMARY KEY, n int, ` +
			`twice int GENERATED ALWAYS AS (2 * n) STORED, UNIQUE (twice));
			CREATE TABLE logins (id int PRIMARY KEY, twice int, ` +
			`FOREIGN KEY (twice) REFERENCES users (twice) ON UPDATE CASCADE);
			INSERT INTO users (id, n) VALUES (1, 1); INSERT INTO logins VALUES (1, 2)`,
		query: "SELECT twice FROM logins WHERE id = 1",
		write: "UPDATE users SET n = 5 WHERE id = 1",
	},
	"a foreign key in another database": {
		only: "mysql",
		setUp: `CREATE DATABASE other; CREATE TABLE other.users (id int PRIMARY KEY);
			CREATE TABLE other.logins (id int PRIMARY KEY, user_id int, ` +
			`FOREIGN KEY (user_id) REFERENCES other.users (id) ON DELETE CASCADE);
			INSERT INTO other.users VALUES (1); INSERT INTO other.logins VALUES (1, 1)`,
		query: "SELECT id FROM other.logins WHERE id = 1",
		write: "DELETE FROM other.users WHERE id = 1",
	},
}

// Unusual checks queries and loaders that are rarely written.
func Unusual(t *testing.T, database cachetest.Database, d Deployment) {
	dialect := database(t)().Name()
	for name, c := range unusual {
		if c.only != "" && !strings.Contains(c.only, dialect) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			s := NewStore(t, database, d, 10)
			if c.setUp != "" {
				cachetest.Check(t, Exec(s.Truth, c.setUp))
			}
			s.Page(t, Raw(c.query)).ReloadsAfter(c.write)
		})
	}
	t.Run("a snapshot that is older than its query", func(t *testing.T) {
		testOldSnapshot(t, NewStore(t, database, d, 10))
	})
}

// testOldSnapshot has a write commit after a loader's transaction has fixed its
// snapshot, and before writers have been asked to report that table.
func testOldSnapshot(t *testing.T, s *Store) {
	other, read := s.Page(t, Raw("SELECT name FROM brands WHERE id = 2")), Raw("SELECT name FROM brands WHERE id = 1")
	writes := []string{"UPDATE brands SET name = 'x' WHERE id = 1"}
	page := s.Page(t, func(tx *gorm.DB) (answer string, err error) {
		err = tx.Transaction(func(tx *gorm.DB) error {
			cachetest.Check(t, Exec(tx, "SELECT name FROM tags"))
			for ; len(writes) > 0; writes = writes[1:] {
				cachetest.Check(t, Exec(s.Writer(), writes[0]))
			}
			cachetest.Must(other.Get(tx.Statement.Context, 0))
			answer, err = read(tx)
			return err
		}, &sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		return answer, err
	})
	cachetest.Must(page.Get(t.Context(), 0))
	page.ReloadsAfter("UPDATE brands SET name = 'y' WHERE id = 1")
}
