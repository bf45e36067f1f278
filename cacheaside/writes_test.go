package cacheaside_test

import (
	"errors"
	"testing"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

func TestWriteThatCountsNoRowsMayStillHaveChangedSome(t *testing.T) {
	t.Parallel()
	writes := []string{
		"UPDATE items SET stock = 7 WHERE id = 1 RETURNING id",
		"UPDATE items SET stock = 8 WHERE stock = 2 RETURNING *",
		"DELETE FROM items WHERE id = 3 RETURNING id",
		"INSERT INTO items (sku) VALUES ('new') RETURNING id",
		"INSERT INTO items (sku) VALUES ('p1') ON CONFLICT (sku) DO UPDATE SET stock = 9 RETURNING id",
	}
	keys := cachetest.Keys{IDs: upTo(9), SKUs: []string{"p3", "new"}}
	for _, write := range writes {
		f := cachetest.NewFleet(t, testutil.SQLite, 3, gorm.Config{})
		check(t, errors.Join(f.Compare(keys), f.Instances[0].DB.Exec(write).Error))
		if err := f.Compare(keys); err != nil {
			t.Errorf("%s: %v", write, err)
		}
	}
}

type shownItem struct{ ID, Stock int64 }

func TestWriteThroughAViewsTriggerCountsNoRows(t *testing.T) {
	t.Parallel()
	db, cache := inProcess(t, 3).open(defaults)
	check(t, db.Exec(`CREATE VIEW shown_items AS SELECT id, stock FROM items;
		CREATE TRIGGER pass INSTEAD OF UPDATE ON shown_items `+
		`BEGIN UPDATE items SET stock = NEW.stock WHERE id = OLD.id; END`).Error)
	shown := must(cacheaside.ByID[shownItem, int64](cache, plain))
	must(shown.Get(t.Context(), 1))
	check(t, db.Model(&shownItem{ID: 1}).Update("stock", 50).Error)
	want(t, "stock", must(shown.Get(t.Context(), 1)).Stock, 50)
}

// The write's intent is withdrawn in the background, and a reader waits only briefly for that. On the simulated clock
// the withdrawal takes no time.
func TestWriteThatMatchesNoRowInvalidatesNothing(t *testing.T) {
	t.Parallel()
	onSimulatedClock(t, 3, func(t *testing.T, w *world, _ *testutil.Link) {
		in := cachetest.NewInstance(t, w.handle(), w.redis, defaults)
		f := cachetest.Fleet{Truth: w.outside, Instances: []*cachetest.Instance{in}}
		check(t, f.Compare(cachetest.Keys{}))
		before := in.Shelf.Stats().Loads + in.ByID.Stats().Loads
		check(t, errors.Join(
			in.DB.Model(&item{ID: 1}).Where("stock < 0").Update("stock", 5).Error,
			f.Compare(cachetest.Keys{}),
		))
		want(t, "loads", in.Shelf.Stats().Loads+in.ByID.Stats().Loads, before)
	})
}

// Each condition gives other rows when it is evaluated a second time.
func TestConditionThatCannotBeRepeated(t *testing.T) {
	t.Parallel()
	for _, condition := range []string{
		"id = 1 + strftime('%f', ?) * 1000 % 3",
		"id = 1 + (julianday(?) * 86400000) % 3",
		"id <= 1 + (julianday(datetime(?, 'subsec')) * 86400000) % 3",
	} {
		// SQLite's clock must move between statements.
		pool := &cachetest.HookedPool{Statement: func(string) { time.Sleep(time.Millisecond) }}
		f := cachetest.NewFleet(t, testutil.SQLite, 3, gorm.Config{})
		db := cachetest.OverSQLite(t, f.Truth, pool)
		cachetest.Open(t, db, f.Redis, defaults)
		for range 10 {
			check(t, errors.Join(
				f.Compare(cachetest.Keys{}),
				db.Exec("UPDATE items SET stock = stock + 1 WHERE "+condition, "now").Error,
			))
		}
		check(t, f.Compare(cachetest.Keys{}))
	}
}

// SQLite runs the statement only when its row is scanned.
func TestWriteWhoseRowIsScannedLate(t *testing.T) {
	t.Parallel()
	bubble(t, 3, func(t *testing.T, w *world) {
		n := w.node(defaults, plain)
		row := n.db.Raw("UPDATE items SET stock = 50 WHERE id = 1 RETURNING stock").Row()
		want(t, "before the scan", n.stock(1), 1)
		check(t, row.Scan(new(int64)))
		want(t, "after it", n.stock(1), 50)
		time.Sleep(time.Second)
		n.stock(1)
		hits := n.Stats().Hits
		want(t, "cached again", n.stock(1) == 50 && n.Stats().Hits > hits, true)
	})
}
