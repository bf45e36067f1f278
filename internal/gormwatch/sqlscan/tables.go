package sqlscan

import (
	"slices"
	"strings"
)

// Write is what a piece of SQL may change. The zero Write changes nothing.
type Write struct {
	// Tables holds every table that may change, among other names.
	Tables []string
	// Anything is true if no list of tables can be trusted, as for a procedure.
	Anything bool
	// OnlyDeletes is true if no row gains a value.
	OnlyDeletes bool
	// Deletes and Updates are true if rows may be deleted or updated, and Truncates
	// if the tables that refer to Tables may be emptied with them.
	Deletes, Updates, Truncates bool
	// Alters is true for DDL.
	Alters bool
	// Begins is true for what can begin a transaction, and Commits for what MySQL commits implicitly.
	Begins, Commits bool
	// Opens is true if a BEGIN leaves a transaction open, and Ends if one is committed or rolled back.
	Opens, Ends bool
	// Several is true for more than one statement.
	Several bool
	// Configures is true for SET, which changes how the connection reads later SQL.
	Configures bool
	// Plain is set for one INSERT, UPDATE or DELETE of a recognised shape.
	Plain *Plain
}

// TableName returns a table's name as this package reports it: in lower case
// and without its schema.
func TableName(name string) string {
	return strings.ToLower(strings.Trim(name[strings.LastIndexByte(name, '.')+1:], "`\"[]"))
}

// Writes examines SQL that is about to run with args.
func Writes(sql string, args []any, dialect Dialect) (w Write) {
	l := &lexer{sql: sql, dialect: dialect}
	statements := l.all().split(";")
	known := dialect == SQLite || dialect == Postgres || dialect == MySQL
	if len(statements) == 1 && known && !l.named && l.args == len(args) {
		if p := parsePlain(source{sql, args, dialect}, statements[0]); p != nil {
			return Write{Tables: []string{p.Table}, Plain: p, Deletes: p.Verb == Delete, Updates: len(p.Set) > 0}
		}
	}
	w.Several = len(statements) > 1
	for _, ts := range statements {
		w.add(ts)
	}
	w.OnlyDeletes = len(statements) == 1 && statements[0][0].is("delete")
	return w
}

func (w *Write) add(ts tokens) {
	first := ts[0]
	w.addControl(ts)
	w.Alters = w.Alters || first.is("alter", "drop", "rename", "create")
	w.Configures = w.Configures || first.is("set")
	w.Truncates = w.Truncates || first.is("truncate") && ts.has("cascade")
	for i, t := range ts {
		w.Deletes = w.Deletes || t.is("delete", "drop") || t.is("replace") && !ts.at(i+1).is("(")
		w.Updates = w.Updates || t.is("update")
	}
	switch {
	case first.is("select"):
	case first.is("call", "do", "exec", "execute"),
		first.is("commit"), first.is("end") && !w.Several, // ends a transaction that began out of sight
		first.is("drop") && ts.at(1).is("schema", "database"):
		w.Anything = true
	case first.is("alter", "drop", "truncate", "rename", "copy", "load", "refresh"),
		first.is("create") && ts[:ts.find("(", "on", "as")].has("table", "view", "trigger", "rule", "policy"):
		w.Tables = append(w.Tables, ts.names()...)
	case first.is("create"):
	default:
		for i := range ts {
			w.Tables = append(w.Tables, ts.targets(i)...)
		}
	}
}

// addControl notes what a statement does to the transaction that it is in.
func (w *Write) addControl(ts tokens) {
	first := ts[0]
	ends := first.is("commit", "abort", "end", "rollback") && !ts.has("to")
	mayCloseBody := first.is("end") && w.Several // of a trigger or a procedure
	w.Begins = w.Begins || first.is("begin", "start", "savepoint")
	w.Opens = (w.Opens || first.is("begin") || first.is("start") && ts.at(1).is("transaction")) && !ends
	w.Ends = w.Ends || ends && !mayCloseBody
	w.Commits = w.Commits || first.is("begin", "start", "commit", "lock", "alter", "drop", "truncate", "rename", "create", "analyze", "optimize")
}

// targets returns the names that the write verb at i is aimed at, if it is one.
func (ts tokens) targets(i int) []string {
	if !ts[i].is("insert", "replace", "merge", "update", "delete") || ts.at(i-1).is("for", "key", "do", "on", "then", "or", ".") {
		return nil
	}
	rest := ts[i+1:]
	if end := slices.IndexFunc(rest, func(t token) bool { return t.depth < ts[i].depth }); end >= 0 {
		rest = rest[:end]
	}
	switch {
	case ts[i].is("insert", "replace", "merge"):
		return rest[:rest.find("(", "values", "select", "set", "using")].names()
	case ts[i].is("update"):
		// SQL Server names the target by an alias, which its FROM clause defines.
		return append(rest[:rest.find("set")].names(), rest[rest.find("from"):].aliased(rest.at(0))...)
	case ts[i].is("delete"):
		return rest[:rest.find("where", "returning")].names()
	}
	return nil
}

func (ts tokens) aliased(alias token) []string {
	if slices.Contains(ts[:ts.find("where")].names(), alias.name()) {
		return ts[:ts.find("where")].names()
	}
	return nil
}
