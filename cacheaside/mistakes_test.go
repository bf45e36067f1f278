package cacheaside_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

func TestLoaderThatDropsItsContextDoesNotStall(t *testing.T) {
	for name, lose := range map[string]func() (context.Context, context.CancelFunc){
		"Background": func() (context.Context, context.CancelFunc) { return context.Background(), func() {} },
		"one with a limit": func() (context.Context, context.CancelFunc) {
			return context.WithTimeout(context.Background(), time.Minute)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := inProcess(t, 64).node(cacheaside.Options{MaxLoads: 1}, plain)
			outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (int64, error) {
				ctx, cancel := lose()
				defer cancel()
				row, err := n.Get(ctx, id)
				return row.Stock + tx.Find(&[]cachetest.Maker{}).RowsAffected, err
			}, plain))
			together(64, func(i int) {
				_, err := outer.Get(t.Context(), int64(i+1))
				want(t, "error", err, nil)
			})
			n.setStock(1, 7)
			want(t, "after a write to what the inner lookup read", must(outer.Get(t.Context(), 1)), 7)
		})
	}
}

func TestQueryDependsOnAHitThatItAsksForWithBackground(t *testing.T) {
	n := inProcess(t, 3).node(defaults, plain)
	outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (int64, error) {
		return n.stock(id), tx.Find(&[]cachetest.Maker{}).Error
	}, plain))
	n.stock(1)
	must(outer.Get(t.Context(), 1))
	must(outer.Get(t.Context(), 1))
	want(t, "hits", outer.Stats().Hits, 1)
	n.setStock(1, 7)
	want(t, "after a write", must(outer.Get(t.Context(), 1)), 7)
}

func TestLoadInWhichAStatementFailedIsNotCached(t *testing.T) {
	const overflows = "SELECT abs(-9223372036854775807 - id) FROM items" // which SQLite finds only as it reads the rows
	_, cache := inProcess(t, 3).open(defaults)
	for name, c := range map[string]struct {
		drop  func(tx *gorm.DB)
		loads int64
	}{
		"none":    {func(tx *gorm.DB) { tx.Take(&item{}, 99) }, 1},
		"Find":    {func(tx *gorm.DB) { tx.Find(&[]item{}, "no_such_column = 1") }, 2},
		"Preload": {func(tx *gorm.DB) { tx.Preload("NoSuch").Find(&[]item{}) }, 2},
		"Scan":    {func(tx *gorm.DB) { tx.Raw("SELECT sku FROM items").Scan(new(int)) }, 2},
		"Exec":    {func(tx *gorm.DB) { tx.Exec("no SQL") }, 2},
		"Row":     {func(tx *gorm.DB) { _ = tx.Raw(overflows).Row().Scan(new(int)) }, 2},
		"Rows":    {func(tx *gorm.DB) { rows := must(tx.Raw(overflows).Rows()); rows.Next(); _ = rows.Err() }, 2},
	} {
		lookup := must(cacheaside.Query(cache, name, func(tx *gorm.DB, id int64) (int64, error) { c.drop(tx); return stockIn(tx, id), nil }, plain))
		must(lookup.Get(t.Context(), 1))
		must(lookup.Get(t.Context(), 1))
		want(t, name+": loads", lookup.Stats().Loads, c.loads)
	}
}

func TestLoaderThatQueriesThroughTheGlobalHandleIsFollowed(t *testing.T) {
	db, cache := inProcess(t, 3).open(defaults)
	for name, global := range map[string]*gorm.DB{"plain": db, "scoped": cache.Scope(plain).On(db)} {
		stockIn(global, 1)
		lookup := must(cacheaside.Query(cache, name, func(tx *gorm.DB, id int64) (int64, error) {
			return stockIn(global, id), tx.Find(&[]cachetest.Maker{}).Error
		}, plain))
		before := must(lookup.Get(t.Context(), 1))
		must(lookup.Get(t.Context(), 1))
		want(t, "hits", lookup.Stats().Hits, 1)
		check(t, db.Exec("UPDATE items SET stock = stock + 1").Error)
		want(t, "after a write", must(lookup.Get(t.Context(), 1)), before+1)
	}
}

func TestLoaderThatIsNotSeenToReadIsNotCached(t *testing.T) {
	w := inProcess(t, 3)
	db, cache := w.open(defaults)
	lookup := must(cacheaside.Query(cache, "unseen", func(_ *gorm.DB, id int64) (row item, err error) {
		err = w.outside.Preload("Tags").Take(&row, id).Error
		return row, err
	}, plain))
	must(lookup.Get(t.Context(), 1))
	check(t, db.Exec("INSERT INTO item_tags (item_id, tag_id) VALUES (1, 1)").Error)
	want(t, "tags", len(must(lookup.Get(t.Context(), 1)).Tags), 1)
	want(t, "stats say why", strings.Contains(lookup.Stats().WholeTables["*"], "read no table"), true)
}

type typedKey string

func asTenant(category string) context.Context {
	return context.WithValue(context.Background(), typedKey("tenant"), category)
}

func categoryOf(ctx context.Context) string {
	category, _ := ctx.Value(typedKey("tenant")).(string)
	return category
}

// scopeByTenant confines each query to its context's category, if that has one.
func scopeByTenant(t *testing.T, db *gorm.DB) {
	check(t, db.Callback().Query().Before("gorm:query").Register("test:tenant", func(db *gorm.DB) {
		if category := categoryOf(db.Statement.Context); category != "" {
			db.Where("category = ?", category)
		}
	}))
}

func TestTenantWithoutPartitionIsAnError(t *testing.T) {
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		n, other := w.nodeOf(declare, defaults, plain), w.nodeOf(declare, defaults, plain)
		scopeByTenant(t, n.db)
		scopeByTenant(t, other.db)
		want(t, "a caller without a tenant, who fills the entry", n.stock(1), 1)
		for _, instance := range []node{n, other} {
			together(8, func(i int) {
				_, err := instance.Get(asTenant(fmt.Sprint("c", i%2)), 1) // the row's own tenant too
				wantError(t, err, "Policy.Partition")
			})
		}
		want(t, "a caller without a tenant", n.stock(1), 1)
	})
}

// requestLogger reads each statement's request ID, as many loggers do.
type requestLogger struct{ logger.Interface }

func (requestLogger) Trace(ctx context.Context, _ time.Time, _ func() (string, int64), _ error) {
	ctx.Value(typedKey("request"))
}

func TestContextValueThatChangesNothingIsNoError(t *testing.T) {
	w := inProcess(t, 3)
	cache := cachetest.Open(t, w.handle().Session(&gorm.Session{Logger: requestLogger{logger.Discard}}), nil, defaults)
	var runs atomic.Int64
	for name, load := range map[string]func(tx *gorm.DB) int64{
		"steady":   func(tx *gorm.DB) int64 { runs.Add(1); return stockIn(tx, 1) },
		"changing": func(tx *gorm.DB) int64 { n := runs.Add(1); return n + stockIn(tx.Where("stock <> ?", -n), 1) },
		"comment": func(tx *gorm.DB) int64 {
			runs.Add(1)
			return stockIn(tx.Where(fmt.Sprintf("1 /* %v */", tx.Statement.Context.Value(typedKey("request")))), 1)
		},
	} {
		runs.Store(0)
		lookup := must(cacheaside.Query(cache, name, func(tx *gorm.DB, _ int) (int64, error) { return load(tx), nil }, plain))
		for request := range 10 {
			must(lookup.Get(context.WithValue(t.Context(), typedKey("request"), request), 1))
		}
		want(t, name+": one load, and one trial", runs.Load() <= 4, true)
	}
}

func TestValuesOfAGinRequestAreFound(t *testing.T) {
	n := inProcess(t, 3).node(defaults, cacheaside.Policy{Partition: categoryOf})
	scopeByTenant(t, n.db)
	get := func(ctx context.Context) error {
		c, _ := gin.CreateTestContext(httptest.NewRecorder())
		c.Request = httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
		_, err := n.Get(c, 1)
		return err
	}
	want(t, "its own row", get(asTenant("c0")), nil)
	want(t, "another's", get(asTenant("c1")), gorm.ErrRecordNotFound)
	want(t, "another's, with a bypass", get(cacheaside.Bypass(asTenant("c1"))), gorm.ErrRecordNotFound)
	want(t, "bypassed", n.Stats().Uncached["bypass"], 1)
}
