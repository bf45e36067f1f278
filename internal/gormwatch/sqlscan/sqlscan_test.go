package sqlscan

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

var statements = []struct {
	dialect Dialect
	sql     string
	writes  bool // to the table "t"
}{
	{SQLite, "select * from t for update", false},
	{SQLite, "UPDATE other SET note = 'update t set' -- delete from t", false},
	{SQLite, "INSERT INTO other SELECT * FROM t", false},
	{SQLite, "CREATE INDEX i ON t (a)", false},
	{SQLite, "CREATE TEMP TABLE copy AS SELECT * FROM t", false},
	{MySQL, "SET STATEMENT max_statement_time = 5 FOR UPDATE t SET a = 1", true},
	{MySQL, "SET STATEMENT max_statement_time = 5 FOR CALL restock()", true},
	{MySQL, "SET STATEMENT max_statement_time = 5 FOR SELECT * FROM t", false},
	{MySQL, "IF 1 THEN UPDATE t SET a = 1; END IF", true},
	{MySQL, "BEGIN NOT ATOMIC EXECUTE IMMEDIATE @q; END", true},
	{MySQL, "ANALYZE DELETE FROM t", true},
	{MySQL, "XA COMMIT 'x'", true},
	{MySQL, "DO 1", false},
	{Postgres, "EXPLAIN ANALYZE UPDATE t SET a = 1", true},
	{Postgres, "ALTER TYPE mood RENAME VALUE 'a' TO 'b'", true},
	{Postgres, "ALTER SCHEMA a RENAME TO b", true},
	{Postgres, "DROP OWNED BY me", true},
	{Postgres, "CREATE TYPE mood AS ENUM ('t')", false},
	{Postgres, "SET statement_timeout = 5; LISTEN t", false},
	{Postgres, `DELETE FROM U&"\0074"`, true},
	{SQLite, "select 1; Replace Into [T] values (1)", true},
	{SQLite, "UPDATE OR IGNORE main.t SET a = 1", true},
	{SQLite, "ALTER TABLE t__temp RENAME TO `t`", true},
	{Postgres, `WITH gone AS (DELETE FROM public."t" RETURNING *) SELECT count(*) FROM gone`, true},
	{Postgres, `UPDATE other SET a = $x$ '; delete from t $x$`, false},
	{Postgres, `UPDATE other SET a = '\'; DELETE FROM t`, true},
	{Postgres, `UPDATE other SET a = E'\'; DELETE FROM t'`, false},
	{Postgres, "MERGE INTO t USING other ON true WHEN MATCHED THEN DELETE", true},
	{Postgres, "TRUNCATE other, t", true},
	{Postgres, "CALL restock()", true},
	{MySQL, "UPDATE other JOIN t USING (id) SET t.a = 1", true},
	{MySQL, "DELETE x FROM t AS x WHERE a = 1", true},
	{MySQL, "/*!50000 DELETE FROM t */", true},
	// These have a name that is also a keyword before the table.
	{MySQL, "DELETE x FROM returning z JOIN t x", true},
	{MySQL, "DELETE x FROM other JOIN u ON other.where = @where JOIN t x", true},
	{MySQL, "UPDATE other JOIN u ON other.set = @set JOIN t SET t.a = 1", true},
	{Postgres, "WITH w AS (SELECT 1) UPDATE set.t SET a = 1", true},
	{Postgres, "WITH w AS (SELECT 1) INSERT INTO values.t SELECT 1", true},
	{Postgres, "MERGE INTO set.values.t USING other ON true WHEN MATCHED THEN DELETE", true},
	{Postgres, "WITH w AS (SELECT 1) INSERT INTO values SELECT * FROM t", false},
	{"sqlserver", "UPDATE x SET a = 1 FROM t x", true},
	{"sqlserver", "UPDATE x SET a = 1 FROM other JOIN u ON u.a = @where JOIN t x ON x.id = u.id", true},
}

func TestWrites(t *testing.T) {
	for _, c := range statements {
		if w := Writes(c.sql, nil, c.dialect); (w.Anything || slices.Contains(w.Tables, "t")) != c.writes {
			t.Errorf("%s: %+v", c.sql, w)
		}
	}
}

func TestColumnNamedReturningDoesNotEndAStatementOnMySQL(t *testing.T) {
	for sql, isPlain := range map[string]bool{
		"UPDATE t SET a = 1 + returning, b = 2":                  false,
		"UPDATE t SET a = 1, returning = 2":                      false,
		"DELETE FROM t WHERE id = 1 AND returning = 1 OR id = 2": false,
		"DELETE FROM t WHERE id = 1 OR returning":                false,
		"DELETE FROM t WHERE id = 1 RETURNING *":                 true,
		"INSERT INTO t (a) VALUES (1) RETURNING `id`, `a`":       true,
	} {
		if w := Writes(sql, nil, MySQL); (w.Plain != nil) != isPlain || !slices.Contains(w.Tables, "t") {
			t.Errorf("%s: %+v", sql, w)
		}
	}
}

func TestTransactionControl(t *testing.T) {
	for sql, want := range map[string][2]bool{
		"BEGIN IMMEDIATE":                  {true, false},
		"COMMIT; START TRANSACTION":        {true, true},
		"BEGIN; DELETE FROM t; COMMIT":     {false, true},
		"END":                              {false, true},
		"ROLLBACK":                         {false, true},
		"ROLLBACK TO SAVEPOINT a":          {},
		"START REPLICA":                    {},
		"BEGIN NOT ATOMIC SELECT 1; END":   {},
		"CREATE TRIGGER g BEGIN a; b; END": {},
	} {
		if w := Writes(sql, nil, SQLite); [2]bool{w.Opens, w.Ends} != want {
			t.Errorf("%s: opens %v, ends %v", sql, w.Opens, w.Ends)
		}
	}
}

func TestSettingAutocommitMayCommit(t *testing.T) {
	for sql, want := range map[string]bool{
		"SET autocommit = 1":           true,
		"SET @@session.autocommit = 1": true,
		"SET sql_mode = ''":            false,
	} {
		if got := Writes(sql, nil, MySQL).Commits; got != want {
			t.Errorf("%s: got %v", sql, got)
		}
	}
}

func TestCallsUnknownFunction(t *testing.T) {
	for sql, want := range map[string]bool{
		"INSERT INTO t (a) VALUES (1), (now()) ON CONFLICT (a) DO UPDATE SET a = 2 RETURNING a": false,
		"UPDATE t SET a = COALESCE(a, 0) WHERE (a IN (1, 2) AND NOT (b))":                       false,
		"UPDATE t SET a = a + take(3)":            true,
		"DELETE FROM t WHERE mine.lower(a) = 'x'": true,
	} {
		if got := Writes(sql, nil, Postgres).Plain.CallsUnknownFunction(); got != want {
			t.Errorf("%s: got %v", sql, got)
		}
	}
}

func TestBound(t *testing.T) {
	for where, want := range map[string]string{
		"id = 7":                              "[7]",
		`(a = 1 OR b = 2) AND ("t"."ID" = 7)`: "[7]",
		"a < 3 AND id IN (7, '8')":            "[7 8]",
		"id = 7 + 1":                          "[computed]",
		"id IN (SELECT 7)":                    "[]",
		"id = 7\nOR\na = 1":                   "[]",
		"id = 7 AND a || b":                   "[]",
		"a BETWEEN 1 AND 2 AND id = 7":        "[7]",
		"NOT id = 7":                          "[]",
		"a BETWEEN 1 AND id = 7":              "[]",
		"(id = 7) IS FALSE":                   "[]",
		"id IN (7) IS FALSE":                  "[]",
		"id >= 7":                             "[]",
	} {
		values, _ := Writes("DELETE FROM t WHERE "+where, nil, SQLite).Plain.Where.Bound("id")
		var got []any
		for _, v := range values {
			got = append(got, v.Arg)
			if v.Origin != Given {
				got[len(got)-1] = "computed"
			}
		}
		if fmt.Sprint(got) != want {
			t.Errorf("%s: got %v, want %s", where, got, want)
		}
	}
}

func TestConditionStandsAlone(t *testing.T) {
	const update = "UPDATE t SET a = $1 WHERE b = $3 AND c <> '$2' AND d = $2 RETURNING id"
	sql, args := Writes(update, []any{1, 2, 3}, Postgres).Plain.Where.SQL()
	if got := fmt.Sprint(sql, args); got != "b = $1 AND c <> '$2' AND d = $2[3 2]" {
		t.Error(got)
	}
}

func FuzzSQL(f *testing.F) {
	for _, c := range statements {
		f.Add(c.sql)
	}
	f.Add("INSERT INTO t (id, a) VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET a = excluded.a RETURNING id")
	f.Add("UPDATE t SET a = $1 WHERE id IN (1, 2)")
	f.Add("SELECT a.*, count(*) n FROM a LEFT JOIN (SELECT 1 FROM b) x ON x.i = a.i " +
		"WHERE EXISTS (SELECT * FROM c WHERE c.i = ?) ORDER BY 1 LIMIT 1, 2")
	f.Fuzz(func(t *testing.T, sql string) {
		for _, dialect := range []Dialect{SQLite, Postgres, MySQL} {
			ReadBody(sql, dialect, Row{"t", "id"})
			if q, err := Select(sql, Places(strings.Count(sql, "?")), dialect); err == nil && len(q.Blocks) == 0 {
				t.Error("a query without blocks")
			}
			if w := Writes(sql, []any{1}, dialect); w.Plain != nil {
				w.Plain.Column("id")
				w.Plain.Where.Bound("id")
				if w.Plain.Where.Repeatable() {
					w.Plain.Where.SQL()
				}
				if !slices.Contains(w.Tables, w.Plain.Table) {
					t.Errorf("%+v", w)
				}
			}
		}
	})
}

func where(condition string) Condition {
	return Writes("DELETE FROM t WHERE "+condition, nil, SQLite).Plain.Where
}

func TestOnlyKnownFunctionsAreRepeatable(t *testing.T) {
	for condition, want := range map[string]bool{
		"a < 3 AND (b IN (1, 2) OR NOT (c LIKE 'x%'))": true,
		"lower(a) = coalesce(b, 'now')":                true,
		"a < datetime()":                               false,
		"a < date(b)":                                  false,
		`a < "datetime"()`:                             false,
		"a < CURRENT_DATE":                             false,
		"is_open(a)":                                   false,
		"mine.lower(a) = b":                            false,
		"a IN (SELECT 1)":                              false,
	} {
		if got := where(condition).Repeatable(); got != want {
			t.Errorf("%s: got %v", condition, got)
		}
	}
}

func TestWhatRowsStillMeetAfterAnUpdate(t *testing.T) {
	for condition, want := range map[string]string{
		"a < 3 AND b = 1":                     "a < 3 AND b = 1",
		"(a < 3 OR b = 1) AND t.gone IS NULL": "(a < 3 OR b = 1)",
		"end < 3":                             "",
		"gone IS NULL":                        "",
		"a < 3 AND gone < 5":                  "",
		"a < 3 OR b = 1 AND gone IS NULL":     "",
	} {
		got := ""
		if still, ok := where(condition).AfterUpdate(map[string]Value{"gone": {}, "end": {}}); ok {
			got, _ = still.SQL()
		}
		if got != want {
			t.Errorf("%s: got %q", condition, got)
		}
	}
}

func TestTableMayHaveTheNameOfAKeyword(t *testing.T) {
	for sql, want := range map[string]string{
		"INSERT INTO values SELECT 1":             "values",
		"UPDATE set SET a = 1 FROM u":             "set",
		"WITH x AS (SELECT 1) DELETE FROM update": "update",
	} {
		if w := Writes(sql, nil, Postgres); !slices.Contains(w.Tables, want) {
			t.Errorf("%s: got %q", sql, w.Tables)
		}
	}
}

func TestWhatAStatementDoesToItsSession(t *testing.T) {
	for sql, want := range map[string]string{
		"SET search_path = b":                          "[set search_path] []",
		"SET app.role = 'admin'":                       "[set] []",
		"UPDATE pg_settings SET setting = 'b'":         "[*] []",
		"SET LOCAL search_path = b":                    "[] []",
		"SELECT set_config('search_path', $1, false)":  "[search_path] []",
		"SELECT set_config('search_path', $1, true)":   "[] []",
		"SELECT pg_catalog.set_config($1, 'b', false)": "[*] []",
		"DISCARD ALL":             "[*] []",
		"UPDATE t SET role = 'x'": "[] []",
		"CREATE TEMPORARY TABLE IF NOT EXISTS t (a int)": "[] [t]",
		"CREATE TABLE pg_temp.t (a int)":                 "[] [t]",
		"CREATE TABLE temp (a int)":                      "[] []",
		"SELECT * INTO TEMP TABLE t FROM u":              "[] [t]",
	} {
		w := Writes(sql, nil, Postgres)
		if got := fmt.Sprint(w.Settings, w.Temporary); got != want {
			t.Errorf("%s: got %s", sql, got)
		}
	}
}
