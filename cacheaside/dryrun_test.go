package cacheaside_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/plugin/dbresolver"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var dry = cacheaside.Options{DryRun: true}

func TestDryRunCountsAsTheCacheWouldAndServesTheDatabase(t *testing.T) {
	t.Parallel()
	onEitherSimulated(t, 3, func(t *testing.T, w *world) {
		s := w.scoped(dry, plain)
		w.afterQuery.Store(testutil.Ptr(func() { time.Sleep(time.Millisecond) }))
		byID := node{Lookup: must(cacheaside.ByID[item, int64](s.cache, filtered))}
		query := node{Lookup: must(byQuery(s.cache, plain))}
		nested := node{Lookup: must(cacheaside.Query(s.cache, "nested", func(tx *gorm.DB, id int64) (item, error) {
			return query.Get(tx.Statement.Context, id+1)
		}, plain))}
		cachetest.Ready(t, s.cache)
		for stock := range int64(4) {
			check(t, w.outside.Exec("UPDATE items SET stock = ?", stock).Error) // a hit would not show this write
			if stock == 2 {
				check(t, s.Exec("UPDATE items SET category = 'seen' WHERE id IN (1, 2)").Error)
				time.Sleep(10 * time.Millisecond) // for the end of its intent, which a dry run does not wait for
			}
			before := w.queries.Load()
			stocks := [4]int64{s.stock(1), byID.stock(1), query.stock(1), nested.stock(1)}
			want(t, "rows", stocks, [4]int64{stock, stock, stock, stock})
			want(t, "no rows", [2]int64{s.stock(9), byID.stock(9)}, [2]int64{missing, missing})
			want(t, "one query for each", w.queries.Load()-before, 6)
		}
		figures := map[string]string{}
		for _, q := range s.cache.Stats().Queries {
			figures[q.Lookup] = fmt.Sprint(q.Hits, q.MissReasons.First, q.MissReasons.Invalidated, q.SavedTime)
		}
		want(t, "figures", fmt.Sprint(figures),
			"map[(scope):5 2 1 0s item:4 2 2 4ms items.id:5 2 1 5ms nested:2 1 1 2ms]")
		if w.redis != nil {
			entries := testutil.Keys(t, w.redis, "ginshield:e:*")
			filters := testutil.Keys(t, w.redis, "ginshield:filter:*")
			want(t, "entries and filters in Redis", len(entries)+len(filters), 0)
		}
	})
}

func TestDryRunShedsNothingAndSharesNoLoad(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		n := w.node(cacheaside.Options{DryRun: true, MaxLoads: 1, LoadWait: time.Millisecond}, plain)
		w.afterQuery.Store(testutil.Ptr(func() { time.Sleep(time.Second) }))
		began := time.Now()
		together(9, func(i int) { want(t, "stock", n.stock(int64(1+i%3)), int64(1+i%3)) })
		want(t, "queries and seconds", [2]int64{w.queries.Load(), int64(time.Since(began).Seconds())}, [2]int64{9, 1})

		ended, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		want(t, "the caller's deadline", failure(n.Get(ended, 7)), context.DeadlineExceeded)
	})
}

func TestDryRunLeavesAScopesQueriesOnTheReplica(t *testing.T) {
	t.Parallel()
	replica, db := inProcess(t, 3), inProcess(t, 3).handle()
	check(t, replica.outside.Exec("UPDATE items SET stock = 7").Error)
	check(t, db.Use(dbresolver.Register(dbresolver.Config{Replicas: []gorm.Dialector{replica.connect()}})))
	cache := cachetest.Open(t, db, nil, cacheaside.Options{DryRun: true, VerifyHits: true})
	s := scoped{cache.Scope(plain).On(db), cache}
	want(t, "a miss and a hit", [2]int64{s.stock(1), s.stock(1)}, [2]int64{7, 7})
	want(t, "what Observe calls a hit", s.hitsOf(itemsOnly, itemsOnly), "[false false]")
	want(t, "hits, and checks against the primary", [2]int64{s.stats().Hits, s.stats().Checked}, [2]int64{2, 0})
}

func TestDryRunFindsAWriteThatTheCacheWouldMiss(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		s := w.scoped(dry, plain)
		s.stock(1)
		check(t, w.outside.Exec("UPDATE items SET stock = 7").Error)
		time.Sleep(time.Minute)
		want(t, "stock", s.stock(1), 7)
		time.Sleep(2 * time.Second)
		want(t, "differences", s.stats().Differed, 1)
	})
}

// taggedItem has a hook that reads another table.
type taggedItem struct{ ID, Stock int64 }

func (taggedItem) TableName() string { return "items" }

func (*taggedItem) AfterFind(tx *gorm.DB) error { return tx.Table("tags").Count(new(int64)).Error }

func TestDryRunReportsAMistakeAndDoesNotFailTheRead(t *testing.T) {
	t.Parallel()
	db := testutil.Connect(t, testutil.SQLite(t)(), gorm.Config{})
	cache := cachetest.Open(t, db, nil, dry)
	misspelt := must(cache.NewScope(cacheaside.Rules{Except: []string{"tag"}})).On(db)
	cachetest.Seed(t, db, 1)
	undeclared := must(cacheaside.ByID[taggedItem, int64](cache, plain))
	want(t, "stocks", [2]int64{stockIn(misspelt, 1), must(undeclared.Get(t.Context(), 1)).Stock}, [2]int64{1, 1})
	details := map[string]string{"(scope)": `no table "tag"`, "items.id": "Policy.DependsOn"}
	for _, q := range cache.Stats().Queries {
		isCounted := q.Uncached["mistake in the policy"] == 1
		want(t, q.Lookup, isCounted && strings.Contains(q.Detail, details[q.Lookup]), true)
	}
	want(t, "shapes", len(cache.Stats().Queries), 2)
}
