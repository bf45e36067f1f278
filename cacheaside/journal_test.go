package cacheaside_test

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
	"github.com/redis/go-redis/v9"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/journaltest"
)

// threeWrites updates row 1, deletes row 2 and inserts row 9. threeStocks reads those rows.
func threeWrites(db *gorm.DB) error {
	return errors.Join(
		db.Model(&item{ID: 1}).Update("stock", 50).Error,
		db.Unscoped().Delete(&item{}, 2).Error,
		db.Create(&item{ID: 9, Stock: 9}).Error,
	)
}

func (n node) threeStocks() [3]int64 { return [3]int64{n.stock(1), n.stock(2), n.stock(9)} }

var beforeWrites, afterWrites = [3]int64{1, 2, missing}, [3]int64{50, missing, 9}

// checkHeardInASecond has db make the three writes. They must cost the reader no other row, and no scan.
func checkHeardInASecond(t *testing.T, db *gorm.DB, reader node) {
	want(t, "before", reader.threeStocks(), beforeWrites)
	reader.stock(3)
	before := reader.Stats()
	check(t, threeWrites(db))
	time.Sleep(time.Second)
	want(t, "another row", reader.stock(3), 3)
	want(t, "its loads", reader.Stats().Loads, before.Loads)
	want(t, "after", reader.threeStocks(), afterWrites)
	want(t, "scans", reader.Stats().FilterScans, before.FilterScans)
}

func TestOutsideWritesShowWithinASecond(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		test := func(t *testing.T, w *world) {
			check(t, cacheaside.InstallTriggers(w.outside, &item{}))
			checkHeardInASecond(t, w.outside, w.nodeOf(declare, defaults, filtered))
		}
		synctest.Test(t, func(t *testing.T) { test(t, inProcess(t, 3)) })
		onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) { test(t, w) })
	})
}

func TestInstanceThatIsCutOffIsHeardWithinASecond(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
			w, writersLink := inProcess(t, 3), connect()
			check(t, cacheaside.InstallJournal(w.outside))
			w.redis = connect().Client
			reader := w.nodeOf(declare, defaults, filtered)
			reader.stock(3) // a query's first load tells the writers what to report
			// Turns expire by Redis's clock, so the writer must not have the turn to read.
			turn := journaltest.ReadTurn(t, w.redis)
			check(t, w.redis.Set(t.Context(), turn, "another 0", 0).Err())
			db := w.handle()
			cachetest.Open(t, db, writersLink.Client, cacheaside.Options{Budget: testutil.DefaultBudget})
			defer writersLink.Freeze()()
			check(t, w.redis.Del(t.Context(), turn).Err())
			checkHeardInASecond(t, db, reader)
		})
	})
}

func TestOutsideWritesReachMemcached(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	check(t, cacheaside.InstallTriggers(w.outside, &item{}))
	opts := cacheaside.Options{Memcached: memcache.New(testutil.Memcached(t).Addr)}
	a, b := w.node(opts, plain), w.node(opts, plain)
	want(t, "before", a.threeStocks(), beforeWrites)
	check(t, threeWrites(w.outside))
	testutil.Eventually(t, "both see the writes", func() bool {
		return a.threeStocks() == afterWrites && b.threeStocks() == afterWrites
	})
}

func TestOneLogLineSaysWhatAJournalWouldGive(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var log testutil.Log
		w := inProcess(t, 3)
		w.node(cacheaside.Options{Logger: log.Logger()}, plain)
		time.Sleep(time.Minute)
		check(t, cacheaside.InstallJournal(w.outside))
		w.node(cacheaside.Options{Logger: log.Logger()}, plain)
		want(t, "lines", log.Count("InstallJournal"), 1)
	})
}

func TestTriggersThatGORMsMigratorDropsAreReported(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var log testutil.Log
		w := inProcess(t, 3)
		check(t, cacheaside.InstallTriggers(w.outside, &item{}))
		n := w.node(cacheaside.Options{Logger: log.Logger()}, filtered)
		check(t, w.outside.Migrator().AlterColumn(&item{}, "stock")) // it copies the table
		want(t, "before", n.threeStocks(), beforeWrites)
		check(t, threeWrites(w.outside))
		time.Sleep(time.Minute)
		want(t, "warnings", log.Count("triggers are missing"), 1)

		check(t, cacheaside.InstallTriggers(n.db, &item{}))
		want(t, "after", n.threeStocks(), afterWrites)
	})
}

func TestJournalCallsNameBadArguments(t *testing.T) {
	t.Parallel()
	_, sqlErr := cacheaside.JournalSQL(nil)
	for cause, err := range map[string]error{
		"InstallJournal: the *gorm.DB is nil": cacheaside.InstallJournal(nil),
		"JournalSQL: the *gorm.DB is nil":     sqlErr,
		"at least one table":                  cacheaside.InstallTriggers(inProcess(t, 1).outside),
	} {
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
}

// expireMembers stands in for Redis's clock, by which a silent member is found gone.
func expireMembers(t *testing.T, rdb *redis.Client) {
	const membership = "ginshield:{cache}:roll"
	for _, field := range must(rdb.HKeys(t.Context(), membership).Result()) {
		if strings.HasPrefix(field, "m:") {
			check(t, rdb.HSet(t.Context(), membership, field, "1 0").Err())
		}
	}
}

// Redis loses the announcement of two rows before the reader has heard it.
func TestFilterIsScannedAgainWhenRedisLosesKeysThatItHasNotHeard(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ noJournal, joinsLate, leaves bool }{
		"the writer stays":           {},
		"it has left":                {leaves: true},
		"it came and went unnoticed": {joinsLate: true, leaves: true},
		"there is no journal":        {noJournal: true},
	} {
		t.Run(name, func(t *testing.T) {
			testutil.OnSimulatedClock(t, func(t *testing.T, connect func() *testutil.Link) {
				w, readersLink := inProcess(t, 3), connect()
				if !c.noJournal {
					check(t, cacheaside.InstallJournal(w.outside))
				}
				w.redis = readersLink.Client
				reader := w.node(cacheaside.Options{Budget: time.Minute}, filtered)
				w.redis = connect().Client
				writer := sync.OnceValues(func() (*gorm.DB, *cacheaside.Cache) { return w.open(defaults) })
				if !c.joinsLate {
					writer()
				}
				time.Sleep(10 * time.Second)

				thaw := readersLink.Freeze()
				time.Sleep(2 * time.Second) // its read of the feed ends
				db, cache := writer()
				check(t, db.Create([]item{{ID: 8, SKU: "p8", Stock: 8}, {ID: 9, Stock: 9}}).Error)
				if c.leaves {
					check(t, cache.Close())
				}
				check(t, w.redis.FlushAll(t.Context()).Err())
				thaw()

				before := reader.Stats()
				for step := range 100 {
					want(t, "the new row", reader.stock(9), 9)
					time.Sleep(100 * time.Millisecond)
					if step == 50 && c.leaves {
						expireMembers(t, w.redis)
					}
				}
				want(t, "the new row that has no entry yet", reader.stock(8), 8)
				filteredBefore := reader.Stats().Filtered
				want(t, "no row", reader.stock(99), missing)
				want(t, "filtered", reader.Stats().Filtered-filteredBefore, 1)
				want(t, "it has scanned", reader.Stats().FilterScans > before.FilterScans, true)
			})
		})
	}
}
