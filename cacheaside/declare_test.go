package cacheaside_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"runtime"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const membership = "ginshield:{cache}:roll"

func TestRefusedLookupLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	_, cache := w.open(defaults)
	must(cacheaside.Query(cache, "taken", func(*gorm.DB, int) (int, error) { return 0, nil }, onItems))
	fields := w.redis.HLen(t.Context(), membership).Val()
	again := cacheaside.Policy{Bloom: cacheaside.Bloom{Keys: 100, Column: "name"}}
	_, err := cacheaside.Query(cache, "taken", func(*gorm.DB, string) ([]cachetest.Tag, error) {
		return nil, nil
	}, again)
	want(t, "refused", err != nil, true)
	want(t, "fields in the membership", w.redis.HLen(t.Context(), membership).Val(), fields)
}

type tenantKey struct{}

func TestLookupDeclaredOnEveryRequest(t *testing.T) {
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // the first runs the cleanups
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	for name, c := range map[string]struct {
		ttl     func(request int) time.Duration
		lookups int
	}{
		"alike":                 {func(int) time.Duration { return time.Hour }, 1},
		"with a TTL of its own": {func(request int) time.Duration { return time.Hour + time.Duration(request) }, 64},
	} {
		t.Run(name, func(t *testing.T) {
			w := inProcess(t, 3)
			_, cache := w.open(defaults)
			serve := func(from, to int) {
				for request := from; request < to; request++ {
					tenant := fmt.Sprint(request % 2)
					policy := cacheaside.Policy{
						TTL:       c.ttl(request),
						Bloom:     filtered.Bloom,
						Partition: func(context.Context) string { return tenant },
					}
					must(must(cacheaside.ByID[item, int64](cache, policy)).Get(t.Context(), 1))
				}
			}
			serve(0, 100)
			before := heap()
			serve(100, 1100)
			if grown := heap() - before; grown > 500_000 {
				t.Errorf("1,000 requests left %d bytes", grown)
			}
			want(t, "lookups", len(cache.Stats().Lookups), c.lookups)
			want(t, "queries: one for each tenant, by its own Partition", w.queries.Load(), 2)
		})
	}
}

func TestLookupThatComesBackStartsColdAndAlone(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	server := w.node(defaults, filtered)
	server.stock(1)
	job := func(sku string) (item, error) {
		_, cache := w.open(defaults)
		defer cache.Close()
		bySKU := must(cacheaside.ByColumn[item, string](cache, "sku", filtered))
		cachetest.Ready(t, cache)
		return bySKU.Get(t.Context(), sku)
	}
	want(t, "the first run", must(job("p2")).Stock, 2)

	// An hour passes: the job's items reach their deadline.
	jobsItems := func() (fields []string) {
		for _, field := range w.redis.HKeys(t.Context(), membership).Val() {
			if strings.Contains(field, `"sku"`) {
				fields = append(fields, field)
			}
		}
		return fields
	}
	for _, field := range jobsItems() {
		check(t, w.redis.HSet(t.Context(), membership, field, fmt.Sprint(time.Now().UnixMicro(), " 1")).Err())
	}
	testutil.Eventually(t, "the items are deleted", func() bool { return len(jobsItems()) == 0 })
	server.setStock(2, 50)
	check(t, server.db.Create(&item{ID: 9, SKU: "new", Stock: 9}).Error)

	want(t, "the next runs", [2]int64{must(job("p2")).Stock, must(job("new")).Stock}, [2]int64{50, 9})
	server.stock(1)
	want(t, "the server's loads and scans", [2]int64{server.Stats().Loads, server.Stats().FilterScans}, [2]int64{1, 1})
}

func declareQuery[V any](cache *cacheaside.Cache, policy cacheaside.Policy) error {
	name := fmt.Sprint("q", len(cache.Stats().Lookups))
	return failure(cacheaside.Query(cache, name, func(*gorm.DB, int) (v V, err error) { return v, nil }, policy))
}

func TestResultThatIsNoModelIsDeclaredInSilence(t *testing.T) {
	t.Parallel()
	type page struct {
		Items []item
		Total int64
	}
	type view struct {
		ID    int64
		Items []item
	}
	type labelled struct {
		ID     int64
		Labels []string
		Counts map[string]int
	}
	type owned struct {
		gorm.Model
		Maker   *cachetest.Maker
		MakerID int64
	}
	var logged strings.Builder
	defer func(l logger.Interface) { logger.Default = l }(logger.Default)
	logger.Default = logger.New(log.New(&logged, "", 0), logger.Config{LogLevel: logger.Warn})

	_, cache := inProcess(t, 1).open(defaults)
	check(t, declareQuery[page](cache, onItems))
	check(t, declareQuery[[]view](cache, onItems))
	check(t, declareQuery[*labelled](cache, onItems))
	check(t, declareQuery[sql.NullInt64](cache, onItems))
	// Models need no DependsOn, whichever way their associations point.
	check(t, declareQuery[cachetest.Maker](cache, plain))
	check(t, declareQuery[[]owned](cache, plain))
	want(t, "logged", logged.String(), "")
}

func TestWarmLendsTheCallersValuesAndNotItsContext(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, plain)
	var given context.Context
	caller := context.WithValue(t.Context(), tenantKey{}, "c0")
	found := must(n.Warm(caller, cacheaside.WarmUp[int64]{Scope: func(db *gorm.DB) *gorm.DB {
		given = db.Statement.Context
		return db.Where("category = ?", given.Value(tenantKey{}))
	}}))
	want(t, "found", found, 1)
	want(t, "the caller's value can be reached after the call", given.Value(tenantKey{}) != nil, false)
}
