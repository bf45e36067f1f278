package sqlscan

import (
	"maps"
	"slices"
)

// Body is what the text of a trigger, a routine or a view may do. Its procedural
// language is not parsed: a word counts wherever it stands.
type Body struct {
	// Write holds the body's calls, settings and names, and says whether the body may change anything.
	Write
	Changes []Change
	// Assigns names the columns that a trigger may set in the row that has fired it. "*" stands for any column.
	Assigns []string
	// UpdatesOwnRow is true if the trigger sets them with an UPDATE, which fires triggers in turn.
	UpdatesOwnRow bool
	// From holds the names that follow FROM or JOIN.
	From []string
	// ReadsClock and ReadsSession are as in Query.
	ReadsClock, ReadsSession bool
}

// Change is what may be done to any rows of a table.
type Change struct {
	Table                     string
	Inserts, Updates, Deletes bool
	// Assigned holds every column that an update sets, among other names. It is nil if those are not known.
	Assigned []string
}

// AnyChange returns the Change that covers all others.
func AnyChange(table string) Change {
	return Change{Table: table, Inserts: true, Updates: true, Deletes: true}
}

// Assigns reports whether the change may update a column, whose name must be in lower case.
func (c Change) Assigns(column string) bool {
	return c.Updates && (c.Assigned == nil || slices.Contains(c.Assigned, column))
}

// Changes returns what a statement does to each of its tables.
func (w Write) Changes() []Change {
	changes := make([]Change, len(w.Tables))
	for i, table := range w.Tables {
		changes[i] = Change{Table: table, Inserts: w.Inserts, Updates: w.Updates, Deletes: w.Deletes}
		if w.Plain != nil && len(w.Plain.Set) > 0 {
			changes[i].Assigned = slices.Collect(maps.Keys(w.Plain.Set))
		}
	}
	return changes
}

// Row says how a trigger's body can name the row that has fired it: by a table and its key.
type Row struct{ Table, Key string }

// ReadBody returns what the text of a trigger, a routine or a view may do. For anything but a trigger, fired is the
// zero Row.
func ReadBody(sql string, dialect Dialect, fired Row) (b Body) {
	l := &lexer{sql: sql, dialect: dialect}
	b.sql = sql
	b.tokens = l.all()
	b.Calls = b.tokens.unknownCalls()
	b.Anything = l.unclear
	for _, ts := range b.tokens.split(";") {
		if columns, ok := ts.updatesOwnRow(source{sql, nil, dialect}, fired); ok && !l.named && l.args == 0 {
			b.Assigns = append(b.Assigns, columns...)
			b.UpdatesOwnRow = true
			continue
		}
		b.noteVerbs(ts)
		for i := range ts {
			b.addWrite(ts, i)
			b.addWord(ts, i, dialect)
			b.addAssignment(ts, i)
			b.addSource(ts, i)
		}
	}
	return b
}

// addWrite notes the write whose verb is at i, if there is one.
func (b *Body) addWrite(ts tokens, i int) {
	for _, table := range ts.targets(i) {
		change, rest := AnyChange(table), ts[i+1:]
		switch verb := ts[i]; {
		case verb.is("delete"):
			change = Change{Table: table, Deletes: true}
		case rest.has("replace"):
		case verb.is("update"):
			change = Change{Table: table, Updates: true, Assigned: rest.assignedNames()}
		case verb.is("insert"):
			change = Change{Table: table, Inserts: true, Updates: rest.has("update")}
		}
		b.Changes = append(b.Changes, change)
	}
}

// assignedNames returns the names in the SET clause of an update.
func (ts tokens) assignedNames() []string {
	return ts[ts.find("set"):].through("where").names()
}

// startsStatement reports whether token i may be the first of a statement inside a body.
func (ts tokens) startsStatement(i int) bool {
	return i == 0 || ts[i-1].is("begin", "atomic", "then", "else", "loop", "do", "repeat")
}

// addWord records what token i shows by itself: a read of the clock or the session, a change of a setting, a
// TRUNCATE, or SQL that cannot be followed.
func (b *Body) addWord(ts tokens, i int, dialect Dialect) {
	t, next := ts[i], ts.at(i+1)
	switch name := t.name(); {
	case t.is("@") && dialect == MySQL:
		b.ReadsSession = true
	case t.isText():
		b.ReadsClock = b.ReadsClock || SaysNow(t.text)
	case t.kind != word && !next.is("("):
	case name == "set_config":
		b.ReadsSession = true
		b.addSetConfig(ts[i+1:])
	case ts.runsOtherSQL(i):
		b.Anything = true
		b.Temporary = append(b.Temporary, ts[i:].temporaries()...)
	case t.is("truncate") && !next.is("("):
		for _, table := range ts[i:].names() {
			b.Changes = append(b.Changes, AnyChange(table))
		}
		b.Anything = b.Anything || ts[i:].has("cascade")
	case t.is("set", "reset") && ts.startsStatement(i):
		b.addSettings(ts[i:], dialect)
	case clockWords[name], ts.callsClock(i):
		b.ReadsClock = true
	case next.is("(") && sessionFunctions[name]:
		b.ReadsSession = true
	}
}

// runsOtherSQL reports whether the word at i starts DDL, or SQL that is given as text.
func (ts tokens) runsOtherSQL(i int) bool {
	t, next := ts[i], ts.at(i+1)
	if t.is("do") {
		return next.isText() || next.is("language")
	}
	isColumn := ts.at(i-1).is(".") || next.is(",", ")", "=")
	return t.is("execute", "prepare", "alter", "create", "drop", "rename", "refresh", "copy") && !isColumn
}

// addSource adds to From, if token i is FROM or JOIN and a name follows that is not a call.
func (b *Body) addSource(ts tokens, i int) {
	if name, rest, ok := ts[i+1:].path(); ok && ts[i].is("from", "join") && !rest.at(0).is("(") {
		b.From = append(b.From, name)
	}
}

// SplitTrigger divides a CREATE TRIGGER statement of SQLite's into its event, which is "insert", "update" or
// "delete", and the text after BEGIN.
func SplitTrigger(sql string) (event, body string) {
	ts := (&lexer{sql: sql, dialect: SQLite}).all()
	return ts.at(ts.find("insert", "update", "delete")).name(), sql[ts.at(ts.find("begin")).end:]
}

func (ts tokens) callsClock(i int) bool {
	name := ts[i].name()
	return ts.at(i+1).is("(") && (clockFunctions[name] || dateFunctions[name] > 0 && ts.at(i+2).is(")"))
}

// addAssignment adds to Assigns if token i is NEW, and something is assigned to that row or to one of its columns.
// An alias, or a RETURN of some other row, may set any column.
func (b *Body) addAssignment(ts tokens, i int) {
	t, before := ts[i], ts.at(i-1)
	if t.is("return") && !ts.at(i+1).is("new", "old", "null") || t.is("alias") {
		b.Assigns = append(b.Assigns, "*")
	}
	if !t.isName() || t.name() != "new" {
		return
	}
	column, after := "*", ts.at(i+1)
	if after.is(".") {
		column, after = ts.at(i+2).name(), ts.at(i+3)
	}
	assigned := (ts.startsStatement(i) || before.is("set", ",")) && after.is("=", ":", ".", "[")
	if assigned || ts.receives(i) {
		b.Assigns = append(b.Assigns, column)
	}
}

// receives reports whether the name at i may be given a value by SELECT INTO, by a loop or as an argument of CALL.
func (ts tokens) receives(i int) bool {
	for _, t := range slices.Backward(ts[:i]) {
		switch {
		case t.is("into", "for", "foreach", "call", "diagnostics"):
			return true
		case t.is("select", "from", "where", "values", "then", "set", "if"):
			return false
		}
	}
	return false
}

// updatesOwnRow recognises "UPDATE t SET a = ... WHERE id = NEW.id", which is how a trigger on SQLite assigns to
// its row, and returns the columns that it sets.
func (ts tokens) updatesOwnRow(s source, fired Row) (columns []string, ok bool) {
	if at := ts.find("begin"); at < len(ts) {
		ts = ts[at+1:]
	}
	isParam := func(t token) bool { return t.kind == param }
	if fired.Table == "" || s.dialect != SQLite || !ts.at(0).is("update") || slices.ContainsFunc(ts, isParam) {
		return nil, false
	}
	p := parsePlain(s, ts)
	if p == nil || p.Table != fired.Table {
		return nil, false
	}
	ownRow := slices.ContainsFunc(s.equalities(p.Where.terms), func(e Equality) bool {
		isKey := e.Column.Name == fired.Key || e.Column.Name == "rowid"
		ofTable := e.Column.Qualifier == "" || e.Column.Qualifier == fired.Table
		ofFiredRow := e.Other.Qualifier == "new" || e.Other.Qualifier == "old"
		return isKey && ofTable && ofFiredRow && e.Other.Name == e.Column.Name
	})
	for column := range p.Set {
		columns = append(columns, column)
	}
	return columns, ownRow && !slices.Contains(columns, fired.Key)
}
