package lookup

import (
	"context"
	"database/sql"
	"fmt"
	"reflect"
	"strconv"

	"gorm.io/gorm/clause"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
)

// The queries here read a column for its filter's sake. They use raw SQL, so
// that no scope narrows them: soft-deleted rows and every tenant's are included.

const scanPage = 10_000

// scan pages through the column's values.
func (c *Column) scan(ctx context.Context, env *Env, page func([]string)) error {
	name, table := clause.Column{Name: c.field.DBName}, clause.Table{Name: c.model.Table}
	after := clause.Expr{SQL: "? IS NOT NULL", Vars: []any{name}}
	for {
		values, last, err := c.scanPage(ctx, env, "SELECT DISTINCT ? FROM ? WHERE ? ORDER BY ? LIMIT "+strconv.Itoa(scanPage), name, table, after, name)
		if err != nil {
			return err
		}
		var keys []string
		for _, value := range values {
			keys = colkey.AppendFilterKeys(keys, value, c.integer())
		}
		page(keys)
		if len(values) < scanPage {
			return nil
		}
		after = clause.Expr{SQL: "? > ?", Vars: []any{name, last}}
	}
}

// raw queries the table on the primary.
func (c *Column) raw(ctx context.Context, env *Env, watched *readpath.Load, query string, args ...any) (*sql.Rows, error) {
	return watched.Session(ctx, env.DB).Table(c.model.Table).Raw(query, args...).Rows()
}

func (c *Column) scanPage(ctx context.Context, env *Env, query string, args ...any) (values []string, last any, err error) {
	ctx, cancel := context.WithTimeout(ctx, env.Loads.LoadTimeout)
	defer cancel()
	watched := &readpath.Load{Tables: []string{c.Table()}, Key: c.key(), Strict: true}
	rows, err := c.raw(ctx, env, watched, query, args...)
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

// valuesWhere reads what another column holds in some rows.
func (c *Column) valuesWhere(ctx context.Context, env *Env, name string, where clause.Expression) (texts []string, err error) {
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	ctx, cancel := context.WithTimeout(ctx, env.Loads.LoadTimeout)
	defer cancel()
	rows, err := c.raw(ctx, env, new(readpath.Load), "SELECT ? FROM ? WHERE ?", clause.Column{Name: name}, clause.Table{Name: c.model.Table}, where)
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
