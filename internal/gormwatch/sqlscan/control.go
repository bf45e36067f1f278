package sqlscan

import "slices"

// Control is what a piece of SQL does to its transaction and its connection.
type Control struct {
	// Begins is true if the SQL can begin a transaction, and Commits if it may commit one as it runs.
	Begins, Commits bool
	// Opens is true if a BEGIN leaves a transaction open, and Ends if one is committed or rolled back.
	Opens, Ends bool
	// Several is true for more than one statement.
	Several bool

	// Configures is true if the SQL changes a setting, even if only until the end of its transaction.
	Configures bool
	// Settings holds the name of every setting that it changes for longer, among other words.
	Settings []string
	// Temporary names the temporary tables and views that it creates.
	Temporary []string
}

// AnySetting stands in Settings for a setting whose name is not known.
const AnySetting = "*"

// mysqlKeepsTransaction holds the verbs after which MySQL has surely not committed.
var mysqlKeepsTransaction = wordSet(`( delete describe explain insert release replace rollback savepoint select set show
	table update use values with`)

// add records what one statement does to its transaction and its connection.
func (c *Control) add(ts tokens, dialect Dialect) {
	first := ts[0]
	ends := first.is("commit", "abort", "end", "rollback") && !ts.has("to")
	mayCloseBody := first.is("end") && c.Several // of a trigger or a procedure
	c.Begins = c.Begins || first.is("begin", "start", "savepoint") && !ts.at(1).is("not")
	c.Opens = (c.Opens || first.is("begin") || first.is("start") && ts.at(1).is("transaction")) && !ends
	c.Ends = c.Ends || ends && !mayCloseBody

	temporary := ts.temporaries()
	c.Temporary = append(c.Temporary, temporary...)
	if dialect == MySQL {
		dropsTemporary := first.is("drop") && ts.at(1).is("temporary")
		keeps := mysqlKeepsTransaction[first.name()] || len(temporary) > 0 || dropsTemporary
		setsAutocommit := first.is("set") && slices.Contains(ts.names(), "autocommit")
		c.Commits = c.Commits || !keeps || setsAutocommit
	}
	c.Commits = c.Commits || ends && !mayCloseBody
	c.addSettings(ts, dialect)
}

func (c *Control) addSettings(ts tokens, dialect Dialect) {
	switch first := ts[0]; {
	case first.is("discard"),
		first.is("reset") && ts.at(1).is("all"),
		first.is("update") && slices.Contains(ts.targets(0), "pg_settings"):
		c.Configures = true
		c.Settings = append(c.Settings, AnySetting)
	case first.is("set") && ts.at(1).is("statement") && dialect == MySQL:
	case first.is("set") && ts.at(1).is("local", "transaction") && dialect == Postgres:
		c.Configures = true
	case first.is("set", "reset", "use"), first.is("pragma") && ts.has("=", "("):
		c.Configures = true
		c.Settings = append(c.Settings, ts.settingNames(dialect)...)
	}
	for i, t := range ts {
		if t.isName() && len(t.text) == len("set_config") && t.name() == "set_config" {
			c.addSetConfig(ts[i+1:])
		}
	}
}

// settingNames returns the words of a SET, or of a similar statement, that may name a setting. It leaves out the
// values, and the program's own variables: @a on MySQL, a.b on PostgreSQL, and NEW.a in a trigger.
func (ts tokens) settingNames(dialect Dialect) (names []string) {
	for _, item := range ts.split(",") {
		target := item[:item.find("=")]
		for i, t := range target {
			dotted := target.at(i-1).is(".") || target.at(i+1).is(".")
			isUserVariable := target.at(i-1).is("@") && !target.at(i-2).is("@")
			isOwn := dialect == Postgres && dotted || isUserVariable || target.at(i-2).is("new")
			if (t.isName() || t.kind == text) && !isOwn {
				names = append(names, t.name())
			}
		}
		if slices.Contains(item.names(), "serializable") {
			names = append(names, "serializable")
		}
	}
	return names
}

// addSetConfig records a call of PostgreSQL's set_config. ts starts at the call's parenthesis.
func (c *Control) addSetConfig(ts tokens) {
	inside, _, _ := ts.group()
	arguments := inside.split(",")
	c.Configures = true
	switch {
	case len(arguments) == 3 && len(arguments[2]) == 1 && arguments[2][0].is("true"): // only for the transaction
	case len(arguments) == 3 && len(arguments[0]) == 1 && arguments[0][0].kind == text:
		c.Settings = append(c.Settings, arguments[0][0].name())
	default:
		c.Settings = append(c.Settings, AnySetting)
	}
}

// temporaries returns the name of the temporary table or view that a statement creates, if it does.
func (ts tokens) temporaries() []string {
	at := ts.find("into")
	if ts[0].is("create") {
		at = ts[:ts.find("(", "as", "on")].find("table", "view")
	} else if !ts[0].is("select", "with") || ts.at(at-1).is("insert") {
		return nil
	}
	isTemporary := func(t token) bool {
		return t.isName() && (t.name() == "temp" || t.name() == "temporary" || t.name() == "pg_temp")
	}
	if at >= len(ts) || !ts[at].is("into", "table", "view") {
		return nil
	}
	rest := ts[at+1:]
	declared := isTemporary(ts.at(at-1)) && !ts[at].is("into")
	if ts[at].is("into") && isTemporary(rest.at(0)) && !rest.at(1).is(".") {
		declared = true
		rest, _ = rest[1:].cut("table")
	}
	rest, _ = rest.cut("if", "not", "exists")
	name, _, ok := rest.path()
	if !ok || !declared && (!isTemporary(rest.at(0)) || !rest.at(1).is(".")) {
		return nil
	}
	return []string{name}
}
