package sqlscan

import "testing"

func TestShapeHasNoValues(t *testing.T) {
	for _, c := range []struct {
		dialect   Dialect
		sql, want string
	}{
		{SQLite, "SELECT * FROM `a` WHERE `a`.`id` = ? LIMIT 20", "SELECT * FROM `a` WHERE `a`.`id` = ? LIMIT ?"},
		{SQLite, "SELECT 1.5e3, x'ff', 0b11\n\tFROM a -- hunter", "SELECT ?, x?, ? FROM a"},
		{SQLite, `SELECT "a"."b" FROM "a" WHERE c = "hunter"`, `SELECT "a"."b" FROM "a" WHERE c = ?`},
		{MySQL, `SELECT a /* hunter */ FROM t WHERE b IN ("hun", 'ter\'s', -1)`, "SELECT a FROM t WHERE b IN (...)"},
		{
			MySQL,
			"SELECT a FROM t WHERE (a,b) IN ((?,?),(?,?)) AND c IN (d, 1)",
			"SELECT a FROM t WHERE (a,b) IN (...) AND c IN (d, ?)",
		},
		{Postgres, `SELECT "a" FROM t WHERE b = $12 AND c = $x$hunter$x$`, `SELECT "a" FROM t WHERE b = ? AND c = ?`},
		{
			Postgres,
			"SELECT a = true, a IS true FROM t WHERE b = ANY(ARRAY[1,2])",
			"SELECT a = ?, a IS true FROM t WHERE b = ANY(ARRAY[...])",
		},
		{Postgres, "SELECT a FROM t WHERE b IN (SELECT 7)", "SELECT a FROM t WHERE b IN (SELECT ?)"},
		{Postgres, `SELECT a FROM t WHERE b = 'it\'s hunter'`, "SELECT a FROM t WHERE b = ?"},
		{Postgres, "SELECT a FROM t WHERE b IN (1, 2", "SELECT a FROM t WHERE b IN (?, ?"},
	} {
		if got, _ := Shape(c.sql, c.dialect); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.sql, got, c.want)
		}
	}
}

func TestListsOfAnyLengthAreOneShape(t *testing.T) {
	classes := [][]string{
		{
			"a = $1 LIMIT $2", "a IN ($1,$2) LIMIT $3", "a IN (1, 2, 3) LIMIT 5",
			"a IN (NULL) LIMIT 1", "a=7 /* 8 */ LIMIT 1",
		},
		{"a <> $1", "a NOT IN ($1,$2)"},
		{"b = $1 LIMIT $2"},
		{"a > $1"},
	}
	classOf := map[string]int{}
	for class, conditions := range classes {
		for _, condition := range conditions {
			_, id := Shape("SELECT * FROM t WHERE "+condition, Postgres)
			classOf[id] = class
		}
	}
	if len(classOf) != len(classes) {
		t.Errorf("the shapes are %v", classOf)
	}
}
