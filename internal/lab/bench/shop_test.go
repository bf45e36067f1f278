package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/shop"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/middleware/pagecache"
	"github.com/ginshield/ginshield/ratelimit"
)

// site is the shop's five pages, its sales and its reviews, on PostgreSQL. The example itself needs SQLite.
type site struct {
	name     string
	database gorm.Dialector
	db       *gorm.DB
	router   *gin.Engine
	server   *httptest.Server
	reads    *gorm.DB          // db, or a handle with a cached scope
	cache    *cacheaside.Cache // set if the pages are lookups
	cached   gin.HandlersChain // has the middleware, if whole responses are cached

	requests, queries atomic.Int64
}

// TraceQueryStart counts every statement that the driver sends, the plugin's too, but for BEGIN and COMMIT.
func (s *site) TraceQueryStart(ctx context.Context, _ *pgx.Conn, query pgx.TraceQueryStartData) context.Context {
	if !strings.HasPrefix(query.SQL, "begin") && query.SQL != "commit" {
		s.queries.Add(1)
	}
	return ctx
}

func (*site) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func connectSite(b *testing.B, name string, database gorm.Dialector) *site {
	gin.SetMode(gin.ReleaseMode)
	s := &site{name: name, database: database, router: gin.New()}
	config := must(pgx.ParseConfig(database.(*postgres.Dialector).DSN))
	config.Tracer = s
	pool := stdlib.OpenDB(*config)
	s.db = testutil.Connect(b, postgres.New(postgres.Config{Conn: pool}), gorm.Config{})
	pool.SetMaxOpenConns(16)
	pool.SetMaxIdleConns(16)
	s.reads = s.db
	return s
}

func newSite(b *testing.B, name string, database gorm.Dialector, seeded *gorm.DB) *site {
	s := connectSite(b, name, database)
	must(0, s.db.AutoMigrate(&shop.Brand{}, &shop.Details{}, &shop.Review{}))
	for _, table := range []string{"brands", "tags", "authors", "products", "product_tags", "reviews"} {
		var rows []map[string]any
		must(0, seeded.Table(table).Find(&rows).Error)
		must(0, s.db.Table(table).Create(rows).Error)
	}
	const prepare = "UPDATE products SET stock = 1000000; ALTER SEQUENCE reviews_id_seq RESTART 1000000; ANALYZE"
	must(0, s.db.Exec(prepare).Error)
	return s
}

// shield adds bans, a limit by address and the cache, on a Redis.
func (s *site) shield(b *testing.B) *cacheaside.Cache {
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	guard := must(middleware.New(rdb, middleware.Options{TrustedProxies: []string{"127.0.0.1"}}))
	b.Cleanup(func() { must(0, guard.Close()) })
	s.router.Use(guard.Blacklist(), guard.PerIP("site", ratelimit.PerSecond(100)))
	must(0, cacheaside.InstallJournal(s.db))
	return cachetest.Open(b, s.db, rdb, cacheaside.Options{})
}

func (s *site) cacheResponses(cache *cacheaside.Cache) {
	s.cached = gin.HandlersChain{pagecache.New(cache).Public(forAnHour)}
}

func serve[V any, K comparable](s *site, route string, key func(*gin.Context) K, load func(*gorm.DB, K) (V, error)) {
	get := func(ctx context.Context, key K) (V, error) { return load(s.reads.WithContext(ctx), key) }
	if s.cache != nil {
		name := strings.NewReplacer("/", "_", ":", "").Replace(route)
		get = must(cacheaside.Query(s.cache, name, load, forAnHour)).Get
	}
	handler := func(c *gin.Context) { c.JSON(http.StatusOK, must(get(c.Request.Context(), key(c)))) }
	s.router.Group("", s.cached...).GET(route, handler)
}

func (s *site) route() {
	id := func(c *gin.Context) int64 { return must(strconv.ParseInt(c.Param("id"), 10, 64)) }
	serve(s, "/products/:id/details", id, shop.LoadDetails)
	serve(s, "/products/:id/reviews", id, shop.LoadReviews)
	serve(s, "/products/:id/reviews/count", id, shop.LoadReviewCount)
	serve(s, "/products", func(c *gin.Context) string { return c.Query("category") }, shop.LoadShelf)
	serve(s, "/catalog", func(c *gin.Context) int { return must(strconv.Atoi(c.Query("page"))) }, shop.LoadCatalog)
	s.router.POST("/products/:id/buy", func(c *gin.Context) {
		must(0, s.db.Model(&shop.Product{ID: id(c)}).Where("stock > 0").Update("stock", gorm.Expr("stock - 1")).Error)
	})
	s.router.POST("/products/:id/reviews", func(c *gin.Context) {
		must(0, s.db.Create(&shop.Review{ProductID: id(c), AuthorID: 1 + rand.Int64N(500), Text: "Good"}).Error)
	})
}

// nextRequest draws a page, or for some percent a write: three in four a sale, and else a review.
func nextRequest(r *rand.Rand, percentWrites int) (method, path string) {
	popular := func(keys uint64) uint64 { return rand.NewZipf(r, 1.1, 1, keys-1).Uint64() }
	if r.IntN(100) < percentWrites {
		action := []string{"/buy", "/buy", "/buy", "/reviews"}[r.IntN(4)]
		return http.MethodPost, fmt.Sprint("/products/", productOf(popular(shopProducts)), action)
	}
	p := pages[r.IntN(len(pages))]
	return http.MethodGet, p.path(popular(p.keys))
}

// listen sets up the site's routes, and serves them on loopback.
func (s *site) listen(b *testing.B) {
	s.route()
	s.server = httptest.NewServer(s.router)
	b.Cleanup(s.server.Close)
}

// overHTTP sends requests over HTTP, each to any of some instances.
func overHTTP(b *testing.B, instances []*site, percentWrites int) worker {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 32}}
	b.Cleanup(client.CloseIdleConnections)
	return func(r *rand.Rand) func() {
		return func() {
			method, path := nextRequest(r, percentWrites)
			s := instances[r.IntN(len(instances))]
			request := must(http.NewRequestWithContext(b.Context(), method, s.server.URL+path, nil))
			request.Host = "shop.example"
			request.Header.Set("X-Forwarded-For", addresses[r.IntN(len(addresses))])
			response := must(client.Do(request)) //nolint:bodyclose // closed below, which it does not see through must
			_, err := io.Copy(io.Discard, response.Body)
			err = errors.Join(err, response.Body.Close())
			if err != nil || response.StatusCode != http.StatusOK {
				b.Errorf("%s %s: %s, %v", method, path, response.Status, err)
			}
			s.requests.Add(1)
		}
	}
}

func seededShop(b *testing.B) *gorm.DB {
	seeded := must(shop.OpenDatabase(filepath.Join(b.TempDir(), "db"), 0))
	b.Cleanup(func() { must(0, seeded.Close()) })
	must(0, seeded.Seed(b.Context(), shopProducts))
	return seeded.DB
}

// handlers sends the same requests as overHTTP, but calls ServeHTTP directly.
func handlers(_ *testing.B, instances []*site, percentWrites int) worker {
	return func(r *rand.Rand) func() {
		return func() {
			method, path := nextRequest(r, percentWrites)
			request := &http.Request{Method: method, URL: must(url.ParseRequestURI(path)), RequestURI: path}
			instances[r.IntN(len(instances))].router.ServeHTTP(discard{http.Header{}}, request)
		}
	}
}

type load func(b *testing.B, instances []*site, percentWrites int) worker

// compareWithNoCache runs two instances that have a cache beside two that have none. Neither has a limiter.
func compareWithNoCache(b *testing.B, use func(*site, *cacheaside.Cache), send load) {
	const clients, turns = 32, 5
	seeded, database, addr := seededShop(b), servers.Postgres(b), testutil.Redis(b).Addr
	var cached, plain []*site
	for _, instances := range []*[]*site{&cached, &plain} {
		first := newSite(b, "", database(b)(), seeded)
		*instances = []*site{first, connectSite(b, "", first.database)}
	}
	for i, s := range cached {
		use(s, cachetest.Open(b, s.db, testutil.Client(b, addr), cacheaside.Options{}))
		s.listen(b)
		plain[i].listen(b)
	}
	throughput(clients, 15*time.Second, send(b, cached, 0)) // warms the cache
	for _, percent := range []int{0, 1, 5} {
		var rates [2][]float64
		var ratios []float64
		workers := []worker{send(b, cached, percent), send(b, plain, percent)}
		for turn := range turns {
			for side, w := range workers {
				requests, seconds := throughput(clients, 2*time.Second, w)
				rates[side] = append(rates[side], requests/seconds)
			}
			ratios = append(ratios, rates[0][turn]/rates[1][turn])
		}
		fmt.Printf("%d%% writes: %6.0f requests a second, without the cache %5.0f, ratio %.2f\n",
			percent, median(rates[0]), median(rates[1]), median(ratios))
	}
}

func BenchmarkShopHandlers(b *testing.B) {
	useScope := func(s *site, cache *cacheaside.Cache) { s.reads = cache.Scope(forAnHour).On(s.db) }
	compareWithNoCache(b, useScope, handlers)
}

func BenchmarkShopResponses(b *testing.B) { compareWithNoCache(b, (*site).cacheResponses, handlers) }

func BenchmarkShopResponsesOnAScope(b *testing.B) {
	compareWithNoCache(b, func(s *site, cache *cacheaside.Cache) {
		s.reads = cache.Scope(forAnHour).On(s.db)
		s.cacheResponses(cache)
	}, handlers)
}

func BenchmarkShopResponsesOverHTTP(b *testing.B) {
	compareWithNoCache(b, (*site).cacheResponses, overHTTP)
}

func BenchmarkShopOnPostgreSQL(b *testing.B) {
	const clients, turns = 32, 9
	seeded, database := seededShop(b), servers.Postgres(b)
	var sites []*site
	for _, name := range []string{"without ginshield", "with a scope", "with lookups", "with responses"} {
		sites = append(sites, newSite(b, name, database(b)(), seeded))
	}
	sites[1].reads = sites[1].shield(b).Scope(forAnHour).On(sites[1].db)
	sites[2].cache = sites[2].shield(b)
	sites[3].cacheResponses(sites[3].shield(b))

	workers, rates := make([]worker, len(sites)), make([][]float64, len(sites))
	for i, s := range sites {
		s.listen(b)
		workers[i] = overHTTP(b, sites[i:i+1], 5)
		throughput(clients, 15*time.Second, workers[i]) // warms the cache
		s.requests.Store(0)
		s.queries.Store(0)
	}
	ratios := make([][]float64, len(sites))
	for turn := range turns {
		for i := range sites {
			requests, seconds := throughput(clients, 2*time.Second, workers[i])
			rates[i] = append(rates[i], requests/seconds)
			ratios[i] = append(ratios[i], rates[i][turn]/rates[0][turn])
		}
	}
	for i, s := range sites {
		fmt.Printf("%-18s %6.0f requests a second, ratio %.2f, and %.2f queries a request\n",
			s.name, median(rates[i]), median(ratios[i]), float64(s.queries.Load())/float64(s.requests.Load()))
	}
}
