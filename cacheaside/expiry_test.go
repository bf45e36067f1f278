package cacheaside_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

const loadTime = 200 * time.Millisecond

// counter is a lookup whose value is the number of the load that made it.
type counter struct {
	*cacheaside.Lookup[int64, string]
	db      *gorm.DB
	loads   atomic.Int64
	failing atomic.Bool
}

var errDatabase = errors.New("the database is down")

func newCounter(w *world, policy cacheaside.Policy) *counter {
	db, cache := w.open(defaults)
	c := &counter{db: db}
	policy.TTL, policy.Jitter, policy.DependsOn = time.Minute, cacheaside.NoJitter, onItems.DependsOn
	policy.CheckRate = cacheaside.NoChecks // checks would count as loads
	c.Lookup = must(cacheaside.Query(cache, "counter", func(*gorm.DB, string) (int64, error) {
		time.Sleep(loadTime)
		if c.failing.Load() {
			return 0, errDatabase
		}
		return c.loads.Add(1), nil
	}, policy))
	return c
}

type timed struct {
	value int64
	wait  time.Duration
}

func (c *counter) get(key string) timed {
	began := time.Now()
	value := must(c.Get(context.Background(), key))
	return timed{value, time.Since(began)}
}

// waiters reads a key from ten goroutines, and counts those that waited.
func (c *counter) waiters() int64 {
	var n atomic.Int64
	together(10, func(int) {
		if c.get("k").wait > 0 {
			n.Add(1)
		}
	})
	time.Sleep(loadTime)
	synctest.Wait()
	return n.Load()
}

func TestWhoWaitsPastTheTTL(t *testing.T) {
	t.Parallel()
	for refresh, c := range map[cacheaside.Refresh]struct{ pastTTL, pastHardTTL int64 }{
		cacheaside.OnMiss:       {10, 10},
		cacheaside.ByOneCaller:  {1, 10},
		cacheaside.InBackground: {0, 10},
		cacheaside.NeverExpire:  {0, 0},
	} {
		bubble(t, 1, func(t *testing.T, w *world) {
			k := newCounter(w, cacheaside.Policy{Refresh: refresh})
			k.get("k")
			for expiry := range int64(10) {
				time.Sleep(61 * time.Second)
				want(t, "waiters past the TTL", k.waiters(), c.pastTTL)
				want(t, "the value after one reload", k.get("k"), timed{expiry + 2, 0})
			}
			time.Sleep(time.Hour)
			want(t, "waiters past the hard TTL", k.waiters(), c.pastHardTTL)

			node{db: k.db}.setStock(1, 5)
			want(t, "an invalidated value is never served", k.get("k"), timed{13, loadTime})
		})
	}
}

func TestStaleOnError(t *testing.T) {
	t.Parallel()
	for _, refresh := range []cacheaside.Refresh{cacheaside.ByOneCaller, cacheaside.InBackground} {
		for _, keep := range []bool{false, true} {
			bubble(t, 1, func(t *testing.T, w *world) {
				k := newCounter(w, cacheaside.Policy{Refresh: refresh, HardTTL: time.Hour, StaleOnError: keep})
				k.get("k")
				k.failing.Store(true)
				time.Sleep(2 * time.Minute)
				_, _ = k.Get(t.Context(), "k") // starts the reload that fails
				time.Sleep(time.Second)
				value, err := k.Get(t.Context(), "k")
				want(t, "served while the database fails", err == nil && value == 1, keep)
				time.Sleep(time.Hour)
				_, err = k.Get(t.Context(), "k")
				want(t, "fails past the hard TTL", errors.Is(err, errDatabase), true)
			})
		}
	}
}

func TestPinnedKeysNeverExpire(t *testing.T) {
	t.Parallel()
	bubble(t, 1, func(t *testing.T, w *world) {
		k := newCounter(w, plain)
		k.get("sale")
		k.get("other")
		k.Pin("sale")
		want(t, "just pinned", k.get("sale"), timed{1, 0})
		time.Sleep(time.Hour)
		want(t, "an hour later", k.get("sale"), timed{3, 0})
		time.Sleep(time.Second)
		want(t, "reloaded in the background", k.get("sale"), timed{4, 0})
		want(t, "another key", k.get("other"), timed{5, loadTime})
	})
}

func TestHotKeysShowAndAreReloadedBeforeTheyExpire(t *testing.T) {
	t.Parallel()
	bubble(t, 1, func(t *testing.T, w *world) {
		k := newCounter(w, cacheaside.Policy{HotKeys: 5})
		k.get("hot")
		k.get("cold")
		for range 3000 {
			time.Sleep(100 * time.Millisecond)
			want(t, "wait", k.get("hot").wait, 0)
		}
		want(t, "loads in five minutes", k.loads.Load(), 2+6)
		hot := k.Stats().HotKeys
		want(t, "hot keys", len(hot) == 1 && hot[0].Key == "hot", true)
		time.Sleep(time.Minute)
		want(t, "hot keys after a quiet minute", len(k.Stats().HotKeys), 0)
	})
}

func TestNullMarkerHasItsOwnTTL(t *testing.T) {
	t.Parallel()
	bubble(t, 1, func(t *testing.T, w *world) {
		n := w.node(defaults, cacheaside.Policy{TTL: time.Hour, NullTTL: 10 * time.Second})
		read := func() { n.stock(1); n.stock(99) }
		read()
		time.Sleep(7 * time.Second)
		read()
		want(t, "queries inside both TTLs", w.queries.Load(), 2)
		time.Sleep(4 * time.Second)
		read()
		want(t, "queries past the null TTL", w.queries.Load(), 3)
	})
}

func TestEntriesFilledTogetherExpireSpreadOut(t *testing.T) {
	t.Parallel()
	const rows, ttl = 10_000, 1000 * time.Minute
	w := onRedis(t, rows)
	n := w.node(defaults, cacheaside.Policy{TTL: ttl})
	want(t, "warmed", must(n.Warm(t.Context(), cacheaside.WarmUp[int64]{Keys: upTo(rows)})), rows)
	var tenths [10]int
	listTTLs := `local ttls = {} for i, key in ipairs(redis.call('keys', '*:e:*}')) do ` +
		`ttls[i] = redis.call('ttl', key) end return ttls`
	left := must(w.redis.Eval(t.Context(), listTTLs, nil).Int64Slice())
	for _, seconds := range left {
		cut := 1 - float64(seconds)/ttl.Seconds()
		if cut < 0 || cut > 0.201 {
			t.Fatalf("a TTL of %d s is outside the window", seconds)
		}
		tenths[min(int(cut/0.02), 9)]++
	}
	for _, count := range tenths {
		if count < 800 || count > 1200 {
			t.Errorf("entries in each tenth of the window: %v", tenths)
		}
	}
}

func TestWarm(t *testing.T) {
	t.Parallel()
	onEither(t, 1500, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		var reports [][2]int
		held, release := w.holdNextQuery()
		go func() { // a write lands between the first batch's query and its fill
			<-held
			held, resume := w.holdNextQuery()
			release()
			<-held
			n.setStock(1500, 7)
			resume()
		}()
		found := must(n.Warm(t.Context(), cacheaside.WarmUp[int64]{
			Scope:    func(db *gorm.DB) *gorm.DB { return db.Order("id DESC").Limit(700) },
			Progress: func(done, total int) { reports = append(reports, [2]int{done, total}) },
		}))
		want(t, "found", found, 700)
		want(t, "progress", [2][2]int(reports), [2][2]int{{500, 700}, {700, 700}})
		want(t, "stock", n.stock(801), 801)
		want(t, "queries: the keys and two batches", w.queries.Load(), 3)
		want(t, "the row written meanwhile", n.stock(1500), 7)

		ctx, cancel := context.WithCancel(t.Context())
		found, err := n.Warm(ctx, cacheaside.WarmUp[int64]{Keys: upTo(800), Progress: func(int, int) { cancel() }})
		want(t, "cancelled after one batch", found == 500 && errors.Is(err, context.Canceled), true)
	})
}

func TestNearCache(t *testing.T) {
	t.Parallel()
	w := onRedis(t, 3)
	policy := cacheaside.Policy{Near: cacheaside.NearAll, Bloom: filtered.Bloom}
	a, b := w.node(defaults, policy), w.node(defaults, policy)
	worker, _ := w.open(defaults)
	nearHit := func(n node, id, stock int64) func() bool {
		return func() bool {
			before := n.Stats().NearHits
			return n.stock(id) == stock && n.Stats().NearHits > before
		}
	}
	for stock := range int64(20) {
		a.setStock(1, stock)
		want(t, "an instance's own write", a.stock(1), stock)
		testutil.Eventually(t, "the other has it in process", nearHit(b, 1, stock))
		testutil.Eventually(t, "the writer has it in process", nearHit(a, 1, stock))
	}
	check(t, worker.Create(&item{ID: 9, Stock: 9}).Error)
	testutil.Eventually(t, "a worker's insert shows", nearHit(b, 9, 9))

	// Redis now holds every call back. The near cache and the filter need none.
	check(t, w.redis.Do(t.Context(), "client", "pause", 2000).Err())
	want(t, "answered in process", nearHit(b, 1, 19)() && b.stock(12345) == missing && b.Stats().Filtered > 0, true)
	testutil.Eventually(t, "the near cache turns off without the feed", func() bool { return !nearHit(b, 1, 19)() })
}

func TestNearCacheForHotKeysOnly(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, cacheaside.Policy{Near: cacheaside.NearHot})
	for range 5 {
		n.stock(1)
	}
	want(t, "near hits of a cold key", n.Stats().NearHits, 0)
	for range 100 {
		n.stock(2)
	}
	want(t, "near hits of a hot key", n.Stats().NearHits > 80, true)
}
