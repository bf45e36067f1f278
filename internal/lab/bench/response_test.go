package bench

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware/pagecache"
)

// BenchmarkResponseHit compares a hit with a handler that writes bytes from a plain map, and never invalidates.
func BenchmarkResponseHit(b *testing.B) {
	const keys, contentType = 1000, "application/json; charset=utf-8"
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
