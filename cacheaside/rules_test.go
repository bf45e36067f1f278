package cacheaside_test

import (
	"context"
	"database/sql"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

type byTable = map[string]cacheaside.Policy

func (w *world) ruled(rules cacheaside.Rules) scoped {
	db, cache := w.open(defaults)
	s := scoped{must(cache.NewScope(rules)).On(db), cache}
	cachetest.Ready(w.t, cache)
	return s
}

const (
	itemsOnly    = "SELECT stock FROM items WHERE id = 1"
	tagsOnly     = "SELECT name FROM tags WHERE id = 1"
	itemsAndTags = "SELECT stock FROM items JOIN tags ON tags.id = items.id WHERE items.id = 1"
)

// hitsOf runs some queries, and says of each whether it was a hit.
func (s scoped) hitsOf(queries ...string) string {
	var hits []bool
	for _, query := range queries {
		ctx := cacheaside.Observe(context.Background(), func(layer cacheaside.Layer) {
			hits = append(hits, layer != cacheaside.FromDatabase)
		})
		must(0, s.WithContext(ctx).Raw(query).Scan(new(string)).Error)
	}
	return fmt.Sprint(hits)
}

func TestQueryTakesTheStrictestPolicyOfItsTables(t *testing.T) {
	t.Parallel()
	all := []string{itemsOnly, tagsOnly, itemsAndTags}
	write := func(s scoped) { must(0, s.Exec("UPDATE items SET stock = stock + 1 WHERE id = 1").Error) }
	sleep := func(scoped) { time.Sleep(2 * time.Minute) }
	for name, c := range map[string]struct {
		items, others cacheaside.Policy
		event         func(scoped)
		want          string
	}{
		"a longer TTL": {
			cacheaside.Policy{TTL: time.Hour}, cacheaside.Policy{TTL: time.Minute}, sleep, "[true false false]",
		},
		"a shorter TTL": {cacheaside.Policy{TTL: time.Minute}, plain, sleep, "[false true false]"},
		"Refresh": {
			cacheaside.Policy{TTL: time.Minute, Refresh: cacheaside.NeverExpire}, cacheaside.Policy{TTL: time.Minute},
			sleep, "[true false false]",
		},
		"NeverExpire beside InBackground": {
			cacheaside.Policy{TTL: time.Minute, Refresh: cacheaside.NeverExpire},
			cacheaside.Policy{TTL: time.Minute, Refresh: cacheaside.InBackground, HardTTL: time.Hour},
			sleep, "[true true true]",
		},
		"InBackground beside NeverExpire": {
			cacheaside.Policy{TTL: time.Minute, Refresh: cacheaside.InBackground, HardTTL: time.Hour},
			cacheaside.Policy{TTL: time.Minute, Refresh: cacheaside.NeverExpire},
			sleep, "[true true true]",
		},
		"NeverExpire beside a HardTTL that has passed": {
			cacheaside.Policy{TTL: time.Hour, Refresh: cacheaside.NeverExpire},
			cacheaside.Policy{TTL: 30 * time.Second, Refresh: cacheaside.InBackground},
			sleep, "[true false false]",
		},
		"MaxStale": {cacheaside.Policy{MaxStale: time.Minute}, plain, write, "[true true false]"},
		"two MaxStales": {
			cacheaside.Policy{MaxStale: time.Minute}, cacheaside.Policy{MaxStale: time.Second},
			write, "[true true true]",
		},
		"IgnoreColumns": {cacheaside.Policy{IgnoreColumns: []string{"stock"}}, plain, write, "[true true false]"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, 1, func(t *testing.T, w *world) {
				s := w.ruled(cacheaside.Rules{Default: c.others, Tables: byTable{"items": c.items}})
				s.hitsOf(all...)
				want(t, "hits at first", s.hitsOf(all...), "[true true true]")
				c.event(s)
				want(t, "hits afterwards", s.hitsOf(all...), c.want)
			})
		})
	}
}

func TestTableThatIsLeftOutCostsItsWritersNothing(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 1, func(t *testing.T, w *world, link *testutil.Link) {
		s := w.ruled(cacheaside.Rules{Except: []string{"main.Tags"}})
		for range 2 {
			s.hitsOf(itemsOnly, tagsOnly, itemsAndTags, "SELECT 1 FROM items WHERE id IN (SELECT id FROM tags)")
		}
		want(t, "figures", fmt.Sprint(s.stats().Hits, s.stats().Uncached), "1 map[table that is left out:6]")
		time.Sleep(1234 * time.Millisecond) // so that no heartbeat comes between
		write := func(sql string) int64 { return link.RoundTrips(func() { check(t, s.Exec(sql).Error) }) }
		want(t, "round trips of its writer", write("UPDATE tags SET name = 'new' WHERE id = 1"), 0)
		want(t, "another table's has some", write("UPDATE items SET stock = 7 WHERE id = 1") > 0, true)
	})
}

func TestSecretColumnsOfOnePolicyHoldForAllTables(t *testing.T) {
	t.Parallel()
	listed := cacheaside.Policy{SecretColumns: []string{"diagnosis"}}
	for _, rules := range []cacheaside.Rules{
		{Default: listed, Tables: byTable{"members": {TTL: time.Hour}}},
		{Tables: byTable{"items": listed}},
	} {
		w, dump := withMembers(t)
		w.ruled(rules).hitsOf("SELECT diagnosis FROM members", "SELECT name FROM members")
		want(t, "a secret is in Redis", strings.Contains(dump(), "gout"), false)
	}
}

func TestPartitionOfTheDefaultHoldsForATableWithItsOwnPolicy(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 1).ruled(cacheaside.Rules{
		Default: cacheaside.Policy{Partition: categoryOf},
		Tables:  byTable{"items": {TTL: time.Hour}},
	})
	for _, tenant := range []string{"a", "b", "a"} {
		stockIn(s.WithContext(asTenant(tenant)), 1)
	}
	got := figuresOf(t, s.cache, "items")
	want(t, "hits and misses", [2]int64{got.Hits, got.Misses}, [2]int64{1, 2})
}

func TestWrongRulesAreRefused(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 1).open(defaults)
	for words, rules := range map[string]cacheaside.Rules{
		`no table "itms"`:              {Except: []string{"itms"}},
		`no table "tag"`:               {Tables: byTable{"tag": plain}},
		`no column "stok"`:             {Tables: byTable{"items": {IgnoreColumns: []string{"stok"}}}},
		`no column "pasword"`:          {Tables: byTable{"items": {SecretColumns: []string{"pasword"}}}},
		`"items" has two rules`:        {Except: []string{"items"}, Tables: byTable{"items": plain}},
		`table "items": policy: TTL`:   {Tables: byTable{"items": {TTL: -1}}},
		`table "items": set Partition`: {Tables: byTable{"items": {Partition: categoryOf}}},
		"leave out the schema":         {Tables: byTable{"main.items": plain}},
		"Bloom are for lookups":        {Default: filtered},
	} {
		wantError(t, failure(cache.NewScope(rules)), words)
	}
}

func TestRulesOnAnEmptyDatabaseAreCheckedAtTheFirstRead(t *testing.T) {
	t.Parallel()
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	cache := cachetest.Open(t, db, nil, defaults)
	right := must(cache.NewScope(cacheaside.Rules{Except: []string{"tags"}})).On(db)
	wrong := must(cache.NewScope(cacheaside.Rules{Except: []string{"tag"}})).On(db)
	cachetest.Seed(t, right, 1)
	want(t, "stock", stockIn(right, 1), 1)
	wantError(t, wrong.Take(&item{}).Error, `no table "tag"`)
}

func TestTransactionThatBeginsWithALockIsNotCached(t *testing.T) {
	t.Parallel()
	dsn := func(lock string) string { return filepath.Join(t.TempDir(), "db") + "?_txlock=" + lock }
	for option, c := range map[string]struct {
		dialector gorm.Dialector
		hits      string
	}{
		"deferred":  {sqlite.Open(dsn("deferred")), "[false true]"},
		"immediate": {sqlite.Open(dsn("immediate")), "[]"},
		"unknown":   {sqlite.Dialector{Conn: must(sql.Open("sqlite3", dsn("exclusive")))}, "[]"},
	} {
		db := testutil.Connect(t, c.dialector, gorm.Config{})
		cachetest.Seed(t, db, 1)
		cache := cachetest.Open(t, db, nil, defaults)
		tx := must(cache.NewScope(cacheaside.Rules{InTransactions: true})).On(db).Begin()
		want(t, option, scoped{tx, cache}.hitsOf(itemsOnly, itemsOnly), c.hits)
		tx.Rollback()
	}
}

func TestTransactionIsNotServedWhatDBResolverReadsElsewhere(t *testing.T) {
	t.Parallel()
	w, elsewhere := inProcess(t, 1), inProcess(t, 1)
	check(t, elsewhere.outside.Exec("UPDATE items SET stock = 7").Error)
	db := w.handle()
	check(t, db.Use(dbresolver.Register(dbresolver.Config{Sources: []gorm.Dialector{elsewhere.connect()}}, &item{})))
	cache := cachetest.Open(t, db, nil, defaults)
	cached := must(cache.NewScope(cacheaside.Rules{InTransactions: true})).On(db)
	tx := cached.Begin()
	defer tx.Rollback()
	for range 2 {
		want(t, "outside and inside", [2]int64{stockIn(cached, 1), stockIn(tx, 1)}, [2]int64{7, 1})
	}
	want(t, "hits", scoped{cached, cache}.stats().Hits, 2)
}
