package cacheaside_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/example/promtext"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestEachMissHasItsReason(t *testing.T) {
	t.Parallel()
	ofEitherKind(t, func(t *testing.T, declare kind) {
		w := onRedis(t, 3)
		n := w.nodeOf(declare, cacheaside.Options{MaxBytes: 1}, plain)
		brief := must(cacheaside.ByID[item, int64](n.cache, cacheaside.Policy{TTL: 20 * time.Millisecond}))
		testutil.Eventually(t, "an entry is evicted", func() bool {
			w.redis.Del(t.Context(), testutil.Keys(t, w.redis, "ginshield:e:*}")...)
			n.stock(1)
			return n.Stats().MissReasons.Evicted > 0
		})
		w.awaitFills()
		n.setStock(1, 7)
		n.stock(1)
		want(t, "reasons", n.Stats().MissReasons, cacheaside.MissReasons{First: 1, Evicted: 1, Invalidated: 1})
		want(t, "tables", fmt.Sprint(n.Stats().InvalidatedBy, n.cache.Stats().Invalidations),
			"map[items:1] map[items:1]")
		want(t, "load time", n.Stats().LoadTime > 0, true)

		testutil.Eventually(t, "an entry expires", func() bool {
			must(brief.Get(t.Context(), 2))
			return brief.Stats().MissReasons.Expired > 0
		})
	})
}

func TestMissWhileRedisIsAwaySaysSo(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, link *testutil.Link) {
		n := w.node(cacheaside.Options{Budget: 100 * time.Millisecond}, plain)
		defer link.Freeze()()
		n.stock(1)
		want(t, "reasons", n.Stats().MissReasons, cacheaside.MissReasons{Unavailable: 1})
	})
}

func TestMissNamesTheTableThatWasWritten(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	check(t, db.Exec("INSERT INTO item_tags (item_id, tag_id) VALUES (1, 1)").Error)
	query := must(cacheaside.Query(cache, "tagged", func(tx *gorm.DB, id int64) (row item, err error) {
		err = tx.Preload("Tags").Take(&row, id).Error
		return row, err
	}, plain))
	byID := must(cacheaside.ByID[item, int64](cache, cacheaside.Policy{DependsOn: []any{&cachetest.Tag{}}}))
	for _, write := range []string{
		"SELECT 1",
		"UPDATE tags SET name = 'a' WHERE id = 1",
		"UPDATE tags SET name = 'b' WHERE id = 1",
		"DELETE FROM item_tags",
		"",
	} {
		if write == "" {
			check(t, query.Invalidate(t.Context(), 1))
		} else {
			check(t, db.Exec(write).Exec("UPDATE items SET stock = 0 WHERE id = 2").Error)
		}
		must(query.Get(t.Context(), 1))
		must(byID.Get(t.Context(), 1))
	}
	want(t, "a Query", fmt.Sprint(query.Stats().InvalidatedBy), "map[*:1 item_tags:1 tags:2]")
	want(t, "ByID", fmt.Sprint(byID.Stats().InvalidatedBy), "map[item_tags:1 tags:2]")
}

func TestTwoCachesPublishSeriesOfTheirOwn(t *testing.T) {
	t.Parallel()
	provider := &promtext.Provider{}
	for range 2 {
		inProcess(t, 1).node(cacheaside.Options{MeterProvider: provider}, plain).stock(1)
	}
	for _, labels := range []string{`lookup="items.id"`, `lookup="items.id",prefix="ginshield"`} {
		series := "ginshield_cache_misses_total{" + labels + `,reason="first"} 1`
		want(t, labels, strings.Count(provider.String(), series), 1)
	}
}
