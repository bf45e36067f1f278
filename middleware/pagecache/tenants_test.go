package pagecache_test

import (
	"context"
	"errors"
	"net/http"
	"testing"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// withTenants gives an app callbacks that confine items to the category which their context has under "user".
func withTenants(a *app) *app {
	confine := func(tx *gorm.DB) {
		if tenant := tx.Statement.Context.Value("user"); tenant != nil && tx.Statement.Table == "items" {
			tx.Where("category = ?", tenant)
		}
	}
	must(0, a.db.Callback().Query().Before("gorm:query").Register("tenant", confine))
	must(0, a.db.Callback().Row().Before("gorm:row").Register("tenant", confine))
	must(0, a.db.Callback().Update().Before("gorm:update").Register("tenant", confine))
	a.Use(signIn)
	return a
}

func tenantOf(ctx context.Context) string {
	tenant, _ := ctx.Value("user").(string)
	return tenant
}

func countItems(tx *gorm.DB, _ int) (n int64, err error) {
	err = tx.Model(&item{}).Count(&n).Error
	return n, err
}

func TestATenantIsNeverServedEveryTenantsRows(t *testing.T) {
	handlers := map[string]func(a *app) gin.HandlerFunc{
		"callback": func(a *app) gin.HandlerFunc {
			return func(c *gin.Context) { c.String(http.StatusOK, "%d", must(countItems(a.db.WithContext(c), 0))) }
		},
		"table": func(a *app) gin.HandlerFunc {
			return func(c *gin.Context) {
				var n int64
				must(0, a.db.WithContext(c).Table("items").Select("count(*)").Scan(&n).Error)
				c.String(http.StatusOK, "%d", n)
			}
		},
		"scope": func(a *app) gin.HandlerFunc {
			cached := a.cache.Scope(plain).On(a.db)
			must(countItems(cached, 0)) // so that the handler's query hits
			return func(c *gin.Context) { c.String(http.StatusOK, "%d", must(countItems(cached.WithContext(c), 0))) }
		},
		"stream": func(a *app) gin.HandlerFunc {
			return func(c *gin.Context) {
				c.String(http.StatusOK, "%d", must(countItems(a.db.WithContext(c), 0)))
				c.Writer.Flush()
			}
		},
		"lookup": func(a *app) gin.HandlerFunc {
			count := must(cacheaside.Query(a.cache, "count", countItems, cacheaside.Policy{Partition: tenantOf}))
			return func(c *gin.Context) { c.String(http.StatusOK, "%d", must(count.Get(c, 0))) }
		},
	}
	for name, handler := range handlers {
		t.Run(name, func(t *testing.T) {
			w := onRedis(t)
			apps := []*app{withTenants(w.app()), withTenants(w.app()), withTenants(w.app())}
			for _, a := range apps {
				handler := handler(a)
				a.GET("/forgotten", a.Public(plain), handler)
				a.GET("/partitioned", a.Public(cacheaside.Policy{Partition: tenantOf}), handler)
				a.GET("/private", a.Private(plain, "user"), handler)
			}
			apps[0].get("/forgotten", "Authorization: c1").is(t, "3", unstored("mistake in the policy"))
			want(t, "without a tenant", apps[1].get("/forgotten").Body.String(), "9")
			w.awaitFills()
			for _, a := range apps[1:] { // the last has had no miss
				a.get("/forgotten", "Authorization: c1").is(t, "3", unstored("mistake in the policy"))
			}
			for _, path := range []string{"/partitioned", "/private"} {
				for tenant, count := range map[string]string{"c1": "3", "c7": "0"} {
					want(t, path, apps[0].get(path, "Authorization: "+tenant).Body.String(), count)
					if name != "stream" {
						apps[0].get(path, "Authorization: "+tenant).is(t, count, hit)
					}
				}
			}
		})
	}
}

func TestAHandlerThatHasWrittenWithoutItsTenantFails(t *testing.T) {
	a := withTenants(inProcess(t).app())
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		must(0, a.db.Create(&cachetest.Maker{}).Error)
		c.String(http.StatusOK, "%d", must(countItems(a.db.WithContext(c), 0)))
	})
	want(t, "status", a.get("/", "Authorization: c1").Code, http.StatusInternalServerError)
	a.get("/", "Authorization: c1").is(t, "3", unstored("mistake in the policy"))
}

func TestAnInstanceThatHitsLearnsOfEachTableThatHasTenants(t *testing.T) {
	w := onRedis(t)
	a, b := withTenants(w.app()), withTenants(w.app())
	for _, a := range []*app{a, b} {
		a.GET("/:table", a.Public(plain), func(c *gin.Context) {
			var n int64
			must(0, a.db.WithContext(c).Table(c.Param("table")).Count(&n).Error)
			c.String(http.StatusOK, "%d", n)
		})
	}
	a.get("/items").is(t, "9", stored)
	a.get("/tags").is(t, "2", stored)
	w.awaitFills()
	b.get("/tags", "Authorization: c1").is(t, "2", hit) // the callback asks, and changes nothing
	b.get("/items", "Authorization: c1").is(t, "3", unstored("mistake in the policy"))
}

func TestALookupDoesNotHideATenant(t *testing.T) {
	a := withTenants(inProcess(t).app())
	partitioned := must(cacheaside.Query(a.cache, "partitioned", countItems, cacheaside.Policy{Partition: tenantOf}))
	forgetful := must(cacheaside.Query(a.cache, "forgetful", countItems, plain))
	a.GET("/bypassed", a.Public(plain), func(c *gin.Context) {
		c.String(http.StatusOK, "%d", must(partitioned.Get(cacheaside.Bypass(c), 0)))
	})
	a.GET("/forgetful", a.Public(plain), func(c *gin.Context) {
		n, err := forgetful.Get(c, 0)
		c.String(http.StatusOK, "%d %t", n, err != nil)
	})
	a.get("/bypassed", "Authorization: c1").is(t, "3", unstored("mistake in the policy"))
	a.get("/forgetful", "Authorization: c1").is(t, "0 true", unstored("mistake in the policy"))
}

func TestACallbackThatFailsWithoutATenantGetsIt(t *testing.T) {
	a := withTenants(inProcess(t).app())
	must(0, a.db.Callback().Query().Before("gorm:query").Register("require", func(tx *gorm.DB) {
		if tenantOf(tx.Statement.Context) == "" {
			_ = tx.AddError(errors.New("no tenant"))
		}
	}))
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		n, err := countItems(a.db.WithContext(c), 0)
		c.String(http.StatusOK, "%d %v", n, err)
	})
	a.get("/", "Authorization: c1").is(t, "3 <nil>", unstored("mistake in the policy"))
}

func TestTheCallbacksOfAWriteSeeTheTenant(t *testing.T) {
	a := withTenants(inProcess(t).app())
	a.GET("/", a.Public(plain), func(c *gin.Context) {
		update := a.db.WithContext(c).Model(&item{}).Where("id > 0").Update("stock", 0)
		c.String(http.StatusOK, "%d", update.RowsAffected)
	})
	a.get("/", "Authorization: c1").is(t, "3", unstored("write to the database"))
}

func TestACallbackMayCallALookup(t *testing.T) {
	a := inProcess(t).app()
	tags := must(cacheaside.ByID[cachetest.Tag, int64](a.cache, plain))
	must(0, a.db.Callback().Query().Before("gorm:query").Register("settings", func(tx *gorm.DB) {
		if tx.Statement.Table == "items" {
			must(tags.Get(tx.Statement.Context, 1))
		}
	}))
	a.GET("/:id", a.Public(plain), a.showStock)
	a.get("/1").is(t, "1", stored)
	a.get("/1").is(t, "1", hit)
}
