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

	"github.com/ginshield/ginshield/cacheaside"
)

// HistoryOps is the number of operations in a history.
var HistoryOps = flag.Int64("history-ops", 4000, "operations in the concurrent history")

// hotRows is the number of rows whose stock a history raises. It is small, so that readers and writers meet.
const hotRows = 8

// History runs random reads and writes, and checks each read against guarantees G4 and G5 as it happens.
//
// A hot row's stock only grows, so "no older value" is one comparison: with the highest stock that any write had
// returned before the read began. Other rows are inserted and later deleted. A read must find such a row between
// the two writes, and must not find it afterwards.
type History struct {
	*Ledger
	// Outside, if set, is a handle without the cache, which makes some of the writes.
	Outside *gorm.DB
	// FewWrites makes 2% of the operations writes, in place of 10%, and writes some rows only every few
	// seconds. Otherwise a lost invalidation would be mended by the next write before its lag had passed.
	FewWrites bool
	// Lag, if set, returns how long after a write through a handle has returned reads may still miss it. It is
	// called before and after the write, and the longer time counts.
	Lag func(writer *gorm.DB) time.Duration

	firstError, firstWrong atomic.Pointer[string]
}

// NewHistory returns a History with a ledger of its own.
func NewHistory() *History { return &History{Ledger: &Ledger{}} }

// Ledger is what a History knows of the rows, and its counts. It has no pointers, so processes can share one.
type Ledger struct {
	// Ops counts all operations, and Failed those that returned an error. The others count wrong reads: Stale those
	// of an old value or a deleted row, Hidden those that missed a row, and Dirty those of an uncommitted value.
	Ops, Stale, Hidden, Dirty, Failed atomic.Int64
	// Lagged counts the Writes that reads were allowed to miss for a while.
	Writes, Lagged atomic.Int64
	// LongestRead is in nanoseconds.
	LongestRead atomic.Int64

	floors [hotRows + 1]atomic.Int64 // by id, the lowest stock that a read may return
	nextID atomic.Int64
	recent [16]atomic.Int64 // the life of each recently inserted row
}

// Wrong counts the reads that broke a guarantee.
func (l *Ledger) Wrong() int64 { return l.Stale.Load() + l.Hidden.Load() + l.Dirty.Load() }

// life is the id of an inserted row and its stage, in one number. Zero is no row.
type life int64

const (
	uncertain life = iota // a read may find the row or not
	alive
	dead
	stages
)

func lifeOf(id int64, stage life) life { return life(id)*stages + stage }

func (l life) id() int64 { return int64(l / stages) }

func (l life) is(stage life) bool { return l%stages == stage }

// Step runs one random operation on an instance whose table was seeded with at least 8 rows.
func (h *History) Step(in *Instance, random *rand.Rand) {
	id, slot := 1+random.Int64N(hotRows), &h.recent[random.IntN(len(h.recent))]
	db, n := in.DB, random.IntN(100)
	if h.FewWrites && random.IntN(5) > 0 {
		n = 10 + random.IntN(90)
	} else if h.FewWrites && n < 10 && random.IntN(1<<(2*id-2)) > 0 {
		id = 1 // each row is written a quarter as often as the one before
	}
	if h.Outside != nil && id%2 == 0 { // these rows have no other writer, whose invalidations would hide a lost one
		db = h.Outside
	}
	var err error
	switch {
	case n < 6:
		err = h.increment(db, id, n%2 == 0)
	case n < 7:
		err = h.rollBack(db, id)
	case n < 10:
		err = h.replace(db, slot)
	case n < 70:
		err = h.readHot(in, id, n)
	default:
		err = h.readRecent(in, slot, n)
	}
	h.Ops.Add(1)
	if err != nil {
		h.Failed.Add(1)
		what := "failure: " + err.Error()
		h.firstError.CompareAndSwap(nil, &what)
	}
}

// write runs change, and calls note at the time from which every read must see that change.
func (h *History) write(db *gorm.DB, change func() error, note func()) error {
	before := h.lagOf(db)
	if err := change(); err != nil {
		return err
	}
	h.Writes.Add(1)
	if lag := max(before, h.lagOf(db)); lag > 0 {
		h.Lagged.Add(1)
		time.AfterFunc(lag, note)
	} else {
		note()
	}
	return nil
}

func (h *History) lagOf(writer *gorm.DB) time.Duration {
	if h.Lag == nil {
		return 0
	}
	return h.Lag(writer)
}

// raise sets mark to a value, unless mark is already as high.
func raise(mark *atomic.Int64, to int64) {
	for old := mark.Load(); to > old && !mark.CompareAndSwap(old, to); old = mark.Load() {
		continue
	}
}

func (h *History) increment(db *gorm.DB, id int64, bySKU bool) error {
	var item Item
	change := func(tx *gorm.DB) error {
		row := items(tx).Where("id = ?", id)
		if bySKU {
			row = items(tx).Where("sku = ?", SKU(id))
		}
		return errors.Join(row.Update("stock", gorm.Expr("stock + 1")).Error, tx.Take(&item, id).Error)
	}
	return h.write(db, func() error { return db.Transaction(change) }, func() { raise(&h.floors[id], item.Stock) })
}

// rollBack sets a stock to -1 in a transaction that it undoes. A read of a negative stock is thus a dirty read.
func (h *History) rollBack(db *gorm.DB, id int64) (err error) {
	_ = db.Transaction(func(tx *gorm.DB) error {
		err = tx.Model(&Item{ID: id}).Update("stock", -1).Error
		return errUndo
	})
	return err
}

// replace deletes the row in a slot if that is alive, or else inserts one for the slot.
func (h *History) replace(db *gorm.DB, slot *atomic.Int64) error {
	move := func(from, to life) bool { return slot.CompareAndSwap(int64(from), int64(to)) }
	if old := life(slot.Load()); old.is(alive) && move(old, lifeOf(old.id(), uncertain)) {
		id := old.id()
		remove := func() error { return db.Unscoped().Delete(&Item{}, id).Error }
		return h.write(db, remove, func() { move(lifeOf(id, uncertain), lifeOf(id, dead)) })
	}
	id := 1_000_000 + h.nextID.Add(1)
	insert := func() error { return db.Create(&Item{ID: id, SKU: SKU(id), Category: "new"}).Error }
	return h.write(db, insert, func() { slot.Store(int64(lifeOf(id, alive))) })
}

// itemQueries returns loaders of one item, by name. Each gives its entry another kind of dependency.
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
	what := fmt.Sprintf("wrong read: row %d by %s, at %s", id, by.name, time.Now().Format("15:04:05.000"))
	h.firstWrong.CompareAndSwap(nil, &what)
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

func (h *History) readRecent(in *Instance, slot *atomic.Int64, choice int) error {
	row := life(slot.Load())
	if row == 0 || choice%5 == 0 { // ask for a row before its insert, which must then invalidate the null marker
		row = lifeOf(1_000_000+h.nextID.Load()+1, uncertain)
	}
	by := in.chooseWay(row.id(), choice)
	switch _, err := h.read(by, row.id()); {
	case err == nil && row.is(dead):
		h.countWrong(&h.Stale, by, row.id())
	case errors.Is(err, gorm.ErrRecordNotFound) && row.is(alive) && life(slot.Load()) == row:
		h.countWrong(&h.Hidden, by, row.id())
	case !errors.Is(err, gorm.ErrRecordNotFound):
		return err
	}
	return nil
}

// Run calls Step from workersEach goroutines on every instance, until more returns false.
func (h *History) Run(instances []*Instance, workersEach int, more func() bool) {
	var workers sync.WaitGroup
	seed := uint64(1 + h.Ops.Load()) // so that a further run takes other steps
	for i := range len(instances) * workersEach {
		workers.Go(func() {
			for random := rand.New(rand.NewPCG(seed, uint64(i))); more(); {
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
		h.Ops.Load(), h.Stale.Load(), h.Hidden.Load(), h.Dirty.Load(), h.Failed.Load(),
		time.Duration(h.LongestRead.Load()).Round(time.Millisecond))
	firsts := h.TakeFirsts()
	if h.Wrong()+h.Failed.Load() > 0 {
		t.Errorf("not every operation was right; the first: %q", firsts)
	}
}

// TakeFirsts describes the first wrong read and the first failure since it was last called.
func (h *History) TakeFirsts() (firsts []string) {
	for _, what := range []*string{h.firstWrong.Swap(nil), h.firstError.Swap(nil)} {
		if what != nil {
			firsts = append(firsts, *what)
		}
	}
	return firsts
}

// Answered counts the reads that a cache has answered without the database.
func Answered(stats cacheaside.Stats) (reads int64) {
	for _, s := range stats.Lookups {
		reads += s.Hits + s.NullHits + s.Filtered
	}
	return reads
}

func testHistory(t *testing.T, database Database) {
	configs := []gorm.Config{{}, {PrepareStmt: true}, {SkipDefaultTransaction: true}, {}}
	f := NewFleet(t, database, hotRows, configs...)
	h := NewHistory()
	h.Run(f.Instances, 3, func() bool { return h.Ops.Load() < *HistoryOps })
	h.Verify(t)
	var cached int64
	for _, in := range f.Instances {
		cached += Answered(in.Cache.Stats())
	}
	t.Logf("%d reads were answered without the database", cached)
	if cached < h.Ops.Load()/10 {
		t.Error("too few for the history to prove anything")
	}
}
