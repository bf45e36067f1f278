package dbschema

import (
	"errors"
	"fmt"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/testutil"
)

func TestMemo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Memo[string, int]
		expect := func(when string, want int, read func(int) (int, error)) {
			t.Helper()
			if got, err := m.Get("key", read); got != want || (err != nil) != (want == 0) {
				t.Errorf("%s: got %d, %v", when, got, err)
			}
		}
		giving := func(n int) func(int) (int, error) { return func(int) (int, error) { return n, nil } }
		failing := func(int) (int, error) { return 0, errors.New("no") }

		expect("a failure with no fact", 0, failing)
		expect("the first read", 1, giving(1))
		expect("before it is due", 1, giving(2))
		time.Sleep(TTL)
		expect("a failure with an old fact", 1, failing)
		time.Sleep(time.Second)
		expect("a read that DDL overtakes", 3, func(old int) (int, error) { m.Forget(); return old + 2, nil })
		expect("after that", 4, giving(4))
	})
}

func sqliteWith(t *testing.T, ddl string) gorm.ConnPool {
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	if err := db.Exec(ddl).Error; err != nil {
		t.Fatal(err)
	}
	return db.ConnPool
}

func TestReadTable(t *testing.T) {
	conn := sqliteWith(t, `CREATE TABLE items (ID integer PRIMARY KEY, sku varchar(9), weight real, twice int AS (2 * id));
		CREATE TABLE pairs (a int, b int, PRIMARY KEY (a, b));
		CREATE VIEW skus AS SELECT sku FROM items`)
	for name, want := range map[string]Table{
		"items": {SelfContained: true, Primary: "id", Columns: map[string]Column{
			"id": {"ID", Integer, false}, "sku": {"sku", Text, false}, "weight": {"weight", Incomparable, false}, "twice": {"twice", Incomparable, true},
		}},
		"pairs":   {SelfContained: true, Columns: map[string]Column{"a": {"a", Integer, false}, "b": {"b", Integer, false}}},
		"skus":    {View: true, Opaque: "it is a view", Columns: map[string]Column{"sku": {"sku", Text, false}}},
		"missing": {Opaque: "it is not in the database's schema"},
	} {
		if got, err := ReadTable(t.Context(), conn, sqlscan.SQLite, sqlscan.Table{Name: name}); err != nil || !reflect.DeepEqual(*got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestReadForeignKeys(t *testing.T) {
	conn := sqliteWith(t, `CREATE TABLE pairs (a int, b int, PRIMARY KEY (b, a));
		CREATE TABLE Notes (x int, y int, FOREIGN KEY (x, y) REFERENCES PAIRS ON DELETE CASCADE ON UPDATE SET NULL)`)
	keys, err := ReadForeignKeys(t.Context(), conn, sqlscan.SQLite, "")
	if err != nil || len(keys["pairs"]) != 1 {
		t.Fatal(keys, err)
	}
	k := keys["pairs"][0]
	if got := fmt.Sprint(k.Child, k.Columns, k.References); got != "notes[x y] [b a]" || k.OnDelete != Cascade || k.OnUpdate != SetNull {
		t.Errorf("got %+v", k)
	}
}
