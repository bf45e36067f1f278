package pagecache_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware/pagecache"
)

func TestMain(m *testing.M) {
	gin.SetMode(gin.TestMode)
	goleak.VerifyTestMain(m, testutil.ClientGoroutines()...)
}

type item = cachetest.Item

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

var plain = cacheaside.Policy{}

// The values of Cache-Status.
const (
	hit       = "ginshield; hit"
	stored    = "ginshield; fwd=miss; stored"
	collapsed = "ginshield; fwd=miss; collapsed"
)

func unstored(reason string) string { return fmt.Sprintf("ginshield; fwd=bypass; detail=%q", reason) }

// world is a database of nine items, each with its id as its stock, and perhaps a Redis.
type world struct {
	t       *testing.T
	connect func() gorm.Dialector
	outside *gorm.DB      // another program's handle
	redis   *redis.Client // nil in process
	runs    atomic.Int64  // runs of read and showStock, on any instance
}

func inProcess(t *testing.T) *world {
	w := &world{t: t, connect: testutil.SQLite(t)}
	w.outside = testutil.Connect(t, w.connect(), gorm.Config{})
	cachetest.Seed(t, w.outside, 9)
	return w
}

func onRedis(t *testing.T) *world {
	w := inProcess(t)
	w.redis = testutil.Client(t, testutil.AnyRedis(t))
	return w
}

// simulated runs a test in process, with a clock that moves only when all goroutines wait.
func simulated(t *testing.T, test func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) { test(t, inProcess(t)) })
}

// app is one instance.
type app struct {
	*gin.Engine
	*pagecache.Pages
	world *world
	db    *gorm.DB
	cache *cacheaside.Cache
}

func (w *world) start(opts cacheaside.Options) *app {
	a := &app{Engine: gin.New(), world: w, db: testutil.Connect(w.t, w.connect(), gorm.Config{})}
	a.cache = cachetest.Open(w.t, a.db, w.redis, opts)
	a.Pages = pagecache.New(a.cache)
	cachetest.Ready(w.t, a.cache)
	return a
}

func (w *world) app() *app { return w.start(cacheaside.Options{}) }

// awaitFills waits until the responses that have been made are in Redis.
func (w *world) awaitFills() {
	testutil.Eventually(w.t, "no load holds a lock", func() bool {
		return len(testutil.Keys(w.t, w.redis, "ginshield:e:*:lock:*")) == 0
	})
}

// read counts a run of a handler, and returns the stock of item 1.
func (a *app) read(c *gin.Context) int64 {
	a.world.runs.Add(1)
	var row item
	_ = a.db.WithContext(c.Request.Context()).Take(&row, 1) // a failure shows as a stock of 0
	return row.Stock
}

// showStock is a handler for a route with an id.
func (a *app) showStock(c *gin.Context) {
	a.world.runs.Add(1)
	var row item
	switch err := a.db.WithContext(c.Request.Context()).Where("id = ?", c.Param("id")).Take(&row).Error; {
	case errors.Is(err, gorm.ErrRecordNotFound):
		c.String(http.StatusNotFound, "no item")
	case err != nil:
		c.String(http.StatusInternalServerError, "failed")
	default:
		c.String(http.StatusOK, "%d", row.Stock)
	}
}

func (a *app) setStock(id, stock int64) {
	must(0, a.db.Model(&item{ID: id}).Update("stock", stock).Error)
}

func (a *app) stats(route string) cacheaside.LookupStats { return a.cache.Stats().Lookups[route] }

type reply struct{ *httptest.ResponseRecorder }

// newRequest takes headers as "Name: value".
func newRequest(method, target string, headers ...string) *http.Request {
	request := httptest.NewRequest(method, target, nil)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	return request
}

func (a *app) send(request *http.Request) reply {
	r := reply{httptest.NewRecorder()}
	a.ServeHTTP(r, request)
	return r
}

func (a *app) get(target string, headers ...string) reply {
	return a.send(newRequest(http.MethodGet, target, headers...))
}

// header returns a header as it was sent, with its lines joined.
func (r reply) header(name string) string {
	return strings.Join(r.Result().Header.Values(name), ", ")
}

func (r reply) is(t *testing.T, body, cacheStatus string) reply {
	t.Helper()
	if r.Body.String() != body || r.header("Cache-Status") != cacheStatus {
		t.Errorf("got %d %.200q with %q, want %.200q with %q",
			r.Code, r.Body, r.header("Cache-Status"), body, cacheStatus)
	}
	return r
}

// crowd starts some requests, and returns a function that waits for their replies.
func crowd(n int, send func(i int) reply) (wait func() []reply) {
	replies := make([]reply, n)
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { replies[i] = send(i) })
	}
	return func() []reply {
		all.Wait()
		return replies
	}
}

// peak records the largest number of handlers that have run at once.
type peak struct {
	mu        sync.Mutex
	now, most int
}

func (p *peak) enter() (leave func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.now++
	p.most = max(p.most, p.now)
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.now--
	}
}
