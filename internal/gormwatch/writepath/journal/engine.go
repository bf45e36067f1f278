package journal

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// engine is the SQL that differs between databases.
type engine struct {
	// locate gives one row, with the fields schema, exists, inMemory and serializable of a site.
	locate string
	// listTriggers gives the schema, table, name and definition of every trigger, ours or not.
	listTriggers string
	// lock keeps other installers out until the transaction ends, or until unlock.
	lock   []string
	unlock string
	// nextID is the SQL expression for the id of a new row.
	nextID string

	createTable, dropTable func(site) []string
	// prepareTriggers returns the statements that create what all the triggers share. It may be nil.
	prepareTriggers func(site) []string
	// triggersFor returns the triggers that journal every change to a table, or none if there is no such table.
	triggersFor func(ctx context.Context, conn gorm.ConnPool, s site, table string) ([]trigger, error)
	dropTrigger func(trigger) string

	// mute returns the statement that silences the triggers of some tables, and unmute is the one that undoes it.
	mute   func(tables []string) string
	unmute string
}

var engines = map[sqlscan.Dialect]*engine{
	sqlscan.SQLite:   &sqlite,
	sqlscan.Postgres: &postgres,
	sqlscan.MySQL:    &mysql,
}

var errUnknownDatabase = errors.New("the journal needs SQLite, PostgreSQL, MySQL or MariaDB")

// site is where the journal is, or would be created.
type site struct {
	*engine
	dialect sqlscan.Dialect

	schema   string // "" except on PostgreSQL
	exists   bool
	inMemory bool
	// serializable is true where a plain SELECT could make other transactions fail.
	serializable bool
}

// locate asks the database where the journal's table is, and whether it exists.
func locate(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect) (site, error) {
	e := engines[dialect]
	if e == nil {
		return site{}, fmt.Errorf("%w, and this is %q", errUnknownDatabase, dialect)
	}
	rows, err := dbschema.Query(ctx, conn, e.locate)
	if err != nil || len(rows) == 0 {
		return site{}, fmt.Errorf("looking for the table %s: %w", tableName, err)
	}
	row := rows[0]
	return site{
		engine: e, dialect: dialect,
		schema: row[0], exists: row[1] == "1", inMemory: row[2] == "1", serializable: row[3] == "1",
	}, nil
}

// table returns the journal's name as SQL.
func (s site) table() string { return s.dialect.Quote(s.schema, tableName) }

// insert returns the start of an INSERT into the journal, up to the list of columns.
func (s site) insert() string {
	return "INSERT INTO " + s.table() + " (id, format, kind, table_name, data)"
}

// insertRow returns a statement that adds one row to the journal. id and data are SQL expressions.
func (s site) insertRow(id string, k kind, table, data string) string {
	return fmt.Sprintf("%s VALUES (%s, %d, '%s', %s, %s)", s.insert(), id, rowFormat, k, literal(table), data)
}

// placeholder returns the mark for a statement's only argument.
func (s site) placeholder() string { return s.dialect.Placeholder(1) }

// literal returns text as an SQL string. It does not escape backslashes; see isPlain.
func literal(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }

// isPlain reports whether a name can stand in a row's data, in a list of muted
// tables, and in a string whose backslashes MySQL may or may not interpret.
func isPlain(name string) bool { return !strings.ContainsAny(name, `,=\`) }

func mapped[T any](list []T, text func(T) string) []string {
	texts := make([]string, len(list))
	for i, item := range list {
		texts[i] = text(item)
	}
	return texts
}
