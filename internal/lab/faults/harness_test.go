package faults

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/blacklist"
	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/middleware"
	"github.com/ginshield/ginshield/ratelimit"
)

const (
	instances = 3
	budget    = 100 * time.Millisecond // the default
	// blocked tells a wait for the client's own timeouts from a busy machine. The
	// budget itself is asserted on a simulated clock, beside each component.
	blocked = 2 * time.Second
	// lockTTL is how long readers wait for the load of an instance that has been cut off.
	lockTTL = blocked / 2
	// phase is how long the load runs before a fault, during it and after it.
	phase = 1200 * time.Millisecond
)

func init() {
	logging.Disable()
	gin.SetMode(gin.TestMode)
}

// fleet is three applications under load, each with a Redis client of default options.
type fleet struct {
	t       *testing.T
	caches  []*cachetest.Instance
	guards  []*middleware.Guard
	routers []*gin.Engine
	clients []redis.UniversalClient
	logs    []*testutil.Log

	history           cachetest.History
	requests, wrong   atomic.Int64
	longestRequest    atomic.Int64
	sawDegraded, stop atomic.Bool
}

func newFleet(t *testing.T, client func() redis.UniversalClient, journal bool) *fleet {
	f, connect := &fleet{t: t}, testutil.SQLite(t)
	db := testutil.Connect(t, connect(), gorm.Config{})
	if cachetest.Seed(t, db, 8); journal {
		cachetest.Check(t, cacheaside.InstallJournal(db))
	}
	t.Cleanup(f.showLogsOfFailure)
	for range instances {
		rdb, router, log := client(), gin.New(), &testutil.Log{}
		f.logs = append(f.logs, log)
		guard := cachetest.Must(middleware.New(rdb, middleware.Options{Logger: log.Logger()}))
		router.GET("/", guard.Blacklist(), guard.PerIP("site", ratelimit.PerSecond(1000)))
		f.caches = append(f.caches, cachetest.NewInstance(t, testutil.Connect(t, connect(), gorm.Config{}), rdb, cacheaside.Options{Budget: budget, LockTTL: lockTTL, Logger: log.Logger()}))
		f.guards, f.routers, f.clients = append(f.guards, guard), append(f.routers, router), append(f.clients, rdb)
	}
	return f
}

func (f *fleet) showLogsOfFailure() {
	for i := 0; f.t.Failed() && i < len(f.logs); i++ {
		f.t.Logf("instance %d:\n%s", i, f.logs[i])
	}
}

func (f *fleet) status(instance int, from string) int {
	request, response := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
	request.RemoteAddr = from + ":1"
	began := time.Now()
	f.routers[instance].ServeHTTP(response, request)
	f.longestRequest.Store(max(f.longestRequest.Load(), int64(time.Since(began))))
	return response.Code
}

func (f *fleet) ban(address string) {
	_, err := f.guards[0].Bans().Ban(context.Background(), cachetest.Must(blacklist.ParseSubject(address)), blacklist.Permanent, "")
	if !errors.Is(err, blacklist.ErrNotStored) {
		cachetest.Check(f.t, err)
	}
	for i := range f.routers {
		testutil.Eventually(f.t, "the ban spreads", func() bool { return f.status(i, address) == http.StatusForbidden })
	}
}

// more paces the load, so that the two cores are left room to run Redis, and bounds it.
func (f *fleet) more() bool {
	time.Sleep(time.Millisecond)
	return !f.stop.Load() && f.history.Ops.Load() < 1_000_000
}

func (f *fleet) sendRequests() {
	for n := 0; f.more(); n++ {
		if f.status(n%instances, fmt.Sprint("198.51.100.", n%200)) != http.StatusOK || f.status(n%instances, "203.0.113.1") != http.StatusForbidden {
			f.wrong.Add(1)
		}
		f.requests.Add(2)
		f.sawDegraded.CompareAndSwap(false, f.caches[n%instances].Cache.Stats().Degraded)
	}
}

// awaitRecovery waits until every instance uses Redis and its filters again.
func (f *fleet) awaitRecovery() {
	for i, in := range f.caches {
		before := in.ByID.Stats()
		testutil.Eventually(f.t, "the instance recovers", func() bool {
			_, _ = in.ByID.Get(context.Background(), -time.Now().UnixNano()) // for the filter to reject
			now, guard := in.ByID.Stats(), f.guards[i].Stats()
			return now.Hits > before.Hits && now.Filtered > before.Filtered && !in.Cache.Stats().Degraded && !guard.Limiter.Degraded && !guard.Blacklist.Degraded
		})
	}
}

type conditions struct {
	noJournal bool
	// lossy is true where a stated limit lets reads be wrong while the fault lasts. They must be right after it.
	lossy bool
}

// survive runs the load through a fault.
func survive(t *testing.T, client func() redis.UniversalClient, c conditions, fault func()) *fleet {
	before := goleak.IgnoreCurrent()
	f := newFleet(t, client, !c.noJournal)
	f.ban("203.0.113.1")
	var load sync.WaitGroup
	load.Go(func() { f.history.Run(f.caches, 2, f.more) })
	load.Go(f.sendRequests)
	stop := func() { f.stop.Store(true); load.Wait() }
	defer stop()

	time.Sleep(phase / 2)
	fault()
	f.awaitRecovery()
	if c.lossy {
		time.Sleep(phase) // a round of heartbeats, by which every instance has noticed
		t.Logf("within the stated limit: %d stale, %d hidden", f.history.Stale.Swap(0), f.history.Hidden.Swap(0))
	}
	time.Sleep(phase)
	f.ban("203.0.113.2")
	stop()

	f.history.Verify(t)
	longest := time.Duration(f.longestRequest.Load())
	t.Logf("%d requests: %d wrong, longest %v", f.requests.Load(), f.wrong.Load(), longest.Round(time.Millisecond))
	if f.wrong.Load() > 0 || max(longest, time.Duration(f.history.LongestRead.Load())) > blocked {
		t.Error("a request was answered wrongly, or blocked on Redis")
	}
	for i, in := range f.caches {
		cachetest.Check(t, errors.Join(in.Cache.Close(), f.guards[i].Close(), f.clients[i].Close()))
	}
	var leaked error
	ignored := append(testutil.ClientGoroutines(), before, goleak.IgnoreTopFunction("database/sql.(*DB).connectionOpener"))
	for range 20 { // each try takes about half a second
		if leaked = goleak.Find(ignored...); leaked == nil {
			break
		}
	}
	cachetest.Check(t, leaked)
	return f
}
