package dbschema

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// ForeignKey is a constraint by which a child table refers to a parent.
type ForeignKey struct {
	Child               string   // as sqlscan reports it
	Parent              string   // as the database has it
	ChildSQL, ParentSQL string   // with schema and quotes
	Columns, References []string // in the child and in the parent
	OnDelete, OnUpdate  Action
	// Hidden is true if a SELECT may not see every row that an action reaches.
	Hidden bool
	// Derived is true if a column that it refers to can change without being assigned.
	Derived bool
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
// schema, table and column; the parent's; the two actions; Hidden; and Derived.
var foreignKeysSQL = map[sqlscan.Dialect]string{
	sqlscan.SQLite: `SELECT f.id, ?1, m.name, f."from", ?1, f."table",
		COALESCE(f."to", (SELECT name FROM pragma_table_info(f."table", ?1) WHERE pk = f.seq + 1)), f.on_delete, f.on_update, 0,
		(SELECT hidden > 1 FROM pragma_table_xinfo(f."table", ?1) WHERE name = f."to" COLLATE NOCASE)
		FROM %s.sqlite_master m, pragma_foreign_key_list(m.name, ?1) f WHERE m.type = 'table'`,
	sqlscan.Postgres: `SELECT k.conname, cs.nspname, c.relname, ca.attname, ps.nspname, p.relname, pa.attname,
		k.confdeltype::text, k.confupdtype::text, (c.relrowsecurity OR p.relrowsecurity)::int, (pa.attgenerated <> '')::int
		FROM pg_constraint k CROSS JOIN unnest(k.conkey, k.confkey) WITH ORDINALITY AS pair (child, parent, place)
		JOIN pg_class c ON c.oid = k.conrelid JOIN pg_namespace cs ON cs.oid = c.relnamespace
		JOIN pg_class p ON p.oid = k.confrelid JOIN pg_namespace ps ON ps.oid = p.relnamespace
		JOIN pg_attribute ca ON ca.attrelid = c.oid AND ca.attnum = pair.child
		JOIN pg_attribute pa ON pa.attrelid = p.oid AND pa.attnum = pair.parent
		WHERE k.contype = 'f' AND NOT (c.relispartition AND k.conparentid <> 0) ORDER BY pair.place`,
	sqlscan.MySQL: `SELECT k.constraint_name, k.table_schema, k.table_name, k.column_name,
		k.referenced_table_schema, k.referenced_table_name, k.referenced_column_name, r.delete_rule, r.update_rule, 0,
		(k.referenced_table_name, k.referenced_column_name) IN (SELECT table_name, column_name FROM information_schema.columns
			WHERE table_schema = COALESCE(?, DATABASE()) AND ` + mysqlDerived + `)
		FROM information_schema.key_column_usage k JOIN information_schema.referential_constraints r
			ON r.table_name = k.table_name AND r.constraint_name = k.constraint_name
		WHERE k.table_schema = COALESCE(?, DATABASE()) AND r.constraint_schema = COALESCE(?, DATABASE()) AND k.referenced_table_name IS NOT NULL
		ORDER BY k.ordinal_position`,
}

// ReadForeignKeys returns those of a schema, or with "" of the connection's own, with one
// query. On PostgreSQL it returns those of every schema.
func ReadForeignKeys(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect, schema string) (ForeignKeys, error) {
	text := foreignKeysSQL[dialect]
	var args []any
	switch dialect {
	case sqlscan.SQLite:
		schema = cmp.Or(schema, "main")
		text, args = fmt.Sprintf(text, dialect.Quote(schema)), []any{schema}
	case sqlscan.MySQL:
		args = []any{nullIfEmpty(schema), nullIfEmpty(schema), nullIfEmpty(schema)}
	}
	rows, err := Query(ctx, conn, text, args...)
	keys, byName := ForeignKeys{}, map[[3]string]*ForeignKey{}
	for _, row := range rows {
		name := [3]string(row)
		fk := byName[name]
		if fk == nil {
			fk = &ForeignKey{
				Child: strings.ToLower(row[2]), Parent: row[5], ChildSQL: dialect.Quote(row[1], row[2]), ParentSQL: dialect.Quote(row[4], row[5]),
				OnDelete: actions[row[7]], OnUpdate: actions[row[8]], Hidden: row[9] == "1",
			}
			parent := strings.ToLower(row[5])
			byName[name], keys[parent] = fk, append(keys[parent], fk)
		}
		fk.Columns, fk.References = append(fk.Columns, row[3]), append(fk.References, row[6])
		fk.Derived = fk.Derived || row[10] == "1"
	}
	return keys, err
}

// Since returns the keys that are new, or that differ from the earlier ones.
func (keys ForeignKeys) Since(earlier ForeignKeys) (changed []*ForeignKey) {
	for parent, its := range keys {
		for _, key := range its {
			if !slices.ContainsFunc(earlier[parent], func(old *ForeignKey) bool { return reflect.DeepEqual(old, key) }) {
				changed = append(changed, key)
			}
		}
	}
	return changed
}

// CascadingInto returns the tables whose writes change a child directly, sorted.
func (keys ForeignKeys) CascadingInto(child string) (parents []string) {
	for _, its := range keys {
		for _, key := range its {
			if key.Child == child && (key.OnDelete != NoAction || key.OnUpdate != NoAction) {
				parents = append(parents, key.Parent)
			}
		}
	}
	slices.Sort(parents)
	return parents
}
