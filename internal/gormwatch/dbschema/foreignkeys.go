package dbschema

import (
	"context"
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
	// Derived is true if one of References can change without being assigned.
	Derived bool

	childSchema, parentSchema string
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

// actions maps the catalogs' names for the actions to their values.
var actions = map[string]Action{
	"CASCADE": Cascade, "SET NULL": SetNull, "SET DEFAULT": SetDefault, // SQLite and MySQL
	"c": Cascade, "n": SetNull, "d": SetDefault, // PostgreSQL
}

// ForeignKeys holds a database's foreign keys, by the parent's name as sqlscan reports it.
type ForeignKeys map[string][]*ForeignKey

// ReadMySQLKeys queries the foreign keys of the connection's own database, without reading the rest of the schema.
func ReadMySQLKeys(ctx context.Context, conn gorm.ConnPool) (ForeignKeys, error) {
	rows, err := Query(ctx, conn, strings.ReplaceAll(mysql.keys, "{databases}", "DATABASE()"))
	return newForeignKeys(sqlscan.MySQL, rows), err
}

// newForeignKeys builds the keys from the rows of engine.keys. There is a row for each column of each key:
//
//	0        the key's name
//	1, 2, 3  the child's schema, table and column
//	4, 5, 6  the parent's schema, table and column
//	7, 8     the actions on delete and on update
//	9        whether the key is Hidden
func newForeignKeys(dialect sqlscan.Dialect, rows [][]string) ForeignKeys {
	keys, byName := ForeignKeys{}, map[[3]string]*ForeignKey{}
	for _, row := range rows {
		name := [3]string(row)
		fk := byName[name]
		if fk == nil {
			fk = &ForeignKey{
				Child: strings.ToLower(row[2]), ChildSQL: dialect.Quote(row[1], row[2]), childSchema: row[1],
				Parent: row[5], ParentSQL: dialect.Quote(row[4], row[5]), parentSchema: row[4],
				OnDelete: actions[row[7]], OnUpdate: actions[row[8]], Hidden: row[9] == "1",
			}
			parent := strings.ToLower(row[5])
			byName[name] = fk
			keys[parent] = append(keys[parent], fk)
		}
		fk.Columns = append(fk.Columns, row[3])
		fk.References = append(fk.References, row[6])
	}
	return keys
}

func (key *ForeignKey) acts() bool { return key.OnDelete != NoAction || key.OnUpdate != NoAction }

// finishKeys does the work that needs both the keys and the tables: it sets ForeignKey.Derived, and finds the
// cascades between MySQL's databases.
func (b builder) finishKeys() {
	for parent, keys := range b.Keys {
		for _, key := range keys {
			for _, t := range b.tables[parent] {
				key.Derived = key.Derived || slices.ContainsFunc(key.References, func(column string) bool {
					return slices.Contains(t.setOnUpdate, strings.ToLower(column))
				})
			}
			// MySQL lists a key with its child, so the writers of another database do not learn of it.
			if b.Dialect == sqlscan.MySQL && key.childSchema != key.parentSchema {
				b.unfollow(key)
			}
		}
	}
}

// unfollow marks the child of a key that has an action as Unfollowed, and likewise every table that the child
// cascades into.
func (b builder) unfollow(key *ForeignKey) {
	for _, t := range b.tables[key.Child] {
		if key.acts() && t.Schema == key.childSchema && t.Kind != Unfollowed {
			t.Kind, t.Opaque = Unfollowed, "a foreign key cascades into it from another database"
			for _, next := range b.Keys[key.Child] {
				b.unfollow(next)
			}
		}
	}
}

// Since returns the keys that are new, or that differ from the earlier ones.
func (keys ForeignKeys) Since(earlier ForeignKeys) (changed []*ForeignKey) {
	for parent, its := range keys {
		for _, key := range its {
			isSame := func(old *ForeignKey) bool { return reflect.DeepEqual(old, key) }
			if !slices.ContainsFunc(earlier[parent], isSame) {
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
			if key.Child == child && key.acts() {
				parents = append(parents, key.Parent)
			}
		}
	}
	slices.Sort(parents)
	return parents
}
