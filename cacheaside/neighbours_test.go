package cacheaside_test

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// One table's trouble, or one key's, must cost the others nothing.

type (
	tag   = cachetest.Tag
	maker = cachetest.Maker
)

func TestFloodOfInsertsIntoOneTableSparesTheOthers(t *testing.T) {
	t.Parallel()
	onEither(t, 100, func(t *testing.T, w *world) {
		n := w.nodeOf(byQuery, defaults, plain)
		must(cacheaside.ByID[tag, int64](n.cache, plain))
		must(n.Warm(t.Context(), cacheaside.WarmUp[int64]{Keys: upTo(100)}))
		for range 12 { // more than the log holds, in parts that it records row by row
			check(t, n.db.Exec("INSERT INTO tags (name) VALUES ('')"+strings.Repeat(",('')", 9999)).Error)
		}
		must(n.GetMany(t.Context(), upTo(100)))
		want(t, "hits", n.Stats().Hits, 100)
	})
}

func TestLoadsThatWaitOnALockedTableLeaveRoomForTheOthers(t *testing.T) {
	t.Parallel()
	onEitherSimulated(t, 1, func(t *testing.T, w *world) {
		db, cache := w.open(defaults)
		items := node{must(cacheaside.ByID[item, int64](cache, plain)), db, cache}
		unlocked := make(chan struct{})
		defer close(unlocked)
		tags := must(cacheaside.Query(cache, "tag", func(tx *gorm.DB, id int64) (found []tag, err error) {
			<-unlocked
			return found, tx.Find(&found, id).Error
		}, plain))

		ctx, leave := context.WithTimeout(t.Context(), time.Second)
		defer leave()
		together(40, func(i int) { _, _ = tags.Get(ctx, int64(i)) })
		began := time.Now()
		want(t, "stock", items.stock(1), 1)
		want(t, "its wait", time.Since(began), 0)
	})
}

func TestCommitInAnotherTableDoesNotStopTheSharingOfLoads(t *testing.T) {
	t.Parallel()
	onEitherSimulated(t, 1, func(t *testing.T, w *world) {
		n := w.nodeOf(byQuery, defaults, plain)
		must(cacheaside.ByID[maker, int64](n.cache, plain))
		n.stock(2)                                           // so that its needs are met
		check(t, n.db.Connection(func(conn *gorm.DB) error { // a write here opens its intent at once
			return conn.Transaction(func(tx *gorm.DB) error {
				err := tx.Create(&maker{ID: 1}).Error
				before := w.queries.Load()
				held, release := w.holdNextQuery()
				first := later(func() int64 { return n.stock(1) })
				<-held
				second := later(func() int64 { return n.stock(1) })
				synctest.Wait()
				release()
				want(t, "stocks and queries", [3]int64{<-first, <-second, w.queries.Load() - before}, [3]int64{1, 1, 1})
				return err
			})
		}))
	})
}

func byFunc(cache *cacheaside.Cache, policy cacheaside.Policy) (*cacheaside.Lookup[item, int64], error) {
	return cacheaside.Func(cache, "item", func(_ context.Context, id int64) (item, error) {
		return item{ID: id}, nil
	}, policy)
}

func TestInvalidateOfOneKeySparesItsNeighbours(t *testing.T) {
	t.Parallel()
	for name, declare := range map[string]kind{"ByID": cacheaside.ByID[item, int64], "Query": byQuery, "Func": byFunc} {
		t.Run(name, func(t *testing.T) {
			onEither(t, 40, func(t *testing.T, w *world) {
				n := w.nodeOf(declare, defaults, plain)
				must(n.Warm(t.Context(), cacheaside.WarmUp[int64]{Keys: upTo(40)}))
				check(t, n.Invalidate(t.Context(), 7))
				must(n.GetMany(t.Context(), upTo(40)))
				want(t, "hits and misses", [2]int64{n.Stats().Hits, n.Stats().Misses}, [2]int64{39, 1})
			})
		})
	}
}

func TestWriteThatChangesNothingInvalidatesNothing(t *testing.T) {
	t.Parallel()
	onEitherSimulated(t, 1, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		n.stock(1)
		tx := n.db.Begin()
		node{db: tx}.setStock(1, 50)
		check(t, tx.Rollback().Error)
		check(t, n.db.Model(&item{ID: 1}).Where("stock > 5").Update("stock", 0).Error)
		time.Sleep(time.Second)
		want(t, "stock and hits", [2]int64{n.stock(1), n.Stats().Hits}, [2]int64{1, 1})
	})
}
