package cacheaside_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/bradfitz/gomemcache/memcache"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

func misses(nodes ...node) (n int64) {
	for _, node := range nodes {
		n += node.Stats().Misses
	}
	return n
}

func TestColdKeyCostsOneQueryOnEightInstances(t *testing.T) {
	t.Parallel()
	stores := map[string]func(t *testing.T) (*world, cacheaside.Options){
		"redis": func(t *testing.T) (*world, cacheaside.Options) { return onRedis(t, 3), defaults },
		"memcached": func(t *testing.T) (*world, cacheaside.Options) {
			return inProcess(t, 3), cacheaside.Options{Memcached: memcache.New(testutil.Memcached(t).Addr)}
		},
	}
	for name, start := range stores {
		t.Run(name, func(t *testing.T) {
			w, opts := start(t)
			var nodes []node
			for range 8 {
				nodes = append(nodes, w.node(opts, plain))
			}
			_, release := w.holdNextQuery()
			together(1001, func(i int) {
				if i == 1000 {
					defer release()
					testutil.Eventually(t, "all callers wait", func() bool {
						return misses(nodes...) == 1000 || w.queries.Load() > 1
					})
					return
				}
				want(t, "stock", nodes[i%8].stock(2), 2)
			})
			want(t, "queries", w.queries.Load(), 1)
			nodes[0].setStock(2, 50)
			want(t, "after a write elsewhere", nodes[7].stock(2), 50)
		})
	}
}

func TestLoadThatOutlastsItsLeaseIsStillOneLoad(t *testing.T) {
	t.Parallel()
	w, opts := onRedis(t, 3), cacheaside.Options{LockTTL: 450 * time.Millisecond}
	a, b := w.node(opts, plain), w.node(opts, plain)
	held, release := w.holdNextQuery()
	first := later(func() int64 { return a.stock(1) })
	<-held
	ctx, cancel := context.WithTimeout(t.Context(), 5*opts.LockTTL)
	defer cancel()
	if _, err := b.Get(ctx, 1); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a waiter that gives up got %v", err)
	}
	release()
	want(t, "stock", <-first+b.stock(1), 2)
	want(t, "queries", w.queries.Load(), 1)
}

func TestAnotherInstanceTakesOverADeadHoldersLock(t *testing.T) {
	t.Parallel()
	w, opts := onRedis(t, 3), cacheaside.Options{LockTTL: 200 * time.Millisecond}
	survivor := w.node(opts, plain)
	w.redis = testutil.Client(t, w.redis.Options().Addr)
	doomed := w.node(opts, plain)
	held, release := w.holdNextQuery()
	defer release()
	later(func() error { _, err := doomed.Get(context.Background(), 1); return err })
	<-held
	w.redis.Close()
	want(t, "stock", survivor.stock(1), 1)
}

func TestWaiterLoadsAgainAfterALoadThatWasInvalidated(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	a, b := w.node(defaults, plain), w.node(defaults, plain)
	held, release := w.holdNextQuery()
	first := later(func() int64 { return a.stock(1) })
	<-held
	second := later(func() int64 { return b.stock(1) })
	testutil.Eventually(t, "it waits", func() bool { return misses(b) == 1 })
	a.setStock(1, 50)
	release()
	want(t, "the loader and the waiter", [2]int64{<-first, <-second}, [2]int64{1, 50})
	w.awaitFills() // the waiter's lock is from before the write, so later readers would not wait for it
	want(t, "later readers", [2]int64{a.stock(1), b.stock(1)}, [2]int64{50, 50})
	want(t, "queries", w.queries.Load(), 2)
}

func TestFailedLoadReachesItsWaitersAndCachesNothing(t *testing.T) {
	t.Parallel()
	broken := errors.New("broken")
	for name, fail := range map[string]func() error{
		"error": func() error { return broken },
		"panic": func() error { panic(broken) },
	} {
		t.Run(name, func(t *testing.T) {
			onEitherSimulated(t, 1, func(t *testing.T, w *world) {
				_, cache := w.open(cacheaside.Options{LockTTL: time.Hour}) // so a lock that is not freed hangs the test
				var calls atomic.Int64
				started := make(chan struct{})
				lookup := must(cacheaside.Query(cache, "q", func(*gorm.DB, int) (int, error) {
					if calls.Add(1) > 1 {
						return 7, nil
					}
					close(started)
					synctest.Wait()
					return 0, fail()
				}, onItems))
				together(20, func(i int) {
					if i > 0 {
						<-started
					}
					if _, err := lookup.Get(t.Context(), 1); err == nil || !strings.Contains(err.Error(), "broken") {
						t.Errorf("got %v", err)
					}
				})
				want(t, "the next load", must(lookup.Get(t.Context(), 1)), 7)
			})
		})
	}
}

func TestCancelledCallerDoesNotCancelASharedLoad(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	n := w.node(defaults, plain)
	held, release := w.holdNextQuery()
	ctx, cancel := context.WithCancel(t.Context())
	first := later(func() error { _, err := n.Get(ctx, 1); return err })
	<-held
	cancel()
	want(t, "the caller's error", <-first, context.Canceled)
	release()
	want(t, "stock", n.stock(1), 1)
	want(t, "queries", w.queries.Load(), 1)
}

// bubble runs a test in process, on a clock that moves only when all goroutines wait.
func bubble(t *testing.T, rows int, test func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) { test(t, inProcess(t, rows)) })
}

func TestLoadsAreBoundedAndTheRestAreShed(t *testing.T) {
	t.Parallel()
	bubble(t, 1, func(t *testing.T, w *world) {
		_, cache := w.open(cacheaside.Options{MaxLoads: 4, LoadWait: 1050 * time.Millisecond})
		var running, over, shed atomic.Int64
		lookup := must(cacheaside.Query(cache, "slow", func(_ *gorm.DB, key int) (int, error) {
			defer running.Add(-1)
			if running.Add(1) > 4 {
				over.Add(1)
			}
			time.Sleep(100 * time.Millisecond)
			return key, nil
		}, onItems))
		together(1000, func(i int) {
			if got, err := lookup.Get(t.Context(), i); errors.Is(err, cacheaside.ErrOverloaded) {
				shed.Add(1)
			} else {
				want(t, "value", must(got, err), i)
			}
		})
		want(t, "loads over the bound", over.Load(), 0)
		want(t, "shed", shed.Load(), 1000-4*11)
		want(t, "stats", [2]int64{lookup.Stats().Shed, cache.Stats().PeakLoads}, [2]int64{shed.Load(), 4})
	})
}

func TestWaitingMissesGoOutAsOneQuery(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 500, func(t *testing.T, w *world, _ *testutil.Link) {
		n := w.node(cacheaside.Options{MaxLoads: 1, LoadWait: time.Minute}, plain)
		held, release := w.holdNextQuery()
		first := later(func() int64 { return n.stock(500) })
		<-held
		together(500, func(i int) {
			if i == 0 {
				time.Sleep(time.Second) // by when all the others are waiting
				release()
				return
			}
			want(t, "stock", n.stock(int64(i)), int64(i))
		})
		<-first
		want(t, "queries", w.queries.Load(), 2)
	})
}

func TestGetManyTakesOneQueryAndAnotherInstanceOneRoundTrip(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 100, func(t *testing.T, w *world, link *testutil.Link) {
		n := w.node(defaults, cacheaside.Policy{Bloom: filtered.Bloom})
		n.stock(5)
		want(t, "rows", len(must(n.GetMany(t.Context(), append(upTo(120), 5, 6)))), 100)
		want(t, "queries", w.queries.Load(), 2)
		want(t, "round trips of 100 hits and 20 unknown keys", link.RoundTrips(func() {
			want(t, "stock", must(n.GetMany(t.Context(), upTo(120)))[77].Stock, 77)
		}), 0)
		other := w.node(defaults, plain)
		other.stock(5)
		trips := link.RoundTrips(func() { must(other.GetMany(t.Context(), upTo(100))) })
		want(t, "round trips of 100 hits in Redis", trips, 1)
		want(t, "hits there", other.Stats().Hits, 101)
		want(t, "queries", w.queries.Load(), 2)
	})
}

func TestFailingRowsAreNotAskedForAgain(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 1000)
	n := w.node(defaults, plain)
	check(t, w.outside.Exec("UPDATE items SET stock = 'no number'").Error)
	if _, err := n.GetMany(t.Context(), upTo(1000)); err == nil || !strings.Contains(err.Error(), "no number") {
		t.Errorf("got %v", err)
	}
	want(t, "queries", w.queries.Load(), 1)
}

func TestKeyThatTheDriverRefusesFailsOnlyItsLikes(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w := inProcess(t, 3)
		_, cache := w.open(cacheaside.Options{MaxLoads: 1})
		byID := must(cacheaside.ByID[item, uint64](cache, plain))
		held, release := w.holdNextQuery()
		first := later(func() error { return failure(byID.Get(t.Context(), 3)) })
		<-held
		together(101, func(i int) {
			switch id := uint64(i); {
			case i == 100:
				synctest.Wait()
				release()
			case i < 2:
				check(t, failure(byID.Get(t.Context(), id+1)))
			default:
				want(t, "a key past int64 fails", failure(byID.Get(t.Context(), 1<<63+id)) != nil, true)
			}
		})
		check(t, <-first)
		want(t, "queries: the first, the batch, and one for each shape of key", w.queries.Load(), 4)
	})
}

func TestLoaderMayCallAnotherLookupWithOneSlot(t *testing.T) {
	t.Parallel()
	onEither(t, 30, func(t *testing.T, w *world) {
		n := w.node(cacheaside.Options{MaxLoads: 1, LoadWait: time.Minute}, plain)
		load := func(tx *gorm.DB, id int64) (int64, error) {
			row, err := n.Get(tx.Statement.Context, id)
			return 2 * row.Stock, err
		}
		double := must(cacheaside.Query(n.cache, "double", load, plain))
		together(60, func(i int) {
			if id := int64(1 + i/2); i%2 == 0 {
				want(t, "double", must(double.Get(t.Context(), id)), 2*id)
			} else {
				want(t, "stock", n.stock(id), id)
			}
		})
	})
}

func TestLoadLeavesNothingOnTheHeap(t *testing.T) {
	t.Parallel()
	_, cache := inProcess(t, 1).open(defaults)
	var scanned weak.Pointer[item]
	stock := must(cacheaside.Query(cache, "stock", func(tx *gorm.DB, id int64) (int64, error) {
		row := new(item)
		scanned = weak.Make(row)
		err := tx.First(row, id).Error
		return row.Stock, err
	}, plain))
	for _, ctx := range []context.Context{t.Context(), cacheaside.Bypass(t.Context())} {
		must(stock.Get(ctx, 1))
		testutil.Eventually(t, "the row that GORM has scanned is collected", func() bool {
			runtime.GC()
			return scanned.Value() == nil
		})
	}
}
