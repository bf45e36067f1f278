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

// scanPage is the most values that one query of a scan returns.
const scanPage = 10_000

// scan reads all the column's values in order, a page at a time, and calls page with the filter keys of each page.
func (c *Column) scan(ctx context.Context, env *Env, page func([]string)) error {
	name, table := clause.Column{Name: c.field.DBName}, clause.Table{Name: c.model.Table}
	after := clause.Expr{SQL: "? IS NOT NULL", Vars: []any{name}}
	query := "SELECT DISTINCT ? FROM ? WHERE ? ORDER BY ? LIMIT " + strconv.Itoa(scanPage)
	for {
		values, last, err := c.scanPage(ctx, env, query, name, table, after, name)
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

// raw runs a query of the column's table on the primary database.
func (c *Column) raw(
	ctx context.Context, env *Env, watched *readpath.Load, query string, args ...any,
) (*sql.Rows, error) {
	return watched.Session(ctx, env.DB).Table(c.model.Table).Raw(query, args...).Rows()
}

// scanPage runs one query of a scan. It returns the values as text, and the last one in the model's type, for the next
// page to start after. Its error wraps bloom.ErrRefused if an obstacle keeps the column from having a filter.
func (c *Column) scanPage(
	ctx context.Context, env *Env, query string, args ...any,
) (values []string, last any, err error) {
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

// valuesWhere returns the values, other than NULL, that the named column of the same table has in some rows.
func (c *Column) valuesWhere(
	ctx context.Context, env *Env, name string, where clause.Expression,
) (texts []string, err error) {
	ctx, giveBack := borrow(ctx)
	defer giveBack()
	ctx, cancel := context.WithTimeout(ctx, env.Loads.LoadTimeout)
	defer cancel()
	column, table := clause.Column{Name: name}, clause.Table{Name: c.model.Table}
	rows, err := c.raw(ctx, env, new(readpath.Load), "SELECT ? FROM ? WHERE ?", column, table, where)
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
