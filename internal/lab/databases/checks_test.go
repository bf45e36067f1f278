package databases

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/ginshield/ginshield/cacheaside"
	"github.com/ginshield/ginshield/internal/testutil"
	"github.com/ginshield/ginshield/internal/testutil/cachetest"
	"github.com/ginshield/ginshield/internal/testutil/safetytest"
)

type requestIDKey struct{}

// requestLogger reads a request's ID for each query, which has the cache try a load with that value.
type requestLogger struct{}

func (requestLogger) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	_ = ctx.Value(requestIDKey{})
	return ctx
}

func (requestLogger) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func testTrialInATransactionOnAFullPool(t *testing.T, database cachetest.Database) {
	w := safetytest.NewWorld(t, database)
	cfg := must(pgx.ParseConfig(dsnOf(w)))
	cfg.Tracer = requestLogger{}
	pool := stdlib.OpenDB(*cfg)
	in := w.OpenOn(testutil.Connect(t, postgres.New(postgres.Config{Conn: pool}), gorm.Config{}))
	cached := must(in.Cache.NewScope(cacheaside.Rules{InTransactions: true})).On(in.DB)
	read := func(tx *gorm.DB) error { return tx.Take(&safetytest.Product{}, 1).Error }
	check(t, read(cached))

	pool.SetMaxOpenConns(1)
	ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), requestIDKey{}, "7"), 10*time.Second)
	defer cancel()
	check(t, cached.WithContext(ctx).Transaction(read))
}

// testRowsThatMove has PostgreSQL put an updated row last, which changes these answers and invalidates none.
func testRowsThatMove(t *testing.T, database cachetest.Database) {
	w := safetytest.NewWorld(t, database)
	db := testutil.Connect(t, w.Connect(), gorm.Config{})
	cache := cachetest.Open(t, db, nil, cacheaside.Options{VerifyHits: true})
	cached := cache.Scope(safetytest.Lasting).On(db)
	w.Exec(db, "ALTER TABLE products ADD views int")
	for _, query := range []string{
		"SELECT id FROM products",
		"SELECT id FROM products ORDER BY stock LIMIT 1",
		"SELECT id FROM products ORDER BY id = 7",
		"SELECT DISTINCT ON (stock) id FROM products",
		"SELECT id, row_number() OVER (ORDER BY stock) FROM products",
	} {
		before := safetytest.Answer(cached, query)
		var first int64
		check(t, w.Truth.Raw("SELECT id FROM products LIMIT 1").Scan(&first).Error)
		check(t, db.Exec("UPDATE products SET views = 1 WHERE id = ?", first).Error)
		got, moved := safetytest.Answer(cached, query), safetytest.Answer(w.Truth, query)
		if got != before || moved == before {
			t.Errorf("%s: it was %s, is %s, and the database has %s", query, before, got, moved)
		}
	}
}
