package cacheaside

import (
	"context"
	"database/sql"
	"fmt"
	"reflect"
	"strconv"

	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/keytext"
)

// The queries here read a column for its filter's sake. They use raw SQL, so
// that no scope narrows them: soft-deleted rows and every tenant's are included.

const scanPage = 10_000

func (c *column) filter(cache *Cache, d *cluster.Declaration, b Bloom) *bloom.Filter {
	shape := keytext.Digest(fmt.Sprint(c.model.Table, b.Keys, b.FalsePositiveRate) + cache.keyspace())[:8]
	return cache.coordinator.Filter(c.scope(), d, bloom.Config{
		Key:    cache.coordinator.Invalidator.StoreKey("filter:" + c.scope() + ":" + shape),
		Keys:   b.Keys,
		Rate:   b.FalsePositiveRate,
		Every:  b.RebuildEvery,
		Logger: cache.loads.Logger.With("table", c.model.Table, "column", c.field.DBName),
		// While the cache is being rolled out, and so is off, instances without it insert keys unseen.
		Ready: func() bool { return !cache.off.Load() && cache.monitor.Settled() && cache.monitor.Uniform() },
		Scan:  func(ctx context.Context, page func([]string)) error { return c.scan(ctx, cache, page) },
	})
}

// scan pages through the column's values.
func (c *column) scan(ctx context.Context, cache *Cache, page func([]string)) error {
	name, table := clause.Column{Name: c.field.DBName}, clause.Table{Name: c.model.Table}
	after := clause.Expr{SQL: "? IS NOT NULL", Vars: []any{name}}
	for {
		values, last, err := c.scanPage(ctx, cache, "SELECT DISTINCT ? FROM ? WHERE ? ORDER BY ? LIMIT "+strconv.Itoa(scanPage), name, table, after, name)
		if err != nil {
			return err
		}
		var keys []string
		for _, value := range values {
			keys = colkey.AppendFilterKeys(keys, value, c.integer())
		}
		if page(keys); len(values) < scanPage {
			return nil
		}
		after = clause.Expr{SQL: "? > ?", Vars: []any{name, last}}
	}
}

// raw queries the table on the primary.
func (c *column) raw(ctx context.Context, cache *Cache, watched *gormwatch.Load, query string, args ...any) (*sql.Rows, error) {
	return watched.Session(ctx, cache.db).Table(c.model.Table).Raw(query, args...).Rows()
}

func (c *column) scanPage(ctx context.Context, cache *Cache, query string, args ...any) (values []string, last any, err error) {
	ctx, cancel := context.WithTimeout(ctx, cache.loads.LoadTimeout)
	defer cancel()
	watched := &gormwatch.Load{Tables: []string{c.table()}, Key: c.key(), Strict: true}
	rows, err := c.raw(ctx, cache, watched, query, args...)
	if err == nil {
		defer rows.Close()
	}
	if obstacle := watched.Obstacle(); obstacle != "" {
		return nil, nil, fmt.Errorf("%w: %s", bloom.ErrRefused, obstacle)
	}
	if err != nil {
		return nil, nil, err
	}
	// Scanned as the model's type, so that the next page compares as ORDER BY does.
	into := reflect.New(c.field.IndirectFieldType)
	for rows.Next() {
		if err := rows.Scan(into.Interface()); err != nil {
			return nil, nil, err
		}
		last = into.Elem().Interface()
		values = append(values, colkey.TextOf(last))
	}
	return values, last, rows.Err()
}

// valuesBeside reads what another column holds in some rows.
func (c *column) valuesBeside(ctx context.Context, cache *Cache, name string, where clause.Expression) (texts []string, err error) {
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	ctx, cancel := context.WithTimeout(ctx, cache.loads.LoadTimeout)
	defer cancel()
	rows, err := c.raw(ctx, cache, new(gormwatch.Load), "SELECT ? FROM ? WHERE ?", clause.Column{Name: name}, clause.Table{Name: c.model.Table}, where)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var value any
		if err := rows.Scan(&value); err != nil {
			return nil, err
		}
		if value != nil {
			texts = append(texts, colkey.TextOf(value))
		}
	}
	return texts, rows.Err()
}
