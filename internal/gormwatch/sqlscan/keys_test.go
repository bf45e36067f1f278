package sqlscan

import (
	"fmt"
	"testing"
)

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
		q, err := Select(query, Places(2), SQLite)
		if err != nil {
			t.Fatal(err)
		}
		for _, key := range q.Keys() {
			got += fmt.Sprintf("%s.%s=%d ", key.Table.Name, key.Column, key.Arg)
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", query, got, want)
		}
	}
}
