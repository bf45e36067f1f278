package dbschema

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/keytext"
)

// Stamp returns a text that changes when the schema does. It costs much less than Read.
//
// On MySQL the stamp is not exact. It changes with DDL in any database of the server. It also changes when a
// statement starts, so a long statement changes the schema later, and the stamp does not move again.
func Stamp(ctx context.Context, conn gorm.ConnPool, dialect sqlscan.Dialect) (stamp string, exact bool, err error) {
	rows, err := Query(ctx, conn, engines[dialect].stamp)
	return fmt.Sprint(rows), dialect != sqlscan.MySQL, err
}

// Request says what to Read.
type Request struct {
	Dialect sqlscan.Dialect
	// Databases lists the databases to read on MySQL, starting with the pool's own.
	Databases []string
	// Uniform is true if every connection of the pool has the role and the search path of the one that is asked.
	Uniform bool
}

// Read returns the schema of a database whose dialect is known.
func Read(ctx context.Context, conn gorm.ConnPool, r Request) (*Schema, error) {
	e := engines[r.Dialect]
	names := strings.NewReplacer()
	if r.Dialect == sqlscan.MySQL {
		list := make([]string, len(r.Databases))
		for i, name := range r.Databases {
			list[i] = mysqlText(name)
		}
		names = strings.NewReplacer("{current}", list[0], "{databases}", strings.Join(list, ", "))
	}
	var rows [4][][]string
	for i, query := range []string{e.tables, e.columns, e.programs, e.keys} {
		var err error
		rows[i], err = Query(ctx, conn, names.Replace(query))
		if err != nil {
			return nil, err
		}
	}
	s := build(r, rows[0], rows[1], rows[2], rows[3])
	if r.Dialect == sqlscan.MySQL {
		if err := s.readServer(ctx, conn, r.Databases[0]); err != nil {
			return nil, err
		}
	}
	s.findActive()
	return s, nil
}

// builder fills a Schema from the rows of the catalog queries.
type builder struct {
	*Schema
	byName  map[[2]string]*Table // by schema and name
	primary map[*Table][]string
}

func build(r Request, tables, columns, programs, keys [][]string) *Schema {
	s := &Schema{
		Dialect: r.Dialect, databases: r.Databases, pathIsKnown: r.Uniform,
		tables: map[string][]*Table{}, routines: map[string][]*routine{},
	}
	b := builder{Schema: s, byName: map[[2]string]*Table{}, primary: map[*Table][]string{}}
	for _, row := range tables {
		b.addTable(row)
	}
	for _, row := range columns {
		b.addColumn(row)
	}
	for t, key := range b.primary {
		if len(key) == 1 && t.Columns[key[0]].Class != Incomparable {
			t.Primary = key[0]
		}
	}
	for _, row := range programs { // routines come first, since addTrigger looks them up
		if row[0] == "routine" {
			b.addRoutine(row)
		}
	}
	for _, row := range programs {
		b.addProgram(row)
	}
	s.operators = slices.DeleteFunc(s.operators, s.readsOnlyOperands)
	for t := range s.all() {
		t.chainTriggers()
	}
	for t := range s.all() {
		t.noteSetColumns()
	}
	s.Keys = newForeignKeys(r.Dialect, keys)
	b.finishKeys()
	for t := range s.all() {
		t.inheritKind()
		t.facts = []string{digest(append(t.facts, fmt.Sprint(t.Kind, t.Opaque, t.setOnInsert, t.setOnUpdate)))}
		t.shape = []string{digest(t.shape)}
	}
	return s
}

// digest returns a hash of facts that does not depend on their order. It sorts them in place.
func digest(facts []string) string {
	slices.Sort(facts)
	return keytext.Digest(strings.Join(facts, "\n"))
}

// addTable adds a row of engine.tables, whose fields are:
//
//	0, 1  the table's schema and name
//	2     its kind
//	3, 4  whether it is visible, and whether it is transactional
//	5     facts about its shape
//	6     facts about the role's rights
func (b builder) addTable(row []string) {
	t := &Table{
		Schema: row[0], Name: row[1], Columns: map[string]Column{},
		visible: row[3] == "1", transactional: row[4] == "1", shape: []string{row[5]},
	}
	if b.pathIsKnown {
		t.facts = []string{row[6]}
	}
	switch kind := row[2]; {
	case kind == "view":
		t.Kind, t.Opaque = View, "it is a view"
		t.Redirects = b.Dialect != sqlscan.MySQL
	case kind == "special":
		t.Kind, t.Opaque = Special, "it is not an ordinary table"
	case kind == "foreign":
		t.Kind, t.Opaque = Unfollowed, "its rows are kept elsewhere"
	case kind == "policy", kind == "exempt" && !b.pathIsKnown:
		t.Kind, t.Opaque = Unfollowed, "it has row-level security"
	case kind == "replace":
		t.replaces = true
		t.Opaque = "it has a constraint with ON CONFLICT REPLACE"
	}
	name := strings.ToLower(t.Name)
	b.tables[name] = append(b.tables[name], t)
	b.byName[[2]string(row)] = t
}

// addColumn adds a row of engine.columns, whose fields are:
//
//	0, 1  the table's schema and name
//	2, 3  the column's name and type
//	4, 5  whether it is in the primary key, and whether it is derived
//	6, 7  its collation and length
//	8     on MySQL, some flags and the role's rights
//	9     facts about its shape
func (b builder) addColumn(row []string) {
	t := b.byName[[2]string(row)]
	if t == nil { // the table was created after the tables were listed
		return
	}
	name, flags := strings.ToLower(row[2]), row[8]
	t.Columns[name] = newColumn(b.Dialect, columnRow{
		name: row[2], typeName: row[3], derived: row[5] == "1", collation: row[6], length: row[7],
		nullable: strings.HasPrefix(flags, "YES"), indexed: strings.Contains(flags, "indexed"),
	})
	if row[4] == "1" {
		b.primary[t] = append(b.primary[t], name)
	}
	t.shape = append(t.shape, strings.Join(row[2:8], " ")+row[9])
	t.facts = append(t.facts, name+flags)
}

// inheritKind makes a table no better understood than its partitions and children.
func (t *Table) inheritKind() {
	for _, child := range t.children {
		child.inheritKind()
		t.Kind = max(t.Kind, child.Kind)
		t.Opaque = cmp.Or(t.Opaque, child.Opaque)
	}
}
