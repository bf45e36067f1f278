package querytest

import (
	"cmp"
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

var seeds = flag.Uint64("query-seeds", 0, "the number of seeds in each differential test, in place of its own")

// Differential caches random queries, and makes random writes. After each write,
// every answer must equal the database's.
func Differential(t *testing.T, database cachetest.Database, d Deployment, rounds uint64) {
	for seed := range cmp.Or(*seeds, rounds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			differential(t, NewStore(t, database, d, 10), generator{rand.New(rand.NewPCG(seed, 11))})
		})
	}
}

func differential(t *testing.T, s *Store, g generator) {
	const queries, writes = 60, 100
	loaders, texts, keys := make([]Loader, queries), make([]string, queries), make([]int, queries)
	for i := range loaders {
		loaders[i], texts[i] = g.query()
		keys[i] = i
	}
	lookup := cachetest.Must(cacheaside.Query(s.Cache, "random", func(tx *gorm.DB, i int) (string, error) { return loaders[i](tx) }, s.Policy))
	log := statementLog{Interface: logger.Discard}
	answers, changes := make([]string, queries), 0
	for range writes {
		cached := cachetest.Must(lookup.GetMany(t.Context(), keys))
		for i, load := range loaders {
			want := cachetest.Must(load(s.Truth))
			if cached[i] != want {
				t.Fatalf("after%s\nthe query %s\nis cached as\n%s\nand the database has\n%s", log.text, texts[i], cached[i], want)
			}
			if answers[i] != want {
				answers[i], changes = want, changes+1
			}
		}
		log.text = ""
		_ = g.write(oneOf(g, s.Writers...).Session(&gorm.Session{Logger: &log})) // one that fails must be harmless too
	}
	stats := lookup.Stats()
	t.Logf("%d reads, %d changed answers, %d loads", queries*writes, changes, stats.Loads)
	if changes < queries+writes/2 || stats.Loads > queries*writes*2/3 || len(stats.WholeTables) > 0 {
		t.Errorf("too few changes or hits to prove anything; whole tables: %v", stats.WholeTables)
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
func Run(t *testing.T, database cachetest.Database, rounds uint64) {
	d := Deployment{Redis: testutil.Client(t, testutil.AnyRedis(t))}
	t.Run("Precision", func(t *testing.T) { Precision(t, database, d) })
	t.Run("Opaque", func(t *testing.T) { Opaque(t, database, d) })
	t.Run("Unusual", func(t *testing.T) { Unusual(t, database, d) })
	t.Run("Cascades", func(t *testing.T) { Cascades(t, database, d) })
	t.Run("Differential", func(t *testing.T) { Differential(t, database, d, rounds) })
}
