package pagecache_test

import (
	"context"
	"fmt"
	"net/http"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func onGoroutine(work func()) {
	var running sync.WaitGroup
	running.Go(work)
	running.Wait()
}

// waysToRead returns the ways in which a handler can read item 1. The lookups and the scope have it cached already.
func waysToRead(t *testing.T, a *app) map[string]func(c *gin.Context) item {
	take := func(db *gorm.DB) (row item) {
		must(0, db.Take(&row, 1).Error)
		return row
	}
	byID, scope := must(cacheaside.ByID[item, int64](a.cache, plain)), a.cache.Scope(plain)
	query := must(cacheaside.Query(a.cache, "item", func(tx *gorm.DB, _ int) (item, error) {
		return take(tx), nil
	}, plain))
	careless := must(cacheaside.Query(a.cache, "careless", func(tx *gorm.DB, _ int) (item, error) {
		return take(a.db), tx.Take(&cachetest.Tag{}, 1).Error
	}, plain))
	a.GET("/stock/:id", a.Public(plain), a.showStock)
	cachetest.Ready(t, a.cache)
	pool := make(chan func())
	go func() {
		for work := range pool {
			work()
		}
	}()
	t.Cleanup(func() { close(pool) })
	ways := map[string]func(c *gin.Context) item{
		"request": func(c *gin.Context) item { return take(a.db.WithContext(c.Request.Context())) },
		"gin":     func(c *gin.Context) item { return take(a.db.WithContext(c)) },
		"none":    func(*gin.Context) item { return take(a.db) },
		"scope":   func(*gin.Context) item { return take(scope.On(a.db)) },
		"scope-traced": func(*gin.Context) (row item) {
			pprof.Do(t.Context(), pprof.Labels("span", "1"), func(ctx context.Context) {
				row = take(scope.On(a.db).WithContext(ctx))
			})
			return row
		},
		"scope-transaction": func(*gin.Context) (row item) {
			must(0, scope.On(a.db).Transaction(func(tx *gorm.DB) error { return tx.Take(&row, 1).Error }))
			return row
		},
		"by-id":     func(c *gin.Context) item { return must(byID.Get(c.Request.Context(), 1)) },
		"by-id-gin": func(c *gin.Context) item { return must(byID.Get(c, 1)) },
		"query":     func(*gin.Context) item { return must(query.Get(context.Background(), 1)) },
		"own-context": func(*gin.Context) item {
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			defer cancel()
			return must(byID.Get(ctx, 1))
		},
		"goroutine": func(*gin.Context) (row item) {
			onGoroutine(func() { onGoroutine(func() { row = take(a.db) }) })
			return row
		},
		"goroutine-lookup": func(*gin.Context) (row item) {
			onGoroutine(func() { row = must(byID.Get(context.Background(), 1)) })
			return row
		},
		"worker": func(c *gin.Context) item {
			rows := make(chan item)
			pool <- func() { rows <- take(a.db.WithContext(c.Copy())) }
			return <-rows
		},
		"traced": func(*gin.Context) (row item) {
			pprof.Do(context.Background(), pprof.Labels("span", "1"), func(context.Context) { row = take(a.db) })
			return row
		},
		"after-tracing": func(c *gin.Context) (row item) {
			pprof.Do(c.Request.Context(), pprof.Labels("span", "1"), func(context.Context) {})
			onGoroutine(func() { row = take(a.db) })
			return row
		},
		"careless-query": func(c *gin.Context) item { return must(careless.Get(c, 1)) },
		"subrequest": func(*gin.Context) item {
			return item{Stock: must(strconv.ParseInt(a.get("/stock/1").Body.String(), 10, 64))}
		},
		"transaction": func(*gin.Context) (row item) {
			must(0, a.db.Transaction(func(tx *gorm.DB) error { return tx.Take(&row, 1).Error }))
			return row
		},
	}
	for _, cached := range []string{"scope", "by-id", "query"} {
		ways[cached](&gin.Context{Request: newRequest(http.MethodGet, "/")})
	}
	return ways
}

func TestAResponseDependsOnAllThatItHasRead(t *testing.T) {
	w := onRedis(t)
	a, writer := w.app(), w.app()
	ways := waysToRead(t, a)
	a.GET("/:way", a.Public(plain), func(c *gin.Context) {
		// With this read, the response is stored even if the cache overlooks the other one.
		must(0, a.db.Take(&cachetest.Tag{}, 1).Error)
		c.String(http.StatusOK, "%d", ways[c.Param("way")](c).Stock)
	})
	for way := range ways {
		t.Run(way, func(t *testing.T) {
			writer.setStock(1, 10)
			a.get("/stock/1")
			testutil.Eventually(t, "it hits", func() bool { return a.get("/"+way).header("Cache-Status") == hit })
			writer.setStock(2, 20)
			a.get("/"+way).is(t, "10", hit)
			writer.setStock(1, 11)
			want(t, "stock after a write", a.get("/"+way).Body.String(), "11")
		})
	}
}

func TestAScopeAndItsFilterStillProtectTheDatabaseOnAMiss(t *testing.T) {
	a := inProcess(t).app()
	must(cacheaside.ByID[item, int64](a.cache, cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 1000}}))
	cachetest.Ready(t, a.cache)
	cached := a.cache.Scope(plain).On(a.db)
	a.GET("/:id", a.Public(plain), func(c *gin.Context) {
		var row item
		err := cached.Take(&row, must(strconv.Atoi(c.Param("id")))).Error
		c.String(http.StatusOK, "%d %v", row.Stock, err)
	})
	for i := range 20 {
		a.get(fmt.Sprint("/1?junk=", i)).is(t, "1 <nil>", stored)
		a.get(fmt.Sprint("/", 50+i)).is(t, "0 record not found", stored)
	}
	want(t, "queries", a.stats("(scope)").Loads, 1)
	must(0, a.db.Create(&item{ID: 50, SKU: "new", Stock: 3}).Error)
	a.get("/50").is(t, "3 <nil>", stored)
	a.get("/51").is(t, "0 record not found", hit)
}

func TestAGoroutineThatOutlivesItsHandlerIsOnItsOwn(t *testing.T) {
	a := inProcess(t).app()
	byID := must(cacheaside.ByID[item, int64](a.cache, cacheaside.Policy{MaxStale: time.Minute}))
	resume := make(chan struct{})
	var later sync.WaitGroup
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		ctx := context.WithoutCancel(c.Request.Context())
		later.Go(func() {
			<-resume
			must(byID.Get(ctx, 2))
			a.setStock(2, 20)
			want(t, "the stock under MaxStale, which a load does not get", must(byID.Get(ctx, 2)).Stock, 2)
		})
		c.String(http.StatusOK, "%d", a.read(c))
	})
	a.get("/").is(t, "1", stored)
	close(resume)
	later.Wait()
	a.get("/").is(t, "1", hit)
}

func TestAStatementThatIsStillRunningKeepsAResponseFromBeingStored(t *testing.T) {
	a := inProcess(t).app()
	pool := must(a.db.DB())
	var slow sync.WaitGroup
	ctx, cancel := context.WithCancel(t.Context())
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		stock := a.read(c)
		endless := "SELECT count(*) FROM " + strings.Repeat("items, ", 14) + "items"
		slow.Go(func() {
			a.db.WithContext(ctx).Raw(strings.ReplaceAll(endless, "items,", "(SELECT id FROM items),")).Find(new(int64))
		})
		testutil.Eventually(t, "it has a connection", func() bool { return pool.Stats().InUse > 0 })
		time.Sleep(10 * time.Millisecond)
		c.String(http.StatusOK, "%d", stock)
	})
	a.get("/").is(t, "1", unstored("statement that failed or had not ended"))
	cancel()
	slow.Wait()
}

func TestAViewNeedsDependsOn(t *testing.T) {
	w := inProcess(t)
	must(0, w.outside.Exec("CREATE VIEW stocks AS SELECT id, stock FROM items").Error)
	a := w.app()
	handler := func(c *gin.Context) {
		var stock int64
		must(0, a.db.WithContext(c.Request.Context()).Raw("SELECT stock FROM stocks WHERE id = 1").Scan(&stock).Error)
		c.String(http.StatusOK, "%d", stock)
	}
	a.GET("/undeclared", a.Public(plain), handler)
	a.GET("/declared", a.Public(cacheaside.Policy{DependsOn: []any{&item{}}}), handler)
	a.get("/undeclared").is(t, "1", unstored("not an ordinary table"))
	a.get("/declared").is(t, "1", stored)
	a.setStock(1, 5)
	a.get("/declared").is(t, "5", stored)
}

func TestOnlyAnUnroundedTimeCountsAsTheClock(t *testing.T) {
	a := inProcess(t).app()
	times := map[string]func() time.Time{
		"now":     time.Now,
		"utc":     func() time.Time { return time.Now().UTC().Truncate(time.Millisecond) },
		"earlier": func() time.Time { return time.Now().Add(-time.Hour) },
		"cursor":  func() time.Time { return time.UnixMicro(1_700_000_000_123_456) },
	}
	handler := func(c *gin.Context) {
		must(0, a.db.Where("updated_at < ?", times[c.Param("time")]()).Find(&[]item{}).Error)
	}
	a.GET("/exact/:time", a.Public(plain), handler)
	a.GET("/lagging/:time", a.Public(cacheaside.Policy{MaxStale: time.Minute}), handler)
	for _, name := range []string{"now", "utc", "earlier"} {
		a.get("/exact/"+name).is(t, "", unstored("clock or random function"))
		a.get("/lagging/"+name).is(t, "", stored)
	}
	a.get("/exact/cursor").is(t, "", stored)
}

func TestASecretStaysOutOfRedis(t *testing.T) {
	type account struct{ ID, APIKey string }
	w := onRedis(t)
	a := w.app()
	hiding := a.cache.Scope(cacheaside.Policy{SecretColumns: []string{"sku"}})
	a.Use(func(c *gin.Context) { c.Set("account", account{"7", "k"}) })
	a.GET("/policy/:id", a.Public(cacheaside.Policy{SecretColumns: []string{"sku"}}), a.showStock)
	a.GET("/owner/:id", a.Private(plain, "account"), a.showStock)
	a.GET("/scope/:id", a.Public(plain), func(c *gin.Context) {
		must(0, a.db.Scopes(hiding).Take(&item{}, 1).Error)
		c.String(http.StatusOK, "1")
	})
	a.GET("/open/:id", a.Public(plain), a.showStock)
	for _, route := range []string{"/policy/1", "/owner/1", "/scope/1", "/open/1"} {
		w.awaitFills()
		want(t, "entries in Redis before "+route, len(testutil.Keys(t, w.redis, "ginshield:e:*")), 0)
		a.get(route).is(t, "1", stored)
		a.get(route).is(t, "1", hit)
	}
	w.awaitFills()
	want(t, "entries in Redis", len(testutil.Keys(t, w.redis, "ginshield:e:*")), 1)
}
