package sqlscan

import (
	"fmt"
	"slices"
	"testing"
)

func TestWhatABodyMayWrite(t *testing.T) {
	for sql, want := range map[string]string{
		"BEGIN NEW.updated_at := now(); RETURN NEW; END":                                        "nothing",
		"BEGIN SELECT * FROM t FOR UPDATE; RAISE NOTICE 'delete from t'; END":                   "nothing",
		"BEGIN IF NEW.n > 0 THEN UPDATE t SET stock = 0 WHERE id = NEW.id; END IF; END":         "update stock",
		"WHILE n > 0 DO UPDATE t SET id = 0; END WHILE":                                         "update id",
		"BEGIN UPDATE t SET n = @where, stock = 0; END":                                         "update stock",
		"BEGIN INSERT INTO t (id) VALUES (1); END":                                              "insert",
		"BEGIN WITH gone AS (DELETE FROM t RETURNING id) SELECT count(*) INTO n FROM gone; END": "delete",

		"BEGIN INSERT INTO t (id) VALUES (1) " +
			"ON CONFLICT (id) DO UPDATE SET stock = 1; END": "insert update id update stock",

		"BEGIN TRUNCATE u, t; END":                  "insert delete update id update stock",
		"BEGIN EXECUTE 'DELETE FROM ' || name; END": "anything",
		"BEGIN ALTER TABLE u DROP n; END":           "anything",
	} {
		body, got := ReadBody(sql, Postgres, Row{}), ""
		add := func(holds bool, words string) {
			if holds {
				got += " " + words
			}
		}
		for _, c := range slices.DeleteFunc(body.Changes, func(c Change) bool { return c.Table != "t" }) {
			add(c.Inserts, "insert")
			add(c.Deletes, "delete")
			add(c.Assigns("id"), "update id")
			add(c.Assigns("stock"), "update stock")
		}
		add(body.Anything, "anything")
		add(got == "", "nothing")
		if got[1:] != want {
			t.Errorf("%s: got%s", sql, got)
		}
	}
}

func TestWhatATriggerMayAssign(t *testing.T) {
	for _, c := range []struct {
		dialect   Dialect
		sql, want string
	}{
		{Postgres, "BEGIN IF NEW.id = 1 THEN NEW.sku = lower(NEW.name); END IF; RETURN NEW; END", "[sku] 0"},
		{
			Postgres, "BEGIN SELECT a, NEW.id INTO NEW.sku, NEW.name FROM u WHERE u.id = NEW.id; RETURN NEW; END",
			"[sku name] 0",
		},
		{Postgres, "BEGIN NEW := jsonb_populate_record(NEW, x); RETURN NEW; END", "[*] 0"},
		{Postgres, "BEGIN RETURN other; END", "[*] 0"},
		{MySQL, "SET NEW.sku = lower(NEW.sku), NEW.name = NEW.id", "[sku name] 0"},
		{SQLite, " UPDATE t SET at = CURRENT_TIMESTAMP WHERE id = NEW.id; END", "[at] 0"},
		{SQLite, " UPDATE t SET at = 1 WHERE id = NEW.parent_id; END", "[] 2"},
		{SQLite, " UPDATE t SET at = 1 WHERE id = NEW.id OR n = 1; END", "[] 2"},
	} {
		body := ReadBody(c.sql, c.dialect, Row{"t", "id"})
		if got := fmt.Sprint(body.Assigns, len(body.Changes)); got != c.want {
			t.Errorf("%s: got %s", c.sql, got)
		}
	}
}
