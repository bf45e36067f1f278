package cacheaside_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestMisspeltNamesInAPolicyAreErrors(t *testing.T) {
	t.Parallel()
	for name, policy := range map[string]cacheaside.Policy{
		"itmes":       {DependsOn: []any{"itmes"}},
		"stokc":       {IgnoreColumns: []string{"stokc"}},
		"itmes.stock": {IgnoreColumns: []string{"itmes.stock"}},
		"pasword":     {SecretColumns: []string{"pasword"}},
		"tags.sku":    {SecretColumns: []string{"tags.sku"}},
	} {
		_, cache := inProcess(t, 1).open(defaults)
		_, err := byQuery(cache, policy)
		wantError(t, err, name)
		_, err = cacheaside.ByID[item, int64](cache, policy)
		wantError(t, err, name)
		if policy.DependsOn != nil { // a scope refuses DependsOn
			continue
		}
		func() {
			defer func() { wantError(t, fmt.Errorf("%v", recover()), name) }()
			cache.Scope(policy)
		}()
	}
}

func TestNamesAreCheckedOnceTheFirstMigrationHasRun(t *testing.T) {
	t.Parallel()
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	cache := cachetest.Open(t, db, nil, defaults)
	right := cache.Scope(cacheaside.Policy{SecretColumns: []string{"sku"}}).On(db)
	misspelt := cache.Scope(cacheaside.Policy{SecretColumns: []string{"sk"}}).On(db)
	cachetest.Seed(t, db, 1)
	want(t, "stock", stockIn(right, 1), 1)
	wantError(t, misspelt.Take(&item{}, 1).Error, `no column "sk"`)
}

func TestFullStopOnMemcachedAloneStartsCold(t *testing.T) {
	t.Parallel()
	w, client := inProcess(t, 3), memcache.New(testutil.Memcached(t).Addr)
	defer client.Close()
	opts := cacheaside.Options{Memcached: client}
	old := w.node(opts, plain)
	old.stock(1)
	next := w.node(opts, plain)
	check(t, old.cache.Close())
	next.stock(1)
	want(t, "loads after a rolling restart", next.Stats().Loads, 0)

	check(t, errors.Join(next.cache.Close(), w.outside.Exec("UPDATE items SET stock = 50").Error))
	want(t, "after a full stop", w.node(opts, plain).stock(1), 50)
}

func TestNothingIsCachedOnMemcachedAloneBesideAnotherRelease(t *testing.T) {
	t.Parallel()
	w, client := inProcess(t, 3), memcache.New(testutil.Memcached(t).Addr)
	defer client.Close()
	olderLoads := func() { check(t, client.Set(&memcache.Item{Key: "ginshield:epoch", Value: []byte("version")})) }
	olderLoads()
	n := w.node(cacheaside.Options{Memcached: client}, plain)
	n.stock(1)
	check(t, w.outside.Exec("UPDATE items SET stock = 50").Error)
	want(t, "after its write", n.stock(1), 50)

	olderLoads()
	check(t, n.db.Connection(func(conn *gorm.DB) error { // the plugin does not see a commit on conn
		return conn.Transaction(func(tx *gorm.DB) error {
			node{db: tx}.setStock(1, 60)
			if epoch := must(client.Get("ginshield:epoch")); !strings.HasPrefix(string(epoch.Value), "pending:long") {
				t.Errorf("it may cache the old row until the commit: its epoch is %q", epoch.Value)
			}
			return nil
		})
	}))

	check(t, client.Delete("ginshield:mixed"))
	testutil.Eventually(t, "it caches afterwards", func() bool {
		return n.stock(1) == 60 && n.stock(2) == 50 && n.Stats().Hits > 0
	})
}

func TestFullStopOfAKilledInstanceStartsCold(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	cutOff := redis.NewClient(&redis.Options{Addr: w.redis.Options().Addr})
	patient := cacheaside.Options{Budget: testutil.Patient, Logger: testutil.Quiet}
	cache := must(cacheaside.Open(w.handle(), cutOff, patient))
	defer cache.Close()
	lookup := must(cacheaside.ByID[item, int64](cache, plain))
	cachetest.Ready(t, cache)
	must(lookup.Get(t.Context(), 1))
	check(t, cutOff.Close()) // so it stays among the members

	check(t, w.outside.Exec("UPDATE items SET stock = 50").Error)
	n := w.node(defaults, plain)
	want(t, "stocks", [2]int64{n.stock(1), n.stock(1)}, [2]int64{50, 50})
	want(t, "hits", n.Stats().Hits, 1)
}

func TestTriggerThatAnotherToolAddsIsMadeGood(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		n.stock(1)
		trigger := "CREATE TRIGGER sell AFTER INSERT ON tags BEGIN UPDATE items SET stock = 50; END"
		check(t, w.outside.Exec(trigger).Error)
		check(t, n.db.Create(&cachetest.Tag{}).Error) // before the cache has looked again
		time.Sleep(2 * time.Second)
		want(t, "stock", n.stock(1), 50)
	})
}

func TestFirstReadAfterAnIdleTimeChecksTheSchema(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		migrateWhileIdle := func(stock func(int64) int64, migration string, wanted int64) {
			stock(1)
			time.Sleep(time.Minute)
			check(t, w.outside.Exec(migration).Error)
			time.Sleep(time.Minute)
			together(8, func(int) { want(t, "stock", stock(1), wanted) })
		}
		migrateWhileIdle(w.scoped(defaults, plain).stock,
			"ALTER TABLE items ADD credits int; UPDATE items SET stock = 50", 50)
		migrateWhileIdle(w.node(defaults, plain).stock,
			"ALTER TABLE items DROP credits; UPDATE items SET stock = 60", 60)
	})
}

type shelved struct{ ID, Stock int64 }

func (shelved) TableName() string { return "shelf" }

func TestRowsOfAViewAreNotCached(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	check(t, w.outside.Exec("CREATE VIEW shelf AS SELECT id, stock FROM items").Error)
	db, cache := w.open(defaults)
	lookup := must(cacheaside.ByID[shelved, int64](cache, plain))
	must(lookup.GetMany(t.Context(), []int64{1, 9}))
	check(t, db.Save([]item{{ID: 1, SKU: "a", Stock: 50}, {ID: 9, SKU: "b", Stock: 9}}).Error)
	want(t, "rows", fmt.Sprint(must(lookup.GetMany(t.Context(), []int64{1, 9}))), "map[1:{1 50} 9:{9 9}]")
	want(t, "it is counted", lookup.Stats().Uncached["not an ordinary table"] > 0, true)
}

func TestRowsOfAViewAreCachedUnderDependsOn(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	check(t, w.outside.Exec("CREATE VIEW shelf AS SELECT id, stock FROM items").Error)
	db, cache := w.open(defaults)
	lookup := must(cacheaside.ByID[shelved, int64](cache, cacheaside.Policy{DependsOn: []any{"items"}}))
	for range 2 {
		must(lookup.GetMany(t.Context(), []int64{1, 9}))
	}
	want(t, "hits", lookup.Stats().Hits, 1)
	check(t, db.Save([]item{{ID: 1, SKU: "a", Stock: 50}, {ID: 9, SKU: "b", Stock: 9}}).Error)
	want(t, "rows", fmt.Sprint(must(lookup.GetMany(t.Context(), []int64{1, 9}))), "map[1:{1 50} 9:{9 9}]")
}

type unknownDialect struct{ gorm.Dialector }

func (unknownDialect) Name() string { return "clickhouse" }

func TestDatabaseOfAnUnknownKindIsNotCached(t *testing.T) {
	t.Parallel()
	db := testutil.Connect(t, unknownDialect{inProcess(t, 3).connect()}, gorm.Config{})
	cache := cachetest.Open(t, db, nil, defaults)
	s, n := scoped{cache.Scope(plain).On(db), cache}, node{must(cacheaside.ByID[item, int64](cache, plain)), db, cache}
	for range 2 {
		want(t, "stocks", [2]int64{s.stock(1), n.stock(1)}, [2]int64{1, 1})
	}
	const reason = "schema that cannot be read"
	want(t, "uncached", [2]int64{s.stats().Uncached[reason], n.Stats().Uncached[reason]}, [2]int64{2, 2})
}
