package dbschema

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Table is a table or a view, as a query sees it.
type Table struct {
	View bool
	// Opaque says why a write can change the table in ways that its SQL does not show. It is "" if it cannot.
	Opaque string
	// SelfContained is true if what a query finds in it changes only with writes to it.
	SelfContained bool
	Columns       map[string]Column // by name, in lower case
	Primary       string            // the primary key in lower case, if it is one column that has a Class
}

// Column is one of a table's.
type Column struct {
	Name  string
	Class Class
	// Derived is true if it can change without being assigned, as a generated column does.
	Derived bool
}

// Class says how a column's values can be compared outside the database.
type Class int

// The classes.
const (
	Incomparable Class = iota // times, floats, booleans, and types that rewrite their values
	Integer
	Text
)

var (
	integerType = regexp.MustCompile(`(?i)^(tiny|small|medium|big)?int(eger|\d)?\b`)
	textType    = regexp.MustCompile(`(?i)^(n?(var|bp)?char(acter)?|(tiny|medium|long|ci)?text|uuid|enum|bytea|varbinary|blob)\b`)
)

const mysqlDerived = "(extra LIKE '% generated%' OR extra LIKE '%on update%')"

// UsersTrigger returns the condition that a trigger is not one of package journal's, which change no table of the user's.
func UsersTrigger(nameColumn string) string {
	return "substr(" + nameColumn + ", 1, 10) <> 'ginshield_'"
}

// Each query gives a row for each column: its name, its type, whether it is in the
// primary key, whether it is derived, and one of the words in opaque or "view".
var tableSQL = map[sqlscan.Dialect]string{
	sqlscan.SQLite: `SELECT name, type, pk > 0, hidden > 1, (
		SELECT CASE WHEN type = 'view' THEN 'view' WHEN type = 'trigger' THEN 'trigger'
			WHEN sql LIKE 'create virtual%' THEN 'special' WHEN sql LIKE '%conflict%replace%' THEN 'replace' ELSE '' END AS kind
		FROM sqlite_master WHERE lower(tbl_name) = ?1 AND (type <> 'trigger' OR ` + UsersTrigger("name") + `) ORDER BY kind DESC LIMIT 1)
		FROM pragma_table_xinfo(?1)`,
	sqlscan.Postgres: `SELECT a.attname, CASE t.typtype WHEN 'e' THEN 'enum' ELSE t.typname END,
		EXISTS (SELECT 1 FROM pg_constraint k WHERE k.conrelid = c.oid AND k.contype = 'p' AND a.attnum = ANY (k.conkey))::int,
		(a.attgenerated <> '')::int,
		CASE WHEN c.relkind = 'v' THEN 'view'
			WHEN c.relkind NOT IN ('r', 'p') OR c.relkind = 'r' AND c.relhassubclass THEN 'special'
			WHEN c.relrowsecurity THEN 'policy'
			WHEN c.relhasrules OR EXISTS (SELECT 1 FROM pg_trigger g WHERE g.tgrelid = c.oid AND NOT g.tgisinternal AND ` + UsersTrigger("g.tgname") + `) THEN 'trigger' END
		FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid JOIN pg_type t ON t.oid = a.atttypid
		WHERE c.oid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped`,
	sqlscan.MySQL: `SELECT column_name, data_type, column_key = 'PRI', ` + mysqlDerived + `, (
		SELECT CASE WHEN table_type = 'VIEW' THEN 'view' WHEN table_type <> 'BASE TABLE' THEN 'special'
			WHEN EXISTS (SELECT 1 FROM information_schema.triggers WHERE event_object_schema = COALESCE(?, DATABASE()) AND event_object_table = ?
				AND ` + UsersTrigger("trigger_name") + `) THEN 'trigger' END
		FROM information_schema.tables WHERE table_schema = COALESCE(?, DATABASE()) AND table_name = ?)
		FROM information_schema.columns WHERE table_schema = COALESCE(?, DATABASE()) AND table_name = ?`,
}

var opaque = map[string]string{
	"view":    "it is a view",
	"trigger": "it has a trigger or a rule",
	"replace": "it has a constraint with ON CONFLICT REPLACE",
	"policy":  "it has row-level security",
	"special": "it is not an ordinary table",
}

// Readable reports whether this package can read a dialect's schema.
func Readable(dialect sqlscan.Dialect) bool { return tableSQL[dialect] != "" }

// ReadTable describes the table that a query names.
func ReadTable(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect, name sqlscan.Table) (*Table, error) {
	var args []any
	switch dialect {
	case sqlscan.SQLite:
		if name.Schema != "" {
			return &Table{Opaque: "it is named with its database"}, nil
		}
		args = []any{name.Name}
	case sqlscan.Postgres:
		args = []any{name.SQL}
	case sqlscan.MySQL:
		schema := nullIfEmpty(name.Schema)
		args = []any{schema, name.Exact, schema, name.Exact, schema, name.Exact}
	default:
		return &Table{View: true, Opaque: "this database's schema cannot be read, so it may be a view"}, nil
	}
	rows, err := Query(ctx, conn, tableSQL[dialect], args...)
	if err != nil || len(rows) == 0 {
		return &Table{Opaque: "it is not in the database's schema"}, err
	}
	t := &Table{View: rows[0][4] == "view", Opaque: opaque[rows[0][4]], Columns: map[string]Column{}}
	t.SelfContained = slices.Contains([]string{"", "trigger", "replace"}, rows[0][4])
	var primary []string
	for _, row := range rows {
		c := Column{Name: row[0], Derived: row[3] == "1"}
		if !c.Derived {
			c.Class = ClassOf(dialect, row[1])
		}
		if t.Columns[strings.ToLower(c.Name)] = c; row[2] == "1" {
			primary = append(primary, strings.ToLower(c.Name))
		}
	}
	if len(primary) == 1 && t.Columns[primary[0]].Class != Incomparable {
		t.Primary = primary[0]
	}
	return t, nil
}

// ClassOf returns the class of a column's type.
func ClassOf(dialect sqlscan.Dialect, typeName string) Class {
	switch {
	case integerType.MatchString(typeName):
		return Integer
	case dialect == sqlscan.MySQL && typeName == "enum": // a value can be written by its number
		return Incomparable
	case textType.MatchString(typeName):
		return Text
	}
	return Incomparable
}
