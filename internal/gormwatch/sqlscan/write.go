package sqlscan

import (
	"iter"
	"slices"
	"strings"
)

// Write is what a piece of SQL may change by itself. Triggers and functions may change more, which package dbschema
// works out. The zero Write changes nothing.
type Write struct {
	// Tables holds every table that may change, among other names.
	Tables []string
	// Anything is true if no list of tables can be trusted, as for a procedure or an unknown verb.
	Anything bool
	// OnlyDeletes is true if no row gains a value.
	OnlyDeletes bool
	// Inserts, Deletes and Updates are true if rows may be inserted, deleted or updated, and
	// Truncates if the tables that refer to Tables may be emptied with them.
	Inserts, Deletes, Updates, Truncates bool
	// Alters is true for DDL, and Programs for the DDL of a trigger, a rule or a routine.
	Alters, Programs bool
	// GivenTriggers names the temporary views that the SQL creates, and the tables that it gives a trigger or a rule.
	// Renamed holds the new names of tables, among other words.
	GivenTriggers, Renamed []string
	// Calls names the functions that the SQL may call, and that are not known to be built in.
	Calls []string
	// Databases holds the names that may be those of databases on MySQL.
	Databases []string

	Control

	// Plain is set for one INSERT, UPDATE or DELETE of a recognised shape.
	Plain *Plain

	sql    string
	tokens tokens
}

// MayWriteRows reports whether the SQL may insert, update or delete rows, by itself or through a function. A change
// that only DDL makes does not count.
func (w Write) MayWriteRows() bool {
	return w.Inserts || w.Updates || w.Deletes || len(w.Calls) > 0 && !w.OnlyDefines()
}

// OnlyDefines reports whether the SQL is the DDL of one trigger, rule or routine, and so runs nothing that it
// names.
func (w Write) OnlyDefines() bool { return w.Programs && !w.Several }

// HasOperator reports whether the SQL may use an operator. The operator's text counts anywhere, even in a string.
func (w Write) HasOperator(operator string) bool { return strings.Contains(w.sql, operator) }

// harmlessVerbs start the statements that change no table, but for the writes and calls inside them.
var harmlessVerbs = wordSet(`( abort analyze attach begin check checkpoint checksum close cluster comment deallocate
	declare delete desc describe detach discard explain fetch flush insert kill listen lock merge move notify optimize
	pragma prepare reindex release replace reset rollback save savepoint select set show start table unlisten unlock
	update use vacuum values with`)

// Writes returns what a piece of SQL may change when it runs with args. The SQL may be several statements.
func Writes(sql string, args []any, dialect Dialect) (w Write) {
	l := &lexer{sql: sql, dialect: dialect}
	w.sql = sql
	w.tokens = l.all()
	w.Calls = w.tokens.unknownCalls()
	w.Anything = l.unclear
	statements := w.tokens.split(";")
	w.Several = len(statements) > 1
	for _, ts := range statements {
		w.Control.add(ts, dialect)
	}
	if len(statements) == 1 && dialect.IsKnown() && !l.named && !l.unclear && l.args == len(args) {
		w.Plain = parsePlain(source{sql, args, dialect}, statements[0])
	}
	if p := w.Plain; p != nil {
		w.Tables = []string{p.Table}
		w.Databases = append(w.Databases, p.Schema)
		w.Calls = p.rest.unknownCalls()
		w.Inserts = p.Verb == Insert || p.Verb == Upsert
		w.Deletes = p.Verb == Delete
		w.Updates = len(p.Set) > 0
		return w
	}
	for _, ts := range statements {
		w.add(ts, dialect)
	}
	w.OnlyDeletes = len(statements) == 1 && statements[0][0].is("delete")
	return w
}

// add records what one statement may change, if it is not Plain.
func (w *Write) add(ts tokens, dialect Dialect) {
	if dialect == MySQL && ts[0].is("set") && ts.at(1).is("statement") && ts.find("for") < len(ts)-1 {
		ts = ts[ts.find("for")+1:] // MariaDB's way to give one statement some settings
		w.Control.add(ts, dialect)
	}
	before := len(w.Tables)
	w.Tables = append(w.Tables, ts.allTargets()...)
	switch first := ts[0]; {
	case first.is("create", "alter", "drop", "rename"):
		w.addDefinition(ts)
	case first.is("grant", "revoke"):
		w.Alters = true
	case first.is("truncate", "copy", "load", "refresh"):
		w.Tables = append(w.Tables, ts.names()...)
		w.Inserts, w.Deletes, w.Updates = true, true, true
		w.Truncates = w.Truncates || first.is("truncate") && ts.has("cascade")
	case first.is("end") && w.Several: // of a trigger's body
	case first.is("do") && dialect == MySQL: // where it only evaluates an expression
	case !ts.hasHarmlessVerb():
		w.Anything = true // COMMIT gets here too: it ends a transaction whose writes were not seen
	}
	if len(w.Tables) > before || len(w.Calls) > 0 || ts[0].is("use") {
		w.noteVerbs(ts)
	}
}

func (ts tokens) hasHarmlessVerb() bool {
	first := ts[0]
	runsMore := first.is("explain") && ts.has("execute") || first.is("begin") && ts.at(1).is("not")
	return first.kind != quoted && harmlessVerbs[first.name()] && !runsMore
}

// noteVerbs records the kinds of write that a statement has a word for, and the databases that it may name.
func (w *Write) noteVerbs(ts tokens) {
	for i, t := range ts {
		replaces := t.is("replace") && !ts.at(i+1).is("(")
		w.Inserts = w.Inserts || t.is("insert") || replaces
		w.Deletes = w.Deletes || t.is("delete", "drop") || replaces
		w.Updates = w.Updates || t.is("update")
		if t.isName() && (ts.at(i+1).is(".") || ts.at(i-1).is("use")) {
			w.Databases = append(w.Databases, t.text)
		}
	}
}

// addDefinition records a DDL statement. The DDL of a table, or of something that belongs to one, changes the
// tables that it names. Creating any other object changes no row, and altering or dropping it may change any.
func (w *Write) addDefinition(ts tokens) {
	object := ts.at(ts.find("table", "tables", "view", "trigger", "rule", "policy", "index", "sequence",
		"function", "procedure", "type", "domain", "schema", "database", "extension", "owned", "role", "user"))
	w.addNewNames(ts, object)
	if len(ts.temporaries()) > 0 {
		return
	}
	w.Alters = true
	w.Programs = w.Programs || object.is("trigger", "rule", "function", "procedure")
	replaces := ts.at(1).is("or")
	switch {
	case object.is("table", "tables", "view", "trigger", "rule", "policy"):
		w.Tables = append(w.Tables, ts.names()...)
	case ts[0].is("create") && !replaces:
	case object.is("index", "sequence", "role", "user"):
		w.Tables = append(w.Tables, ts.names()...)
	default:
		w.Anything = true
	}
}

// addNewNames adds to Renamed, GivenTriggers and Temporary for a DDL statement. object is the word, such as VIEW, that
// says what the statement defines.
func (w *Write) addNewNames(ts tokens, object token) {
	nameAfter := func(word string) string {
		name, _, _ := ts[min(ts.find(word)+1, len(ts)):].path()
		return name
	}
	switch {
	case ts.has("rename"):
		w.Renamed = append(w.Renamed, ts[ts.find("rename"):].names()...)
	case !ts[0].is("create"):
	case object.is("view"):
		w.GivenTriggers = append(w.GivenTriggers, ts.temporaries()...)
	case object.is("trigger"):
		table := nameAfter("on")
		w.GivenTriggers = append(w.GivenTriggers, table)
		if ts.at(1).is("temp", "temporary") {
			w.Temporary = append(w.Temporary, table) // the table then behaves differently on this connection
		}
	case object.is("rule"):
		w.GivenTriggers = append(w.GivenTriggers, nameAfter("to"))
	}
}

func (ts tokens) allTargets() (names []string) {
	for i := range ts {
		names = append(names, ts.targets(i)...)
	}
	return names
}

// targets returns the names that may be the tables of a write whose verb is token i, or nil if that token is no
// such verb. The names include the keyword that ends them, since a table may be called "values" or "set".
func (ts tokens) targets(i int) []string {
	verb, rest := ts[i], ts[i+1:]
	if !verb.is("insert", "replace", "merge", "update", "delete") || ts.at(i-1).is(".", "as") {
		return nil
	}
	if end := slices.IndexFunc(rest, func(t token) bool { return t.depth < verb.depth }); end >= 0 {
		rest = rest[:end]
	}
	switch {
	case verb.is("delete"): // RETURNING does not end its tables, since MySQL allows that word as a name
		return rest.through("where").names()
	case verb.is("update") && !rest.has("set"): // FOR UPDATE, or ON DUPLICATE KEY UPDATE
		return nil
	case verb.is("update"):
		// SQL Server names the target by an alias, which its FROM clause defines.
		return append(rest.through("set").names(), rest[rest.find("from"):].aliased(rest.at(0))...)
	case rest.at(0).is("(", ",") || rest.at(0).isOperator(): // a function or a column
		return nil
	}
	return rest.through("(", "values", "select", "set", "using").names()
}

// through returns the tokens up to and including the first of words, or all of them. It passes a word that is
// the name of a schema or a variable, as in "set.items" and "@set".
func (ts tokens) through(words ...string) tokens {
	end := ts.find(words...) + 1
	for end < len(ts) && (ts[end].is(".") || ts.at(end-2).is("@")) {
		end += ts[end:].find(words...) + 1
	}
	return ts[:min(end, len(ts))]
}

// aliased returns the names in the FROM clause that ts starts with, if alias is one of them.
func (ts tokens) aliased(alias token) []string {
	names := ts.through("where").names()
	if slices.Contains(names, alias.name()) {
		return names
	}
	return nil
}

// Use is the way in which a name stands in a statement.
type Use int

// The uses.
const (
	Bare  Use = iota
	Field     // after a dot, which on PostgreSQL can call a function of a row
	Call
)

// Names yields every name in the SQL.
func (w Write) Names() iter.Seq2[string, Use] {
	return func(yield func(string, Use) bool) {
		for i, t := range w.tokens {
			use := Bare
			if w.tokens.at(i+1).is("(") || w.tokens.at(i-1).is("call") {
				use = Call
			} else if w.tokens.at(i - 1).is(".") {
				use = Field
			}
			if !t.isName() && t.kind != text { // SQLite takes a string where it wants a name
				continue
			}
			if !yield(t.name(), use) {
				return
			}
		}
	}
}
