package cacheaside_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gin-gonic/gin"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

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
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w, log := onRedis(t, 3), &testutil.Log{}
		n := w.nodeOf(declare, cacheaside.Options{Logger: log.Logger()}, plain)
		other := w.nodeOf(declare, defaults, plain)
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
		want(t, "log lines", log.Count("Policy.Partition"), 1)
	})
}

func TestTenantIsCaughtAfterACallerWhoHasAnEmptyOne(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, plain)
	scopeByTenant(t, n.db)
	for range 10 {
		must(n.Get(asTenant(""), 1))
	}
	_, err := n.Get(context.WithValue(asTenant("c1"), typedKey("request"), 1), 1)
	wantError(t, err, "typedKey(tenant)")
}

func TestTenantOfANestedLookupIsCaught(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, cacheaside.Policy{Partition: categoryOf})
	scopeByTenant(t, n.db)
	outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (item, error) {
		return n.Get(tx.Statement.Context, id)
	}, plain))
	_, err := outer.Get(asTenant("c0"), 1) // this tenant gets the same row either way
	wantError(t, err, "Policy.Partition")
}

func TestTransactionInTheContextIsNoTenant(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	lookup := must(cacheaside.Query(cache, "stock", func(tx *gorm.DB, id int64) (int64, error) {
		ctx := tx.Statement.Context
		if callers, has := ctx.Value(typedKey("transaction")).(*gorm.DB); has {
			tx = callers
		}
		return stockIn(tx.WithContext(ctx), id), nil
	}, plain))
	scopeByTenant(t, db)
	tx := db.Begin()
	defer tx.Rollback()
	check(t, tx.Model(&item{ID: 1}).Update("stock", 7).Error)
	inTx := func(ctx context.Context) context.Context { return context.WithValue(ctx, typedKey("transaction"), tx) }
	want(t, "what is committed", must(lookup.Get(inTx(t.Context()), 1)), 1)
	_, err := lookup.Get(inTx(asTenant("c0")), 1)
	wantError(t, err, "typedKey(tenant)")
}

func TestTrialEndsWithItsCallersContext(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		_, cache := inProcess(t, 3).open(defaults)
		var runs atomic.Int64
		lookup := must(cacheaside.Query(cache, "slow", func(tx *gorm.DB, id int64) (stock int64, err error) {
			categoryOf(tx.Statement.Context)
			if runs.Add(1) > 1 {
				<-tx.Statement.Context.Done()
			}
			err = tx.Model(&item{ID: id}).Pluck("stock", &stock).Error
			return stock, err
		}, plain))
		must(lookup.Get(t.Context(), 1))
		ctx, cancel := context.WithTimeout(asTenant("c0"), time.Second)
		defer cancel()
		began := time.Now()
		_, err := lookup.Get(ctx, 1)
		want(t, "error", err, context.DeadlineExceeded)
		must(lookup.Get(asTenant("c0"), 1))
		want(t, "the wait of both", time.Since(began), time.Second)
	})
}

// requestLogger reads each statement's request ID, as many loggers do.
type requestLogger struct{ logger.Interface }

func (requestLogger) Trace(ctx context.Context, _ time.Time, _ func() (string, int64), _ error) {
	ctx.Value(typedKey("request"))
}

func TestContextValueThatChangesNothingIsNoError(t *testing.T) {
	t.Parallel()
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
		lookup := must(cacheaside.Query(cache, name, func(tx *gorm.DB, _ int) (int64, error) {
			return load(tx), nil
		}, plain))
		for request := range 10 {
			must(lookup.Get(context.WithValue(t.Context(), typedKey("request"), request), 1))
		}
		want(t, name+": one load, and three trials", runs.Load() <= 10, true)
	}
}

func TestValuesOfAGinRequestAreFound(t *testing.T) {
	t.Parallel()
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

func TestReadThatIsPassedThroughHasTheGinContext(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 1).open(cacheaside.Options{Off: true})
	c, _ := gin.CreateTestContext(httptest.NewRecorder())
	lookup := must(cacheaside.Query(cache, "sees", func(tx *gorm.DB, _ int) (bool, error) {
		return tx.Statement.Context.Value(gin.ContextKey) == c, nil
	}, plain))
	want(t, "as without a cache", must(lookup.Get(c, 1)), true)
}

func TestTenantIsCaughtOnAnInstanceThatHasHadOnlyHits(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		loader, hitter := w.nodeOf(declare, defaults, plain), w.nodeOf(declare, defaults, plain)
		for _, n := range []node{loader, hitter} {
			scopeByTenant(t, n.db)
			for range 3 {
				n.stock(1)
			}
		}
		want(t, "it has had hits", hitter.Stats().Hits > 0, true)
		_, err := hitter.Get(asTenant("c1"), 1)
		wantError(t, err, "Policy.Partition")
	})
}

func TestTenantIsCaughtAfterManyWhoSeeEverything(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		n := inProcess(t, 3).nodeOf(declare, defaults, plain)
		check(t, n.db.Callback().Query().Before("gorm:query").Register("test:tenant", func(db *gorm.DB) {
			if category := categoryOf(db.Statement.Context); strings.HasPrefix(category, "c") {
				db.Where("category = ?", category)
			}
		}))
		for i := range 10 {
			must(n.Get(asTenant(fmt.Sprint("admin", i)), 1))
		}
		_, err := n.Get(asTenant("c1"), 1)
		wantError(t, err, "Policy.Partition")
	})
}

func TestFilterDoesNotHideTheRowsOfATenantsOwnTable(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	check(t, w.outside.Exec("CREATE TABLE items_b (id integer PRIMARY KEY, stock int, deleted_at datetime)").Error)
	check(t, w.outside.Exec("INSERT INTO items_b (id, stock) VALUES (9, 2)").Error)
	db, cache := w.open(defaults)
	check(t, db.Callback().Query().Before("gorm:query").Register("test:tenant", func(db *gorm.DB) {
		if tenant := categoryOf(db.Statement.Context); tenant != "" {
			db.Table("items_" + tenant)
		}
	}))
	perTenant := cacheaside.Policy{Bloom: filtered.Bloom, Partition: categoryOf, DependsOn: []any{"items_b"}}
	lookup := must(cacheaside.ByID[item, int64](cache, perTenant))
	cachetest.Ready(t, cache)
	row, err := lookup.Get(asTenant("b"), 9)
	want(t, "the tenant's row", fmt.Sprint(row.Stock, err), "2 <nil>")
	_, err = lookup.Get(t.Context(), 9)
	want(t, "for others", err, gorm.ErrRecordNotFound)
	want(t, "filtered", lookup.Stats().Filtered, 1)
}

func TestContextValueThatChangesOnlyTheOrderIsAMistake(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 3).open(defaults)
	sorted := must(cacheaside.Query(cache, "sorted", func(tx *gorm.DB, _ int) (skus []string, err error) {
		err = tx.Model(&item{}).Order("id").Pluck("sku", &skus).Error
		if categoryOf(tx.Statement.Context) == "backwards" {
			slices.Reverse(skus)
		}
		return skus, err
	}, plain))
	wantError(t, failure(sorted.Get(asTenant("backwards"), 0)), "Policy.Partition")
}
