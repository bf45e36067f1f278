package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/middleware"
)

const (
	poolSize       = 8
	clientDeadline = time.Second
)

// queryTimes is the time that each route's query takes. One slow and nine fast requests average the plain route's time.
var queryTimes = map[string]time.Duration{
	"/plain": 20 * time.Millisecond,
	"/fast":  5 * time.Millisecond,
	"/slow":  155 * time.Millisecond,
}

func plainRoute() string { return "/plain" }

func mixedRoutes() string {
	if rand.IntN(10) == 0 {
		return "/slow"
	}
	return "/fast"
}

// poolApp serves those routes over HTTP, from a pool of connections to PostgreSQL.
type poolApp struct {
	guard  *middleware.Guard
	server *httptest.Server
	client *http.Client
	slower atomic.Int64 // by this factor
}

func newPoolApp(b *testing.B, database gorm.Dialector, sheds bool) *poolApp {
	db := testutil.Connect(b, database, gorm.Config{})
	must(db.DB()).SetMaxOpenConns(poolSize)
	must(db.DB()).SetMaxIdleConns(poolSize)
	a := &poolApp{guard: must(middleware.New(nil, middleware.Options{Logger: testutil.Quiet}))}
	a.slower.Store(1)
	gin.SetMode(gin.ReleaseMode)
	r := gin.New()
	if sheds {
		r.Use(a.guard.Shed(nil))
	}
	for path, queryTime := range queryTimes {
		r.GET(path, func(c *gin.Context) {
			seconds := queryTime.Seconds() * float64(a.slower.Load())
			if err := db.WithContext(c.Request.Context()).Exec("SELECT pg_sleep(?)", seconds).Error; err != nil {
				c.Status(http.StatusInternalServerError)
			}
		})
	}
	a.server, a.client = httptest.NewServer(r), &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 3000}}
	b.Cleanup(func() { a.client.CloseIdleConnections(); a.server.Close(); a.guard.Close() })
	return a
}

// get returns 0 if there is no answer within the deadline.
func (a *poolApp) get(path string) (status int) {
	ctx, cancel := context.WithTimeout(context.Background(), clientDeadline)
	defer cancel()
	response, err := a.client.Do(must(http.NewRequestWithContext(ctx, http.MethodGet, a.server.URL+path, nil)))
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	return response.StatusCode
}

// capacity measures the answers a second, with two clients for each connection of the pool.
func (a *poolApp) capacity() float64 {
	ops, seconds := throughput(2*poolSize, 3*time.Second, func(*rand.Rand) func() { return func() { a.get("/plain") } })
	return ops / seconds
}

// stage is some seconds of a run.
type stage struct {
	name    string
	seconds int
	load    float64 // as a multiple of the healthy database's capacity
	slower  int64
	route   func() string

	latencies map[int][]time.Duration // by status
	limits    []float64
}

// run sends requests at random moments, whatever becomes of the earlier ones.
func (a *poolApp) run(capacity float64, stages []stage) {
	var mu sync.Mutex
	var requests sync.WaitGroup
	next := time.Now()
	for i := range stages {
		s := &stages[i]
		s.latencies = map[int][]time.Duration{}
		a.slower.Store(s.slower)
		for end := next.Add(time.Duration(s.seconds) * time.Second); next.Before(end); {
			next = next.Add(time.Duration(rand.ExpFloat64() / capacity / s.load * float64(time.Second)))
			time.Sleep(time.Until(next))
			due := next
			s.limits = append(s.limits, float64(a.guard.Stats().Shedding.Limit))
			requests.Go(func() {
				status := a.get(s.route())
				mu.Lock()
				defer mu.Unlock()
				s.latencies[status] = append(s.latencies[status], time.Since(due))
			})
		}
	}
	requests.Wait()
}

func (s stage) print(capacity float64) {
	p99 := func(status int) time.Duration {
		if sorted := slices.Sorted(slices.Values(s.latencies[status])); len(sorted) > 0 {
			return sorted[len(sorted)*99/100].Round(time.Millisecond)
		}
		return 0
	}
	fmt.Printf("  %-34s answers %3.0f%% of capacity, p99 %6v; "+
		"%5d shed, p99 %5v; %5d late; limit %.0f, from %.0f to %.0f\n",
		s.name, 100*float64(len(s.latencies[200]))*float64(s.slower)/float64(s.seconds)/capacity, p99(200),
		len(s.latencies[503]), p99(503), len(s.latencies[0])+len(s.latencies[500]),
		median(s.limits), slices.Min(s.limits), slices.Max(s.limits))
}

func BenchmarkShed(b *testing.B) {
	connect := servers.Postgres(b)(b)
	capacity := newPoolApp(b, connect(), false).capacity()
	fmt.Printf("capacity: %.0f answers a second\n", capacity)
	for _, name := range []string{"plain Gin", "Shed"} {
		stages := []stage{
			{name: "unloaded", seconds: 10, load: 0.1},
			{name: "half, fast and slow routes", seconds: 20, load: 0.5, route: mixedRoutes},
			{name: "5 times, the first seconds", seconds: 2, load: 5},
			{name: "5 times", seconds: 15, load: 5},
			{name: "0.8", seconds: 5, load: 0.8},
			{name: "0.8, 5 times slower, at first", seconds: 10, load: 0.8, slower: 5},
			{name: "0.8, 5 times slower", seconds: 15, load: 0.8, slower: 5},
			{name: "0.8, recovered, at first", seconds: 2, load: 0.8},
			{name: "0.8, recovered", seconds: 10, load: 0.8},
		}
		for i := range stages {
			stages[i].slower = cmp.Or(stages[i].slower, 1)
			if stages[i].route == nil {
				stages[i].route = plainRoute
			}
		}
		newPoolApp(b, connect(), name == "Shed").run(capacity, stages)
		fmt.Println(name)
		for _, s := range stages {
			s.print(capacity)
		}
	}
}
