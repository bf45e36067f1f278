// Package dbschema reads what the plugin must know of a database: its tables, what a write
// to one of them sets off, and the settings of a connection. Models cannot tell any of that,
// since a worker has none and a migration may have been written by hand.
//
// Read (read.go) runs four catalog queries, which postgres.go, mysql.go and sqlite.go hold for each database, and
// builds an immutable Schema from their rows. The Schema then answers without the database: which table a name
// means (schema.go), what else a write may change (effects.go), and what a view or a function reads (sources.go).
// ReadSession (session.go) and Identity (identity.go) describe a connection and its server.
//
// Package monitor keeps a Schema current. Start in schema.go.
package dbschema

import (
	"context"
	"fmt"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// engine is the SQL that differs between databases. On MySQL, {databases} stands for the list of databases to read,
// and {current} for the pool's own.
type engine struct {
	// stamp gives rows that change whenever the schema does.
	stamp string
	// tables, columns, programs and keys give the rows that addTable, addColumn, addProgram and newForeignKeys take.
	tables, columns, programs, keys string
	// session holds queries that give a name and a value for everything that can change a query's answer.
	session []string
	// running gives, in seconds, how long each statement of the role has been running.
	running string
	// settings holds the words by which a statement can change what session reads.
	settings []string
}

var engines = map[sqlscan.Dialect]*engine{
	sqlscan.SQLite:   &sqlite,
	sqlscan.Postgres: &postgres,
	sqlscan.MySQL:    &mysql,
}

// usersTrigger returns an SQL condition that excludes the triggers and the function of package journal, since they
// change none of the user's tables.
func usersTrigger(nameColumn string) string {
	return "substr(" + nameColumn + ", 1, 10) <> 'ginshield_'"
}

// IsBusy reports whether SQLite has given up waiting for a lock.
func IsBusy(err error) bool { return err != nil && strings.Contains(err.Error(), "locked") }

// Query runs a query and returns all its rows, with each value as text and "" for NULL.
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
