package cacheaside_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
)

func layersOf(ctx context.Context, read func(context.Context)) string {
	var layers []cacheaside.Layer
	read(cacheaside.Observe(ctx, func(l cacheaside.Layer) { layers = append(layers, l) }))
	return fmt.Sprint(layers)
}

func TestObserveTellsWhichLayerAnswered(t *testing.T) {
	t.Parallel()
	get := func(n node, ids ...int64) func(context.Context) {
		return func(ctx context.Context) { must(n.GetMany(ctx, ids)) }
	}
	synctest.Test(t, func(t *testing.T) {
		w := inProcess(t, 3)
		n := w.node(defaults, plain)
		want(t, "misses", layersOf(t.Context(), get(n, 1, 99)), "[database database]")
		want(t, "hits", layersOf(t.Context(), get(n, 1, 99, 2)), "[store null_marker database]")
		want(t, "bypassed", layersOf(cacheaside.Bypass(t.Context()), get(n, 1)), "[database]")

		outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (item, error) {
			return n.Get(tx.Statement.Context, id)
		}, plain))
		want(t, "nested", layersOf(t.Context(), func(ctx context.Context) { must(outer.Get(ctx, 1)) }), "[database]")

		scoped := func(ctx context.Context) {
			check(t, n.db.WithContext(ctx).Scopes(n.cache.Scope(plain)).Take(&item{}, 3).Error)
		}
		want(t, "a scope", layersOf(t.Context(), scoped)+layersOf(t.Context(), scoped), "[database][store]")

		near := w.node(defaults, cacheaside.Policy{Near: cacheaside.NearAll, Bloom: filtered.Bloom})
		near.stock(1)
		want(t, "near", layersOf(t.Context(), get(near, 1, 98)), "[near_cache filter]")

		stale := w.node(defaults, cacheaside.Policy{TTL: time.Minute, Refresh: cacheaside.ByOneCaller})
		stale.stock(1)
		time.Sleep(90 * time.Second)
		want(t, "the caller who reloads", layersOf(t.Context(), get(stale, 1)), "[database]")
	})
}

func TestFilterThatNeverLagsAsksRedisInSpiteOfANearCache(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		policy := cacheaside.Policy{Near: cacheaside.NearHot, Bloom: cacheaside.Bloom{Keys: 1000, NeverLags: true}}
		writer, reader := w.node(defaults, policy), w.node(defaults, policy)
		time.Sleep(2 * time.Second)
		readAbsent := func(ctx context.Context) { _, _ = reader.Get(ctx, 9) }
		want(t, "an absent key", layersOf(t.Context(), readAbsent), "[filter]")
		check(t, writer.db.Create(&item{ID: 9, Stock: 9}).Error)
		want(t, "the new row, before the reader's feed has it", reader.stock(9), 9)
	})
}
