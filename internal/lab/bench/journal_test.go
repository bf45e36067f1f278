package bench

import (
	"fmt"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/lab/servers"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/journaltest"
)

func onEachDatabase(b *testing.B, run func(b *testing.B, database cachetest.Database)) {
	b.Run("SQLite", func(b *testing.B) { run(b, testutil.SQLite) })
	b.Run("PostgreSQL", func(b *testing.B) { run(b, servers.Postgres(b)) })
	b.Run("MariaDB", func(b *testing.B) { run(b, servers.MariaDB(b)) })
	b.Run("MySQL", func(b *testing.B) { run(b, servers.MySQL(b)) })
}

// cachedItems is a table with a ByID lookup, and another program's handle on it.
type cachedItems struct {
	*cachetest.Fleet
	db   *gorm.DB
	byID *cacheaside.Lookup[item, int64]
}

func newCachedItems(b *testing.B, database cachetest.Database, triggers bool) cachedItems {
	f := cachetest.NewFleet(b, database, 1000)
	if triggers {
		must(0, cacheaside.InstallTriggers(f.Truth, &item{}))
	}
	db := testutil.Connect(b, f.Connect(), gorm.Config{})
	cache := cachetest.Open(b, db, f.Redis, cacheaside.Options{})
	byID := must(cacheaside.ByID[item, int64](cache, cacheaside.Policy{TTL: time.Hour, NullTTL: time.Hour}))
	return cachedItems{Fleet: f, db: db, byID: byID}
}

func timed(work func()) time.Duration {
	began := time.Now()
	work()
	return time.Since(began).Round(time.Microsecond)
}

// BenchmarkTriggers takes turns between a table without triggers and one with them.
func BenchmarkTriggers(b *testing.B) {
	onEachDatabase(b, func(b *testing.B, database cachetest.Database) {
		sides := [2]cachedItems{newCachedItems(b, database, false), newCachedItems(b, database, true)}
		var own, outside [2][]time.Duration
		for n := range 2000 {
			for i, side := range sides {
				own[i] = append(own[i], timed(func() { restock(side.db, "id = ?", 1+n%1000) }))
				outside[i] = append(outside[i], timed(func() { restock(side.Truth, "id = ?", 1+n%1000) }))
			}
		}
		fmt.Printf("%s: the app's UPDATE takes %v, and %v with triggers; another program's %v and %v\n",
			b.Name(), median(own[0]), median(own[1]), median(outside[0]), median(outside[1]))
	})
}

// BenchmarkJournalSize has another program update rows one by one, as fast as it can.
func BenchmarkJournalSize(b *testing.B) {
	onEachDatabase(b, func(b *testing.B, database cachetest.Database) {
		const seconds = 30
		c, writes, largest := newCachedItems(b, database, true), 0, int64(0)
		for began := time.Now(); time.Since(began) < seconds*time.Second; writes++ {
			restock(c.Truth, "id = ?", 1+writes%1000)
			if writes%200 == 0 {
				largest = max(largest, journaltest.Backlog(c.Truth))
			}
		}
		fmt.Printf("%s: %d writes a second, and at most %d rows in the journal\n", b.Name(), writes/seconds, largest)
	})
}

func BenchmarkBulkLoad(b *testing.B) {
	onEachDatabase(b, func(b *testing.B, database cachetest.Database) {
		const last = 1_999_999
		load := func(c cachedItems) time.Duration {
			took := timed(func() { must(0, c.Truth.Exec(journaltest.BulkInsert(6)).Error) })
			return took.Round(100 * time.Millisecond)
		}
		without, c := load(newCachedItems(b, database, false)), newCachedItems(b, database, true)
		shows := func() bool { return len(must(c.byID.GetMany(b.Context(), []int64{last}))) == 1 }
		shows()
		with := load(c)
		commands := journaltest.Commands(b, c.Redis)
		await := func(done func() bool) time.Duration {
			return timed(func() {
				for !done() {
					time.Sleep(100 * time.Millisecond)
				}
			}).Round(100 * time.Millisecond)
		}
		shown, pruned := await(shows), await(func() bool { return journaltest.Backlog(c.Truth) == 0 })
		fmt.Printf("%s: 1,000,000 rows take %v, and %v with triggers; "+
			"they show after %v, and are pruned %v later, at %d Redis commands\n",
			b.Name(), without, with, shown, pruned, journaltest.Commands(b, c.Redis)-commands)
	})
}
