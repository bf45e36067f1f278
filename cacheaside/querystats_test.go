package cacheaside_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// figuresOf returns the stats of the one shape whose SQL contains some text.
func figuresOf(t *testing.T, cache *cacheaside.Cache, text string) (found cacheaside.QueryStats) {
	t.Helper()
	matches := 0
	for _, q := range cache.Stats().Queries {
		if strings.Contains(q.SQL, text) {
			found, matches = q, matches+1
		}
	}
	want(t, "shapes with "+text, matches, 1)
	return found
}

func thisLine() string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprint(file, ":", line)
}

func TestEachShapeHasItsFigures(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 5).scoped(defaults, plain)
	var outside, inside string
	for range 3 {
		for length := range int64(4) {
			outside = must(thisLine(), s.Find(&[]item{}, upTo(length+1)).Error)
		}
	}
	check(t, s.Model(&item{ID: 4}).Update("stock", 0).Error)
	check(t, s.Transaction(func(tx *gorm.DB) error {
		for range 7 {
			inside = must(thisLine(), tx.Find(&[]item{}, upTo(4)).Error)
		}
		return nil
	}))
	last := must(thisLine(), s.Find(&[]item{}, upTo(4)).Error)

	got := figuresOf(t, s.cache, "`items`")
	want(t, "it has times", got.DatabaseTime > 0 && got.SavedTime > 0, true)
	got.DatabaseTime, got.SavedTime = 0, 0
	want(t, "figures", fmt.Sprintf("%+v", got), fmt.Sprintf("%+v", cacheaside.QueryStats{
		SQL: "SELECT * FROM `items` WHERE `items`.`id` IN (...) AND `items`.`deleted_at` IS NULL", Lookup: "(scope)",
		Callers: []string{inside, outside, last}, Tables: []string{"items"},
		Hits: 8, Misses: 5, MissReasons: cacheaside.MissReasons{First: 4, Invalidated: 1},
		InvalidatedBy: map[string]int64{"items": 1}, Uncached: map[string]int64{"transaction": 7},
	}))
}

func TestLookupIsOneShape(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		must(byQuery(n.cache, plain)) // this lookup is never read
		w.afterQuery.Store(testutil.Ptr(func() { time.Sleep(time.Second) }))
		var line string
		for range 5 {
			line = must(thisLine(), failure(n.GetMany(t.Context(), upTo(2))))
		}
		must(n.Get(cacheaside.Bypass(t.Context()), 1))
		got := figuresOf(t, n.cache, "")
		want(t, "SQL", got.SQL, "SELECT * FROM `items` WHERE `items`.`id` IN (...) AND `items`.`deleted_at` IS NULL")
		want(t, "figures", fmt.Sprint(got.Lookup, got.Tables, got.Hits, got.Misses, got.Uncached),
			"items.id[items] 8 2 map[bypass:1]")
		want(t, "caller", got.Callers[0], line)
		want(t, "times", [2]time.Duration{got.DatabaseTime, got.SavedTime},
			[2]time.Duration{2 * time.Second, 4 * time.Second})
	})
}

func TestCostliestQueryComesFirstAndSaysWhy(t *testing.T) {
	t.Parallel()
	const slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000) " +
		"SELECT count(*), sqlite_version() FROM n, items"
	for name, run := range map[string]func(*gorm.DB) error{
		"Find": func(db *gorm.DB) error { return db.Find(&[]map[string]any{}).Error },
		"Scan": func(db *gorm.DB) error { return db.Scan(&[]map[string]any{}).Error },
		"Row":  func(db *gorm.DB) error { return db.Row().Scan(new(int), new(string)) },
	} {
		s := inProcess(t, 3).scoped(defaults, plain)
		s.stock(1)
		check(t, run(s.Raw(slow)))

		response := httptest.NewRecorder()
		s.cache.Handler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		var stats cacheaside.Stats
		check(t, json.Unmarshal(response.Body.Bytes(), &stats))
		want(t, "sorted", stats.Queries[0].DatabaseTime > stats.Queries[1].DatabaseTime, true)
		costly := figuresOf(t, s.cache, "WITH")
		// No machine runs the slow query in 3 ms.
		want(t, name+": its rows' time is counted", costly.DatabaseTime > 3*time.Millisecond, true)
		if name != "Row" {
			want(t, "why", fmt.Sprint(costly.Uncached, costly.Detail),
				"map[unknown function or variable:1]it calls the function sqlite_version")
		}
	}
}

func TestMissThatCannotBeCachedSaysSo(t *testing.T) {
	t.Parallel()
	for why, read := range map[string]func(s scoped) error{
		"map[clock or random function:3]": func(s scoped) error {
			return s.Find(&[]item{}, "updated_at < date(?)", "now").Error
		},
		"map[result too large:3]": func(s scoped) error { return s.Find(&[]item{}).Error },
	} {
		s := inProcess(t, 100).scoped(cacheaside.Options{MaxValueBytes: 1000}, plain)
		for range 3 {
			check(t, read(s))
		}
		got := figuresOf(t, s.cache, "")
		want(t, "reasons", [2]cacheaside.MissReasons{got.MissReasons, s.stats().MissReasons},
			[2]cacheaside.MissReasons{{Uncacheable: 3}, {Uncacheable: 3}})
		want(t, "why", fmt.Sprint(got.Uncached, s.stats().Uncached), why+" "+why)
	}
}

func TestShapesAreBoundedAndKeepTheCostlyOnes(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	for range 1000 {
		s.stock(1)
	}
	check(t, s.Transaction(func(tx *gorm.DB) error {
		for i := range 4000 {
			check(t, tx.Raw(fmt.Sprintf("SELECT 1 AS a%d", i)).Find(new(int)).Error)
		}
		return tx.Raw("SELECT " + strings.Repeat("1 + ", 900) + "1 AS long").Find(new(int)).Error
	}))
	want(t, "shapes", len(s.cache.Stats().Queries) <= 2048, true)
	want(t, "hits of the useful one", figuresOf(t, s.cache, "`items`").Hits, 999)
	want(t, "a long one is cut", len(figuresOf(t, s.cache, "AS long").SQL) < 2100, true)
}

func TestTableThatIsWrittenMoreThanItHitsIsPointedOut(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	for i := range 20 {
		s.stock(1)
		for read := range 9 { // each write costs it more misses than hits
			check(t, s.Table("tags").Where("id > ?", read%7).Count(new(int64)).Error)
		}
		check(t, s.Model(&item{ID: 1}).Update("stock", 100+i).Error)
		check(t, errors.Join(s.Create(&cachetest.Tag{}).Error, s.Create(&cachetest.Maker{}).Error))
		if i == 5 {
			want(t, "after a few writes", len(s.cache.Stats().WriteHeavyTables), 0)
		}
	}
	want(t, "tables", fmt.Sprint(s.cache.Stats().WriteHeavyTables), "[items]")
}

func TestDetailSaysWhyAQueryHitsSoSeldom(t *testing.T) {
	t.Parallel()
	for query, detail := range map[string]string{
		"SELECT sku FROM items WHERE category = 'c0'": "",
		"SELECT sku FROM items WHERE category IN (SELECT name FROM tags WHERE id = 1)": `writes anywhere ` +
			`in items can invalidate it, since no "=" or IN with values confines it there`,
		"SELECT sku FROM items WHERE updated_at < datetime('now')": "it reads the clock " +
			"or a random function, or has a text such as 'now'",
	} {
		s := inProcess(t, 3).scoped(defaults, plain)
		for i := range 2 {
			check(t, s.Raw(query).Scan(new([]string)).Error)
			check(t, s.Create(&item{SKU: fmt.Sprint(i), Category: "c0"}).Error)
		}
		want(t, query, figuresOf(t, s.cache, "").Detail, detail)
	}
}

func TestWordThatMayMeanTheClockIsCachedInATextColumn(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 1).scoped(defaults, plain)
	for range 2 {
		check(t, s.Find(&[]item{}, "sku = ?", "today").Error)
	}
	want(t, "hits", figuresOf(t, s.cache, "sku").Hits, 1)
}

func TestNoValueShowsInTheFigures(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 1).scoped(defaults, cacheaside.Policy{HotKeys: 5})
	for _, condition := range []string{
		`sku = "hunter"`,
		"sku = 'hunter' /* hunter */",
		"sku REGEXP 'hunter' 'hunter'",
	} {
		for range 300 {
			_ = s.Where(condition).Find(&[]item{}) // the last fails
		}
	}
	stats := s.cache.Stats()
	want(t, "there are figures", len(stats.Queries) == 2 && len(s.stats().HotKeys) == 1, true)
	want(t, "a value is among them", strings.Contains(fmt.Sprint(stats), "hunter"), false)
}
