// Package faults checks what the library does when Redis, memcached, the network or a writer fails, and what each
// failure costs a warm cache.
//
// Most tests call survive, in harness_test.go. It starts three apps, sends them reads, writes and limited requests,
// and causes the fault. It then checks the answers, the longest wait and the recovery. The tests mostly wait, so they
// run in parallel, and TestMain checks at the end that none has left a goroutine. A test that fails if Redis is taken
// to be down runs apart from the others, whose work could delay an answer past the budget.
package faults

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const (
	instances = 3
	// blocked tells a wait for the client's own timeouts from a busy machine. The
	// budget itself is asserted on a simulated clock, beside each component.
	blocked = 2 * lockTTL
	// phase is how long the load runs before a fault, during it and after it.
	phase = 1200 * time.Millisecond
)

func TestMain(m *testing.M) {
	if m.Run() != 0 {
		os.Exit(1)
	}
	poolOpener := goleak.IgnoreTopFunction("database/sql.(*DB).connectionOpener")
	var leaked error
	for range 20 { // each try takes about half a second, and a call to a silent server takes some to time out
		leaked = goleak.Find(append(testutil.ClientGoroutines(), poolOpener)...)
		if leaked == nil {
			return
		}
	}
	log.Fatal(leaked)
}

// fleet is three apps on one database, and a load for them.
type fleet struct {
	t    *testing.T
	apps []*app

	history           *cachetest.History
	requests, wrong   atomic.Int64
	longestRequest    atomic.Int64
	sawDegraded, stop atomic.Bool
}

// newDatabase seeds a new SQLite database with eight items, and returns a function that gives a dialector for it.
func newDatabase(t *testing.T, journal bool) (connect func() gorm.Dialector) {
	connect = testutil.SQLite(t)
	db := testutil.Connect(t, connect(), gorm.Config{})
	cachetest.Seed(t, db, 8)
	if journal {
		cachetest.Check(t, cacheaside.InstallJournal(db))
	}
	return connect
}

func newFleet(t *testing.T, client func() redis.UniversalClient, journal bool) *fleet {
	f, connect := &fleet{t: t, history: cachetest.NewHistory()}, newDatabase(t, journal)
	for range instances {
		f.apps = append(f.apps, newApp(t, connect(), client()))
	}
	return f
}

func (f *fleet) caches() (caches []*cachetest.Instance) {
	for _, a := range f.apps {
		caches = append(caches, a.Instance)
	}
	return caches
}

// logged counts a text in all the logs.
func (f *fleet) logged(text string) (count int) {
	for _, a := range f.apps {
		count += a.log.Count(text)
	}
	return count
}

func (f *fleet) expectNoLogOf(texts ...string) {
	f.t.Helper()
	for _, text := range texts {
		if n := f.logged(text); n > 0 {
			f.t.Errorf("%q was logged %d times", text, n)
		}
	}
}

func (f *fleet) status(a *app, from string) int {
	began := time.Now()
	status := a.status("/", from)
	f.longestRequest.Store(max(f.longestRequest.Load(), int64(time.Since(began))))
	return status
}

func (f *fleet) ban(address string) {
	f.apps[0].ban(f.t, address)
	for _, a := range f.apps {
		testutil.Eventually(f.t, "the ban spreads", func() bool { return f.status(a, address) == http.StatusForbidden })
	}
}

// more paces the load, so that the two cores are left room to run Redis, and bounds it.
func (f *fleet) more() bool {
	time.Sleep(2 * time.Millisecond)
	return !f.stop.Load() && f.history.Ops.Load() < 1_000_000
}

func (f *fleet) sendRequests() {
	for n := 0; f.more(); n++ {
		a := f.apps[n%instances]
		isRight := f.status(a, fmt.Sprint("198.51.100.", n%200)) == http.StatusOK &&
			f.status(a, "203.0.113.1") == http.StatusForbidden
		if !isRight {
			f.wrong.Add(1)
		}
		f.requests.Add(2)
		f.sawDegraded.CompareAndSwap(false, a.Cache.Stats().Degraded)
	}
}

func (f *fleet) awaitRecovery() {
	f.t.Helper()
	for _, a := range f.apps {
		a.awaitRecovery(f.t)
	}
}

// startLoad sends reads, writes and limited requests to every app.
func (f *fleet) startLoad() (stop func()) {
	f.ban("203.0.113.1")
	var load sync.WaitGroup
	load.Go(func() { f.history.Run(f.caches(), 2, f.more) })
	load.Go(f.sendRequests)
	return func() { f.stop.Store(true); load.Wait() }
}

func (f *fleet) lagOfDegradedWriter(writer *gorm.DB) time.Duration {
	for _, a := range f.apps {
		if a.DB == writer && a.Cache.Stats().Degraded {
			return phase
		}
	}
	return 0
}

type conditions struct {
	noJournal bool
	// lossy is true where a stated limit lets reads be wrong while the fault lasts. They must be right after it.
	lossy bool
	// readsOutlastWrites is true where an instance that only reads can take a second to notice the fault.
	readsOutlastWrites bool
}

// survive runs the load before, during and after a fault, and fails the test if an answer is wrong or blocked, if an
// app does not recover, or if a goroutine outlives the apps. It returns the closed fleet, for its logs and figures.
func survive(t *testing.T, client func() redis.UniversalClient, c conditions, fault func(*fleet)) *fleet {
	f := newFleet(t, client, !c.noJournal)
	if c.readsOutlastWrites {
		f.history.Lag = f.lagOfDegradedWriter
	}
	stop := f.startLoad()
	defer stop()

	time.Sleep(phase / 2)
	fault(f)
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
	for _, a := range f.apps {
		cachetest.Check(t, a.close())
	}
	return f
}
