package cacheaside_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestIgnoredColumnShowsAfterTheTTLOrAnotherWrite(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		synctest.Test(t, func(t *testing.T) {
			policy := cacheaside.Policy{TTL: time.Minute, IgnoreColumns: []string{"items.stock", "updated_at"}}
			n := inProcess(t, 3).nodeOf(declare, defaults, policy)
			strict := node{Lookup: must(cacheaside.ByID[item, int64](n.cache, plain))}
			scope := n.cache.Scope(policy).On(n.db)
			all := func() string { return fmt.Sprint(n.stock(1), stockIn(scope, 1), strict.stock(1)) }
			must(n.GetMany(t.Context(), upTo(3)))
			all()
			n.setStock(1, 7)
			want(t, "after an ignored write", all(), "1 1 7")
			check(t, n.db.Model(&item{ID: 2}).Update("category", "x").Error)
			want(t, "after a write to another row", all(), "1 1 7")
			check(t, n.db.Model(&item{ID: 1}).Update("category", "x").Error)
			want(t, "after one to another column", all(), "7 7 7")
			n.setStock(1, 8)
			time.Sleep(time.Minute)
			want(t, "after the TTL", all(), "8 8 8")
			check(t, n.db.Delete(&item{}, 1).Error)
			want(t, "after a delete", all(), "-404 -404 -404")
		})
	})
}

func TestHotListIsReloadedOnceInMaxStale(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		policy := cacheaside.Policy{MaxStale: time.Second}
		fleet, began := []scoped{w.scoped(defaults, policy), w.scoped(defaults, policy)}, time.Now()
		for now := int64(0); now < 5000; now = time.Since(began).Milliseconds() {
			check(t, fleet[0].Model(&item{ID: 1}).Update("stock", now).Error)
			for _, s := range fleet {
				if age := now - s.stock(1); age > 1050 {
					t.Fatalf("an answer is %d ms old", age)
				}
			}
			time.Sleep(20 * time.Millisecond)
		}
		// The first load may come before every writer knows of the table.
		if loads := fleet[0].stats().Loads + fleet[1].stats().Loads; loads > 7 {
			t.Errorf("%d loads in five seconds", loads)
		}
	})
}

func TestMaxStaleYieldsToInvalidateAndToLoaders(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		lagging := cacheaside.Policy{MaxStale: time.Minute, Near: cacheaside.NearAll}
		n := inProcess(t, 3).nodeOf(declare, defaults, lagging)
		outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (item, error) {
			return n.Get(tx.Statement.Context, id)
		}, plain))
		for name, invalidate := range map[string]func() error{
			"Invalidate":       func() error { return n.Invalidate(t.Context(), 1) },
			"InvalidateAll":    func() error { return n.InvalidateAll(t.Context()) },
			"InvalidateTables": func() error { return n.cache.InvalidateTables(t.Context(), "items") },
		} {
			before := n.stock(1)
			n.setStock(1, before+1)
			want(t, "after a write", n.stock(1), before)
			check(t, invalidate())
			want(t, "after "+name, n.stock(1), before+1)
		}
		n.setStock(1, 70)
		want(t, "in a loader whose own policy is strict", must(outer.Get(t.Context(), 1)).Stock, 70)
	})
}

func TestMaxStaleYieldsToAPurgeByAnInstanceWithoutTheScope(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	s := w.scoped(defaults, cacheaside.Policy{MaxStale: time.Minute})
	_, worker := w.open(defaults)
	testutil.Eventually(t, "a hit", func() bool { s.stock(1); return s.stats().Hits > 0 })
	check(t, w.outside.Exec("UPDATE items SET stock = 7").Error)
	check(t, worker.InvalidateTables(t.Context(), "items"))
	want(t, "stock", s.stock(1), 7)
}

func TestFirstOrCreateInsertsOnceUnderMaxStale(t *testing.T) {
	t.Parallel()
	s := inProcess(t, 3).scoped(defaults, cacheaside.Policy{MaxStale: time.Minute})
	var first, second cachetest.Maker
	check(t, s.FirstOrCreate(&first, cachetest.Maker{Name: "new"}).Error)
	check(t, s.FirstOrCreate(&second, cachetest.Maker{Name: "new"}).Error)
	want(t, "the second id", second.ID, first.ID)
}

func TestBadOptInsAreRefused(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 1).open(defaults)
	for cause, policy := range map[string]cacheaside.Policy{
		"MaxStale":               {MaxStale: time.Hour},
		"CheckRate":              {CheckRate: 5},
		`no column "views"`:      {IgnoreColumns: []string{"views"}},
		`no column "tags.sku"`:   {SecretColumns: []string{"tags.sku"}},
		"set SecretKeys too":     {SecretColumns: []string{"id"}},
		"in lower case":          {SecretColumns: []string{"SKU"}},
		`SecretColumns has "a,b`: {SecretColumns: []string{"a,b"}},
	} {
		_, err := cacheaside.ByID[item, int64](cache, policy)
		wantError(t, err, cause)
	}
}
