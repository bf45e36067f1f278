package readset

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"gorm.io/gorm/schema"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Reading is the analysis of a SELECT against a schema. The SELECT is understood if the grammar accounts for every
// token, and every name is a known table, column, alias or function.
type Reading struct {
	Query  *sqlscan.Query // nil if the SQL cannot be parsed, or is refused for its syntax alone
	Schema *dbschema.Schema
	// Tables holds the schema of each table that the SELECT names.
	Tables map[sqlscan.Table]*dbschema.Table

	// Refusal says why the answer may never be cached, if so.
	Refusal Finding
	// Indirect says why the SELECT may read more than those tables' own rows, as through a view or a function.
	// Sources is what it then reads, as far as the definitions tell.
	Indirect Finding
	Sources  dbschema.Sources
	// ReadsClock is true if the answer may change without a write, through the clock or a random function.
	ReadsClock bool
	// Outdated is true if the refusal is for a name that a newer schema may have.
	Outdated bool
}

// Statement is a SELECT that is about to run.
type Statement struct {
	SQL  string
	Args []any
	// Model is the GORM statement's model, or nil.
	Model *schema.Schema
}

// Understand analyses a statement against s, which is nil if the schema is not known.
func Understand(stmt Statement, s *dbschema.Schema) *Reading {
	r := &Reading{Schema: s, Tables: map[sqlscan.Table]*dbschema.Table{}}
	if s == nil {
		r.Refusal.note(SchemaUnknown, "the database's schema cannot be read")
		return r
	}
	q, err := sqlscan.Select(stmt.SQL, stmt.Args, s.Dialect)
	switch {
	case errors.Is(err, sqlscan.ErrNotASelect):
		r.Refusal.note(NotASelect, err.Error())
	case q != nil && q.Locks:
		r.Refusal.note(Locking, "it has a locking clause")
	case q != nil && q.ReadsSession:
		r.Refusal.note(UnknownFunction, "it reads a variable, a sequence or the state of its connection")
	case err != nil:
		r.Indirect.note(NotUnderstood, err.Error())
	default:
		r.Query = q
		r.resolve()
		r.checkModel(stmt.Model)
	}
	if r.Indirect.Obstacle != "" && r.Refusal.Obstacle == "" {
		r.findSources(stmt.SQL)
	}
	return r
}

// Finding returns the first obstacle for a reader that caches only what is understood in full, or the zero Finding.
func (r *Reading) Finding() Finding {
	switch {
	case r.ReadsClock && r.Refusal.Obstacle == "":
		return Finding{ClockOrChance, "it reads the clock or a random function, or has a text such as 'now'"}
	case len(r.Tables) == 0:
		return cmp.Or(r.Refusal, r.Indirect, Finding{NoOrdinaryTable, "it reads no table"})
	}
	return cmp.Or(r.Refusal, r.Indirect)
}

// TableNames returns the names of the tables that the SELECT names, sorted and without repeats.
func (r *Reading) TableNames() (names []string) {
	for table := range r.Tables {
		names = append(names, table.Name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// resolve looks up the parsed query's tables, functions, operators and columns in the schema, and notes the
// obstacles.
func (r *Reading) resolve() {
	q := r.Query
	for _, b := range q.Blocks {
		for _, source := range b.Sources {
			r.resolveTable(source)
		}
	}
	for _, name := range q.Functions {
		if r.Schema.HasRoutine(name) {
			r.Indirect.note(UnknownFunction, "it calls the function "+name)
		}
	}
	for _, name := range q.Unknown {
		r.Indirect.note(UnknownFunction, "it calls the function "+name)
		r.Sources.Incomplete = r.Sources.Incomplete || !r.Schema.HasRoutine(name)
	}
	for _, operator := range q.Operators {
		if r.Schema.HasOperatorIn(operator) {
			r.Indirect.note(UnknownFunction, "the operator "+operator+" may not be a built-in one")
			r.Sources.Incomplete = true
		}
	}
	if r.Refusal.Obstacle == "" {
		r.resolveNames()
		r.ReadsClock = r.readsClock()
	}
}

// resolveTable adds the table of a source to r.Tables. A table that has the name of a common table expression is
// added too, in case the database reads the table and not the expression.
func (r *Reading) resolveTable(source sqlscan.Source) {
	if source.Name == "" {
		return
	}
	t := r.Schema.Find(source.Table)
	switch {
	case t == nil && source.Rows != nil:
		return
	case t == nil:
		r.Outdated = true
		r.Refusal.note(NoOrdinaryTable, source.Name+" is not a table of the database's schema")
		return
	case t.Kind == dbschema.Unfollowed:
		r.Refusal.note(NoOrdinaryTable, fmt.Sprintf("it reads %s, and %s", source.Name, t.Opaque))
	case t.Kind != dbschema.Ordinary:
		r.Indirect.note(NoOrdinaryTable, fmt.Sprintf("it reads %s, and %s", source.Name, t.Opaque))
	}
	r.Tables[source.Table] = t
}

// findSources works out which tables the SELECT reads indirectly, and refuses it if they cannot be followed or if
// it writes. It goes by every name in the SQL, and so also works for SQL that could not be parsed.
func (r *Reading) findSources(sql string) {
	body := sqlscan.ReadBody(sql, r.Schema.Dialect, sqlscan.Row{})
	incomplete := r.Sources.Incomplete || r.Query == nil
	r.Sources = r.Schema.SourcesOf(body.Names())
	r.Sources.Incomplete = r.Sources.Incomplete || incomplete
	r.ReadsClock = r.ReadsClock || r.Sources.ReadsClock || r.Query == nil && body.ReadsClock
	effects := r.Schema.EffectsOf(body.Write, nil)
	switch {
	case r.Sources.Unfollowed || body.ReadsSession:
		r.Refusal.note(r.Indirect.Obstacle,
			r.Indirect.Because+", which leads to a variable or to a table that cannot be followed")
	case len(effects.Changes) > 0:
		r.Refusal.note(r.Indirect.Obstacle, r.Indirect.Because+", which writes")
	}
}

// checkModel refuses "SELECT *" into a model that has a field which the table lacks. A migration is then about to
// add the column, and may do so unseen. Saving a row that was cached before that would overwrite the column with
// the field's zero value.
func (r *Reading) checkModel(model *schema.Schema) {
	b := r.Query.Blocks[0]
	if model == nil || r.Refusal.Obstacle != "" {
		return
	}
	if len(b.Sources) == 0 || b.Sources[0].Name != sqlscan.TableName(model.Table) {
		return
	}
	if !slices.ContainsFunc(b.Outputs, func(out sqlscan.Output) bool { return out.Name == allColumns }) {
		return
	}
	for _, field := range model.Fields {
		saved := field.DBName != "" && (field.Creatable || field.Updatable) && !field.IgnoreMigration
		if saved && !r.returns(b, strings.ToLower(field.DBName), 0) {
			r.Outdated = true
			r.Refusal.note(PendingMigration, fmt.Sprintf("the table %s has no column %s", model.Table, field.DBName))
		}
	}
}
