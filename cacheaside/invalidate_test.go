package cacheaside_test

import (
	"errors"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestInvalidateSparesOtherRowsInEveryLookup(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		write string
		id    int64
		skus  []string
	}{
		"update": {"UPDATE items SET stock = 50 WHERE id = 1", 1, []string{"p1"}},
		"rename": {"UPDATE items SET sku = 'new' WHERE id = 1", 1, []string{"p1", "new"}},
		"new id": {"UPDATE items SET id = 1 + 8 WHERE id = 1", 0, []string{"p1"}},
		"delete": {"DELETE FROM items WHERE id = 1", 1, []string{"p1"}},
		"insert": {"INSERT INTO items (id, sku) VALUES (9, 'new')", 9, []string{"new"}},
	} {
		for by, invalidate := range map[string]func(*cachetest.Instance) error{
			"id":  func(in *cachetest.Instance) error { return in.ByID.Invalidate(t.Context(), c.id) },
			"sku": func(in *cachetest.Instance) error { return in.BySKU.Invalidate(t.Context(), c.skus...) },
		} {
			if by == "id" && c.id == 0 {
				continue
			}
			t.Run(name+" by "+by, func(t *testing.T) {
				f := cachetest.NewFleet(t, testutil.SQLite, 3, gorm.Config{}, gorm.Config{})
				reader, keys := f.Instances[1], cachetest.Keys{IDs: upTo(9), SKUs: []string{"p1", "new"}}
				loads := func() int64 { return reader.ByID.Stats().Loads + reader.BySKU.Stats().Loads }
				check(t, errors.Join(f.Compare(keys), f.Truth.Exec(c.write).Error, invalidate(f.Instances[0])))
				before := loads()
				must(reader.ByID.GetMany(t.Context(), []int64{2, 3}))
				must(reader.BySKU.GetMany(t.Context(), []string{"p2", "p3"}))
				want(t, "loads of other rows", loads(), before)
				check(t, f.Compare(keys))
				before = loads()
				check(t, f.Compare(keys))
				want(t, "loads once the row is cached again", loads(), before)
			})
		}
	}
}

func TestInvalidateReachesALoadInProgressAndTheNearCache(t *testing.T) {
	t.Parallel()
	onEither(t, 3, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		bySKU := must(cacheaside.ByColumn[item, string](n.cache, "sku", cacheaside.Policy{Near: cacheaside.NearAll}))
		get := func(sku string) error { return failure(bySKU.Get(t.Context(), sku)) }
		check(t, get("p1"))
		held, release := w.holdNextQuery()
		slow := later(func() error { return get("p2") })
		<-held
		check(t, errors.Join(w.outside.Exec("DELETE FROM items WHERE id < 3").Error, n.Invalidate(t.Context(), 1, 2)))
		release()
		check(t, <-slow)
		want(t, "afterwards", [2]error{get("p1"), get("p2")}, [2]error{gorm.ErrRecordNotFound, gorm.ErrRecordNotFound})
	})
}

func TestManyInvalidationsStayRight(t *testing.T) {
	t.Parallel()
	f := cachetest.NewFleet(t, testutil.SQLite, 600, gorm.Config{})
	keys := cachetest.Keys{SKUs: []string{"p1", "p300", "p600"}}
	check(t, errors.Join(f.Compare(keys), f.Truth.Exec("DELETE FROM items").Error))
	for _, id := range upTo(600) {
		check(t, f.Instances[0].ByID.Invalidate(t.Context(), id))
	}
	check(t, f.Compare(keys))
}

func TestInvalidateTablesNamesATableThatDoesNotExist(t *testing.T) {
	t.Parallel()
	type itemView struct{ ID int64 }
	f := cachetest.NewFleet(t, testutil.SQLite, 3, gorm.Config{})
	cache, keys := f.Instances[0].Cache, cachetest.Keys{IDs: upTo(3)}
	check(t, f.Compare(keys))
	check(t, f.Truth.Exec("UPDATE items SET stock = 50").Error)

	wantError(t, cache.InvalidateTables(t.Context(), &itemView{}), `no table "item_views"`)
	wantError(t, cache.InvalidateTables(t.Context(), "item", "items"), `no table "item"`)
	check(t, f.Compare(keys)) // the name that is right has been invalidated

	// Nothing is cached of this table, and the cache has not seen it yet.
	check(t, f.Truth.Exec("CREATE TABLE audits (id integer)").Error)
	check(t, cache.InvalidateTables(t.Context(), "main.Audits"))

	// Entries of this table may remain.
	check(t, f.Truth.Exec("DROP TABLE items").Error)
	check(t, cache.InvalidateTables(t.Context(), "items"))
}
