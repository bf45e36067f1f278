package sqlscan

import (
	"fmt"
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
		blocks, err := Select(sql, nil, Postgres)
		var shapes []string
		for _, b := range blocks {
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
		"WITH x AS (SELECT 1) SELECT * FROM x":            "WITH",
		"SELECT * FROM a RIGHT JOIN b ON a.i = b.i":       "RIGHT JOIN",
		"SELECT * FROM a JOIN b USING (i)":                "USING",
		"SELECT * FROM (a JOIN b ON a.i = b.i)":           "parentheses",
		"SELECT * FROM best_sellers()":                    "best_sellers",
		"SELECT * FROM a WHERE with_tax(price) > 1":       "with_tax",
		"SELECT mine.lower(a) FROM t":                     "lower",
		"SELECT * FROM a WHERE i IN (TABLE b)":            "TABLE",
		"SELECT 1; SELECT 2":                              "one statement",
		"UPDATE a SET i = 1 RETURNING i":                  "UPDATE",
		"SELECT * FROM a WHERE i = $1 -- and no argument": "placeholders",
	} {
		if _, err := Select(sql, nil, Postgres); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", sql, err)
		}
	}
}
