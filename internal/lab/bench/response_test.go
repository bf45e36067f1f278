package bench

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware/pagecache"
)

const contentType = "application/json; charset=utf-8"

// BenchmarkResponseHit compares a hit with a handler that writes bytes from a plain map, and never invalidates.
func BenchmarkResponseHit(b *testing.B) {
	const keys = 1000
	gin.SetMode(gin.ReleaseMode)
	db, rdb := testutil.Connect(b, testutil.SQLite(b)(), gorm.Config{}), testutil.Client(b, testutil.Redis(b).Addr)
	cachetest.Seed(b, db, keys)
	pages := pagecache.New(cachetest.Open(b, db, rdb, cacheaside.Options{}))
	signIn := func(c *gin.Context) { c.Set("user", 7) }

	for _, run := range []struct {
		name    string
		size    int
		earlier gin.HandlersChain
		cached  gin.HandlerFunc
	}{
		{"public, 300 B", 300, nil, pages.Public(forAnHour)},
		{"public, 10 KB", 10_000, nil, pages.Public(forAnHour)},
		{"private, 300 B", 300, gin.HandlersChain{signIn}, pages.Private(forAnHour, "user")},
	} {
		bodies, requests := map[string][]byte{}, make([]*http.Request, keys)
		for i := range requests {
			requests[i] = httptest.NewRequest(http.MethodGet, fmt.Sprintf("/products/%d/details", i+1), nil)
			requests[i].Header = http.Header{"Accept": {"*/*"}, "Accept-Encoding": {"gzip"}, "User-Agent": {"bench"}}
			bodies[requests[i].URL.Path] = []byte(strings.Repeat("x", run.size))
		}
		fromMap := func(c *gin.Context) { c.Data(http.StatusOK, contentType, bodies[c.Request.URL.Path]) }
		ours, peer := gin.New(), gin.New()
		peer.Use(run.earlier...).GET("/products/:id/details", fromMap)
		ours.Use(run.earlier...).GET("/products/:id/details", run.cached, func(c *gin.Context) {
			must(0, db.Take(&cachetest.Item{}, "id = ?", c.Param("id")).Error)
			fromMap(c)
		})
		for _, writer := range []struct {
			name string
			make func() http.ResponseWriter
		}{
			{"recorded", func() http.ResponseWriter { return httptest.NewRecorder() }},
			{"discarded", func() http.ResponseWriter { return discard{http.Header{}} }},
		} {
			serving := func(router *gin.Engine) worker {
				return func(r *rand.Rand) func() {
					return func() { router.ServeHTTP(writer.make(), requests[r.IntN(keys)]) }
				}
			}
			compare(run.name+", "+writer.name, "a plain map", rdb, 32, serving(ours), serving(peer))
		}
	}
}

// BenchmarkShopHit is that comparison on the shop's pages, with two instances on each side.
func BenchmarkShopHit(b *testing.B) {
	first, addr := newSite(b, "", servers.Postgres(b)(b)(), seededShop(b)), testutil.Redis(b).Addr
	cached := []*site{first, connectSite(b, "", first.database)}
	for _, s := range cached {
		s.cacheResponses(cachetest.Open(b, s.db, testutil.Client(b, addr), cacheaside.Options{}))
		s.listen(b)
	}
	bodies := map[string][]byte{}
	for _, p := range pages {
		for n := range p.keys {
			bodies[p.path(n)] = p.truth(first.db, n)
		}
	}
	fromMap := []*site{{router: gin.New()}, {router: gin.New()}}
	for _, s := range fromMap {
		for _, route := range first.router.Routes() {
			s.router.Handle(route.Method, route.Path, func(c *gin.Context) {
				c.Data(http.StatusOK, contentType, bodies[c.Request.RequestURI])
			})
		}
		s.server = httptest.NewServer(s.router)
		b.Cleanup(s.server.Close)
	}
	for _, way := range []struct {
		name string
		send load
	}{{"ServeHTTP", handlers}, {"over HTTP", overHTTP}} {
		ours := way.send(b, cached, 0)
		throughput(32, 15*time.Second, ours) // warms the cache
		compare(way.name, "a plain map", testutil.Client(b, addr), 32, ours, way.send(b, fromMap, 0))
	}
}
