package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// mutedTable lists the tables whose triggers are silent. SQLite has no variables, but it has
// one writer at a time, and that writer empties the table again before it commits.
const mutedTable = prefix + "muted"

var sqlite = engine{
	locate: `SELECT '', EXISTS (SELECT 1 FROM sqlite_master WHERE name = '` + tableName + `'), file = '', 0
		FROM pragma_database_list WHERE name = 'main'`,
	listTriggers: `SELECT '', tbl_name, name, sql FROM sqlite_master WHERE type = 'trigger'`,
	// A transaction that reads before it writes does not wait for the write lock, but fails.
	lock:   []string{"PRAGMA incremental_vacuum(1)"}, // this takes the write lock, and needs no table
	nextID: "NULL",
	createTable: func(s site) []string {
		return []string{
			"CREATE TABLE IF NOT EXISTS " + s.table() + " (id INTEGER PRIMARY KEY AUTOINCREMENT, " +
				"format INTEGER NOT NULL, kind TEXT NOT NULL, table_name TEXT NOT NULL, data TEXT NOT NULL)",
			// Ids start from the clock, so that a reader cannot take a row for one of an earlier journal's.
			"INSERT INTO sqlite_sequence SELECT '" + tableName + "', strftime('%s') * 1000000 " +
				"WHERE '" + tableName + "' NOT IN (SELECT name FROM sqlite_sequence)",
		}
	},
	dropTable: func(s site) []string {
		return []string{"DROP TABLE IF EXISTS " + s.table(), "DROP TABLE IF EXISTS " + mutedTable}
	},
	prepareTriggers: func(site) []string {
		return []string{"CREATE TABLE IF NOT EXISTS " + mutedTable + " (table_name TEXT PRIMARY KEY) WITHOUT ROWID"}
	},
	triggersFor: sqliteTriggers,
	dropTrigger: func(t trigger) string { return "DROP TRIGGER IF EXISTS " + sqlscan.SQLite.Quote(t.name) },
	mute: func(tables []string) string {
		return "INSERT OR IGNORE INTO " + mutedTable + " VALUES (" + strings.Join(mapped(tables, literal), "), (") + ")"
	},
	unmute: "DELETE FROM " + mutedTable,
}

const (
	// sqliteColumnsSQL gives the table's own name, and each column that is in a key or an index.
	sqliteColumnsSQL = `SELECT m.name, c.name, c.type, (SELECT encoding FROM pragma_encoding) ` +
		`FROM sqlite_master m LEFT JOIN pragma_table_xinfo(m.name) c
		ON c.pk > 0 OR c.name IN (SELECT x.name FROM pragma_index_list(m.name) i, pragma_index_info(i.name) x)
			OR c.name IN (SELECT "from" FROM pragma_foreign_key_list(m.name))
		WHERE m.type = 'table' AND m.name = ? COLLATE NOCASE ORDER BY c.cid`
	// sqliteUniqueSQL gives each column of each unique key, with its collation. An expression has no name.
	sqliteUniqueSQL = `SELECT i.name, x.name, x.coll FROM pragma_index_list(?1) i, pragma_index_xinfo(i.name) x ` +
		`WHERE i."unique" AND NOT i.partial AND x.key
		UNION ALL SELECT '', name, 'BINARY' FROM pragma_table_info(?1) ` +
		`WHERE pk AND 'pk' NOT IN (SELECT origin FROM pragma_index_list(?1)) ORDER BY 1, 2`
)

// sqliteTable is what must be known of a table to write its triggers.
type sqliteTable struct {
	name     string
	named    []string          // every column that the triggers may name
	recorded []string          // the columns whose values the triggers journal
	unique   [][]sqliteKeyPart // the unique keys that have no expression
}

type sqliteKeyPart struct{ column, collation string }

func sqliteTriggers(ctx context.Context, conn gorm.ConnPool, s site, table string) (triggers []trigger, err error) {
	t, err := readSQLiteTable(ctx, conn, table)
	if err != nil || t == nil {
		return nil, err
	}
	for _, c := range changes {
		triggers = append(triggers, t.trigger(s, string(c.kind), "AFTER "+c.event(), c.kind, t.data(c.images...)))
		// The rows that REPLACE deletes fire no trigger, so they are looked up beforehand.
		if c.kind != deleted && len(t.unique) > 0 {
			inTheWay := fmt.Sprintf("group_concat(%s) FROM %s AS other WHERE %s",
				t.data("other"), s.dialect.Quote(t.name), t.conflicts(c.kind))
			triggers = append(triggers, t.trigger(s, "pre"+string(c.kind), "BEFORE "+c.event(), deleted, inTheWay))
		}
	}
	return triggers, nil
}

// readSQLiteTable returns nil if there is no such table.
func readSQLiteTable(ctx context.Context, conn gorm.ConnPool, name string) (*sqliteTable, error) {
	columns, err := dbschema.Query(ctx, conn, sqliteColumnsSQL, name)
	if err != nil || len(columns) == 0 {
		return nil, err
	}
	if columns[0][3] != "UTF-8" {
		return nil, errors.New("the database's encoding is not UTF-8")
	}
	t := &sqliteTable{name: columns[0][0]}
	for _, row := range columns {
		t.named = append(t.named, row[1])
		if isPlain(row[1]) && dbschema.ClassOf(sqlscan.SQLite, row[2]) != dbschema.Incomparable {
			t.recorded = append(t.recorded, row[1])
		}
	}
	parts, err := dbschema.Query(ctx, conn, sqliteUniqueSQL, name)
	for i, row := range parts {
		if i == 0 || row[0] != parts[i-1][0] {
			t.unique = append(t.unique, nil)
		}
		t.unique[len(t.unique)-1] = append(t.unique[len(t.unique)-1], sqliteKeyPart{row[1], row[2]})
	}
	t.unique = slices.DeleteFunc(t.unique, func(key []sqliteKeyPart) bool { return key[0].column == "" })
	return t, err
}

// trigger returns a trigger that adds a row of kind k to the journal, unless "SELECT data" gives NULL.
//
// SQLite refuses to drop a column that a trigger names. But it looks a name up in the outer query if the inner
// query lacks it, so the outer query here supplies a NULL for every column.
func (t *sqliteTable) trigger(s site, label, when string, k kind, data string) trigger {
	nulls := "(SELECT NULL)"
	if t.named[0] != "" {
		columns := mapped(t.named, func(c string) string { return "NULL AS " + s.dialect.Quote(c) })
		nulls = "(SELECT " + strings.Join(columns, ", ") + ")"
	}
	name := literal(strings.ToLower(t.name))
	return newTrigger("", t.name, label, fmt.Sprintf(
		"%s ON %s WHEN %s NOT IN %s BEGIN %s SELECT NULL, %d, '%s', %[3]s, data "+
			"FROM (SELECT (SELECT %[8]s) AS data FROM %[9]s AS old, %[9]s AS new, %[9]s AS other) "+
			"WHERE data IS NOT NULL; END",
		when, s.dialect.Quote(t.name), name, mutedTable, s.insert(), rowFormat, k, data, nulls))
}

// data returns the SQL expression for a journal row's data, with the recorded columns of each image.
func (t *sqliteTable) data(images ...string) string {
	return strings.Join(dataParts(t.recorded, images, func(image, column string) string {
		return fmt.Sprintf("hex(substr(CAST(%s.%s AS BLOB), 1, %d))", image, sqlscan.SQLite.Quote(column), maxValue)
	}), " || ")
}

// conflicts returns the condition for the other rows that have one of the new row's unique keys.
func (t *sqliteTable) conflicts(k kind) string {
	return strings.Join(mapped(t.unique, func(key []sqliteKeyPart) string {
		equal := func(image, operator string) string {
			return strings.Join(mapped(key, func(part sqliteKeyPart) string {
				column, collation := sqlscan.SQLite.Quote(part.column), sqlscan.SQLite.Quote(part.collation)
				return fmt.Sprintf("%s.%s %s new.%[2]s COLLATE %[4]s", image, column, operator, collation)
			}), " AND ")
		}
		if k == updated {
			return equal("other", "=") + " AND NOT (" + equal("old", "IS") + ")"
		}
		return equal("other", "=")
	}), " OR ")
}
