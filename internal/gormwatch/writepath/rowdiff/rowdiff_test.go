package rowdiff

import (
	"slices"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

// These run on SQLite. What only PostgreSQL or MariaDB does is tested in internal/lab/databases.

// Queries select by the SKU, so that its old values matter too.
var items = new(fleet.Catalog).With(
	depend.Need{Role: depend.GiveKeys, Table: "items", Column: "id", Integer: true, Primary: true},
	depend.Need{Role: depend.AnnounceKeys, Table: "items", Column: "id", Integer: true, Primary: true},
	depend.Need{Role: depend.GiveValues, Table: "items", Column: "sku"},
	depend.Need{Role: depend.GiveKeys, Table: "items", Column: "sku"},
	depend.Need{Role: depend.Decides, Table: "items", Column: "*"},
).Table("items")

// describe lists the values that have changed, or * for a column with some that are not known. Then it lists the
// keys that the filter is told of, or "lost" if those are not known.
func describe(set *invalidate.ChangeSet) string {
	report := set.Report()
	has := func(rows depend.Rows) bool {
		return slices.ContainsFunc(report.Changes, func(c depend.Change) bool {
			return c.Whole || slices.Contains(c.Rows, rows)
		})
	}
	var words []string
	for _, column := range []string{"id", "sku"} {
		if has(depend.OldUnknown("items", column)) || has(depend.NewUnknown("items", column)) {
			words = append(words, column+":*")
			continue
		}
		for _, value := range values {
			if has(depend.Where("items", column, value)) {
				words = append(words, column+":"+value)
			}
		}
	}
	for _, added := range report.Keys {
		if added.Unknown {
			words = append(words, "lost")
		} else {
			isLeftOut := func(value string) bool { return !slices.Contains(added.Keys, colkey.FilterKey(value)) }
			words = append(append(words, "added"), slices.DeleteFunc(slices.Clone(values), isLeftOut)...)
		}
	}
	return strings.Join(words, " ")
}

// values are all that the statements below can leave in a key.
var values = strings.Fields("1 11 2 3 4 5 7 9 a ax b c y z")

func TestKeysOfAStatement(t *testing.T) {
	// The rows are (1, 'a', 10), (2, 'b', 20) and (3, 'c', 30).
	for _, c := range []struct{ sql, fromSQL, inTransaction string }{
		{"UPDATE items SET stock = 0 WHERE id = 1", "id:1 sku:*", "id:1 sku:a"},
		{"UPDATE items SET stock = 0 WHERE stock < 25", "id:* sku:*", "id:1 id:2 sku:a sku:b"},
		{"UPDATE items SET stock = 0 WHERE id = 9", "id:9 sku:*", ""},
		{"UPDATE items SET stock = 0", "id:* sku:*", "id:* sku:*"},
		{"UPDATE items SET stock = 0 WHERE stock < 25 AND datetime() > ''", "id:* sku:*", "id:* sku:*"},
		{"UPDATE items SET stock = 0 WHERE id = 1 AND datetime() > ''", "id:1 sku:*", "id:1 sku:a"},
		{"UPDATE items SET stock = 0 WHERE id = 1 RETURNING id", "id:1 sku:*", "id:1 sku:a"},
		{"UPDATE items SET sku = 'z' WHERE id = 1", "id:1 sku:*", "id:1 sku:a sku:z"},
		{"UPDATE items SET sku = sku || 'x' WHERE id = 1", "id:1 sku:*", "id:1 sku:a sku:ax"},
		{"UPDATE items SET id = id + 10 WHERE sku = 'a'", "id:* sku:a lost", "id:1 id:11 sku:a added 11"},
		{"DELETE FROM items WHERE sku IN ('a', 'z')", "id:* sku:a sku:z", "id:1 sku:a sku:z"},
		{"INSERT INTO items (id, sku) VALUES (7, 'z')", "id:7 sku:z added 7", "id:7 sku:z added 7"},
		{"INSERT INTO items (sku) VALUES ('y'), ('z')", "id:* sku:y sku:z lost", "id:4 id:5 sku:y sku:z added 4 5"},
		{"INSERT INTO items (stock) VALUES (0)", "id:* sku:* lost", "id:4 added 4"},
		{"INSERT INTO items (sku) VALUES ('a') ON CONFLICT DO NOTHING", "id:* sku:a lost", ""},
		{
			"INSERT INTO items (id, sku) VALUES (7, 'a') ON CONFLICT (sku) DO UPDATE SET stock = 0",
			"id:* sku:a added 7", "id:1 id:7 sku:a added 7",
		},
		{
			"INSERT INTO items (id, sku) VALUES (1, 'z') ON CONFLICT (id) DO UPDATE SET sku = excluded.sku",
			"id:1 sku:* added 1", "id:1 sku:a sku:z added 1",
		},
	} {
		db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
		db.Exec("CREATE TABLE items (id integer PRIMARY KEY, sku text UNIQUE, stock integer); " +
			"INSERT INTO items VALUES (1, 'a', 10), (2, 'b', 20), (3, 'c', 30)")
		newDiff := func() *Diff {
			return New(sqlscan.Writes(c.sql, nil, sqlscan.SQLite).Plain, items, sqlscan.SQLite, db.Statement)
		}
		if got := describe(newDiff().FromSQL()); got != c.fromSQL {
			t.Errorf("%s: from the SQL alone: got %q, want %q", c.sql, got, c.fromSQL)
		}
		if got := follow(t, db, newDiff(), c.sql); got != c.inTransaction {
			t.Errorf("%s: in a transaction: got %q, want %q", c.sql, got, c.inTransaction)
		}
	}
}

func follow(t *testing.T, db *gorm.DB, d *Diff, sql string) string {
	begun := db.Begin()
	defer begun.Rollback()
	tx := Tx{Table: &dbschema.Table{}, Database: &Database{Dialect: sqlscan.SQLite}, Conn: begun.Statement.ConnPool}
	if err := d.Before(t.Context(), tx); err != nil {
		t.Fatal(err)
	}
	result, err := d.Exec(t.Context(), tx.Conn, sql, nil)
	if err != nil {
		t.Fatal(err)
	}
	affected, _ := result.RowsAffected()
	set, readBacks := d.After(Outcome{RowsAffected: affected, Result: result})
	for _, r := range readBacks {
		r.Run(tx, set)
	}
	return describe(set)
}
