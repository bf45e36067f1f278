package bench

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"
	ulule "github.com/ulule/limiter/v3"
	ululegin "github.com/ulule/limiter/v3/drivers/middleware/gin"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

func address(i int) string { return fmt.Sprintf("10.%d.%d.%d:1234", i>>16, i>>8&255, i&255) }

var addresses = func() (all []string) {
	for i := range 10_000 {
		all = append(all, address(i))
	}
	return all
}()

// traffic makes a goroutine's source of client numbers.
type traffic func(*rand.Rand) func() int

func evenly(clients int) traffic {
	return func(r *rand.Rand) func() int { return func() int { return r.IntN(clients) } }
}

func zipf(r *rand.Rand) func() int {
	z := rand.NewZipf(r, 1.1, 1, uint64(len(addresses)-1))
	return func() int { return int(z.Uint64()) }
}

// discard is a response writer that costs as little as it can.
type discard struct{ header http.Header }

func (d discard) Header() http.Header             { return d.header }
func (discard) Write(p []byte) (int, error)       { return len(p), nil }
func (discard) WriteString(s string) (int, error) { return len(s), nil }
func (discard) WriteHeader(int)                   {}

func router(handlers ...gin.HandlerFunc) *gin.Engine {
	gin.SetMode(gin.ReleaseMode)
	r := gin.New()
	must(0, r.SetTrustedProxies(nil))
	r.GET("/", append(handlers, func(c *gin.Context) { c.Status(http.StatusOK) })...)
	return r
}

func through(limiter gin.HandlerFunc, clients traffic) worker {
	r := router(limiter)
	return func(random *rand.Rand) func() {
		next, request := clients(random), httptest.NewRequest(http.MethodGet, "/", nil)
		header := http.Header{}
		var response http.ResponseWriter = discard{header}
		return func() {
			clear(header)
			request.RemoteAddr = addresses[next()]
			if r.ServeHTTP(response, request); len(header) < 3 {
				panic("a contender did not set the three headers")
			}
		}
	}
}

func ours(b *testing.B, rdb *redis.Client, limit ratelimit.Limit, lease time.Duration) gin.HandlerFunc {
	guard := must(middleware.New(rdb, middleware.Options{Lease: lease, Logger: testutil.Quiet}))
	b.Cleanup(func() {
		if n := guard.Stats().Limiter.Fallbacks; n > 0 {
			b.Errorf("%d decisions were made without Redis", n)
		}
		guard.Close()
	})
	return guard.PerIP("bench", limit)
}

func withUlule(rdb *redis.Client, limit ratelimit.Limit) gin.HandlerFunc {
	store := must(ululeredis.NewStoreWithOptions(rdb, ulule.StoreOptions{Prefix: "ulule" + limit.String()}))
	return ululegin.NewMiddleware(ulule.New(store, ulule.Rate{Period: limit.Period, Limit: int64(limit.Rate)}))
}

func answer(c *gin.Context, allowed bool, limit, remaining, reset int) {
	c.Header("X-RateLimit-Limit", strconv.Itoa(limit))
	c.Header("X-RateLimit-Remaining", strconv.Itoa(remaining))
	c.Header("X-RateLimit-Reset", strconv.Itoa(reset))
	if !allowed {
		c.AbortWithStatus(http.StatusTooManyRequests)
	}
}

func withRedisRate(rdb *redis.Client, limit ratelimit.Limit) gin.HandlerFunc {
	limiter := redis_rate.NewLimiter(rdb)
	return func(c *gin.Context) {
		r := must(limiter.Allow(c.Request.Context(), c.ClientIP(), redis_rate.PerSecond(limit.Rate)))
		answer(c, r.Allowed > 0, limit.Rate, r.Remaining, int(r.ResetAfter/time.Second))
	}
}

// withSethvargo can also leave its result for the handlers, as we do for DecisionOf.
func withSethvargo(b *testing.B, limit ratelimit.Limit, tellsHandlers bool) gin.HandlerFunc {
	store := must(memorystore.New(&memorystore.Config{Tokens: uint64(limit.Rate), Interval: limit.Period}))
	b.Cleanup(func() { must(0, store.Close(context.Background())) })
	return func(c *gin.Context) {
		tokens, remaining, reset, ok, err := store.Take(c.Request.Context(), c.ClientIP())
		if tellsHandlers {
			c.Set("limit", [3]uint64{tokens, remaining, reset})
		}
		answer(c, must(ok, err), int(tokens), int(remaining), int(reset/1e9))
	}
}

// leastMiddleware takes a token, leaves the decision for DecisionOf, and sets three headers that never change.
// It finds no client, knows no rules and counts nothing. No middleware that offers DecisionOf can be faster.
func leastMiddleware(limit ratelimit.Limit) gin.HandlerFunc {
	limiter, value := must(ratelimit.New(nil, ratelimit.Options{})), []string{"1"}
	return func(c *gin.Context) {
		c.Set("decision", must(limiter.Allow(context.Background(), c.Request.RemoteAddr, limit)))
		h := c.Writer.Header()
		h["X-Ratelimit-Limit"], h["X-Ratelimit-Remaining"], h["X-Ratelimit-Reset"] = value, value, value
	}
}

func BenchmarkLimiter(b *testing.B) {
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	spent, roomy, huge := ratelimit.PerHour(10), ratelimit.PerSecond(10_000), ratelimit.PerSecond(1_000_000)
	for _, c := range []struct {
		name, peerName string
		goroutines     int
		clients        traffic
		ours, peer     gin.HandlerFunc
	}{
		{"flood", "ulule/limiter", 64, evenly(100), ours(b, rdb, spent, 0), withUlule(rdb, spent)},
		{"one busy key", "ulule/limiter", 64, evenly(1), ours(b, rdb, huge, 0), withUlule(rdb, huge)},
		{"10,000 clients evenly", "redis_rate", 64, evenly(10_000), ours(b, rdb, roomy, 0), withRedisRate(rdb, roomy)},
		{"Zipf with leases", "ulule/limiter", 64, zipf, ours(b, rdb, huge, time.Second), withUlule(rdb, huge)},
		{"one caller", "redis_rate", 1, evenly(10_000), ours(b, rdb, roomy, 0), withRedisRate(rdb, roomy)},
		{"in process", "sethvargo/go-limiter", 64, evenly(10_000), ours(b, nil, roomy, 0), withSethvargo(b, roomy, false)},
		{"in process, the least", "sethvargo/go-limiter", 64, evenly(10_000), leastMiddleware(roomy), withSethvargo(b, roomy, false)},
		{"in process, both with c.Set", "sethvargo/go-limiter", 64, evenly(10_000), ours(b, nil, roomy, 0), withSethvargo(b, roomy, true)},
	} {
		b.Run(c.name, func(*testing.B) {
			compare(c.name, c.peerName, rdb, c.goroutines, through(c.ours, c.clients), through(c.peer, c.clients))
		})
	}
}

func BenchmarkLatencyOverHTTP(b *testing.B) {
	rdb, limit := testutil.Client(b, testutil.Redis(b).Addr), ratelimit.PerSecond(1_000_000)
	names := []string{"no middleware", "ginshield in process", "ginshield on Redis", "ulule/limiter on Redis"}
	routers := []*gin.Engine{router(), router(ours(b, nil, limit, 0)), router(ours(b, rdb, limit, 0)), router(withUlule(rdb, limit))}
	p50, p99 := make([][]time.Duration, len(names)), make([][]time.Duration, len(names))
	for range rounds {
		for i, r := range routers {
			server := httptest.NewServer(r)
			client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}}
			var mu sync.Mutex // guards times
			var times []time.Duration
			throughput(16, roundTime, func(*rand.Rand) func() {
				return func() {
					began := time.Now()
					response := must(client.Get(server.URL)) //nolint:bodyclose // closed below, which it does not see through must
					must(io.Copy(io.Discard, response.Body))
					response.Body.Close()
					mu.Lock()
					defer mu.Unlock()
					times = append(times, time.Since(began))
				}
			})
			server.Close()
			slices.Sort(times)
			p50[i], p99[i] = append(p50[i], times[len(times)/2]), append(p99[i], times[len(times)*99/100])
		}
	}
	for i, name := range names {
		fmt.Printf("%-24s p50 %v  p99 %v\n", name, median(p50[i]).Round(time.Microsecond), median(p99[i]).Round(time.Microsecond))
	}
}

func BenchmarkMemory(b *testing.B) {
	limit := ratelimit.PerDay(1)
	for _, clients := range []int{100_000, 1_000_000, 10_000_000} {
		measure := func(take func(key string)) float64 {
			before := heapMiB()
			for i := range clients {
				take(address(i))
			}
			defer runtime.KeepAlive(take)
			return heapMiB() - before
		}
		limiter := must(ratelimit.New(nil, ratelimit.Options{}))
		own := measure(func(key string) { must(limiter.Allow(b.Context(), key, limit)) })
		store := must(memorystore.New(&memorystore.Config{Tokens: 1, Interval: limit.Period}))
		peer := measure(func(key string) { _, _, _, ok, err := store.Take(b.Context(), key); must(ok, err) })
		must(0, store.Close(b.Context()))
		fmt.Printf("%8d clients: %6.1f MiB, sethvargo/go-limiter %7.1f MiB\n", clients, own, peer)
	}
}
