package bench

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"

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

func through(handlers gin.HandlersChain, clients traffic) worker {
	r := router(handlers...)
	return func(random *rand.Rand) func() {
		next, request := clients(random), httptest.NewRequest(http.MethodGet, "/", nil)
		header := http.Header{}
		var response http.ResponseWriter = discard{header}
		return func() {
			clear(header)
			request.RemoteAddr = addresses[next()]
			r.ServeHTTP(response, request)
			if len(header) < 3 {
				panic("a contender did not set the three headers")
			}
		}
	}
}

// userOf stands for authentication. Each address has a user of its own.
func userOf(c *gin.Context) string { return c.Request.RemoteAddr }

func newGuard(b *testing.B, rdb *redis.Client, lease time.Duration) *middleware.Guard {
	guard := must(middleware.New(rdb, middleware.Options{Lease: lease, User: userOf, Logger: testutil.Quiet}))
	b.Cleanup(func() {
		if s := guard.Stats(); s.Limiter.Fallbacks+s.Shedding.Refused > 0 {
			b.Errorf("%d decisions were made without Redis, and %d requests were shed",
				s.Limiter.Fallbacks, s.Shedding.Refused)
		}
		guard.Close()
	})
	return guard
}

func ours(b *testing.B, rdb *redis.Client, limits ...ratelimit.Limit) gin.HandlerFunc {
	return newGuard(b, rdb, 0).PerIP("bench", limits...)
}

func withPlans(b *testing.B, rdb *redis.Client, limits ...ratelimit.Limit) gin.HandlerFunc {
	plan := func(*gin.Context) []ratelimit.Limit { return limits }
	return newGuard(b, rdb, 0).Limit(middleware.Rule{Name: "plans", By: middleware.ByUser, LimitsFor: plan})
}

func wholeChain(b *testing.B, rdb *redis.Client, limit ratelimit.Limit) gin.HandlersChain {
	guard := newGuard(b, rdb, 0)
	return chain(guard.Blacklist(), guard.PerIP("site", limit), guard.PerUser("api", limit), guard.Shed(nil))
}

func chain(handlers ...gin.HandlerFunc) gin.HandlersChain { return handlers }

func BenchmarkLimiter(b *testing.B) {
	const (
		ulule     = "ulule/limiter"
		redisRate = "redis_rate"
		window    = "a window on rueidis"
		sethvargo = "sethvargo/go-limiter"
	)
	rdb := testutil.Client(b, testutil.Redis(b).Addr)
	spent, roomy, huge := ratelimit.PerHour(10), ratelimit.PerSecond(10_000), ratelimit.PerSecond(1_000_000)
	daily, many := ratelimit.PerDay(100_000), evenly(10_000)
	twiceOnRueidis := chain(withFixedWindow(b, rdb, roomy), withFixedWindow(b, rdb, daily))
	twiceInProcess := chain(withSethvargo(b, roomy, false), withSethvargo(b, daily, false))
	for _, c := range []struct {
		name, peerName string
		goroutines     int
		clients        traffic
		ours, peer     gin.HandlersChain
	}{
		{"flood", ulule, 64, evenly(100), chain(ours(b, rdb, spent)), chain(withUlule(rdb, spent))},
		{"one busy key", ulule, 64, evenly(1), chain(ours(b, rdb, huge)), chain(withUlule(rdb, huge))},
		{"10,000 clients evenly", redisRate, 64, many, chain(ours(b, rdb, roomy)), chain(withRedisRate(rdb, roomy))},
		{"the same", window, 64, many, chain(ours(b, rdb, roomy)), chain(withFixedWindow(b, rdb, roomy))},
		{"two limits", window, 64, many, chain(ours(b, rdb, roomy, daily)), twiceOnRueidis},
		{"a plan of two limits", window, 64, many, chain(withPlans(b, rdb, roomy, daily)), twiceOnRueidis},
		{"the whole chain", window, 64, many, wholeChain(b, rdb, roomy), twiceOnRueidis},
		{
			"Zipf with leases", ulule, 64, zipf,
			chain(newGuard(b, rdb, time.Second).PerIP("bench", huge)), chain(withUlule(rdb, huge)),
		},
		{"one caller", redisRate, 1, many, chain(ours(b, rdb, roomy)), chain(withRedisRate(rdb, roomy))},
		{"in process", sethvargo, 64, many, chain(ours(b, nil, roomy)), chain(withSethvargo(b, roomy, false))},
		{
			"in process, both with c.Set", sethvargo, 64, many,
			chain(ours(b, nil, roomy)), chain(withSethvargo(b, roomy, true)),
		},
		{"in process, two limits", sethvargo, 64, many, chain(ours(b, nil, roomy, daily)), twiceInProcess},
		{"in process, a plan", sethvargo, 64, many, chain(withPlans(b, nil, roomy, daily)), twiceInProcess},
		{"in process, the chain", sethvargo, 64, many, wholeChain(b, nil, roomy), twiceInProcess},
	} {
		b.Run(c.name, func(b *testing.B) {
			must(rdb.FlushAll(b.Context()).Result())
			compare(c.name, c.peerName, rdb, c.goroutines, through(c.ours, c.clients), through(c.peer, c.clients))
		})
	}
}

func BenchmarkLatencyOverHTTP(b *testing.B) {
	rdb, limit := testutil.Client(b, testutil.Redis(b).Addr), ratelimit.PerSecond(1_000_000)
	names := []string{"no middleware", "ginshield in process", "ginshield on Redis", "ulule/limiter on Redis"}
	routers := []*gin.Engine{
		router(),
		router(ours(b, nil, limit)),
		router(ours(b, rdb, limit)),
		router(withUlule(rdb, limit)),
	}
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
					response := must(client.Get(server.URL)) //nolint:bodyclose // closed below; must hides that
					must(io.Copy(io.Discard, response.Body))
					response.Body.Close()
					mu.Lock()
					defer mu.Unlock()
					times = append(times, time.Since(began))
				}
			})
			server.Close()
			slices.Sort(times)
			p50[i] = append(p50[i], times[len(times)/2])
			p99[i] = append(p99[i], times[len(times)*99/100])
		}
	}
	for i, name := range names {
		fmt.Printf("%-24s p50 %v  p99 %v\n",
			name, median(p50[i]).Round(time.Microsecond), median(p99[i]).Round(time.Microsecond))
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
