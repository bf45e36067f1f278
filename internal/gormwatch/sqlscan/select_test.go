package sqlscan

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestShapeOfASelect(t *testing.T) {
	for sql, want := range map[string]string{
		`SELECT * FROM s."A" x LEFT OUTER JOIN b AS y ON x.i = y.i, c`: "a:x b:y(left) c:c direct",
		"SELECT a FROM t USE INDEX (i) WHERE a IS DISTINCT FROM b":     "t:t direct",
		"SELECT DISTINCT a FROM t":                                     "t:t",
		"SELECT sum(a) FROM t":                                         "t:t",
		"SELECT a, rank() OVER (ORDER BY b) FROM t":                    "t:t",
		"SELECT a, b FROM t ORDER BY 2":                                "t:t",
		"SELECT a FROM t UNION ALL SELECT a FROM u":                    "t:t; u:u",
		"SELECT a, (SELECT max(b) FROM u) FROM t":                      "t:t direct; u:u",
		"SELECT a FROM t ORDER BY t.a DESC, b LIMIT 5 OFFSET 10":       "t:t direct offset limit=5 by=a descending",
		"SELECT a FROM t ORDER BY a LIMIT 10, 5":                       "t:t direct offset limit=5 by=a",
		"SELECT a FROM t ORDER BY a % 2 LIMIT 2 + 3":                   "t:t direct",
	} {
		q, err := Select(sql, nil, Postgres)
		var shapes []string
		for _, b := range q.Blocks {
			shapes = append(shapes, shapeOf(b))
		}
		if got := strings.Join(shapes, "; "); got != want || err != nil {
			t.Errorf("%s: got %q, %v", sql, got, err)
		}
	}
}

func shapeOf(b *Block) string {
	var words []string
	add := func(holds bool, word string) {
		if holds {
			words = append(words, word)
		}
	}
	for _, s := range b.Sources {
		add(true, s.Name+":"+s.Alias+map[bool]string{true: "(left)"}[s.Left])
	}
	add(b.Direct, "direct")
	add(b.Offset, "offset")
	add(b.Limit > 0, fmt.Sprint("limit=", b.Limit))
	add(b.SortedBy.Name != "", "by="+b.SortedBy.Name)
	add(b.Descending, "descending")
	return strings.Join(words, " ")
}

func TestSelectSaysWhatItDoesNotUnderstand(t *testing.T) {
	for sql, want := range map[string]string{
		"SELECT 1; SELECT 2":                                "one SELECT",
		"UPDATE a SET i = 1 RETURNING i":                    "one SELECT",
		"WITH d AS (DELETE FROM t RETURNING a) TABLE d":     "one SELECT",
		"SELECT a INTO u FROM t":                            "one SELECT",
		"SELECT * FROM a WHERE i = $1 -- and no argument":   "placeholders",
		"SELECT * FROM t TABLESAMPLE SYSTEM (1)":            "TABLESAMPLE",
		"SELECT (x).f FROM t x":                             "it has .",
		"SELECT a OPERATOR(mine.+) b FROM t":                "it has (",
		"SELECT * FROM t ORDER BY a USING <":                "USING",
		"SELECT * FROM t WHERE a = 'secret' 'text'":         "at byte 35",
		"SELECT * FROM t WHERE a = 'open":                   "two ways",
		"SELECT 1from t":                                    "two ways",
		`SELECT * FROM U&"\0074"`:                           "two ways",
		"SELECT * FROM t WHERE":                             "ends early",
		"SELECT " + strings.Repeat("ARRAY[", 500) + "1":     "nested",
		"SELECT * FROM t FETCH FIRST 2 ROWS WITH TIES":      "WITH",
		"SELECT * FROM t GROUP BY GROUPING SETS ((a), (b))": "SETS",
	} {
		_, err := Select(sql, nil, Postgres)
		showsValue := err != nil && strings.Contains(strings.ToLower(err.Error()), "secret")
		if err == nil || !strings.Contains(err.Error(), want) || showsValue {
			t.Errorf("%.80s: got %v", sql, err)
		}
	}
}

func TestSelectSaysWhereOnlyTablesCanBeTold(t *testing.T) {
	for sql, want := range map[string]string{
		"WITH x AS (SELECT 1) SELECT * FROM x":      "WITH",
		"SELECT * FROM a RIGHT JOIN b ON a.i = b.i": "RIGHT JOIN",
		"SELECT * FROM a JOIN b USING (i)":          "USING",
		"SELECT * FROM (a JOIN b ON a.i = b.i)":     "parentheses",
		"SELECT * FROM a, unnest(a.tags)":           "function",
		"SELECT * FROM a WHERE i IN (TABLE b)":      "TABLE",
		"SELECT y FROM a AS z (y)":                  "columns",
	} {
		if q, err := Select(sql, nil, Postgres); err != nil || !strings.Contains(q.Imprecise, want) {
			t.Errorf("%s: got %+v, %v", sql, q, err)
		}
	}
}

func TestTablesOfASelect(t *testing.T) {
	for sql, want := range map[string]string{
		`SELECT * FROM "a" x LEFT JOIN s.b ON x.i = b.i, c ` +
			`WHERE i IN (SELECT i FROM d) UNION SELECT * FROM e`: "a b c d e",
		"SELECT extract(year FROM at), i IS DISTINCT FROM j FROM (a JOIN b ON true), unnest(k) ORDER BY l, m": "a b",
		"WITH x (i) AS (SELECT 1 FROM a), y AS (SELECT 1 FROM x) SELECT * FROM (SELECT * FROM y) z":           "a",
		"WITH a AS (SELECT * FROM a) SELECT * FROM a":                                                         "a",
		"WITH x AS (SELECT * FROM y), y AS (SELECT 1) SELECT * FROM x":                                        "y",
		"SELECT * FROM (WITH a AS (SELECT 1) TABLE a) x, a":                                                   "a",
		"SELECT * FROM a JOIN b ON tags && ARRAY[a.name, b.sku]":                                              "a b",
		"SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY n) FROM a WHERE id IN (SELECT id FROM b)":         "a b",
		"SELECT 1 AS where, x.order, 2 AS from FROM a x, b -- \r, c":                                          "a b c",

		"SELECT * FROM ((SELECT 1 FROM a) x JOIN b ON true) " +
			"WHERE i = ((SELECT 1 FROM c) UNION (TABLE d)) + 1.": "a b c d",
	} {
		q, err := Select(sql, nil, Postgres)
		var names []string
		for _, table := range q.Tables() {
			names = append(names, table.Name)
		}
		if got := strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), " "); got != want || err != nil {
			t.Errorf("%s: got %q, %v", sql, got, err)
		}
	}
}

func TestDeepNestingIsRefused(t *testing.T) {
	const depth = 100_000
	parentheses := strings.Repeat("(", depth) + "1" + strings.Repeat(")", depth)
	for _, expression := range []string{parentheses, strings.Repeat("CASE WHEN ", depth)} {
		if _, err := Select("SELECT "+expression, nil, Postgres); !errors.Is(err, errTooDeep) {
			t.Errorf("%.20s: %v", expression, err)
		}
	}
}
