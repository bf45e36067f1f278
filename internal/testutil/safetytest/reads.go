package safetytest

import (
	"fmt"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var reports = []string{"CREATE TABLE reports (id int PRIMARY KEY, n int)", "INSERT INTO reports VALUES (1, 1), (2, 3)"}

// halfRead lists queries that read the table reports in a way that is easy to miss, and whether a scope caches each.
var halfRead = map[string]struct {
	only, setUp, query string
	cached             bool
}{
	"WITHIN GROUP": {
		only: "postgres", cached: true,
		query: "SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY n) FROM reports " +
			"WHERE id IN (SELECT id FROM products)",
	},
	"an alias that is a keyword": {
		only:   "postgres",
		cached: true,
		query:  "SELECT sum(n) AS order FROM reports WHERE id IN (SELECT id FROM products)",
	},
	"a column called window": {
		only: "sqlite", cached: true, setUp: "ALTER TABLE reports ADD window int",
		query: "SELECT window, n FROM reports WHERE id IN (SELECT id FROM products)",
	},
	"a function of a row": {
		only:  "postgres",
		setUp: "CREATE FUNCTION f(products) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT sum(n) FROM reports'",
		query: "SELECT x.id, x.f FROM products x ORDER BY 1",
	},
	"a function with a built-in name": {
		only:  "postgres",
		setUp: "CREATE FUNCTION lower(products) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT sum(n) FROM reports'",
		query: "SELECT lower(x) FROM products x",
	},
	"a stored function with another database's built-in name": {
		only:  "mysql",
		setUp: "CREATE FUNCTION initcap(x int) RETURNS int READS SQL DATA RETURN (SELECT sum(n) FROM reports)",
		query: "SELECT initcap(id) FROM products",
	},
	"a function that reads a table out of sight": {
		only: "postgres", query: "SELECT f() FROM products",
		setUp: `CREATE FUNCTION f() RETURNS text LANGUAGE sql ` +
			`AS $$ SELECT query_to_xml('SELECT sum(n) FROM reports', true, true, '')::text $$`,
	},
	"operators that read nothing": {
		only: "postgres", cached: true, query: "SELECT n::text FROM reports WHERE id = 1",
		setUp: `CREATE EXTENSION isn; CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE hours AS RANGE (subtype = time);
			CREATE FUNCTION same(mood, text) RETURNS bool LANGUAGE sql AS 'SELECT $1::text = $2';
			CREATE OPERATOR = (LEFTARG = mood, RIGHTARG = text, FUNCTION = same)`,
	},
	"an operator": {
		only: "postgres", query: "SELECT id <+> 1 FROM products",
		setUp: `CREATE FUNCTION plus(bigint, int) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT sum(n) FROM reports';
			CREATE OPERATOR <+> (LEFTARG = bigint, RIGHTARG = int, FUNCTION = plus)`,
	},
}

func testReads(t *testing.T, database cachetest.Database) {
	applies := appliesTo(t, database)
	for name, c := range halfRead {
		if !applies(c.only) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			w := NewWorld(t, database, reports...)
			if c.setUp != "" {
				w.Exec(w.Truth, c.setUp)
			}
			in := w.Open()
			lookup := in.query(c.query)
			for n := range 2 {
				for range 3 {
					in.Read(w.Truth, c.query)
					got := cachetest.Must(lookup.Get(t.Context(), 0))
					if want := Answer(w.Truth, c.query); got != want || got == "error" {
						t.Fatalf("round %d: the Query has %s, and the database %s", n, got, want)
					}
				}
				if hit := in.Read(w.Truth, c.query); hit != c.cached {
					t.Errorf("a hit: %v; %+v", hit, in.Stats())
				}
				w.Exec(in.DB, "UPDATE reports SET n = n + 10")
			}
		})
	}
	t.Run("the clock", func(t *testing.T) { testClock(t, NewWorld(t, database)) })
	if applies("mysql") {
		t.Run("a time of day", func(t *testing.T) { testTimesOfDay(t, NewWorld(t, database)) })
	} else {
		t.Run("a stored now", func(t *testing.T) { testStoredNow(t, NewWorld(t, database)) })
	}
}

// query declares a Query with one key, 0, whose value is the Answer to some SQL.
func (in Instance) query(query string, args ...any) *cacheaside.Lookup[string, int] {
	name := fmt.Sprint("query", len(in.Cache.Stats().Lookups))
	load := func(tx *gorm.DB, _ int) (string, error) { return Answer(tx, query, args...), nil }
	return cachetest.Must(cacheaside.Query(in.Cache, name, load, Lasting))
}

func testClock(t *testing.T, w *World) {
	type sale struct {
		ID   int64
		Name string
		Ends time.Time
	}
	cachetest.Check(t, w.Truth.AutoMigrate(&sale{}))
	in, queries := w.Open(), [][]any{{"SELECT count(*) FROM sales WHERE ends > CURRENT_TIMESTAMP"}}
	if w.Kind == "postgres" {
		queries = append(queries, []any{"SELECT count(*) FROM sales WHERE ends > ?", "now()"})
	}
	for _, q := range queries {
		lookup := in.query(fmt.Sprint(q[0]), q[1:]...)
		for range 3 {
			cachetest.Must(lookup.Get(t.Context(), 0))
			if in.Read(w.Truth, fmt.Sprint(q[0]), q[1:]...) {
				t.Errorf("%v is cached", q)
			}
		}
		if stats := lookup.Stats(); stats.Hits > 0 || stats.Uncached["clock or random function"] != 3 {
			t.Errorf("%v in a Query: %+v", q, stats)
		}
	}
	in.Warm("SELECT count(*) FROM sales WHERE name = ?", "today")
}

// testTimesOfDay asks MySQL on two days, to be sure that what is cached does not depend on the date.
func testTimesOfDay(t *testing.T, w *World) {
	w.Exec(w.Truth, "CREATE TABLE shifts (id int PRIMARY KEY, at datetime, opens time)",
		"INSERT INTO shifts VALUES (1, '2020-06-01 12:00', '10:00')")
	answerOn := func(day, query string) (answer string) {
		cachetest.Check(t, w.Truth.Connection(func(conn *gorm.DB) error {
			conn = conn.Session(&gorm.Session{})
			w.Exec(conn, "SET timestamp = unix_timestamp('"+day+"')")
			answer = Answer(conn, query)
			return conn.Exec("SET timestamp = DEFAULT").Error
		}))
		return answer
	}
	in := w.Open()
	for query, cached := range map[string]bool{
		"SELECT id FROM shifts WHERE at > opens":                                     false,
		"SELECT id FROM shifts s WHERE s.opens < s.at":                               false,
		"SELECT id FROM shifts WHERE at > TIME '10:00'":                              false,
		"SELECT id FROM shifts WHERE at > time('10:00')":                             false,
		"SELECT id FROM shifts WHERE at > CAST('10:00' AS time)":                     false,
		"SELECT id FROM shifts WHERE at > (SELECT opens FROM shifts)":                false,
		"SELECT id FROM (SELECT * FROM shifts) s WHERE at > opens":                   false,
		"SELECT CAST(opens AS datetime) FROM shifts":                                 false,
		"SELECT id FROM shifts WHERE at > str_to_date('10', '%H')":                   false,
		"SELECT id FROM shifts WHERE at > str_to_date('2020-01-02', '%Y-%m-%d')":     true,
		"SELECT coalesce(opens, at) FROM shifts":                                     false,
		"SELECT at, opens AS o FROM shifts HAVING at > o":                            false,
		"SELECT opens FROM shifts UNION SELECT at FROM shifts":                       false,
		"SELECT s.opens AS o, opens, at FROM shifts s ORDER BY opens, at":            true,
		"SELECT * FROM shifts WHERE opens <= '11:00' AND at IS NOT NULL":             true,
		"SELECT id FROM shifts WHERE opens < '2020-06-01 12:00:00'":                  true,
		"SELECT id FROM shifts WHERE opens BETWEEN '09:00' AND '11:00'":              true,
		"SELECT id FROM shifts WHERE opens IN ('09:00', '10:00')":                    true,
		"SELECT id FROM shifts WHERE time(at) > '11:00' AND date(at) > '2020-01-01'": true,
	} {
		first, second := answerOn("2019-01-01", query), answerOn("2021-01-01", query)
		if first == "error" || cached && first != second {
			t.Errorf("%s gives %s on one day, and %s on another", query, first, second)
		}
		in.wantCached(query, cached)
	}
}

// testStoredNow converts a column that holds the word "now" to a date, and so reads the clock. Each query's condition
// is true on any day.
func testStoredNow(t *testing.T, w *World) {
	w.Exec(w.Truth, "CREATE TABLE offers (id int PRIMARY KEY, at timestamp, ends text, terms json)",
		`INSERT INTO offers VALUES (1, '2020-06-01 12:00', 'now', '{"ends": "now"}')`)
	queries := map[string]bool{
		"SELECT id FROM offers WHERE date(ends) > date(at)":                      false,
		"SELECT id FROM offers WHERE date(terms ->> 'ends') > date(at)":          false,
		"SELECT id FROM offers WHERE date((SELECT ends FROM offers)) > date(at)": false,
		"SELECT id FROM (SELECT *, trim(e) f FROM (SELECT id, at, ends e FROM offers) a) b " +
			"WHERE date(f) > date(at)": false,
		"WITH o (id, at, e) AS (SELECT id, at, ends FROM offers) SELECT id FROM o WHERE date(e) > date(at)": false,
		"SELECT id, ends FROM offers WHERE date(at) > '2020-01-01' AND lower(ends) > ''":                    true,
		"SELECT id FROM (SELECT id, at a FROM offers) o WHERE date(a) > '2020-01-01'":                       true,
	}
	if w.Kind == "postgres" {
		queries["SELECT id FROM offers WHERE ends::timestamptz > at"] = false
		queries["SELECT id FROM offers WHERE CAST(ends AS date) > at"] = false
		queries["SELECT id FROM offers WHERE ends::varchar > '' AND at::date > '2020-01-01'"] = true
	} else {
		queries["SELECT id FROM offers WHERE strftime('%Y', ends) > '2020'"] = false
	}
	in := w.Open()
	for query, cached := range queries {
		if got := Answer(w.Truth, query); got == "error" || got == "[]" {
			t.Errorf("%s gives %s", query, got)
		}
		in.wantCached(query, cached)
	}
}

func (in Instance) wantCached(query string, cached bool) {
	in.T.Helper()
	in.Read(in.Truth, query)
	in.Read(in.Truth, query)
	if hit := in.Read(in.Truth, query); hit != cached {
		in.T.Errorf("%s is a hit: %v", query, hit)
	}
}
