package sqlscan

import "slices"

// Control is what a piece of SQL does to its transaction and its connection.
type Control struct {
	// Begins is true for what can begin a transaction, and Commits for what may commit one as it runs.
	Begins, Commits bool
	// Opens is true if a BEGIN leaves a transaction open, and Ends if one is committed or rolled back.
	Opens, Ends bool
	// Several is true for more than one statement.
	Several bool

	// Configures is true if it changes a setting, if only until the end of its transaction.
	Configures bool
	// Settings holds the name of every setting that it changes for longer, among other words.
	Settings []string
	// Temporary names the temporary tables and views that it creates.
	Temporary []string
}

// AnySetting stands in Settings for one whose name is not known.
const AnySetting = "*"

// mysqlKeepsTransaction holds the verbs after which MySQL has surely not committed.
var mysqlKeepsTransaction = wordSet(`( delete describe explain insert release replace rollback savepoint select set show
	table update use values with`)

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
		keeps := mysqlKeepsTransaction[first.name()] || len(temporary) > 0 || first.is("drop") && ts.at(1).is("temporary")
		c.Commits = c.Commits || !keeps || first.is("set") && ts.has("autocommit")
	}
	c.Commits = c.Commits || ends && !mayCloseBody
	c.addSettings(ts, dialect)
}

func (c *Control) addSettings(ts tokens, dialect Dialect) {
	switch first := ts[0]; {
	case first.is("discard"), first.is("reset") && ts.at(1).is("all"), first.is("update") && slices.Contains(ts.targets(0), "pg_settings"):
		c.Configures, c.Settings = true, append(c.Settings, AnySetting)
	case first.is("set") && ts.at(1).is("statement") && dialect == MySQL:
	case first.is("set") && ts.at(1).is("local", "transaction") && dialect == Postgres:
		c.Configures = true
	case first.is("set", "reset", "use"), first.is("pragma") && ts.has("=", "("):
		c.Configures, c.Settings = true, append(c.Settings, ts.settingNames(dialect)...)
	}
	for i, t := range ts {
		if t.isName() && len(t.text) == len("set_config") && t.name() == "set_config" {
			c.addSetConfig(ts[i+1:])
		}
	}
}

// settingNames leaves out the values, and the variables that a program has for itself: @a on MySQL, and a.b on PostgreSQL.
func (ts tokens) settingNames(dialect Dialect) (names []string) {
	for _, item := range ts.split(",") {
		target := item[:item.find("=")]
		for i, t := range target {
			dotted := target.at(i-1).is(".") || target.at(i+1).is(".")
			isOwn := dialect == Postgres && dotted || target.at(i-1).is("@") && !target.at(i-2).is("@") || target.at(i-2).is("new")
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

// addSetConfig takes the arguments of PostgreSQL's function.
func (c *Control) addSetConfig(ts tokens) {
	inside, _, _ := ts.group()
	arguments := inside.split(",")
	c.Configures = true
	switch {
	case len(arguments) == 3 && len(arguments[2]) == 1 && arguments[2][0].is("true"): // for the transaction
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
	rest, declared := ts[at+1:], isTemporary(ts.at(at-1)) && !ts[at].is("into")
	if ts[at].is("into") && isTemporary(rest.at(0)) && !rest.at(1).is(".") {
		rest, declared = rest[1:], true
		rest, _ = rest.cut("table")
	}
	rest, _ = rest.cut("if", "not", "exists")
	name, _, ok := rest.path()
	if !ok || !declared && (!isTemporary(rest.at(0)) || !rest.at(1).is(".")) {
		return nil
	}
	return []string{name}
}
