package querytest

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

var seeds = flag.Uint64("query-seeds", 1, "the number of seeds in each differential test")

// Differential caches random queries, and makes random writes. After each write,
// every answer must equal the database's.
func Differential(t *testing.T, database cachetest.Database, d Deployment) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			differential(t, NewStore(t, database, d, 10), generator{rand.New(rand.NewPCG(seed, 11))})
		})
		// Only the first seed verifies hits. That doubles the time, and differential compares each answer anyway.
		d.Options.VerifyHits = false
	}
}

func differential(t *testing.T, s *Store, g generator) {
	const count = 60
	writes := 100
	if testing.Short() {
		writes = 40
	}
	queries, keys := make([]randomQuery, count), make([]int, count)
	for i := range queries {
		queries[i], keys[i] = g.query(), i
	}
	load := func(tx *gorm.DB, i int) (string, error) { return queries[i].load(tx) }
	lookup := cachetest.Must(cacheaside.Query(s.Cache, "random", load, s.Policy))
	scoped, batches := s.Cache.Scope(s.Policy).On(s.Writers[0]), newBatches(s)
	log := statementLog{Interface: logger.Discard}
	same := func(what, cached, want string) {
		if cached != want {
			t.Fatalf("after%s\n%s\nis cached as\n%s\nand the database has\n%s", log.text, what, cached, want)
		}
	}
	answers, changes := make([]string, count), 0
	for range writes {
		cached := cachetest.Must(lookup.GetMany(t.Context(), keys))
		for i, q := range queries {
			want := cachetest.Must(q.load(s.Truth))
			same("the query "+q.text, cached[i], want)
			if answers[i] != want {
				answers[i] = want
				changes++
			}
			if i%3 == 0 { // only a third, since a scope's loads run one after another
				same("in a scope, "+q.text, cachetest.Must(q.scoped(scoped)), cachetest.Must(q.scoped(s.Truth)))
			}
		}
		for name, read := range batches {
			cached, want := read(t.Context())
			same(name, cached, want)
		}
		log.text = ""
		// The error is ignored, since a write that fails must be harmless too.
		_ = g.write(oneOf(g, s.Writers...).Session(&gorm.Session{Logger: &log}))
	}
	stats, scope := lookup.Stats(), s.Cache.Stats().Lookups["(scope)"]
	t.Logf("%d reads, %d changed answers, %d loads; a scope's %d hits and %d loads",
		count*writes, changes, stats.Loads, scope.Hits+scope.NearHits, scope.Loads)
	if changes < count+writes/2 || stats.Loads > int64(count*writes*2/3) || len(stats.WholeTables) > 0 {
		t.Errorf("too few changes or hits to prove anything; whole tables: %v", stats.WholeTables)
	}
	if scope.Hits+scope.NearHits+scope.NullHits < scope.Loads/2 || len(scope.Uncached) > 0 {
		t.Errorf("too few hits in the scope to prove anything: %+v", scope)
	}
}

// statementLog keeps the SQL that GORM has sent.
type statementLog struct {
	logger.Interface
	text string
}

func (l *statementLog) Trace(_ context.Context, _ time.Time, statement func() (string, int64), err error) {
	sql, rows := statement()
	l.text += fmt.Sprintf("\n  %s (%d rows, %v)", sql, rows, err)
}

// Run runs all the tests of this package on a database, with a worker on Redis.
func Run(t *testing.T, database cachetest.Database) {
	d := Deployment{Redis: testutil.Client(t, testutil.AnyRedis(t))}
	// Batches runs without VerifyHits, since there a key's value may depend on the other keys of its batch.
	t.Run("Batches", func(t *testing.T) { Batches(t, database, d) })
	d.Options.VerifyHits = true
	t.Run("Precision", func(t *testing.T) { Precision(t, database, d) })
	t.Run("Opaque", func(t *testing.T) { Opaque(t, database, d) })
	t.Run("Unusual", func(t *testing.T) { Unusual(t, database, d) })
	t.Run("Scope", func(t *testing.T) { Scope(t, database, d) })
	t.Run("Cascades", func(t *testing.T) { Cascades(t, database, d) })
	t.Run("Differential", func(t *testing.T) { Differential(t, database, d) })
}
