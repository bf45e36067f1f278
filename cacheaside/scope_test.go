package cacheaside_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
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

// scoped is an instance with a scope on its handle.
type scoped struct {
	*gorm.DB
	cache *cacheaside.Cache
}

func (w *world) scoped(opts cacheaside.Options, policy cacheaside.Policy) scoped {
	db, cache := w.open(opts)
	s := scoped{cache.Scope(policy).On(db), cache}
	cachetest.Ready(w.t, cache)
	return s
}

func (s scoped) stats() cacheaside.LookupStats { return s.cache.Stats().Lookups["(scope)"] }

func (s scoped) stock(id int64) int64 { return stockIn(s.DB, id) }

func stockIn(db *gorm.DB, id int64) int64 {
	var row item
	err := db.Take(&row, id).Error
	if errors.Is(err, gorm.ErrRecordNotFound) {
		return missing
	}
	return must(row, err).Stock
}

func TestFleetLoadsAScopedQueryOnce(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	fleet := []scoped{w.scoped(defaults, plain), w.scoped(defaults, plain), w.scoped(defaults, plain)}
	total := func() (loads int64) {
		for _, s := range fleet {
			loads += s.stats().Loads
		}
		return loads
	}
	for _, s := range fleet {
		s.stock(2) // so that every writer knows of the table
	}
	before := total()
	together(90, func(i int) {
		want(t, "stock", fleet[i%3].stock(1), 1)
		want(t, "no row", fleet[i%3].stock(9), missing)
	})
	want(t, "loads", total()-before, 2)

	check(t, fleet[0].Create(&item{ID: 9, SKU: "new", Stock: 5}).Error)
	want(t, "a row written through the scoped handle", fleet[1].stock(9), 5)
}

func TestScopeKeepsToTheBoundOnLoads(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	db, cache := w.open(cacheaside.Options{MaxLoads: 1, LoadWait: 10 * time.Millisecond})
	held, _ := w.holdNextQuery()
	go must(byQuery(cache, plain)).Get(t.Context(), 1) //nolint:errcheck // it only takes the slot
	<-held
	scope := cache.Scope(plain).On(db)
	want(t, "a miss", scope.Take(&item{}, 2).Error, cacheaside.ErrOverloaded)
	byClock := scope.Take(&item{}, "sku = ?", "now")
	want(t, "one with a word that the clock decides", byClock.Error, cacheaside.ErrOverloaded)
}

func TestScopeDoesNotKeepWhatAnArgumentTiesToTheClock(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	for range 2 {
		check(t, s.Find(&[]item{}, "updated_at < datetime(?)", "now").Error)
	}
	want(t, "loads", s.stats().Loads, 2)
}

func TestScopeHasTheNearCacheAndHotKeys(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		s := w.scoped(defaults, cacheaside.Policy{Near: cacheaside.NearAll, HotKeys: 5})
		for range 3 {
			s.stock(1)
			time.Sleep(100 * time.Millisecond)
		}
		want(t, "round trips", link.RoundTrips(func() { s.stock(1) }), 0)
		check(t, s.Model(&item{ID: 1}).Update("stock", 7).Error)
		want(t, "after a write", s.stock(1), 7)
		for range 1000 {
			s.stock(1)
		}
		hottest := s.stats().HotKeys[0]
		want(t, "the hot key is its SQL", strings.HasPrefix(hottest.Key, "SELECT * FROM `items` WHERE"), true)
	})
}

func TestScopeUsesTheFilterOfALookup(t *testing.T) {
	t.Parallel()
	onEither(t, 3, func(t *testing.T, w *world) {
		s := w.scoped(defaults, plain)
		must(cacheaside.ByID[item, int64](s.cache, filtered))
		must(cacheaside.ByColumn[item, string](s.cache, "sku", filtered))
		cachetest.Ready(t, s.cache)
		for id := range int64(50) {
			want(t, "by id", s.stock(100+id), missing)
			want(t, "by SKU", s.Take(&item{}, "sku = ?", cachetest.SKU(100+id)).Error, gorm.ErrRecordNotFound)
		}
		want(t, "filtered", s.stats().Filtered, 100)

		check(t, s.Create(&item{ID: 100, SKU: "new", Stock: 5}).Error)
		want(t, "a new row", s.stock(100), 5)
		var counts []int
		check(t, s.Model(&item{}).Where("id = ?", 500).Pluck("count(*)", &counts).Error)
		want(t, "an aggregate has a row all the same", fmt.Sprint(counts), "[0]")
	})
}

func TestScopesFilterDoesNotHideARowThatIsBeingCommitted(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	s := w.scoped(defaults, plain)
	must(cacheaside.ByID[item, int64](s.cache, filtered))
	cachetest.Ready(t, s.cache)
	want(t, "before", s.stock(9), missing)
	pool := &cachetest.HookedPool{AfterCommit: func() { want(t, "committed, and not yet announced", s.stock(9), 5) }}
	writer := cachetest.OverSQLite(t, w.handle(), pool)
	cachetest.Ready(t, cachetest.Open(t, writer, w.redis, defaults))
	check(t, writer.Create(&item{ID: 9, SKU: "new", Stock: 5}).Error)
}

func TestConditionAddedByACallbackIsPartOfAScopesKey(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	scopeByTenant(t, s.DB)
	for range 2 {
		want(t, "its own row", stockIn(s.WithContext(asTenant("c0")), 1), 1)
		want(t, "another's", stockIn(s.WithContext(asTenant("c1")), 1), missing)
	}
	want(t, "loads", s.stats().Loads, 2)
}

func TestScopeStandsAsideOnAPoolThatACallbackHasChosen(t *testing.T) {
	t.Parallel()
	s, other := inProcess(t, 1).scoped(defaults, plain), inProcess(t, 3)
	check(t, s.Callback().Query().Before("gorm:query").Register("test:pool", func(db *gorm.DB) {
		if categoryOf(db.Statement.Context) == "other" {
			db.Statement.ConnPool = other.outside.ConnPool
		}
	}))
	for range 2 {
		want(t, "in the other tenant's database", stockIn(s.WithContext(asTenant("other")), 3), 3)
		want(t, "in the cache's", s.stock(3), missing)
	}
	want(t, "uncached", s.stats().Uncached["another connection pool"], 2)
}

func TestClientsCannotMakeScopesStoreWithoutBound(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	s := w.scoped(cacheaside.Options{MaxScopeBytes: 100 << 10}, plain)
	for n := range 1000 {
		s.stock(1)
		check(t, s.Find(&[]item{}, "sku <> ?", fmt.Sprint(n, strings.Repeat("long", 1000))).Error)
	}
	testutil.Eventually(t, "the flood's entries are removed", func() bool {
		return len(testutil.Keys(t, w.redis, "*")) < 150
	})
	if stats := s.stats(); stats.Hits < 990 || s.cache.Stats().ScopeEvictions < 800 {
		t.Errorf("the flood has pushed a hot key out, or was not counted: %+v", s.cache.Stats())
	}
}

func TestScopeLeavesAHugeResultToItsCaller(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	check(t, s.Exec("UPDATE items SET category = hex(zeroblob(3000000))").Error)
	var rows []item
	want(t, "rows", s.Find(&rows).RowsAffected, 3)
	want(t, "uncached", s.stats().Uncached["result too large"], 1)
}

func TestScopesWithOtherLifetimesDoNotShareEntries(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	db, cache := w.open(defaults)
	stockIn(db.Scopes(cache.Scope(cacheaside.Policy{TTL: time.Hour})), 1)
	check(t, w.outside.Exec("UPDATE items SET stock = 7").Error)
	want(t, "a brief one", stockIn(db.Scopes(cache.Scope(cacheaside.Policy{TTL: time.Second})), 1), 7)
	want(t, "an equal one", stockIn(db.Scopes(cache.Scope(cacheaside.Policy{TTL: time.Hour})), 1), 1)
	want(t, "scopes", len(cache.Stats().Lookups), 2)
	check(t, cache.InvalidateTables(t.Context(), &item{}))
	want(t, "after InvalidateTables", stockIn(db.Scopes(cache.Scope(cacheaside.Policy{TTL: time.Hour})), 1), 7)
}

func TestScopeLoadsFromThePrimaryOfTheChosenDatabase(t *testing.T) {
	t.Parallel()
	w, replica, other := inProcess(t, 3), inProcess(t, 1), inProcess(t, 5)
	db := w.handle()
	resolver := dbresolver.Register(dbresolver.Config{Replicas: []gorm.Dialector{replica.connect()}}).
		Register(dbresolver.Config{Sources: []gorm.Dialector{other.connect()}}, "other")
	check(t, db.Use(resolver))
	t.Cleanup(func() { check(t, resolver.Call(func(pool gorm.ConnPool) error { return pool.(*sql.DB).Close() })) })
	cache := cachetest.Open(t, db, nil, defaults)
	must(cacheaside.ByID[item, int64](cache, filtered))
	cachetest.Ready(t, cache)
	scope := cache.Scope(plain).On(db)
	want(t, "a row that the replica lacks", stockIn(scope, 3), 3)
	want(t, "the same in raw SQL", scope.Raw("SELECT * FROM items WHERE id = 3").Scan(&item{}).RowsAffected, 1)
	want(t, "a row that only the other database has", stockIn(scope, 5), missing)
	want(t, "there", stockIn(scope.Clauses(dbresolver.Use("other")), 5), 5)
	bypassing := scope.WithContext(cacheaside.Bypass(t.Context()))
	want(t, "a read that is not cached stays on the replica", stockIn(bypassing, 3), missing)
}

func TestScopedHandleMigratesAndOutlivesItsCache(t *testing.T) {
	t.Parallel()
	type note struct{ ID int64 }
	s := inProcess(t, 3).scoped(defaults, plain)
	for range 2 {
		want(t, "the table before", s.Migrator().HasTable(&note{}), false)
		check(t, s.AutoMigrate(&note{}, &item{}))
		want(t, "and after", s.Migrator().HasTable(&note{}), true)
		check(t, s.Migrator().DropTable(&note{}))
	}
	s.stock(1)
	check(t, s.cache.Close())
	check(t, s.Exec("UPDATE items SET stock = 7").Error)
	want(t, "after Close", s.stock(1), 7)
}

func TestScopeStandsAsideDuringAHandWrittenTransaction(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	must(s.DB.DB()).SetMaxOpenConns(1)
	check(t, s.Exec("BEGIN").Exec("UPDATE items SET stock = 7").Error)
	want(t, "inside", s.stock(1), 7)
	check(t, s.Exec("ROLLBACK").Error)
	want(t, "after", s.stock(1), 1)
	want(t, "uncached", s.stats().Uncached["transaction"], 1)
}

func TestScopedQueryEndsWithItsContext(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, plain)
	s.stock(1)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	want(t, "error", s.WithContext(ctx).Take(&item{}, 1).Error, context.Canceled)
}

func TestBadScopePanicsAtStartUp(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 1).open(defaults)
	for cause, policy := range map[string]cacheaside.Policy{"TTL": {TTL: -1}, "Bloom": filtered, "DependsOn": onItems} {
		func() {
			defer func() { want(t, cause+" is named", strings.Contains(fmt.Sprint(recover()), cause), true) }()
			cache.Scope(policy)
		}()
	}
}

// slowPool takes 32 s over each query of the items.
type slowPool struct{ ownPool }

func (p slowPool) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	if strings.Contains(query, "FROM `items`") {
		select {
		case <-ctx.Done():
		case <-time.After(32 * time.Second):
		}
	}
	return p.DB.QueryContext(ctx, query, args...)
}

func TestScopeEndsASlowQueryOnlyUnderLoadTimeout(t *testing.T) {
	t.Parallel()
	for limit, wanted := range map[time.Duration]error{0: nil, 30 * time.Second: context.DeadlineExceeded} {
		bubble(t, 3, func(t *testing.T, w *world) {
			db := testutil.Connect(t, sqlite.Dialector{Conn: slowPool{ownPool{must(w.outside.DB())}}}, gorm.Config{})
			cache := cachetest.Open(t, db, nil, cacheaside.Options{LoadTimeout: limit})
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			err := cache.Scope(plain).On(db).WithContext(ctx).Take(&item{}, 1).Error
			if !errors.Is(err, wanted) {
				t.Errorf("with a LoadTimeout of %v: %v", limit, err)
			}
		})
	}
}
