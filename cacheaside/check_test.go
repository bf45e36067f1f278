package cacheaside_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/driver/sqlite"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/promtext"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var verified = cacheaside.Options{VerifyHits: true}

func TestSampledCheckFindsOnlyRealDifferences(t *testing.T) {
	t.Parallel()
	checked := cacheaside.Policy{CheckRate: 1}
	outside := func(statement string) func(*world, node) {
		return func(w *world, _ node) { check(w.t, w.outside.Exec(statement).Error) }
	}
	nothing, own := func(*world, node) {}, func(_ *world, n node) { n.setStock(1, 7) }
	changing := func(cache *cacheaside.Cache, policy cacheaside.Policy) (*cacheaside.Lookup[item, int64], error) {
		return cacheaside.Query(cache, "changing", func(tx *gorm.DB, id int64) (item, error) {
			time.Sleep(time.Millisecond)
			return item{Stock: stockIn(tx, id), UpdatedAt: time.Now()}, nil
		}, policy)
	}
	for name, c := range map[string]struct {
		declare       kind
		policy        cacheaside.Policy
		id            int64
		before, after func(*world, node) // run before and after the hit
		differed      int64
	}{
		"no write": {byQuery, checked, 1, nothing, nothing, 0},
		"an unseen update": {
			cacheaside.ByID[item, int64], checked, 1,
			outside("UPDATE items SET sku = 'private' WHERE id = 1"), nothing, 1,
		},
		"one under a near cache": {
			byQuery, cacheaside.Policy{CheckRate: 1, Near: cacheaside.NearAll}, 1,
			outside("DELETE FROM items"), nothing, 1,
		},
		"a row the filter lacks": {
			byQuery, cacheaside.Policy{CheckRate: 1, Bloom: filtered.Bloom}, 9,
			outside("INSERT INTO items (id) VALUES (9)"), nothing, 1,
		},
		"a write that shows late": {byQuery, checked, 1, outside("UPDATE items SET stock = 7"), func(w *world, n node) {
			check(w.t, n.Invalidate(w.t.Context(), 1))
		}, 0},
		"a value that has the time": {changing, checked, 1, nothing, nothing, 0},
		"an ignored column": {
			byQuery, cacheaside.Policy{CheckRate: 1, IgnoreColumns: []string{"stock", "updated_at"}}, 1,
			own, nothing, 0,
		},
		"an age that is allowed": {
			byQuery, cacheaside.Policy{CheckRate: 1, MaxStale: time.Minute}, 1, own, nothing, 0,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, log := inProcess(t, 3), &testutil.Log{}
				n := w.nodeOf(c.declare, cacheaside.Options{Logger: log.Logger()}, c.policy)
				n.stock(c.id)
				time.Sleep(time.Second)
				before := n.Stats().Checked
				c.before(w, n)
				n.stock(c.id)
				time.Sleep(time.Second)
				c.after(w, n)
				time.Sleep(time.Second)
				want(t, "checked", n.Stats().Checked-before, 1)
				want(t, "differed", n.Stats().Differed, c.differed)
				want(t, "log lines", int64(log.Count("differs")), c.differed)
				want(t, "a value is logged", strings.Contains(log.String(), "private"), false)
			})
		})
	}
}

func TestOnlyTheChosenShareOfHitsIsChecked(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		db, cache := inProcess(t, 3).open(defaults)
		s := scoped{cache.Scope(cacheaside.Policy{CheckRate: 0.1}).On(db), cache}
		cachetest.Ready(t, cache)
		for range 2000 {
			s.stock(1)
			synctest.Wait()
		}
		if stats := s.stats(); stats.Checked < 120 || stats.Checked > 280 || stats.Differed > 0 || stats.Loads != 1 {
			t.Errorf("%+v", stats)
		}
	})
}

func TestOneHitASecondIsCheckedByDefaultAfterTheFirstMinute(t *testing.T) {
	t.Parallel()
	for rate, perMinute := range map[float64]int64{0: 60, cacheaside.NoChecks: 0} {
		bubble(t, 3, func(t *testing.T, w *world) {
			s := w.scoped(defaults, cacheaside.Policy{CheckRate: rate})
			readFor := func(length time.Duration) int64 {
				for end := time.Now().Add(length); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
					s.stock(1)
				}
				return s.stats().Checked
			}
			want(t, "in the first minute", readFor(time.Minute), 0)
			want(t, "in the second", readFor(time.Minute), perMinute)
		})
	}
}

func TestSlowQueryIsCheckedLessOften(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		w.afterQuery.Store(testutil.Ptr(func() { time.Sleep(time.Second) }))
		for range 119 {
			n.stock(1)
			time.Sleep(time.Second)
		}
		want(t, "checks in a minute", n.Stats().Checked, 3)
	})
}

func TestConfirmedDifferenceInvalidatesItsTablesEverywhere(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		log, provider := &testutil.Log{}, &promtext.Provider{}
		s := w.scoped(cacheaside.Options{Logger: log.Logger(), MeterProvider: provider}, plain)
		other := w.node(defaults, cacheaside.Policy{CheckRate: cacheaside.NoChecks})
		private := func() int64 { return must(gorm.G[item](s.DB).Where("sku = 'p1'").Take(t.Context())).Stock }
		private()
		other.stock(2)
		check(t, w.outside.Exec("UPDATE items SET stock = 77777").Error)
		time.Sleep(time.Minute)
		want(t, "before the check", [2]int64{private(), other.stock(2)}, [2]int64{1, 2})
		time.Sleep(2 * time.Second)
		want(t, "after it", [2]int64{private(), other.stock(2)}, [2]int64{77777, 77777})
		want(t, "logged with its shape", log.Count("SELECT * FROM `items` WHERE sku = ?"), 1)
		want(t, "logged with a value", log.Count("'p1'")+log.Count("77777"), 0)
		series := `ginshield_cache_checks_total{lookup="(scope)",result="differed"} 1`
		want(t, "in the metrics", strings.Count(provider.String(), series), 1)
		want(t, "in the query's figures", s.cache.Stats().Queries[0].Differed, 1)
	})
}

func TestNoCheckOpensASecondConnectionToADatabaseInMemory(t *testing.T) {
	t.Parallel()
	for _, opts := range []cacheaside.Options{defaults, verified} {
		synctest.Test(t, func(t *testing.T) {
			db := testutil.Connect(t, sqlite.Open(":memory:"), gorm.Config{})
			cachetest.Seed(t, db, 1)
			cache := cachetest.Open(t, db, nil, opts)
			s := scoped{cache.Scope(cacheaside.Policy{CheckRate: 1}).On(db), cache}
			s.stock(1)
			s.stock(1)
			want(t, "checked on the one connection", s.stats().Checked == 1, opts.VerifyHits)
			check(t, db.Transaction(func(*gorm.DB) error {
				s.stock(1)
				synctest.Wait()
				return nil
			}))
			connections := must(db.DB()).Stats().OpenConnections
			want(t, "hits and connections", [2]int{int(s.stats().Hits), connections}, [2]int{2, 1})
		})
	}
}

func TestVerifyHitsFailsTheReadThatIsWrong(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		s := w.scoped(verified, plain)
		byID := must(cacheaside.ByID[item, int64](s.cache, filtered))
		query := must(byQuery(s.cache, plain))
		for _, c := range []struct {
			unseen, shape string
			read          func() error
		}{
			{
				"UPDATE items SET stock = 8", "(scope): SELECT * FROM `items` WHERE `items`.`id` = ?",
				func() error { return s.Take(&item{}, 1).Error },
			},
			{
				"UPDATE items SET stock = 9", "items.id: SELECT * FROM `items`",
				func() error { return failure(byID.GetMany(t.Context(), upTo(2))) },
			},
			{
				"INSERT INTO items (id) VALUES (9)", "items.id: SELECT",
				func() error { return failure(byID.GetMany(t.Context(), []int64{9})) },
			},
			{
				"DELETE FROM items WHERE id = 2", "item: SELECT * FROM `items`",
				func() error { return failure(query.GetMany(t.Context(), upTo(2))) },
			},
		} {
			cachetest.Ready(t, s.cache)
			check(t, errors.Join(c.read(), c.read()))
			check(t, s.Model(&item{ID: 3}).Update("stock", 0).Error)
			check(t, w.outside.Exec(c.unseen).Error)
			err := c.read()
			want(t, c.unseen, errors.Is(err, cacheaside.ErrWrongHit), true)
			wantError(t, err, c.shape)
			wantError(t, err, "written to items unseen")
			check(t, c.read())
		}
	})
}

func TestEntryThatHasOutlivedTheLogIsStillChecked(t *testing.T) {
	t.Parallel()
	bubble(t, 1, func(t *testing.T, w *world) {
		n := w.node(verified, plain)
		for round := range int64(30) {
			n.stock(1)
			others := make([]int64, 10_000)
			for i := range others {
				others[i] = 2 + round*10_000 + int64(i)
			}
			check(t, n.Invalidate(t.Context(), others...))
		}
		check(t, w.outside.Exec("UPDATE items SET stock = 7").Error)
		want(t, "it is found", errors.Is(failure(n.Get(t.Context(), 1)), cacheaside.ErrWrongHit), true)
	})
}

func TestAnotherOrderIsNoDifference(t *testing.T) {
	t.Parallel()
	for query, isWrong := range map[string]bool{
		"SELECT sku FROM items":                           false,
		"SELECT sku FROM items ORDER BY maker_id LIMIT 1": false,
		"SELECT sku FROM items ORDER BY id":               true,
	} {
		bubble(t, 3, func(t *testing.T, w *world) {
			check(t, w.outside.Exec("DROP INDEX idx_items_sku").Error) // the index would fix the order
			s := w.scoped(verified, plain)
			check(t, s.Raw(query).Scan(new([]string)).Error)
			// PostgreSQL moves a row that is updated. Here a write that does not matter is seen, and the move is not.
			check(t, s.Model(&item{ID: 2}).UpdateColumn("category", "moved").Error)
			check(t, w.outside.Exec("UPDATE items SET id = 4 WHERE id = 1").Error)
			want(t, query, errors.Is(s.Raw(query).Scan(new([]string)).Error, cacheaside.ErrWrongHit), isWrong)
			want(t, "compared", s.stats().Checked, 1)
		})
	}
}

func TestLoaderThatIsNotRepeatableIsNotTakenForWrong(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		s, ctx := w.scoped(verified, plain), t.Context()
		minute := func() time.Time { return time.Now().Truncate(time.Minute) }
		clock := must(cacheaside.Func(s.cache, "clock", func(context.Context, int) (int64, error) {
			return minute().Unix(), nil
		}, cacheaside.Policy{TTL: time.Second}))
		ignoresStock := cacheaside.Policy{IgnoreColumns: []string{"stock"}, TTL: time.Second}
		ignoring := must(cacheaside.ByID[item, int64](s.cache, ignoresStock))
		answer := func(tx *gorm.DB, arg any) (texts []string, err error) {
			err = tx.Raw("SELECT ? FROM items WHERE id = 1", arg).Scan(&texts).Error
			return texts, err
		}
		for name, load := range map[string]func(*gorm.DB, int) ([]string, error){
			"first-argument": func(tx *gorm.DB, _ int) ([]string, error) { return answer(tx, minute().Unix()) },
			"later-time": func(tx *gorm.DB, _ int) ([]string, error) {
				must(answer(tx, 0))
				return answer(tx, minute())
			},
			"order": func(tx *gorm.DB, _ int) ([]string, error) {
				must(answer(tx, 0))
				texts := []string{"a", "b"}
				texts[0], texts[minute().Minute()%2] = texts[minute().Minute()%2], texts[0] // as a map's may change
				return texts, nil
			},
			"func": func(tx *gorm.DB, _ int) ([]string, error) {
				must(answer(tx, 0))
				return []string{fmt.Sprint(must(clock.Get(tx.Statement.Context, 0)))}, nil
			},
			"ignored-column": func(tx *gorm.DB, _ int) ([]string, error) {
				return []string{fmt.Sprint(must(ignoring.Get(tx.Statement.Context, 2)).Stock)}, nil
			},
		} {
			query := must(cacheaside.Query(s.cache, name, load, plain))
			before := must(query.Get(ctx, 0))
			time.Sleep(time.Minute)
			if name == "ignored-column" {
				check(t, s.Model(&item{ID: 2}).UpdateColumn("stock", 7).Error)
			}
			got, err := query.Get(ctx, 0)
			want(t, name, fmt.Sprint(got, err, query.Stats().Hits), fmt.Sprint(before, nil, 1))
			want(t, name+" has changed", slices.Equal(must(query.Get(cacheaside.Bypass(ctx), 0)), before), false)
		}
	})
}

func TestClosedPoolIsNoticed(t *testing.T) {
	t.Parallel()
	bubble(t, 1, func(t *testing.T, w *world) {
		log, provider := &testutil.Log{}, &promtext.Provider{}
		n := w.node(cacheaside.Options{Logger: log.Logger(), MeterProvider: provider}, plain)
		n.stock(1)
		time.Sleep(30 * time.Second) // an idle instance notices too
		want(t, "before", n.cache.Stats().Degraded || n.cache.Stats().PoolClosed, false)
		check(t, must(n.db.DB()).Close())
		check(t, w.handle().Model(&item{ID: 1}).Update("stock", 7).Error)
		time.Sleep(1100 * time.Millisecond)
		want(t, "logged", log.Count("pool has been closed"), 1)
		wantError(t, failure(n.Get(t.Context(), 1)), "database is closed")
		stats := n.cache.Stats()
		want(t, "in Stats", stats.Degraded && stats.PoolClosed && n.Stats().Uncached["closed pool"] == 1, true)
		want(t, "in the metrics", strings.Count(provider.String(), `ginshield_degraded{component="cacheaside"} 1`), 1)
		cachetest.Ready(t, n.cache)
	})
}
