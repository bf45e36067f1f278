package safetytest

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"testing"
	"time"

	"gorm.io/gorm"
	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

const lampStock = "SELECT stock FROM products WHERE id = 1"

// openForTransactions starts an instance whose scope caches in transactions.
func (w *World) openForTransactions(cfg gorm.Config) Instance {
	in := w.OpenOn(testutil.Connect(w.T, w.Connect(), cfg))
	in.Scoped = cachetest.Must(in.Cache.NewScope(cacheaside.Rules{Default: Lasting, InTransactions: true})).On(in.DB)
	return in
}

// readIn returns the lamp's stock, and whether that was a hit.
func (in Instance) readIn(tx *gorm.DB) (stock int64, hit bool) {
	before := in.Stats().Hits
	cachetest.Check(in.T, tx.Raw(lampStock).Scan(&stock).Error)
	return stock, in.Stats().Hits > before
}

func testReadsInTransactions(t *testing.T, database cachetest.Database) {
	w := NewWorld(t, database)
	for _, cfg := range []gorm.Config{{}, {PrepareStmt: true}} {
		in := w.openForTransactions(cfg)
		in.Warm(lampStock)
		in.checkWhatEndsCaching()
		in.checkWhatIsNeverCached()
	}
	w.openForTransactions(gorm.Config{}).checkMisses()
	w.openForTransactions(gorm.Config{}).checkFullPool()
}

func (in Instance) checkWhatEndsCaching() {
	const sell = "UPDATE products SET stock = 9 WHERE id = 1"
	for name, c := range map[string]struct {
		statement func(tx *gorm.DB) error
		stock     int64
	}{
		"a write": {func(tx *gorm.DB) error { return tx.Model(&Product{ID: 1}).Update("stock", 9).Error }, 9},
		"a lock": {
			func(tx *gorm.DB) error { return tx.Clauses(clause.Locking{Strength: "UPDATE"}).Take(&Product{}).Error },
			10,
		},
		"no table":    {func(tx *gorm.DB) error { return tx.Raw("SELECT 1").Scan(new(int)).Error }, 10},
		"Row":         {func(tx *gorm.DB) error { return tx.Raw(lampStock).Row().Scan(new(int)) }, 10},
		"a savepoint": {func(tx *gorm.DB) error { return tx.SavePoint("a").Error }, 10},
		"its ConnPool": {func(tx *gorm.DB) error {
			_, err := tx.Statement.ConnPool.ExecContext(context.Background(), sell)
			return err
		}, 9},
		"SQLTx": {func(tx *gorm.DB) error {
			_, err := cachetest.Must(cacheaside.SQLTx(tx)).Exec(sell)
			return err
		}, 9},
	} {
		in.Warm(lampStock)
		tx := in.Scoped.Begin()
		if _, hit := in.readIn(tx); !hit {
			in.T.Errorf("before %s: no hit", name)
		}
		cachetest.Check(in.T, c.statement(tx))
		if stock, hit := in.readIn(tx); hit || stock != c.stock {
			in.T.Errorf("after %s: the stock is %d; a hit: %v", name, stock, hit)
		}
		tx.Rollback()
		in.Read(in.Truth, lampStock)
	}
}

func (in Instance) checkWhatIsNeverCached() {
	in.Warm(lampStock)
	for name, begin := range map[string]func() *gorm.DB{
		"by default": func() *gorm.DB { return in.Cache.Scope(Lasting).On(in.DB).Begin() },
		"serializable": func() *gorm.DB {
			return in.Scoped.Begin(&sql.TxOptions{Isolation: sql.LevelSerializable})
		},
		"repeatable read": func() *gorm.DB {
			return in.Scoped.Begin(&sql.TxOptions{Isolation: sql.LevelRepeatableRead})
		},
		"read uncommitted": func() *gorm.DB {
			return in.Scoped.Begin(&sql.TxOptions{Isolation: sql.LevelReadUncommitted})
		},
	} {
		tx := begin()
		if _, hit := in.readIn(tx); hit {
			in.T.Errorf("%s: a hit", name)
		}
		tx.Rollback()
	}
	ended := in.Scoped.Begin()
	ended.Commit()
	if err := ended.Raw(lampStock).Scan(new(int)).Error; !errors.Is(err, sql.ErrTxDone) {
		in.T.Errorf("after the commit: got %v", err)
	}
}

// checkMisses has a transaction outlast a write. A miss from a snapshot of its own would cache the old row.
func (in Instance) checkMisses() {
	writer := in.Open()
	in.Exec(writer.DB, "UPDATE products SET stock = 5")
	tx := in.Scoped.Begin()
	defer tx.Rollback()
	in.readIn(tx)
	in.Exec(writer.DB, "UPDATE products SET stock = 6")
	for _, wantHit := range []bool{false, true} {
		if stock, hit := in.readIn(tx); stock != 6 || hit != wantHit {
			in.T.Errorf("the stock is %d; a hit: %v", stock, hit)
		}
	}
	in.Read(in.Truth, lampStock)
	const overflows = "SELECT stock FROM products WHERE id = ? AND abs(stock - ? - 9223372036854775807) > 0"
	if err := tx.Raw(overflows, 1, 7).Scan(new(int)).Error; err == nil {
		in.T.Error("a query that overflows has not failed")
	}
}

// checkFullPool has transactions hold all the connections, and then miss.
func (in Instance) checkFullPool() {
	const connections = 2
	cachetest.Must(in.DB.DB()).SetMaxOpenConns(connections)
	in.Exec(in.DB, "UPDATE products SET stock = 7")
	ctx, cancel := context.WithTimeout(in.T.Context(), 10*time.Second)
	defer cancel()
	var transactions []*gorm.DB
	for range connections {
		transactions = append(transactions, in.Scoped.WithContext(ctx).Begin())
	}
	var readers sync.WaitGroup
	for _, tx := range transactions {
		readers.Go(func() {
			defer tx.Rollback()
			if got := Answer(tx, lampStock); got != "[map[stock:7]]" {
				in.T.Errorf("on a full pool: got %s", got)
			}
		})
	}
	readers.Wait()
}
