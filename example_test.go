package ginshield_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strconv"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

type Product struct {
	ID    int64
	Stock int
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Limits, bans and a cached lookup, with no Redis.
func Example() {
	var rdb *redis.Client // nil: in process
	db, err := gorm.Open(sqlite.Open("file:/quickstart?vfs=memdb"))
	check(err)
	check(db.AutoMigrate(&Product{}))
	check(cacheaside.InstallJournal(db))
	gin.SetMode(gin.ReleaseMode)
	router := gin.New()
	auth := func(c *gin.Context) { c.Set("userID", 7) }

	guard, err := middleware.New(rdb, middleware.Options{
		TrustedProxies: []string{"10.0.0.0/8"},
		User:           middleware.UserFromContext("userID"),
	})
	check(err)
	defer guard.Close()
	router.Use(guard.Blacklist(), guard.PerIP("site", ratelimit.PerSecond(20)))
	api := router.Group("/api", auth, guard.PerUser("api", ratelimit.PerMinute(600)))

	cache, err := cacheaside.Open(db, rdb, cacheaside.Options{})
	check(err)
	defer cache.Close()
	products, err := cacheaside.ByID[Product, int64](cache, cacheaside.Policy{
		TTL:   10 * time.Minute,
		Bloom: cacheaside.Bloom{Keys: 1_000_000},
	})
	check(err)

	api.GET("/products/:id", func(c *gin.Context) {
		id, _ := strconv.ParseInt(c.Param("id"), 10, 64)
		switch p, err := products.Get(c.Request.Context(), id); {
		case errors.Is(err, gorm.ErrRecordNotFound):
			c.Status(http.StatusNotFound)
		case err != nil:
			c.Status(http.StatusServiceUnavailable)
		default:
			c.JSON(http.StatusOK, p)
		}
	})

	get := func() {
		response := httptest.NewRecorder()
		router.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/api/products/1", nil))
		fmt.Printf("%d %q\n", response.Code, response.Body)
	}
	get()
	check(db.Create(&Product{ID: 1, Stock: 5}).Error)
	get()
	check(db.Model(&Product{ID: 1}).Update("stock", gorm.Expr("stock - 1")).Error)
	get()
	// Output:
	// 404 ""
	// 200 "{\"ID\":1,\"Stock\":5}"
	// 200 "{\"ID\":1,\"Stock\":4}"
}
