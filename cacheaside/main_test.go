package cacheaside_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, append(testutil.ClientGoroutines(),
		// GORM never stops its statement cache, nor dbresolver its pools.
		goleak.IgnoreTopFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"),
		goleak.IgnoreTopFunction("database/sql.(*DB).connectionOpener"),
	)...)
}

func TestSuiteOnSQLite(t *testing.T) {
	t.Parallel()
	cachetest.Run(t, testutil.SQLite)
}

func TestSafetyOnSQLite(t *testing.T) {
	t.Parallel()
	safetytest.Run(t, testutil.SQLite)
}

type item = cachetest.Item

var check = cachetest.Check

func must[T any](v T, err error) T { return cachetest.Must(v, err) }

// world is a database and a store, on which a test starts instances.
type world struct {
	t       *testing.T
	connect func() gorm.Dialector
	outside *gorm.DB      // another program's handle
	redis   *redis.Client // nil in process
	queries atomic.Int64  // through GORM's Query chain, on any instance
	// afterQuery runs between a query and the caching of its result.
	afterQuery atomic.Pointer[func()]
}

func inProcess(t *testing.T, rows int) *world {
	w := &world{t: t, connect: testutil.SQLite(t)}
	w.outside = testutil.Connect(t, w.connect(), gorm.Config{})
	cachetest.Seed(t, w.outside, rows)
	return w
}

func onRedis(t *testing.T, rows int) *world {
	w := inProcess(t, rows)
	w.redis = testutil.Client(t, testutil.Redis(t).Addr)
	return w
}

func onEither(t *testing.T, rows int, test func(t *testing.T, w *world)) {
	t.Run("in process", func(t *testing.T) { test(t, inProcess(t, rows)) })
	t.Run("redis", func(t *testing.T) {
		w := inProcess(t, rows)
		w.redis = testutil.Client(t, testutil.AnyRedis(t))
		test(t, w)
	})
}

// onSimulatedClock runs a test on Redis, with a clock that moves only when all goroutines wait.
func onSimulatedClock(t *testing.T, rows int, test func(t *testing.T, w *world, link *testutil.Link)) {
	testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
		w, link := inProcess(t, rows), connect()
		w.redis = link.Client
		test(t, w, link)
	})
}

// onEitherSimulated is onEither on the simulated clock, where synctest.Wait returns once all callers are
// waiting.
func onEitherSimulated(t *testing.T, rows int, test func(t *testing.T, w *world)) {
	t.Run("in process", func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, inProcess(t, rows)) }) })
	t.Run("redis", func(t *testing.T) {
		onSimulatedClock(t, rows, func(t *testing.T, w *world, _ *testutil.Link) { test(t, w) })
	})
}

func (w *world) handle() *gorm.DB {
	db := testutil.Connect(w.t, w.connect(), gorm.Config{})
	check(w.t, db.Callback().Query().After("gorm:query").Register("test:count", func(*gorm.DB) {
		w.queries.Add(1)
		if hook := w.afterQuery.Load(); hook != nil {
			(*hook)()
		}
	}))
	return db
}

func (w *world) open(opts cacheaside.Options) (*gorm.DB, *cacheaside.Cache) {
	db := w.handle()
	return db, cachetest.Open(w.t, db, w.redis, opts)
}

// node is an instance with one lookup of items by their id.
type node struct {
	*cacheaside.Lookup[item, int64]
	db    *gorm.DB
	cache *cacheaside.Cache
}

// awaitFills waits until the entries of the loads that have returned are in Redis.
func (w *world) awaitFills() {
	w.t.Helper()
	testutil.Eventually(w.t, "no load holds a lock", func() bool {
		return len(testutil.Keys(w.t, w.redis, "ginshield:e:*:lock:*")) == 0
	})
}

func (w *world) node(opts cacheaside.Options, policy cacheaside.Policy) node {
	return w.nodeOf(cacheaside.ByID[item, int64], opts, policy)
}

func (w *world) nodeOf(declare kind, opts cacheaside.Options, policy cacheaside.Policy) node {
	db, cache := w.open(opts)
	n := node{must(declare(cache, policy)), db, cache}
	cachetest.Ready(w.t, cache)
	return n
}

// kind is a way to declare a node's lookup.
type kind func(*cacheaside.Cache, cacheaside.Policy) (*cacheaside.Lookup[item, int64], error)

func byQuery(cache *cacheaside.Cache, policy cacheaside.Policy) (*cacheaside.Lookup[item, int64], error) {
	if policy.Bloom.Keys > 0 {
		policy.Bloom.Column = "id"
	}
	return cacheaside.Query(cache, "item", func(tx *gorm.DB, id int64) (row item, err error) {
		err = tx.Take(&row, id).Error
		return row, err
	}, policy)
}

// ofEitherKind runs a test on ByID and on Query, since the two learn their dependencies in different ways.
func ofEitherKind(t *testing.T, test func(t *testing.T, declare kind)) {
	t.Run("ByID", func(t *testing.T) { test(t, cacheaside.ByID[item, int64]) })
	t.Run("Query", func(t *testing.T) { test(t, byQuery) })
}

func (n node) setStock(id, stock int64) {
	must(0, n.db.Model(&item{ID: id}).Update("stock", stock).Error)
}

// missing is the stock of a row that is not found.
const missing = -404

func (n node) stock(id int64) int64 {
	row, err := n.Get(context.Background(), id)
	if errors.Is(err, gorm.ErrRecordNotFound) {
		return missing
	}
	return must(row, err).Stock
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// holdNextQuery pauses the next query after it has read its rows. The channel held is closed at that point,
// and release lets the query go on.
func (w *world) holdNextQuery() (held <-chan struct{}, release func()) {
	reached, resume := make(chan struct{}), make(chan struct{})
	var taken atomic.Bool
	w.afterQuery.Store(testutil.Ptr(func() {
		if !taken.Swap(true) {
			close(reached)
			<-resume
		}
	}))
	release = sync.OnceFunc(func() { close(resume) })
	w.t.Cleanup(release)
	return reached, release
}

func together(n int, work func(i int)) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { work(i) })
	}
	all.Wait()
}

func later[T any](work func() T) <-chan T {
	result := make(chan T, 1)
	go func() { result <- work() }()
	return result
}

func upTo(to int64) (ids []int64) {
	for id := int64(1); id <= to; id++ {
		ids = append(ids, id)
	}
	return ids
}

var (
	defaults = cacheaside.Options{}
	plain    = cacheaside.Policy{}
	filtered = cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 10_000}}
	onItems  = cacheaside.Policy{DependsOn: []any{&item{}}}
)
