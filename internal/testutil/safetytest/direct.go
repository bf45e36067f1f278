package safetytest

import (
	"context"
	"errors"
	"testing"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
)

// directWrites each lower a stock through a statement's connection, and so past GORM's callbacks.
var directWrites = map[string]func(ctx context.Context, conn gorm.ConnPool) error{
	"Exec": func(ctx context.Context, conn gorm.ConnPool) error {
		_, err := conn.ExecContext(ctx, lower)
		return err
	},
	"Prepare": func(ctx context.Context, conn gorm.ConnPool) error {
		stmt, err := conn.PrepareContext(ctx, lower)
		if err != nil {
			return err
		}
		defer stmt.Close()
		result, err := stmt.ExecContext(ctx)
		if err == nil && cachetest.Must(result.RowsAffected()) != 1 {
			return errors.New("it has not counted its row")
		}
		return err
	},
}

func testDirectWrites(t *testing.T, database cachetest.Database) {
	w := NewWorld(t, database)
	reader := w.Open()
	expect := func(what string, write func() error) {
		t.Helper()
		reader.Warm(stocks)
		reader.compareProducts(reader.Products(), 1, 2)
		loads := reader.Products().Stats().Misses
		if err := write(); err != nil {
			t.Fatalf("%s: %v", what, err)
		}
		reader.Read(w.Truth, stocks)
		reader.compareProducts(reader.Products(), 1, 2)
		if n := reader.Products().Stats().Misses - loads; n != 1 {
			t.Errorf("%s has invalidated %d rows", what, n)
		}
	}
	for _, cfg := range []gorm.Config{{}, {PrepareStmt: true}} {
		db := w.OpenOn(testutil.Connect(t, w.Connect(), cfg)).DB
		w.Exec(db, lower) // which GORM may keep prepared
		for name, write := range directWrites {
			for range 2 {
				expect(name, func() error { return write(t.Context(), db.Statement.ConnPool) })
				expect(name+" in a transaction", func() error {
					return db.Transaction(func(tx *gorm.DB) error { return write(t.Context(), tx.Statement.ConnPool) })
				})
			}
		}

		stmt := cachetest.Must(db.ConnPool.PrepareContext(t.Context(), lower))
		defer stmt.Close()
		expect("a statement that was prepared earlier", func() error { _, err := stmt.Exec(); return err })
		expect("the same in a transaction", func() error {
			return db.Transaction(func(tx *gorm.DB) error {
				own, _ := tx.Statement.ConnPool.(gorm.Tx)
				_, err := own.StmtContext(t.Context(), stmt).Exec()
				return err
			})
		})
	}
}
