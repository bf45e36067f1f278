package cacheaside_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestSampledCheckFindsOnlyRealDifferences(t *testing.T) {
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
		before, after func(*world, node) // the hit
		differed      int64
	}{
		"no write":               {byQuery, checked, 1, nothing, nothing, 0},
		"an unseen update":       {cacheaside.ByID[item, int64], checked, 1, outside("UPDATE items SET sku = 'private' WHERE id = 1"), nothing, 1},
		"one under a near cache": {byQuery, cacheaside.Policy{CheckRate: 1, Near: cacheaside.NearAll}, 1, outside("DELETE FROM items"), nothing, 1},
		"a row the filter lacks": {byQuery, cacheaside.Policy{CheckRate: 1, Bloom: filtered.Bloom}, 9, outside("INSERT INTO items (id) VALUES (9)"), nothing, 1},
		"a write that shows late": {byQuery, checked, 1, outside("UPDATE items SET stock = 7"), func(w *world, n node) {
			check(w.t, n.Invalidate(w.t.Context(), 1))
		}, 0},
		"a value that has the time": {changing, checked, 1, nothing, nothing, 0},
		"an ignored column":         {byQuery, cacheaside.Policy{CheckRate: 1, IgnoreColumns: []string{"stock", "updated_at"}}, 1, own, nothing, 0},
		"an age that is allowed":    {byQuery, cacheaside.Policy{CheckRate: 1, MaxStale: time.Minute}, 1, own, nothing, 0},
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
