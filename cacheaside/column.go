package cacheaside

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"reflect"
	"regexp"
	"strconv"

	"gorm.io/gorm/clause"
	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/coherence"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/keytext"
)

const scanPage = 10_000

var keptAsWritten = regexp.MustCompile(`(?i)^$|^(tiny|small|medium|big)?(u?int(eger|\d+)?|serial\d*)\b|char|text|string|uuid|uniqueidentifier|binary|blob|bytea`)

// column is a model's column that holds a lookup's keys.
type column struct {
	model *schema.Schema
	field *schema.Field
}

func newColumn[K comparable](model *schema.Schema, name string) (*column, error) {
	field := model.LookUpField(name)
	if field == nil || field.DBName == "" {
		return nil, fmt.Errorf("model %s has no column %q", model.Name, name)
	}
	key := reflect.TypeFor[K]()
	zero, valuer := reflect.Zero(key), key.Implements(reflect.TypeFor[driver.Valuer]())
	switch {
	case !holdsKeys(field):
		return nil, fmt.Errorf("%s.%s has type %v: keys must be integers, strings or UUIDs, so use Query", model.Name, field.Name, field.FieldType)
	case !keptAsWritten.MatchString(field.TagSettings["TYPE"]):
		return nil, fmt.Errorf("%s.%s has the SQL type %s, whose values the database may rewrite: use Query without a filter", model.Name, field.Name, field.TagSettings["TYPE"])
	case !field.Creatable && !field.PrimaryKey:
		return nil, fmt.Errorf("%s.%s is computed by the database, so writes do not show its values: use Query", model.Name, field.Name)
	case valuer && key == field.IndirectFieldType,
		!valuer && isInteger(field) && (zero.CanInt() || zero.CanUint()),
		!valuer && !isInteger(field) && key.Kind() == reflect.String && field.GORMDataType == schema.String:
		return &column{model, field}, nil
	}
	return nil, fmt.Errorf("the key type %v does not fit %s.%s, which is a %v", key, model.Name, field.Name, field.FieldType)
}

func isInteger(field *schema.Field) bool {
	return field.GORMDataType == schema.Int || field.GORMDataType == schema.Uint
}

func holdsKeys(field *schema.Field) bool {
	t := field.IndirectFieldType
	_, kind := colkey.Exact(reflect.Zero(t).Interface())
	return field.Serializer == nil && kind != colkey.Other && t.Comparable() &&
		field.GORMDataType != schema.Time && field.GORMDataType != schema.Float && field.GORMDataType != schema.Bool
}

func (c *column) table() string { return sqlscan.TableName(c.model.Table) }

func (c *column) scope() string { return catalog.Scope(c.table(), c.field.DBName) }

func (c *column) clause() clause.Column {
	return clause.Column{Table: clause.CurrentTable, Name: c.field.DBName}
}

// items describes the column and the primary key, by which writers find rows again.
func (c *column) items(keyed, filtered bool) []catalog.Item {
	item := func(f *schema.Field, keyed, filtered bool) catalog.Item {
		return catalog.Item{Table: c.table(), Column: catalog.Column{
			Name: f.DBName, Integer: isInteger(f), Primary: f.PrimaryKey && len(c.model.PrimaryFields) == 1, Keyed: keyed, Filtered: filtered,
		}}
	}
	items := []catalog.Item{item(c.field, keyed, filtered)}
	if primary := c.model.PrimaryFields; len(primary) == 1 && primary[0] != c.field && holdsKeys(primary[0]) {
		items = append(items, item(primary[0], true, false))
	}
	return items
}

func (c *column) filter(cache *Cache, d *coherence.Declaration, b Bloom) *bloom.Filter {
	shape := keytext.Digest(fmt.Sprint(c.model.Table, b.Keys, b.FalsePositiveRate))[:8]
	return cache.keeper.Filter(c.scope(), d, bloom.Config{
		Key:    cache.keeper.Key("filter:" + c.scope() + ":" + shape),
		Keys:   b.Keys,
		Rate:   b.FalsePositiveRate,
		Every:  b.RebuildEvery,
		Logger: cache.keeper.Logger.With("table", c.model.Table, "column", c.field.DBName),
		Scan:   func(ctx context.Context, page func([]string)) error { return c.scan(ctx, cache, page) },
	})
}

// scan pages through the column's values. It uses raw SQL, so that no scope
// narrows it: soft-deleted rows and every tenant's are in the filter.
func (c *column) scan(ctx context.Context, cache *Cache, page func([]string)) error {
	name, table := clause.Column{Name: c.field.DBName}, clause.Table{Name: c.model.Table}
	after := clause.Expr{SQL: "? IS NOT NULL", Vars: []any{name}}
	for {
		keys, last, err := c.scanPage(ctx, cache, "SELECT DISTINCT ? FROM ? WHERE ? ORDER BY ? LIMIT "+strconv.Itoa(scanPage), name, table, after, name)
		if err != nil {
			return err
		}
		if page(keys); len(keys) < scanPage {
			return nil
		}
		after = clause.Expr{SQL: "? > ?", Vars: []any{name, last}}
	}
}

// raw queries the table on the primary, past every scope.
func (c *column) raw(ctx context.Context, cache *Cache, query string, args ...any) (*sql.Rows, error) {
	return new(gormwatch.Load).Session(ctx, cache.db).Table(c.model.Table).Raw(query, args...).Rows()
}

func (c *column) scanPage(ctx context.Context, cache *Cache, query string, args ...any) (keys []string, last any, err error) {
	ctx, cancel := context.WithTimeout(ctx, cache.opts.LoadTimeout)
	defer cancel()
	rows, err := c.raw(ctx, cache, query, args...)
	if err != nil {
		return nil, nil, err
	}
	defer rows.Close()
	// Scanned as the model's type, so that the next page compares as ORDER BY does.
	into := reflect.New(c.field.IndirectFieldType)
	for rows.Next() {
		if err := rows.Scan(into.Interface()); err != nil {
			return nil, nil, err
		}
		last = into.Elem().Interface()
		text, _ := colkey.Exact(last)
		keys = append(keys, colkey.Of(text))
	}
	return keys, last, rows.Err()
}
