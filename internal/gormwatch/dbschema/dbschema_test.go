package dbschema

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

func sqliteWith(t *testing.T, ddl string) *Schema {
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	if err := db.Exec(ddl).Error; err != nil {
		t.Fatal(err)
	}
	s, err := Read(t.Context(), db.ConnPool, Request{Dialect: sqlscan.SQLite, Uniform: true})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func TestTables(t *testing.T) {
	s := sqliteWith(t, `CREATE TABLE items (ID integer PRIMARY KEY, sku varchar(9) COLLATE NOCASE,
			weight real, twice int AS (2 * id));
		CREATE TABLE pairs (a int, b int, PRIMARY KEY (a, b));
		CREATE VIEW skus AS SELECT sku FROM items;
		CREATE VIEW broken AS SELECT * FROM missing`)
	items, pairs := s.Find(sqlscan.Table{Name: "items"}), s.Find(sqlscan.Table{Name: "pairs"})
	want := map[string]Column{
		"id":     {Name: "ID", Class: Integer},
		"sku":    {Name: "sku", Class: Text},
		"weight": {Name: "weight"},
		"twice":  {Name: "twice", Derived: true},
	}
	keysAreRight := items.Primary == "id" && pairs.Primary == ""
	if !reflect.DeepEqual(items.Columns, want) || !keysAreRight || items.Kind != Ordinary {
		t.Errorf("got %+v and %+v", items, pairs)
	}
	if s.Find(sqlscan.Table{Name: "skus"}).Kind != View || s.Find(sqlscan.Table{Name: "missing"}) != nil {
		t.Error("a view or a missing table is taken for something else")
	}
}

func TestForeignKeys(t *testing.T) {
	keys := sqliteWith(t, `CREATE TABLE pairs (a int, b int, PRIMARY KEY (b, a));
		CREATE TABLE Notes (x int, y int,
			FOREIGN KEY (x, y) REFERENCES PAIRS ON DELETE CASCADE ON UPDATE SET NULL)`).Keys
	if len(keys["pairs"]) != 1 {
		t.Fatal(keys)
	}
	k := keys["pairs"][0]
	got := fmt.Sprint(k.Child, k.Columns, k.References)
	if got != "notes[x y] [b a]" || k.OnDelete != Cascade || k.OnUpdate != SetNull {
		t.Errorf("got %+v", k)
	}
}

func TestWhatAWriteReaches(t *testing.T) {
	s := sqliteWith(t, `CREATE TABLE products (id integer PRIMARY KEY, stock int, at datetime);
		CREATE TABLE sales (id integer PRIMARY KEY, product_id int);
		CREATE TABLE reviews (id integer PRIMARY KEY,
			product_id int REFERENCES products ON DELETE CASCADE ON UPDATE CASCADE);
		CREATE TABLE audit (id int UNIQUE ON CONFLICT REPLACE);
		CREATE VIEW shelf AS SELECT * FROM products;
		CREATE TRIGGER touch AFTER UPDATE ON products
			BEGIN UPDATE products SET at = CURRENT_TIMESTAMP WHERE id = NEW.id; END;
		CREATE TRIGGER sell AFTER INSERT ON sales
			BEGIN UPDATE products SET stock = stock - 1 WHERE id = NEW.product_id; END;
		CREATE TRIGGER note AFTER DELETE ON reviews BEGIN INSERT INTO audit VALUES (OLD.id); END`)
	for sql, want := range map[string]string{
		"UPDATE products SET stock = 1 WHERE id = 1": "[]",
		"INSERT INTO sales (product_id) VALUES (1)":  "[products]",
		"DELETE FROM sales":                          "[]",
		"INSERT INTO audit (id) VALUES (1)":          "[audit]",
		"DELETE FROM shelf":                          "[audit products reviews shelf]",
		"SELECT * FROM shelf, sales":                 "[]",
	} {
		var tables []string
		effects := s.EffectsOf(sqlscan.Writes(sql, nil, sqlscan.SQLite), nil)
		for _, c := range effects.Changes {
			if len(s.Named(c.Table)) > 0 {
				tables = append(tables, c.Table)
			}
		}
		slices.Sort(tables)
		if got := fmt.Sprint(slices.Compact(tables)); got != want || effects.Anything {
			t.Errorf("%s: got %s, anything %v", sql, got, effects.Anything)
		}
	}
}

func TestValuesThatMySQLStoresAsGiven(t *testing.T) {
	for _, c := range []struct {
		column        columnRow
		kept, changed []any
	}{
		{
			columnRow{typeName: "varchar(3)", length: "3", collation: "utf8mb4_bin"},
			[]any{"abc", "äö😀"}, []any{"abcd", "\xff", nil},
		},
		{
			columnRow{typeName: "varchar(3)", length: "3", collation: "utf8mb3_bin", nullable: true},
			[]any{"ä", nil}, []any{"😀"},
		},
		{columnRow{typeName: "binary(2)", length: "2"}, []any{[]byte{0, 255}}, []any{[]byte{1}, "abc"}},
		{columnRow{typeName: "tinyint(4)"}, []any{-128, 127, "7"}, []any{-129, 128}},
		{columnRow{typeName: "bigint unsigned"}, []any{0, uint64(math.MaxUint64)}, []any{-1}},
	} {
		limits := newColumn(sqlscan.MySQL, c.column).limits
		for i, value := range slices.Concat(c.kept, c.changed) {
			if limits.hold(value) != (i < len(c.kept)) {
				t.Errorf("%s: %#v", c.column.typeName, value)
			}
		}
	}
}

func TestGrantsThatARoleLacks(t *testing.T) {
	for lines, want := range map[string]string{
		"GRANT ALL PRIVILEGES ON *.* TO `a`@`%`":                                   "false []",
		"GRANT SELECT, TRIGGER ON `my\\_%`.* TO `a`@`%`":                           "false []",
		"GRANT SELECT, INSERT ON `my_shop`.* TO `a`@`%`":                           "false [TRIGGER ON `my_shop`.*]",
		"GRANT USAGE ON *.* TO `a`\nGRANT SELECT, TRIGGER ON `my_shop`.`t` TO `a`": "true []",
		"GRANT ALL PRIVILEGES ON `other`.* TO `a`@`%`":                             "true [TRIGGER ON `my_shop`.*]",
	} {
		s := &Schema{tables: map[string][]*Table{"t": {{Schema: "my_shop", Name: "t"}}}}
		s.noteGrants(parseGrants(strings.Split(lines, "\n")), "my_shop")
		if got := fmt.Sprint(s.SeesOnlySomeTables, s.MissingGrants); got != want {
			t.Errorf("%s: got %s", lines, got)
		}
	}
}
