package sqlscan

import (
	"fmt"
	"testing"
)

func TestObstacles(t *testing.T) {
	for want, queries := range map[Obstacle][]string{
		"": {
			"SELECT * FROM t WHERE a IN (?, ?) AND (b = ? OR NOT (c)) ORDER BY lower(d);",
			"(SELECT a FROM t) UNION (SELECT a FROM u)",
			"WITH c (n) AS (SELECT a FROM t) SELECT count(*), CAST(n AS decimal(9, 2)) FROM c RIGHT JOIN u USING (n)",
			"SELECT `update`, t.`now`, date(a), strftime('%Y', a) FROM t WHERE b = 'now playing' /* FOR UPDATE */",
			"SELECT rank() OVER (PARTITION BY (a)) FROM t FORCE INDEX (i) WHERE EXISTS (SELECT 1 FROM u)",
		},
		NotASelect: {"", "DELETE FROM t RETURNING *", "SELECT 1 FROM t; SELECT 2 FROM t", "WITH d AS (DELETE FROM t RETURNING a) SELECT * FROM d", "SELECT a INTO u FROM t"},
		Locking: {
			"SELECT * FROM t FOR UPDATE SKIP LOCKED", "SELECT * FROM t FOR SHARE", "SELECT * FROM t FOR KEY SHARE",
			"SELECT * FROM t LOCK IN SHARE MODE", "SELECT * FROM (SELECT * FROM t FOR NO KEY UPDATE) u",
		},
		ClockOrChance: {
			"SELECT * FROM t WHERE a < NOW()", "SELECT * FROM t WHERE a < current_date", "SELECT * FROM t ORDER BY RAND()", "SELECT date() FROM t",
			"SELECT date(`now`) FROM t", "SELECT unixepoch('subsec') FROM t",
			"SELECT strftime('%s') FROM t", "SELECT datetime('NOW', '-1 day') FROM t", "SELECT * FROM t WHERE a > 'today 10:00'", "SELECT * FROM t TABLESAMPLE SYSTEM (1)",
		},
		UnknownFunction: {"SELECT nextval('s') FROM t", "SELECT app.lower(a) FROM t", "SELECT * FROM t WHERE a = @user", "SELECT * FROM t WHERE a = current_user"},
		NoOrdinaryTable: {"SELECT 1", "SELECT * FROM t, information_schema.tables", "SELECT * FROM sqlite_master", "SELECT * FROM pg_locks"},
	} {
		for _, query := range queries {
			if got := ObstacleIn(query, MySQL); got != want {
				t.Errorf("%s: got %q, want %q", query, got, want)
			}
		}
	}
}

func TestKeysAreThoseWithoutWhichThereIsNoRow(t *testing.T) {
	for query, want := range map[string]string{
		"SELECT * FROM t WHERE a > ? AND t.id = ?":                     "t.id=1 ",
		"SELECT * FROM t x JOIN u ON u.a = ? WHERE x.id = ?":           "t.id=1 ",
		"SELECT * FROM t JOIN u ON u.a = ? WHERE id = ?":               "",
		"SELECT * FROM t LEFT JOIN u ON t.id = ? WHERE u.id = ?":       "",
		"SELECT * FROM t WHERE id = ? OR a = ?":                        "",
		"SELECT * FROM t WHERE id IN (?, ?)":                           "",
		"SELECT * FROM t WHERE id = ? + ?":                             "",
		"SELECT count(*) FROM t WHERE a > ? AND id = ?":                "",
		"SELECT (SELECT count(t.a)) FROM t WHERE a > ? AND id = ?":     "",
		"SELECT * FROM t WHERE id = ? UNION SELECT * FROM t WHERE a=?": "",
	} {
		got := ""
		for _, key := range Keys(query, 2, SQLite) {
			got += fmt.Sprintf("%s.%s=%d ", key.Table.Name, key.Column, key.Arg)
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", query, got, want)
		}
	}
}
