package telemetry

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

// startApp starts a guard and a cache that serve their metrics at addr, as the page has it.
// Some series exist only once they have counted something. One request to the app brings those about.
func startApp(t *testing.T, addr string) http.Handler {
	provider, server, err := serveMetrics(addr)
	cachetest.Check(t, err)
	t.Cleanup(func() { server.Close() })

	list := filepath.Join(t.TempDir(), "list")
	cachetest.Check(t, os.WriteFile(list, []byte("203.0.113.7\n"), 0o600))
	guard, err := middleware.New(nil, middleware.Options{
		MeterProvider: provider,
		Subscriptions: []blacklist.Subscription{{Source: "ours", File: list}},
		Logger:        testutil.Quiet,
	})
	cachetest.Check(t, err)
	t.Cleanup(func() { guard.Close() })

	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	cachetest.Seed(t, db, 1)
	cache := cachetest.Open(t, db, nil, cacheaside.Options{MeterProvider: provider})
	cached := cache.Scope(cacheaside.Policy{CheckRate: 1})

	router := gin.New()
	router.Use(guard.Blacklist(), guard.PerIP("site", ratelimit.PerSecond(100)), guard.Shed(nil))
	router.GET("/", func(c *gin.Context) {
		ctx := c.Request.Context()
		var item cachetest.Item
		cachetest.Check(t, db.WithContext(ctx).Scopes(cached).First(&item, 1).Error) // a miss
		cachetest.Check(t, db.WithContext(ctx).Scopes(cached).First(&item, 1).Error) // a hit
		cachetest.Check(t, db.WithContext(cacheaside.Bypass(ctx)).Scopes(cached).First(&item, 1).Error)
		cachetest.Check(t, db.WithContext(ctx).Model(&item).Update("stock", item.Stock+1).Error)
	})
	return router
}
