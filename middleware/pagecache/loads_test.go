package pagecache_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/middleware/pagecache"
)

// slowly makes a handler take a second, after its read.
func slowly(handler gin.HandlerFunc) gin.HandlerFunc {
	return func(c *gin.Context) {
		handler(c)
		time.Sleep(time.Second)
	}
}

func TestACrowdOnTwoInstancesRunsTheHandlerOnce(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		w := inProcess(t)
		w.redis = connect().Client
		apps := []*app{w.app(), w.app()}
		for _, a := range apps {
			a.GET("/:id", a.Public(plain), slowly(a.showStock))
		}
		for round, stock := range []string{"1", "7"} {
			statuses := map[string]int{}
			for _, r := range crowd(100, func(i int) reply { return apps[i%2].get("/1") })() {
				want(t, "stock", r.Body.String(), stock)
				statuses[r.header("Cache-Status")]++
			}
			want(t, "runs", w.runs.Load(), int64(round+1))
			want(t, "statuses", fmt.Sprint(statuses), fmt.Sprint(map[string]int{stored: 1, collapsed: 99}))
			apps[0].setStock(1, 7)
		}
	})
}

func TestARequestAfterAWriteDoesNotGetTheRunFromBeforeIt(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.GET("/:id", a.Public(plain), slowly(a.showStock))
		early := crowd(1, func(int) reply { return a.get("/1") })
		synctest.Wait()
		a.setStock(1, 7)
		want(t, "the later request", a.get("/1").Body.String(), "7")
		want(t, "the earlier", early()[0].Body.String(), "1")
		a.get("/1").is(t, "7", hit)
	})
}

func TestNotFoundIsKeptForNullTTL(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		policy := cacheaside.Policy{
			TTL: time.Hour, NullTTL: time.Minute, Jitter: cacheaside.NoJitter, MaxStale: time.Hour,
		}
		a.GET("/:id", a.Public(policy), a.showStock)
		a.get("/1").is(t, "1", stored)
		a.get("/50").is(t, "no item", stored)
		time.Sleep(59 * time.Second)
		r := a.get("/50", "If-None-Match: *").is(t, "no item", hit)
		want(t, "status", r.Code, http.StatusNotFound)
		want(t, "null hits", a.stats("GET /:id").NullHits, 1)
		time.Sleep(time.Second)
		a.get("/50").is(t, "no item", stored)
		a.get("/1").is(t, "1", hit)
		must(0, a.db.Create(&item{ID: 50, SKU: "new", Stock: 3}).Error)
		a.get("/50").is(t, "3", stored)
	})
}

func TestJitterAndMaxStale(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.GET("/lagging/:id", a.Public(cacheaside.Policy{MaxStale: time.Second}), a.showStock)
		a.get("/lagging/1").is(t, "1", stored)
		a.setStock(1, 7)
		a.get("/lagging/1").is(t, "1", hit)
		time.Sleep(time.Second)
		a.get("/lagging/1").is(t, "7", stored)

		a.GET("/:id", a.Public(cacheaside.Policy{TTL: 10 * time.Second}), a.showStock)
		for range 2 {
			crowd(100, func(i int) reply { return a.get(fmt.Sprint("/1?", i)) })()
			time.Sleep(9 * time.Second)
		}
		if hits := a.stats("GET /:id").Hits; hits < 20 || hits > 80 {
			t.Errorf("%d of 100 entries have lasted nine tenths of their TTL", hits)
		}
	})
}

func TestRefresh(t *testing.T) {
	var failure atomic.Pointer[gin.HandlerFunc]
	stale := func(t *testing.T, w *world, policy cacheaside.Policy) *app {
		failure.Store(nil)
		a := w.app()
		policy.TTL, policy.HardTTL = time.Minute, time.Hour
		a.GET("/:id", a.Public(policy), func(c *gin.Context) {
			c.Next() // a middleware between the two runs in the background too
			time.Sleep(time.Second)
		}, func(c *gin.Context) {
			if fail := failure.Load(); fail != nil {
				(*fail)(c)
			} else {
				a.showStock(c)
			}
		})
		a.GET("/other/:id", func(*gin.Context) {})
		a.get("/1").is(t, "1", stored)
		must(0, w.outside.Exec("UPDATE items SET stock = 7 WHERE id = 1").Error)
		time.Sleep(time.Minute)
		return a
	}
	t.Run("InBackground", func(t *testing.T) {
		simulated(t, func(t *testing.T, w *world) {
			a, began := stale(t, w, cacheaside.Policy{Refresh: cacheaside.InBackground}), time.Now()
			a.get("/1").is(t, "1", hit)
			a.get("/other/2") // this reuses the first request's Gin context
			want(t, "wait", time.Since(began), 0)
			time.Sleep(2 * time.Second)
			a.get("/1").is(t, "7", hit)
			want(t, "runs", w.runs.Load(), 2)
		})
	})
	t.Run("ByOneCaller", func(t *testing.T) {
		simulated(t, func(t *testing.T, w *world) {
			a := stale(t, w, cacheaside.Policy{Refresh: cacheaside.ByOneCaller})
			first := crowd(1, func(int) reply { return a.get("/1") })
			synctest.Wait()
			a.get("/1").is(t, "1", hit)
			first()[0].is(t, "7", stored)
		})
	})
	failures := map[string]gin.HandlerFunc{
		"status": func(c *gin.Context) { c.Status(http.StatusInternalServerError) },
		"panic":  func(*gin.Context) { panic("failed") },
		"stream": func(c *gin.Context) { c.Stream(func(io.Writer) bool { return true }) },
	}
	for name, fail := range failures {
		t.Run("a "+name+" in the background", func(t *testing.T) {
			simulated(t, func(t *testing.T, w *world) {
				a := stale(t, w, cacheaside.Policy{Refresh: cacheaside.InBackground})
				failure.Store(&fail)
				a.get("/1").is(t, "1", hit)
				time.Sleep(2 * time.Second)
				failure.Store(nil)
				a.get("/1").is(t, "7", stored)
			})
		})
	}
	t.Run("StaleOnError", func(t *testing.T) {
		simulated(t, func(t *testing.T, w *world) {
			a := stale(t, w, cacheaside.Policy{Refresh: cacheaside.ByOneCaller, StaleOnError: true})
			failure.Store(testutil.Ptr(failures["status"]))
			a.get("/1").is(t, "1", "ginshield; fwd=stale")
			for reason, spoil := range map[string]gin.HandlerFunc{
				"stream":                func(c *gin.Context) { c.Writer.Flush() },
				"write to the database": func(*gin.Context) { a.setStock(2, 20) },
			} {
				failure.Store(testutil.Ptr[gin.HandlerFunc](func(c *gin.Context) {
					spoil(c)
					c.String(http.StatusOK, "own")
				}))
				want(t, reason, a.get("/1").Body.String(), "own")
			}
		})
	})
}

func TestNoRequestGetsPastTheBoundOnLoads(t *testing.T) {
	requests := map[string]func(i int) *http.Request{
		"queries":  func(i int) *http.Request { return newRequest(http.MethodGet, fmt.Sprint("/?", i)) },
		"ranges":   func(int) *http.Request { return newRequest(http.MethodGet, "/", "Range: bytes=0-") },
		"upgrades": func(int) *http.Request { return newRequest(http.MethodGet, "/", "Upgrade: websocket") },
		"bodies":   func(int) *http.Request { return httptest.NewRequest(http.MethodGet, "/", strings.NewReader("x")) },
		"unnamed":  func(int) *http.Request { return newRequest(http.MethodGet, "/?unnamed=1") },
		"failures": func(int) *http.Request { return newRequest(http.MethodGet, "/?fail=1") },
	}
	for name, request := range requests {
		t.Run(name, func(t *testing.T) {
			simulated(t, func(t *testing.T, w *world) {
				a := w.start(cacheaside.Options{MaxLoads: 2, LoadWait: 3500 * time.Millisecond})
				byID := must(cacheaside.ByID[item, int64](a.cache, cacheaside.Policy{TTL: time.Millisecond}))
				var running peak
				a.Use(func(c *gin.Context) { c.Set("user", c.Query("unnamed") == "") })
				a.GET("/", a.Private(plain, "user"), func(c *gin.Context) {
					defer running.enter()()
					time.Sleep(time.Second)
					must(byID.Get(c, 1)) // this lookup must not wait for a second slot
					if c.Query("fail") != "" {
						c.Status(http.StatusBadGateway)
					}
				})
				shed := 0
				for _, r := range crowd(30, func(i int) reply { return a.send(request(i)) })() {
					if r.Code == http.StatusServiceUnavailable && r.header("Retry-After") == "1" {
						shed++
					}
				}
				want(t, "handlers at once", running.most, 2)
				want(t, "shed", a.stats("GET /").Shed, int64(shed))
				if shed < 20 || shed > 22 {
					t.Errorf("%d of 30 were shed", shed)
				}
			})
		})
	}
}

func TestAClientThatLeavesDoesNotEndTheRunThatOthersWaitFor(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.GET("/:id", a.Public(plain), func(c *gin.Context) {
			time.Sleep(time.Second)
			a.showStock(c)
		})
		ctx, leave := context.WithCancel(t.Context())
		first := crowd(1, func(int) reply { return a.send(newRequest(http.MethodGet, "/1").WithContext(ctx)) })
		synctest.Wait()
		leave()
		a.get("/1").is(t, "1", collapsed)
		first()
		want(t, "runs", w.runs.Load(), 1)
	})
}

func TestAHandlerEndsAtItsDeadlineOrOnceItsLoadIsGivenUp(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.GET("/", a.Public(plain), func(c *gin.Context) {
			select {
			case <-c.Request.Context().Done():
				c.Status(http.StatusGatewayTimeout)
			case <-time.After(time.Hour):
			}
		})
		took := func(ctx context.Context) time.Duration {
			defer synctest.Wait() // so that the next request does not join its load
			began := time.Now()
			a.send(newRequest(http.MethodGet, "/").WithContext(ctx))
			return time.Since(began).Truncate(time.Second)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		want(t, "with a deadline", took(ctx), 2*time.Second)
		ctx, cancel = context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		want(t, "after its client has left", took(ctx), 30*time.Second)
		want(t, "while its client waits", took(t.Context()), time.Hour)
	})
}

func TestAFloodOfQueriesIsBoundedAndSparesTheFrontPage(t *testing.T) {
	w := onRedis(t)
	a := w.start(cacheaside.Options{MaxScopeBytes: 256 << 10})
	a.GET("/", a.Public(plain), func(c *gin.Context) { c.String(http.StatusOK, "%4000d", a.read(c)) })
	for range 200 {
		a.get("/")
	}
	for i := range 1000 { // there is room for 55
		a.get(fmt.Sprint("/?junk=", i))
	}
	want(t, "the front page", a.get("/").header("Cache-Status"), hit)
	testutil.Eventually(t, "Redis holds no more than memory", func() bool {
		return len(testutil.Keys(t, w.redis, "ginshield:e:*")) <= 64
	})
}

func TestWithoutRedisACrowdStillSharesARun(t *testing.T) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		w, link := inProcess(t), connect()
		w.redis = link.Client
		a := w.start(cacheaside.Options{Budget: 100 * time.Millisecond})
		a.GET("/:id", a.Public(plain), slowly(a.showStock))
		a.get("/1").is(t, "1", stored)
		defer link.Freeze()()
		time.Sleep(10 * time.Second)
		a.setStock(1, 7)
		for _, r := range crowd(50, func(int) reply { return a.get("/1") })() {
			want(t, "stock", r.Body.String(), "7")
		}
		if runs := w.runs.Load() - 1; runs > 2 { // those who came after the first had begun share a second
			t.Errorf("%d runs", runs)
		}
		a.get("/1").is(t, "7", "ginshield; fwd=miss")
	})
}

func TestOffBypassedOrClosedItStandsAside(t *testing.T) {
	a := inProcess(t).app()
	handler := func(c *gin.Context) { c.String(http.StatusOK, "%d%s", a.read(c), c.GetHeader("X-Name")) }
	a.GET("/", a.Public(plain), handler)
	a.GET("/late", a.Public(plain), handler)
	a.get("/", "X-Name: a").is(t, "1", stored)
	bypassing := newRequest(http.MethodGet, "/", "X-Name: a").WithContext(cacheaside.Bypass(t.Context()))
	a.send(bypassing).is(t, "1a", unstored("bypass"))
	a.cache.SetOff(true)
	a.get("/", "X-Name: a").is(t, "1a", unstored("off"))
	a.cache.SetOff(false)
	a.get("/").is(t, "1", hit)
	must(0, a.cache.Close())
	a.setStock(1, 7)
	a.get("/", "X-Name: a").is(t, "7a", unstored("off"))
	a.get("/late").is(t, "7", "")
}

func TestARequestOutlivesTheCache(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.GET("/:id", a.Public(plain), func(c *gin.Context) {
			time.Sleep(time.Second)
			a.showStock(c)
		})
		wait := crowd(3, func(int) reply { return a.get("/1") })
		synctest.Wait()
		must(0, a.cache.Close())
		for _, r := range wait() {
			r.is(t, "1", unstored("off"))
		}
	})
}

func TestADryRunOnlyCounts(t *testing.T) {
	w := inProcess(t)
	a := w.start(cacheaside.Options{DryRun: true})
	a.Use(recovering, func(c *gin.Context) { c.Set("name", c.GetHeader("X-Name")) })
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		c.String(http.StatusOK, "%d%s%s", a.read(c), c.GetHeader("X-Name"), c.GetString("name"))
	})
	a.GET("/panic", a.Public(plain), func(*gin.Context) { panic("own") })
	for _, name := range []string{"a", "b", "c"} {
		a.get("/", "X-Name: "+name).is(t, "1"+name+name, unstored("dry run"))
	}
	want(t, "runs", w.runs.Load(), 3)
	want(t, "hits", a.stats("GET /").Hits, 2)
	want(t, "panic", a.get("/panic").Body.String(), "recovered own")
}

func TestVerifyHitsFindsAWriteThatWasNotSeen(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.start(cacheaside.Options{VerifyHits: true})
		var recorded error
		a.GET("/:id", func(c *gin.Context) {
			c.Next()
			recorded = c.Errors.Last()
		}, a.Public(plain), a.showStock)
		for range 2 {
			want(t, "a missing item", a.get("/50").Code, http.StatusNotFound)
			want(t, "stock", a.get("/1").Body.String(), "1")
		}
		must(0, w.outside.Exec("UPDATE items SET stock = 7 WHERE id = 1").Error)
		want(t, "status", a.get("/1").Code, http.StatusInternalServerError)
		want(t, "the error is ErrWrongHit", errors.Is(recorded, cacheaside.ErrWrongHit), true)
	})
}

func TestPurgesReachResponses(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/:id", a.Public(plain), a.showStock)
	admin := func(query string) int {
		response := httptest.NewRecorder()
		a.cache.Handler().ServeHTTP(response, newRequest(http.MethodDelete, "/?"+query))
		return response.Code
	}
	a.get("/1").is(t, "1", stored)
	for _, query := range []string{"lookup=GET+/:id", "table=items"} {
		a.get("/1").is(t, "1", hit)
		want(t, query, admin(query), http.StatusNoContent)
		a.get("/1").is(t, "1", stored)
	}
	want(t, "a key", admin("lookup=GET+/:id&key={}"), http.StatusBadRequest)
}

func TestBadConfigurationPanicsAtStartUp(t *testing.T) {
	a := inProcess(t).app()
	for cause, declare := range map[string]func(){
		"Jitter":         func() { a.Public(cacheaside.Policy{Jitter: 2}) },
		"Bloom":          func() { a.Public(cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 1}}) },
		"misspelt":       func() { a.Public(cacheaside.Policy{DependsOn: []any{"misspelt"}}) },
		"no context key": func() { a.Private(plain, func(*gin.Context) string { return "" }) },
		"<nil>":          func() { a.Private(plain, "user", nil) },
		"cache is nil":   func() { pagecache.New(nil).Public(plain) },
	} {
		func() {
			defer func() {
				text := fmt.Sprint(recover())
				if !strings.HasPrefix(text, "pagecache: ") || !strings.Contains(text, cause) {
					t.Errorf("%s: %s", cause, text)
				}
			}()
			declare()
		}()
	}
}
