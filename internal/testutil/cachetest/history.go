package cachetest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"gorm.io/gorm"
)

// HistoryOps is the length of a history.
var HistoryOps = flag.Int64("history-ops", 4000, "operations in the concurrent history")

// hotRows is few, so that readers and writers meet.
const hotRows = 8

// History checks reads against G4 and G5 as they happen. A row's stock only
// grows, so "no older value" is one comparison: with the highest stock that any
// write had returned before the read began. Other rows are born and then die.
type History struct {
	// Outside, if set, is a handle without the cache, which makes some of the writes. Those bind the reads only after Lag.
	Outside *gorm.DB
	Lag     time.Duration

	Ops, Stale, Hidden, Dirty, Failed atomic.Int64
	// LongestRead is in nanoseconds.
	LongestRead atomic.Int64
	FirstError  atomic.Pointer[error]
	// FirstWrong says which read first broke a guarantee, and when.
	FirstWrong atomic.Pointer[string]

	floors [hotRows + 1]atomic.Int64
	nextID atomic.Int64
	recent [16]atomic.Pointer[life]
}

// life is a row that was inserted. Dying is set before its delete starts, and dead after it returns.
type life struct {
	id          int64
	dying, dead atomic.Bool
}

// Step runs one random operation on an instance whose table was seeded with at least 8 rows.
func (h *History) Step(in *Instance, random *rand.Rand) {
	id, slot := 1+random.Int64N(hotRows), &h.recent[random.IntN(len(h.recent))]
	db := in.DB
	if h.Outside != nil && id%2 == 0 { // these rows have no other writer, whose invalidations would hide a lost one
		db = h.Outside
	}
	var err error
	switch n := random.IntN(100); {
	case n < 6:
		err = h.increment(db, id, n%2 == 0)
	case n < 7:
		err = h.rollBack(db, id)
	case n < 10:
		err = h.replace(db, slot)
	case n < 70:
		err = h.readHot(in, id, n)
	default:
		err = h.readRecent(in, slot.Load(), n)
	}
	if h.Ops.Add(1); err != nil {
		h.Failed.Add(1)
		h.FirstError.CompareAndSwap(nil, &err)
	}
}

// expect notes a write that has returned, at the time from which every read must see it.
func (h *History) expect(writer *gorm.DB, note func()) {
	if writer == h.Outside {
		time.AfterFunc(h.Lag, note)
	} else {
		note()
	}
}

func raise(mark *atomic.Int64, to int64) {
	for old := mark.Load(); to > old && !mark.CompareAndSwap(old, to); old = mark.Load() {
		continue
	}
}

func (h *History) increment(db *gorm.DB, id int64, bySKU bool) error {
	var item Item
	err := db.Transaction(func(tx *gorm.DB) error {
		row := items(tx).Where("id = ?", id)
		if bySKU {
			row = items(tx).Where("sku = ?", SKU(id))
		}
		return errors.Join(row.Update("stock", gorm.Expr("stock + 1")).Error, tx.Take(&item, id).Error)
	})
	if err == nil {
		h.expect(db, func() { raise(&h.floors[id], item.Stock) })
	}
	return err
}

func (h *History) rollBack(db *gorm.DB, id int64) (err error) {
	_ = db.Transaction(func(tx *gorm.DB) error {
		err = tx.Model(&Item{ID: id}).Update("stock", -1).Error
		return errUndo
	})
	return err
}

func (h *History) replace(db *gorm.DB, slot *atomic.Pointer[life]) error {
	if old := slot.Load(); old != nil && !old.dying.Swap(true) {
		err := db.Unscoped().Delete(&Item{}, old.id).Error
		h.expect(db, func() { old.dead.Store(err == nil) })
		return err
	}
	id := 1_000_000 + h.nextID.Add(1)
	if err := db.Create(&Item{ID: id, SKU: SKU(id), Category: "new"}).Error; err != nil {
		return err
	}
	h.expect(db, func() { slot.Store(&life{id: id}) })
	return nil
}

// itemQueries find an item in ways that depend on it differently.
func (in *Instance) itemQueries() map[string]func(*gorm.DB, int64) (Item, error) {
	return map[string]func(*gorm.DB, int64) (Item, error){
		"scope": func(tx *gorm.DB, id int64) (item Item, err error) {
			err = tx.Take(&item, "sku = ?", SKU(id)).Error
			return item, err
		},
		"range": func(tx *gorm.DB, id int64) (item Item, err error) {
			err = tx.Take(&item, "id BETWEEN ? AND ?", id, id).Error
			time.Sleep(5 * time.Millisecond) // so that writes overtake some loads
			return item, err
		},
		"aggregate": func(tx *gorm.DB, id int64) (item Item, err error) {
			err = tx.Select("max(stock) AS stock").Where("sku = ?", SKU(id)).Group("category").Take(&item).Error
			return item, err
		},
		"lookup": func(tx *gorm.DB, id int64) (Item, error) { return in.ByID.Get(tx.Statement.Context, id) },
	}
}

// way is one of the ways to read an item by its id.
type way struct {
	name string
	get  func(context.Context, int64) (Item, error)
}

func (in *Instance) chooseWay(id int64, choice int) way {
	switch {
	case choice%8 == 0 && id <= hotRows:
		return way{"shelf", func(ctx context.Context, id int64) (Item, error) {
			shelf, err := in.Shelf.Get(ctx, Universe.Categories[1+(id-1)%3])
			if err != nil {
				return Item{}, err
			}
			return shelf[(id-1)/3], nil
		}}
	case choice%3 == 0:
		return in.queries[choice/3%len(in.queries)]
	case choice%2 == 0:
		return way{"ByColumn", func(ctx context.Context, id int64) (Item, error) { return in.BySKU.Get(ctx, SKU(id)) }}
	}
	return way{"ByID", in.ByID.Get}
}

func (h *History) read(by way, id int64) (Item, error) {
	defer func(began time.Time) { raise(&h.LongestRead, int64(time.Since(began))) }(time.Now())
	return by.get(context.Background(), id)
}

func (h *History) countWrong(count *atomic.Int64, by way, id int64) {
	count.Add(1)
	what := fmt.Sprintf("row %d by %s, at %s", id, by.name, time.Now().Format("15:04:05.000"))
	h.FirstWrong.CompareAndSwap(nil, &what)
}

func (h *History) readHot(in *Instance, id int64, choice int) error {
	floor, by := h.floors[id].Load(), in.chooseWay(id, choice)
	switch item, err := h.read(by, id); {
	case errors.Is(err, gorm.ErrRecordNotFound):
		h.countWrong(&h.Hidden, by, id)
	case err != nil:
		return err
	case item.Stock < 0:
		h.countWrong(&h.Dirty, by, id)
	case item.Stock < floor:
		h.countWrong(&h.Stale, by, id)
	}
	return nil
}

func (h *History) readRecent(in *Instance, row *life, choice int) error {
	if row == nil || choice%5 == 0 { // ask for a row before its birth, to leave a null marker in its way
		row = &life{id: 1_000_000 + h.nextID.Load() + 1}
		row.dying.Store(true)
	}
	wasDead, by := row.dead.Load(), in.chooseWay(row.id, choice)
	switch _, err := h.read(by, row.id); {
	case err == nil && wasDead:
		h.countWrong(&h.Stale, by, row.id)
	case errors.Is(err, gorm.ErrRecordNotFound) && !row.dying.Load():
		h.countWrong(&h.Hidden, by, row.id)
	case !errors.Is(err, gorm.ErrRecordNotFound):
		return err
	}
	return nil
}

// Run has workers take steps on every instance for as long as more says.
func (h *History) Run(instances []*Instance, workersEach int, more func() bool) {
	var workers sync.WaitGroup
	for i := range len(instances) * workersEach {
		workers.Go(func() {
			for random := rand.New(rand.NewPCG(1, uint64(i))); more(); {
				h.Step(instances[i%len(instances)], random)
			}
		})
	}
	workers.Wait()
}

// Verify fails the test unless every operation was right.
func (h *History) Verify(t testing.TB) {
	t.Helper()
	t.Logf("%d operations: %d stale, %d hidden, %d uncommitted, %d failed; longest read %v",
		h.Ops.Load(), h.Stale.Load(), h.Hidden.Load(), h.Dirty.Load(), h.Failed.Load(), time.Duration(h.LongestRead.Load()).Round(time.Millisecond))
	if h.Stale.Load()+h.Hidden.Load()+h.Dirty.Load() > 0 {
		t.Errorf("reads broke the guarantees, first of %s", *h.FirstWrong.Load())
	}
	if err := h.FirstError.Load(); err != nil {
		t.Errorf("first failure: %v", *err)
	}
}

func testHistory(t *testing.T, database Database) {
	f := NewFleet(t, database, hotRows, gorm.Config{}, gorm.Config{PrepareStmt: true}, gorm.Config{SkipDefaultTransaction: true}, gorm.Config{})
	var h History
	h.Run(f.Instances, 3, func() bool { return h.Ops.Load() < *HistoryOps })
	h.Verify(t)
	var cached int64
	for _, in := range f.Instances {
		for _, s := range in.Cache.Stats().Lookups {
			cached += s.Hits + s.NullHits + s.Filtered
		}
	}
	if t.Logf("%d reads were answered without the database", cached); cached < h.Ops.Load()/10 {
		t.Error("too few for the history to prove anything")
	}
}
