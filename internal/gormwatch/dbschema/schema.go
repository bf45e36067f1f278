package dbschema

import (
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Schema describes a database's tables, routines and foreign keys at one moment. It is immutable.
//
// Its maps are keyed by names as package sqlscan reports them: in lower case, and without a schema. Invalidation
// goes by those names too, so a write counts for every table that has its name.
type Schema struct {
	Dialect sqlscan.Dialect
	Keys    ForeignKeys
	// Replica is true if MySQL has said that it follows another server.
	Replica bool
	// MissingGrants names the grants that the role needs in order to see every trigger and the functions that those
	// call. It is set only on MySQL.
	MissingGrants []string
	// SeesOnlySomeTables is true if MySQL may have hidden some tables from the role.
	SeesOnlySomeTables bool

	tables        map[string][]*Table
	routines      map[string][]*routine
	operators     []operator // only the operators that may read more than their operands
	eventTriggers []string   // the functions that DDL runs
	// active names the routines and views that may write or change a setting when they are merely used.
	active map[string]bool

	databases, otherDatabases []string // on MySQL, those that were read and those that were not
	seesOnlySomeRoutines      bool
	pathIsKnown               bool // see Request.Uniform
}

// routine is a function or a procedure that is not built in.
type routine struct {
	schema, name string
	body         *sqlscan.Body // nil if it cannot be read
	readOnly     bool          // the database lets it write nothing by itself
	takesRow     bool          // its first argument may be a row, so PostgreSQL lets "row.name" call it
	isTrigger    bool
	shape        string
}

// isCalledBy reports whether this use of the routine's name calls the routine.
func (r *routine) isCalledBy(use sqlscan.Use) bool {
	return use == sqlscan.Call || use == sqlscan.Field && r.takesRow
}

// operator is an operator or a cast that was added to PostgreSQL, and the function behind it. A cast's text is
// "::".
type operator struct{ text, function string }

func (s *Schema) all() iter.Seq[*Table] {
	return func(yield func(*Table) bool) {
		for _, named := range s.tables {
			for _, t := range named {
				if !yield(t) {
					return
				}
			}
		}
	}
}

// Names yields the names of all tables, in lower case.
func (s *Schema) Names() iter.Seq[string] { return maps.Keys(s.tables) }

// Named returns the tables that have a name, in any schema.
func (s *Schema) Named(name string) []*Table { return s.tables[name] }

// Find returns the table that a statement means by a name, or nil if that is not known. If the name could mean
// several tables that are alike, as with a schema for each tenant, Find returns one of them.
func (s *Schema) Find(name sqlscan.Table) (found *Table) {
	candidates := s.tables[name.Name]
	exact := slices.ContainsFunc(candidates, func(t *Table) bool { return t.Name == name.Exact })
	for _, t := range candidates {
		switch {
		case t.Name != name.Exact && (exact || s.Dialect == sqlscan.Postgres):
		case name.Schema != "" && t.Schema != name.Schema:
		case name.Schema == "" && s.pathIsKnown && !t.visible:
		case found == nil:
			found = t
		case t.Kind != found.Kind || t.Opaque != found.Opaque || t.Primary != found.Primary || !sameColumns(t, found):
			return nil
		}
	}
	return found
}

func sameColumns(a, b *Table) bool {
	return maps.EqualFunc(a.Columns, b.Columns, func(a, b Column) bool {
		a.limits, b.limits = nil, nil
		return a == b
	})
}

// HasColumn reports whether a table may have a column. If table is "", any table counts.
func (s *Schema) HasColumn(table, column string) bool {
	for t := range s.all() {
		_, has := t.Columns[column]
		if table == "" && has || strings.EqualFold(t.Name, table) && (has || len(t.Columns) == 0) {
			return true
		}
	}
	return false
}

// IsEmpty reports whether the database has no table but the journal's.
func (s *Schema) IsEmpty() bool {
	for name := range s.tables {
		if !strings.HasPrefix(name, "ginshield_") {
			return false
		}
	}
	return true
}

// HasRoutine reports whether the program has a function of this name.
func (s *Schema) HasRoutine(name string) bool { return len(s.routines[name]) > 0 }

// HasOperatorIn reports whether a run of punctuation may hold an operator that reads more than its operands.
func (s *Schema) HasOperatorIn(run string) bool {
	return slices.ContainsFunc(s.operators, func(o operator) bool { return strings.Contains(run, o.text) })
}

// Unread returns the names, among those given, of databases that the MySQL server has and the Schema does not
// cover.
func (s *Schema) Unread(names []string) (databases []string) {
	for _, name := range names {
		if slices.Contains(s.otherDatabases, name) {
			databases = append(databases, name)
		}
	}
	return databases
}
