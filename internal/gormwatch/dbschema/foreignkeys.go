package dbschema

import (
	"context"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// ForeignKey is a constraint by which a child table refers to a parent.
type ForeignKey struct {
	Child               string   // as sqlscan reports it
	ChildSQL, ParentSQL string   // with schema and quotes
	Columns, References []string // in the child and in the parent
	OnDelete, OnUpdate  Action
	// Hidden is true if a SELECT may not see every row that an action reaches.
	Hidden bool
}

// Action is what the database does to a child when its parent is deleted, or its key is updated.
type Action int

// The actions.
const (
	NoAction Action = iota
	Cascade
	SetNull
	SetDefault
)

// actions has them as SQLite and MySQL name them, and as PostgreSQL does.
var actions = map[string]Action{"CASCADE": Cascade, "SET NULL": SetNull, "SET DEFAULT": SetDefault, "c": Cascade, "n": SetNull, "d": SetDefault}

// ForeignKeys is a database's, by the parent's name as sqlscan reports it.
type ForeignKeys map[string][]*ForeignKey

// Each query gives a row for each column of each key: the key's name; the child's
// schema, table and column; the parent's; the two actions; and whether rows are hidden.
var foreignKeysSQL = map[sqlscan.Dialect]string{
	sqlscan.SQLite: `SELECT f.id, '', m.name, f."from", '', f."table",
		COALESCE(f."to", (SELECT name FROM pragma_table_info(f."table") WHERE pk = f.seq + 1)), f.on_delete, f.on_update, 0
		FROM sqlite_master m, pragma_foreign_key_list(m.name) f WHERE m.type = 'table'`,
	sqlscan.Postgres: `SELECT k.conname, cs.nspname, c.relname, ca.attname, ps.nspname, p.relname, pa.attname,
		k.confdeltype::text, k.confupdtype::text, (c.relrowsecurity OR p.relrowsecurity)::int
		FROM pg_constraint k CROSS JOIN unnest(k.conkey, k.confkey) AS pair (child, parent)
		JOIN pg_class c ON c.oid = k.conrelid JOIN pg_namespace cs ON cs.oid = c.relnamespace
		JOIN pg_class p ON p.oid = k.confrelid JOIN pg_namespace ps ON ps.oid = p.relnamespace
		JOIN pg_attribute ca ON ca.attrelid = c.oid AND ca.attnum = pair.child
		JOIN pg_attribute pa ON pa.attrelid = p.oid AND pa.attnum = pair.parent
		WHERE k.contype = 'f' AND NOT (c.relispartition AND k.conparentid <> 0)`,
	sqlscan.MySQL: `SELECT k.constraint_name, k.table_schema, k.table_name, k.column_name,
		k.referenced_table_schema, k.referenced_table_name, k.referenced_column_name, r.delete_rule, r.update_rule, 0
		FROM information_schema.key_column_usage k JOIN information_schema.referential_constraints r
			ON r.table_name = k.table_name AND r.constraint_name = k.constraint_name
		WHERE k.table_schema = DATABASE() AND r.constraint_schema = DATABASE() AND k.referenced_table_name IS NOT NULL`,
}

// ReadForeignKeys returns those of the database that conn is connected to, with one query.
func ReadForeignKeys(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect) (ForeignKeys, error) {
	rows, err := query(ctx, conn, foreignKeysSQL[dialect])
	keys, byName := ForeignKeys{}, map[[3]string]*ForeignKey{}
	for _, row := range rows {
		name := [3]string(row)
		fk := byName[name]
		if fk == nil {
			fk = &ForeignKey{
				Child: strings.ToLower(row[2]), ChildSQL: dialect.Quote(row[1], row[2]), ParentSQL: dialect.Quote(row[4], row[5]),
				OnDelete: actions[row[7]], OnUpdate: actions[row[8]], Hidden: row[9] == "1",
			}
			parent := strings.ToLower(row[5])
			byName[name], keys[parent] = fk, append(keys[parent], fk)
		}
		fk.Columns, fk.References = append(fk.Columns, row[3]), append(fk.References, row[6])
	}
	return keys, err
}
