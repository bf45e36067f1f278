package faults

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

const (
	budget = 100 * time.Millisecond // the default
	// lockTTL is how long readers wait for the load of an instance that has been cut off.
	lockTTL = time.Second
)

// What the components log.
const (
	logTripped = "server unavailable"
	logSlow    = "too slow for the Budget"
	logRefused = "server refuses some calls"
	logEmptied = "invalidated the whole cache"
)

func init() {
	logging.Disable()
	gin.SetMode(gin.TestMode)
}

// app is one instance of an application, with every component on one Redis client.
type app struct {
	*cachetest.Instance
	guard  *middleware.Guard
	router *gin.Engine
	client redis.UniversalClient
	log    *testutil.Log
}

// newApp starts an app, which closes the client with the test. The app's log is shown if the test fails.
func newApp(t *testing.T, database gorm.Dialector, client redis.UniversalClient) *app {
	a := &app{client: client, log: &testutil.Log{}}
	t.Cleanup(func() {
		client.Close()
		if t.Failed() {
			t.Logf("an instance's log:\n%s", a.log)
		}
	})
	a.guard = cachetest.Must(middleware.New(client, middleware.Options{Logger: a.log.Logger()}))
	t.Cleanup(func() { a.guard.Close() })
	a.router = routes(a.guard)
	opts := cacheaside.Options{Budget: budget, LockTTL: lockTTL, Logger: a.log.Logger()}
	a.Instance = cachetest.NewInstance(t, testutil.Connect(t, database, gorm.Config{}), client, opts)
	return a
}

const loginLimit = 10

func routes(guard *middleware.Guard) *gin.Engine {
	router := gin.New()
	router.GET("/", guard.Blacklist(), guard.PerIP("site", ratelimit.PerSecond(1000)))
	router.GET("/login", guard.PerIP("login", ratelimit.PerHour(loginLimit)))
	return router
}

// ban bans an address for good. While Redis is away, the ban holds only on this app, and that is no error.
func (a *app) ban(t *testing.T, address string) {
	_, err := a.guard.Bans().Ban(t.Context(), cachetest.Must(blacklist.ParseSubject(address)), blacklist.Permanent, "")
	if !errors.Is(err, blacklist.ErrNotStored) {
		cachetest.Check(t, err)
	}
}

func (a *app) status(path, from string) int {
	request, response := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
	request.RemoteAddr = from + ":1"
	a.router.ServeHTTP(response, request)
	return response.Code
}

// logins tries more than the limit on each app, and counts those that are admitted.
func logins(from string, apps ...*app) (admitted int) {
	for n := range 2 * loginLimit * len(apps) {
		if apps[n%len(apps)].status("/login", from) == http.StatusOK {
			admitted++
		}
	}
	return admitted
}

// degraded counts the app's components that report themselves degraded.
func (a *app) degraded() (components int) {
	guard := a.guard.Stats()
	for _, degraded := range []bool{a.Cache.Stats().Degraded, guard.Limiter.Degraded, guard.Blacklist.Degraded} {
		if degraded {
			components++
		}
	}
	return components
}

// filters reports whether the Bloom filter is in use.
func (a *app) filters() bool {
	before := a.ByID.Stats().Filtered
	_, _ = a.ByID.Get(context.Background(), -time.Now().UnixNano())
	return a.ByID.Stats().Filtered > before
}

// awaitRecovery waits until the app uses Redis and its filter again.
func (a *app) awaitRecovery(t *testing.T) {
	t.Helper()
	hits := a.ByID.Stats().Hits
	testutil.Eventually(t, "the instance recovers", func() bool {
		_, _ = a.ByID.Get(context.Background(), 1)
		return a.ByID.Stats().Hits > hits && a.filters() && a.degraded() == 0
	})
}

func (a *app) stock(id int64) int64 {
	return cachetest.Must(a.ByID.Get(context.Background(), id)).Stock
}

func (a *app) close() error { return errors.Join(a.Cache.Close(), a.guard.Close(), a.client.Close()) }

func clientsOf(addr string) func() redis.UniversalClient {
	return func() redis.UniversalClient { return redis.NewClient(&redis.Options{Addr: addr}) }
}

// firstAndRest returns a function that calls first for its first client, and rest for all later ones.
func firstAndRest(first, rest func() redis.UniversalClient) func() redis.UniversalClient {
	next := first
	return func() redis.UniversalClient {
		defer func() { next = rest }()
		return next()
	}
}
