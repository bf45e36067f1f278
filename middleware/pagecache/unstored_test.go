package pagecache_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime/debug"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// recovering is a middleware that recovers a panic without aborting, as a hand-written one may.
func recovering(c *gin.Context) {
	defer func() {
		if cause := recover(); cause != nil {
			c.String(http.StatusInternalServerError, "recovered %v", cause)
		}
	}()
	c.Next()
}

// spoilers returns what a handler can do to keep its response from being stored, by the reason.
func spoilers(t *testing.T, a *app) map[string][]gin.HandlerFunc {
	header := func(name, value string) gin.HandlerFunc { return func(c *gin.Context) { c.Header(name, value) } }
	leavingOut := must(a.cache.NewScope(cacheaside.Rules{Except: []string{"tags"}}))
	unseen := must(cacheaside.Query(a.cache, "unseen", func(*gorm.DB, int) (int, error) { return 0, nil }, plain))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	other := inProcess(t).app()
	otherByID := must(cacheaside.ByID[item, int64](other.cache, plain))
	return map[string][]gin.HandlerFunc{
		"status other than 200 or 404": {func(c *gin.Context) { c.String(http.StatusTeapot, "") }},
		"Set-Cookie":                   {header("Set-Cookie", "a=b")},
		"Cache-Control": {
			header("Cache-Control", "max-age=0, No-Store"),
			header("Cache-Control", "private"),
		},
		"Vary":             {header("Vary", "*")},
		"recorded error":   {func(c *gin.Context) { _ = c.Error(errors.New("noted")) }},
		"stream":           {func(c *gin.Context) { c.Writer.Flush() }, header("Trailer", "X-Sum")},
		"result too large": {func(c *gin.Context) { c.String(http.StatusOK, "%2000s", "") }},
		"write to the database": {
			func(*gin.Context) { must(0, a.db.Create(&cachetest.Maker{}).Error) },
			func(*gin.Context) { onGoroutine(func() { must(0, a.db.Exec("DELETE FROM makers").Error) }) },
			func(*gin.Context) { must(0, a.db.Raw("DELETE FROM makers RETURNING id").Scan(new([]int)).Error) },
		},
		"clock or random function": {func(*gin.Context) { must(0, a.db.Order("random()").Take(&item{}).Error) }},
		"lookup that was not cached": {
			func(c *gin.Context) { must(unseen.Get(c, 0)) },
			func(*gin.Context) { _, _ = unseen.Get(ended, 0) },
		},
		"table that is left out": {
			func(*gin.Context) { must(0, a.db.Scopes(leavingOut).Take(&cachetest.Tag{}).Error) },
		},
		"bypass": {
			func(c *gin.Context) { must(0, a.db.WithContext(cacheaside.Bypass(c)).Take(&item{}).Error) },
		},
		"another connection pool": {
			func(c *gin.Context) { must(0, other.db.WithContext(c).Take(&item{}).Error) },
			func(*gin.Context) { must(0, other.db.Take(&item{}).Error) },
			func(c *gin.Context) { must(otherByID.Get(c, 1)) },
			func(*gin.Context) { must(otherByID.Get(context.Background(), 1)) },
		},
		"SQL past GORM's callbacks": {func(*gin.Context) {
			must(0, a.db.ConnPool.QueryRowContext(context.Background(), "SELECT count(*) FROM tags").Scan(new(int)))
		}},
		"statement that failed or had not ended": {
			func(*gin.Context) { a.db.Select("name AS id").Take(&cachetest.Tag{}) },
			func(*gin.Context) { a.db.WithContext(ended).Begin() },
		},
	}
}

func TestWhatIsNotStoredIsMadeForEachCallerAndCounted(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.start(cacheaside.Options{MaxValueBytes: 1000})
		for reason, handlers := range spoilers(t, a) {
			for _, spoil := range handlers {
				route := fmt.Sprint("/", len(a.Routes()))
				a.GET(route, a.Public(plain), func(c *gin.Context) {
					a.read(c)
					time.Sleep(time.Second)
					spoil(c)
					c.String(http.StatusOK, "own")
				})
				w.runs.Store(0)
				for _, r := range append(crowd(4, func(int) reply { return a.get(route) })(), a.get(route)) {
					want(t, reason, strings.TrimSpace(r.Body.String()), "own")
					want(t, reason, r.header("Cache-Status"), unstored(reason))
				}
				if reason == "Vary" {
					w.runs.Add(-1) // the first is repeated, with the whole request
				}
				want(t, reason+": runs", w.runs.Load(), 5)
				if counted := a.stats("GET " + route).Uncached[reason]; counted < 5 {
					t.Errorf("%s: counted %d times", reason, counted)
				}
			}
		}
	})
}

func TestAHandlerThatReadsNothingIsNotStored(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/", a.Public(plain), func(c *gin.Context) { c.String(http.StatusOK, "static") })
	a.get("/").is(t, "static", unstored("no read that the cache has seen"))
}

func TestWhatAHandlerMakesAfterItsDeadlineIsForItsCallerAlone(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.GET("/", a.Public(plain), func(c *gin.Context) {
			stock := a.read(c)
			time.Sleep(2 * time.Second)
			c.String(http.StatusOK, "%d %v", stock, c.Request.Context().Err())
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		hasty := crowd(1, func(int) reply { return a.send(newRequest(http.MethodGet, "/").WithContext(ctx)) })
		synctest.Wait()
		a.get("/").is(t, "1 <nil>", unstored("context that has ended"))
		want(t, "its own", hasty()[0].Body.String(), "1 context deadline exceeded")
		a.get("/").is(t, "1 <nil>", stored)
	})
}

func TestOtherMethodsPassUntouched(t *testing.T) {
	a := inProcess(t).app()
	a.Any("/", a.Public(plain), func(c *gin.Context) {
		c.String(http.StatusOK, "%d %s %s", a.read(c), c.Request.Method, c.GetHeader("Authorization"))
	})
	a.get("/").is(t, "1 GET ", stored)
	for range 2 {
		a.send(newRequest(http.MethodPost, "/", "Authorization: me")).is(t, "1 POST me", "ginshield; fwd=method")
	}
	want(t, "counted", a.stats("POST /").Uncached["method other than GET or HEAD"], 2)
}

func TestARangeIsServedAndNotStored(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		http.ServeContent(c.Writer, c.Request, "", time.Time{}, strings.NewReader(fmt.Sprint(a.read(c), "2345")))
	})
	for _, whole := range []string{stored, hit} {
		want(t, "status", a.get("/", "Range: bytes=1-2").is(t, "23", unstored("range")).Code, http.StatusPartialContent)
		a.get("/").is(t, "12345", whole)
	}
	tag := a.get("/", "Upgrade: h2c").is(t, "12345", hit).header("ETag")
	a.get("/", "Range: bytes=1-2", "If-Match: "+tag).is(t, "12345", hit)
}

func TestAPanicReachesTheRequestsOwnMiddleware(t *testing.T) {
	simulated(t, func(t *testing.T, w *world) {
		a := w.app()
		a.Use(recovering, func(c *gin.Context) {
			defer func() { c.Header("X-Stack", fmt.Sprint(strings.Contains(string(debug.Stack()), "explode"))) }()
			c.Next()
		})
		a.GET("/", a.Public(plain), func(c *gin.Context) {
			a.read(c)
			time.Sleep(time.Second)
			explode()
		})
		for _, r := range crowd(3, func(int) reply { return a.get("/") })() {
			want(t, "body", r.Body.String(), "recovered failed")
			want(t, "the stack shows the handler", r.header("X-Stack"), "true")
		}
		want(t, "runs", w.runs.Load(), 3)
		want(t, "counted", a.stats("GET /").Uncached["panic"], 3)
	})
}

func explode() { panic("failed") }

func TestAnEarlierMiddlewareCanWriteWhatTheHandlerHasLeft(t *testing.T) {
	a := inProcess(t).app()
	a.Use(func(c *gin.Context) {
		c.Next()
		if err := c.Errors.Last(); err != nil {
			c.String(http.StatusBadRequest, "error: %v", err)
		} else if !c.Writer.Written() && !c.IsAborted() {
			c.String(c.Writer.Status(), "data: %v", c.GetInt64("data"))
		}
	})
	a.GET("/error", a.Public(plain), func(c *gin.Context) { _ = c.Error(fmt.Errorf("stock %d", a.read(c))) })
	a.GET("/keys", a.Public(plain), func(c *gin.Context) { c.Set("data", a.read(c)) })
	a.GET("/status", a.Public(plain), func(c *gin.Context) {
		a.read(c)
		c.Status(http.StatusNotFound)
	})
	a.GET("/abort", a.Public(plain), func(c *gin.Context) {
		a.read(c)
		c.Abort()
	})
	for _, status := range []string{stored, hit} {
		a.get("/abort").is(t, "", status)
		failed := a.get("/error").is(t, "error: stock 1", unstored("recorded error"))
		want(t, "status", failed.Code, http.StatusBadRequest)
		a.get("/keys").is(t, "data: 1", unstored("response left to a middleware"))
		want(t, "status", a.get("/status").is(t, "data: 0", status).Code, http.StatusNotFound)
	}
}

func TestAForwardIsMadeWithTheWholeRequest(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/new", func(c *gin.Context) { c.String(http.StatusOK, "%d %s", a.read(c), c.GetHeader("Authorization")) })
	a.GET("/old", a.Public(plain), func(c *gin.Context) {
		c.Request.URL.Path = "/new"
		a.HandleContext(c)
	})
	for _, user := range []string{"ann", "bob"} {
		a.get("/old", "Authorization: "+user).is(t, "1 "+user, unstored("forward"))
	}
}

func TestAHandlerWhoseStreamIsDiscardedRunsOnlyOnceMore(t *testing.T) {
	w := inProcess(t)
	a := w.app()
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		if stock := a.read(c); c.GetHeader("Cookie") != "" || w.runs.Load() > 5 {
			c.String(http.StatusOK, "%d", stock)
			return
		}
		c.Status(http.StatusUnauthorized)
		<-c.Writer.CloseNotify()
		c.Status(http.StatusInternalServerError)
	})
	a.get("/", "Cookie: a=b").is(t, "1", unstored("stream"))
	want(t, "runs", w.runs.Load(), 2)
}

func TestAHandlerWhoseStreamIsDiscardedDoesNotWriteTwice(t *testing.T) {
	a := inProcess(t).app()
	for path, way := range map[string]struct {
		db     func(*gin.Context) *gorm.DB
		status int
	}{
		"/cancelled": {func(c *gin.Context) *gorm.DB { return a.db.WithContext(c.Request.Context()) }, http.StatusOK},
		"/written":   {func(*gin.Context) *gorm.DB { return a.db }, http.StatusInternalServerError},
	} {
		a.GET(path, a.Public(plain), func(c *gin.Context) {
			c.Header("Set-Cookie", "a=new")
			c.Writer.Flush()
			way.db(c).Create(&cachetest.Maker{Name: path})
			way.db(c).Exec("INSERT INTO makers (name) VALUES (?)", path)
		})
		want(t, path, a.get(path, "Cookie: a=b").Code, way.status)
		var rows int64
		must(0, a.db.Model(&cachetest.Maker{}).Where("name = ?", path).Count(&rows).Error)
		want(t, path+": rows", rows, 2)
	}
}

func TestAStreamGoesOutAtOnceAndHoldsNoSlot(t *testing.T) {
	a := inProcess(t).start(cacheaside.Options{MaxLoads: 1})
	ended := make(chan struct{}, 2)
	a.Use(func(c *gin.Context) { c.Set("user", "ann") })
	a.GET("/item/:id", a.Public(plain), a.showStock)
	a.GET("/events", a.Public(plain), func(c *gin.Context) {
		c.Stream(func(io.Writer) bool {
			c.SSEvent("", fmt.Sprint(a.read(c), c.GetString("user")))
			return false
		})
		<-c.Request.Context().Done()
		ended <- struct{}{}
	})
	server := httptest.NewServer(a)
	defer server.Close()
	for _, header := range []string{"Accept: text/event-stream", "Range: bytes=0-"} {
		request := newRequest(http.MethodGet, server.URL+"/events", header)
		request.RequestURI = ""
		response := must(server.Client().Do(request)) //nolint:bodyclose // closed below; must hides that
		want(t, "event", must(bufio.NewReader(response.Body).ReadString('\n')), "data:1ann\n")
		a.get("/item/2?"+header[:3]).is(t, "2", stored)
		want(t, "streams that have ended", len(ended), 0)
		must(0, response.Body.Close())
		<-ended
	}
}

func TestAHijackAndATrailerReachTheClient(t *testing.T) {
	a := inProcess(t).app()
	a.GET("/hijack", a.Public(plain), func(c *gin.Context) {
		stock := a.read(c)
		conn, _, err := c.Writer.Hijack()
		must(0, err)
		must(fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nraw %d", stock))
		must(0, conn.Close())
	})
	a.GET("/trailer", a.Public(plain), func(c *gin.Context) {
		c.Header("Trailer", "X-Sum")
		c.String(http.StatusOK, "raw %d", a.read(c))
		c.Header("X-Sum", "7")
	})
	server := httptest.NewServer(a)
	defer server.Close()
	for path, trailer := range map[string]string{"/hijack": "", "/trailer": "7"} {
		response := must(server.Client().Get(server.URL + path)) //nolint:bodyclose // closed below; must hides that
		want(t, path, string(must(io.ReadAll(response.Body))), "raw 1")
		want(t, path, response.Trailer.Get("X-Sum"), trailer)
		must(0, response.Body.Close())
	}
	testutil.Eventually(t, "it is counted", func() bool { return a.stats("GET /hijack").Uncached["hijack"] == 1 })
}
