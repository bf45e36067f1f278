package cacheaside_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func wantError(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want an error with %q", err, words)
	}
}

func TestLoaderThatDropsItsContextDoesNotStall(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func() (context.Context, context.CancelFunc){
		"Background": func() (context.Context, context.CancelFunc) { return context.Background(), func() {} },
		"one with a limit": func() (context.Context, context.CancelFunc) {
			return context.WithTimeout(context.Background(), time.Minute)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := inProcess(t, 64).node(cacheaside.Options{MaxLoads: 1}, plain)
			outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (int64, error) {
				ctx, cancel := lose()
				defer cancel()
				row, err := n.Get(ctx, id)
				return row.Stock + tx.Find(&[]cachetest.Maker{}).RowsAffected, err
			}, plain))
			together(64, func(i int) {
				_, err := outer.Get(t.Context(), int64(i+1))
				want(t, "error", err, nil)
			})
			n.setStock(1, 7)
			want(t, "after a write to what the inner lookup read", must(outer.Get(t.Context(), 1)), 7)
		})
	}
}

func TestQueryDependsOnAHitThatItAsksForWithBackground(t *testing.T) {
	t.Parallel()
	n := inProcess(t, 3).node(defaults, plain)
	outer := must(cacheaside.Query(n.cache, "outer", func(tx *gorm.DB, id int64) (int64, error) {
		return n.stock(id), tx.Find(&[]cachetest.Maker{}).Error
	}, plain))
	n.stock(1)
	must(outer.Get(t.Context(), 1))
	must(outer.Get(t.Context(), 1))
	want(t, "hits", outer.Stats().Hits, 1)
	n.setStock(1, 7)
	want(t, "after a write", must(outer.Get(t.Context(), 1)), 7)
}

func TestLoadInWhichAStatementFailedIsNotCached(t *testing.T) {
	t.Parallel()
	// SQLite finds the overflow only as it reads the rows.
	const overflows = "SELECT abs(-9223372036854775807 - id) FROM items"
	_, cache := inProcess(t, 3).open(defaults)
	for name, c := range map[string]struct {
		drop  func(tx *gorm.DB)
		loads int64
	}{
		"none":    {func(tx *gorm.DB) { tx.Take(&item{}, 99) }, 1},
		"Find":    {func(tx *gorm.DB) { tx.Find(&[]item{}, "no_such_column = 1") }, 2},
		"Preload": {func(tx *gorm.DB) { tx.Preload("NoSuch").Find(&[]item{}) }, 2},
		"Scan":    {func(tx *gorm.DB) { tx.Raw("SELECT sku FROM items").Scan(new(int)) }, 2},
		"Exec":    {func(tx *gorm.DB) { tx.Exec("no SQL") }, 2},
		"Row":     {func(tx *gorm.DB) { _ = tx.Raw(overflows).Row().Scan(new(int)) }, 2},
		"Rows":    {func(tx *gorm.DB) { rows := must(tx.Raw(overflows).Rows()); rows.Next(); _ = rows.Err() }, 2},
	} {
		lookup := must(cacheaside.Query(cache, name, func(tx *gorm.DB, id int64) (int64, error) {
			c.drop(tx)
			return stockIn(tx, id), nil
		}, plain))
		must(lookup.Get(t.Context(), 1))
		must(lookup.Get(t.Context(), 1))
		want(t, name+": loads", lookup.Stats().Loads, c.loads)
	}
}

func TestLoaderThatQueriesThroughTheGlobalHandleIsFollowed(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	for name, global := range map[string]*gorm.DB{"plain": db, "scoped": cache.Scope(plain).On(db)} {
		stockIn(global, 1)
		lookup := must(cacheaside.Query(cache, name, func(tx *gorm.DB, id int64) (int64, error) {
			return stockIn(global, id), tx.Find(&[]cachetest.Maker{}).Error
		}, plain))
		before := must(lookup.Get(t.Context(), 1))
		must(lookup.Get(t.Context(), 1))
		want(t, "hits", lookup.Stats().Hits, 1)
		check(t, db.Exec("UPDATE items SET stock = stock + 1").Error)
		want(t, "after a write", must(lookup.Get(t.Context(), 1)), before+1)
	}
}

func TestReadThroughTheGlobalHandleFailsNoLoader(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	check(t, db.Exec("CREATE VIEW stocks AS SELECT id, stock FROM items").Error)
	for name, query := range map[string]string{
		"view":     "SELECT stock FROM stocks WHERE id = ?",
		"function": "SELECT likely(?)",
	} {
		lookup := must(cacheaside.Query(cache, name, func(_ *gorm.DB, id int64) (stock int64, err error) {
			err = db.Raw(query, id).Scan(&stock).Error
			return stock, err
		}, plain))
		want(t, name, must(lookup.Get(t.Context(), 1))+must(lookup.Get(t.Context(), 1)), 2)
		want(t, name+": loads", lookup.Stats().Loads, 2)
		want(t, name+": stats say why", strings.Contains(lookup.Stats().WholeTables["*"], "not cached"), true)
	}
}

func TestLoaderThatIsNotSeenToReadIsNotCached(t *testing.T) {
	t.Parallel()
	w := inProcess(t, 3)
	db, cache := w.open(defaults)
	lookup := must(cacheaside.Query(cache, "unseen", func(_ *gorm.DB, id int64) (row item, err error) {
		err = w.outside.Preload("Tags").Take(&row, id).Error
		return row, err
	}, plain))
	must(lookup.Get(t.Context(), 1))
	check(t, db.Exec("INSERT INTO item_tags (item_id, tag_id) VALUES (1, 1)").Error)
	want(t, "tags", len(must(lookup.Get(t.Context(), 1)).Tags), 1)
	want(t, "stats say why", strings.Contains(lookup.Stats().WholeTables["*"], "read no table"), true)
}
