// Package dbschema reads what the plugin must know of a database: its tables, what a write
// to one of them sets off, and the settings of a connection. Models cannot tell any of that,
// since a worker has none and a migration may have been written by hand.
//
// A Schema is one reading of it all. Package monitor keeps that current.
package dbschema

import (
	"context"
	"fmt"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// engine is the SQL that differs between databases. On MySQL, {databases} stands for a list of those to read.
type engine struct {
	// stamp gives rows that change whenever the schema does.
	stamp string
	// tables, columns, programs and keys give the rows that addTable, addColumn, addProgram and newForeignKeys take.
	tables, columns, programs, keys string
	// session gives rows of a name and a value, for all that can change a query's answer.
	session []string
	// running gives, in seconds, how long each statement of the role has been running.
	running string
	// settings is the words by which a statement changes some of that.
	settings []string
}

var engines = map[sqlscan.Dialect]*engine{sqlscan.SQLite: &sqlite, sqlscan.Postgres: &postgres, sqlscan.MySQL: &mysql}

// usersTrigger returns the condition that a trigger is not one of package journal's, which change no table of the user's.
func usersTrigger(nameColumn string) string {
	return "substr(" + nameColumn + ", 1, 10) <> 'ginshield_'"
}

// IsBusy reports whether SQLite has given up waiting for a lock.
func IsBusy(err error) bool { return err != nil && strings.Contains(err.Error(), "locked") }

// Query returns rows of texts, with "" for NULL.
func Query(ctx context.Context, conn gorm.ConnPool, text string, args ...any) (all [][]string, err error) {
	rows, err := conn.QueryContext(ctx, text, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	names, err := rows.Columns()
	if err != nil {
		return nil, err
	}
	cells, into := make([]any, len(names)), make([]any, len(names))
	for i := range cells {
		into[i] = &cells[i]
	}
	for rows.Next() {
		if err := rows.Scan(into...); err != nil {
			return nil, err
		}
		row := make([]string, len(cells))
		for i, cell := range cells {
			row[i] = textOf(cell)
		}
		all = append(all, row)
	}
	return all, rows.Err()
}

func textOf(cell any) string {
	switch cell := cell.(type) {
	case nil:
		return ""
	case string:
		return cell
	case []byte:
		return string(cell)
	case time.Time:
		return cell.Format(time.RFC3339Nano) + " " + cell.Location().String()
	}
	return fmt.Sprint(cell)
}
