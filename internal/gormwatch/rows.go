package gormwatch

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/change"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// rowSet holds rows with one value for each of a table's catalog columns.
type rowSet [][]any

func (rs rowSet) values(column int) []any {
	values := make([]any, len(rs))
	for i, row := range rs {
		values[i] = row[column]
	}
	return values
}

// rowReader selects the catalog columns inside a writer's transaction. A
// select that fails costs precision, and leaves the transaction as it was.
type rowReader struct {
	ctx      context.Context
	plugin   *Plugin
	tx       gorm.ConnPool
	stmt     *gorm.Statement
	table    *catalog.Table
	tableSQL string
	// fatal is an error that the statement would have met too, or that has
	// ended its transaction.
	fatal error
}

// lock reads the rows that a statement is about to change, and keeps them as they are.
func (r *rowReader) lock(verb sqlscan.Verb, where string, args []any) (rowSet, bool) {
	suffix := " FOR UPDATE"
	switch {
	case r.plugin.dialect == sqlscan.SQLite:
		// A transaction that has read fails at once when it meets another writer,
		// where one that starts by writing waits. So take the write lock first.
		column := r.stmt.Quote(r.table.Columns[0].Name)
		_, err := r.tx.ExecContext(r.ctx, "UPDATE "+r.tableSQL+" SET "+column+" = "+column+" WHERE 0")
		if err != nil {
			if strings.Contains(err.Error(), "locked") {
				r.fatal = err
			}
			return nil, false
		}
		suffix = ""
	case r.plugin.dialect == sqlscan.Postgres && verb != sqlscan.Delete:
		suffix = " FOR NO KEY UPDATE" // the lock that UPDATE takes, which lets foreign keys be checked
	}
	return r.read(where, args, change.MaxKeys, suffix)
}

// having reads the rows whose column has one of the values.
func (r *rowReader) having(column string, values []any) (all rowSet, ok bool) {
	suffix := ""
	if r.plugin.dialect == sqlscan.MySQL {
		suffix = " FOR UPDATE" // a plain read would fix the transaction's snapshot early
	}
	for part := range slices.Chunk(values, change.MaxKeys) {
		rows, ok := r.read(r.in(column, len(part)), part, len(part)+change.MaxKeys, suffix)
		if !ok {
			return nil, false
		}
		all = append(all, rows...)
	}
	return all, true
}

func (r *rowReader) in(column string, n int) string {
	marks := make([]string, n)
	for i := range marks {
		marks[i] = r.plugin.dialect.Placeholder(i + 1)
	}
	// Qualified, because SQLite reads an unknown quoted name as a string.
	return r.tableSQL + "." + r.stmt.Quote(column) + " IN (" + strings.Join(marks, ",") + ")"
}

// read reports false if it fails, or finds more than most rows.
func (r *rowReader) read(where string, args []any, most int, suffix string) (rowSet, bool) {
	names := make([]string, len(r.table.Columns))
	for i, c := range r.table.Columns {
		names[i] = r.tableSQL + "." + r.stmt.Quote(c.Name)
	}
	query := "SELECT " + strings.Join(names, ",") + " FROM " + r.tableSQL + " WHERE " + where + " LIMIT " + strconv.Itoa(most+1) + suffix
	var rows rowSet
	err := r.contain(func() (err error) {
		rows, err = r.query(query, args...)
		return err
	})
	return rows, err == nil && len(rows) <= most
}

func (r *rowReader) contain(read func() error) error {
	if r.plugin.dialect != sqlscan.Postgres {
		err := read()
		// After a deadlock MySQL has rolled back, and the statement would run outside the transaction.
		if err != nil && r.plugin.dialect == sqlscan.MySQL && !aboutTheQuery(err) {
			r.fatal = err
		}
		return err
	}
	// In PostgreSQL any error aborts the transaction, unless a savepoint takes it.
	if _, err := r.tx.ExecContext(r.ctx, "SAVEPOINT ginshield"); err != nil {
		r.fatal = err
		return err
	}
	err := read()
	if err != nil {
		_, r.fatal = r.tx.ExecContext(r.ctx, "ROLLBACK TO SAVEPOINT ginshield")
	}
	if r.fatal == nil {
		_, r.fatal = r.tx.ExecContext(r.ctx, "RELEASE SAVEPOINT ginshield")
	}
	if r.fatal != nil && err != nil {
		r.fatal = err // the cause, not its consequence
	}
	return errors.Join(err, r.fatal)
}

// aboutTheQuery recognises MySQL's errors for an unknown column, syntax and missing rights.
func aboutTheQuery(err error) bool {
	return slices.ContainsFunc([]string{"Error 1054", "Error 1064", "Error 1142", "Error 1143"}, func(code string) bool {
		return strings.Contains(err.Error(), code)
	})
}

func (r *rowReader) query(query string, args ...any) (all rowSet, err error) {
	rows, err := r.tx.QueryContext(r.ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	names, err := rows.Columns()
	if err != nil {
		return nil, err
	}
	for rows.Next() {
		row, into := make([]any, len(names)), make([]any, len(names))
		for i := range row {
			into[i] = &row[i]
		}
		if err := rows.Scan(into...); err != nil {
			return nil, err
		}
		all = append(all, row)
	}
	return all, rows.Err()
}
