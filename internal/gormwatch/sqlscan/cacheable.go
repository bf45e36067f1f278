package sqlscan

import (
	"slices"
	"strings"
)

// Obstacle is a reason why a query's answer may not be used again, whatever is or is not written.
type Obstacle string

// The obstacles. They are shown to users.
const (
	NotASelect      Obstacle = "not a SELECT"
	Locking         Obstacle = "locking clause"
	ClockOrChance   Obstacle = "clock or random function"
	UnknownFunction Obstacle = "unknown function or variable"
	NoOrdinaryTable Obstacle = "not an ordinary table"
)

var (
	// clockWords read the clock, with or without parentheses.
	clockWords = wordSet(`current_date current_time current_timestamp localtime localtimestamp utc_date utc_time utc_timestamp tablesample`)
	// clockFunctions read the clock or chance, whatever their arguments.
	clockFunctions = wordSet(`age clock_timestamp curdate curtime gen_random_uuid now rand random randomblob
		statement_timestamp sysdate timeofday transaction_timestamp uuid`)
	// clockTexts stand for a moment where a date is wanted.
	clockTexts = []string{"now", "subsec", "subsecond", "today", "tomorrow", "yesterday"}
	// defaultToNow gives the functions that read the clock if they get fewer arguments than this.
	defaultToNow = map[string]int{"date": 1, "datetime": 1, "julianday": 1, "time": 1, "unix_timestamp": 1, "unixepoch": 1, "strftime": 2}
	// sessionWords depend on the connection, and need no parentheses.
	sessionWords = wordSet(`current_catalog current_role current_schema current_user nextval session_user sql_calc_found_rows system_user`)
	// beforeParentheses are the further words that a parenthesis may follow without being a call.
	beforeParentheses = wordSet(`against except index intersect join key lateral match materialized select union using values where`)

	systemSchemas = wordSet(`information_schema mysql performance_schema pg_catalog sys`)
)

// ObstacleIn returns what keeps any SQL from being cached, or "". Unlike Select, it
// takes the joins and subqueries that it does not understand.
func ObstacleIn(sql string, dialect Dialect) Obstacle {
	l := &lexer{sql: sql, dialect: dialect}
	statements := l.all().split(";")
	if len(statements) != 1 || !statements[0][0].is("select", "with", "(") {
		return NotASelect
	}
	for ts, i := statements[0], 0; i < len(ts); i++ {
		if obstacle := ts.obstacleAt(i); obstacle != "" {
			return obstacle
		}
	}
	if l.named {
		return UnknownFunction
	}
	if tables := Reads(sql, dialect); len(tables) == 0 || slices.ContainsFunc(tables, Table.isSystem) {
		return NoOrdinaryTable
	}
	return ""
}

func (ts tokens) obstacleAt(i int) Obstacle {
	switch t, next := ts[i], ts.at(i+1); {
	case ts.mayBeText(i) && SaysNow(t.text):
		return ClockOrChance
	case t.isName() && next.is("("):
		return ts.obstacleInCall(i)
	case t.kind != word || ts.at(i-1).is("."):
	case t.is("for") && next.is("update", "share", "no", "key"), t.is("lock") && next.is("in"):
		return Locking
	case t.is("insert", "update", "delete", "merge", "into"):
		return NotASelect
	case clockWords[t.name()]:
		return ClockOrChance
	case sessionWords[t.name()], t.is("value") && next.is("for"): // NEXT VALUE FOR a sequence
		return UnknownFunction
	}
	return ""
}

// mayBeText includes a quoted name, which SQLite takes for a text if there is no such column.
func (ts tokens) mayBeText(i int) bool {
	return ts[i].kind == text || ts[i].kind == quoted && !ts.at(i-1).is(".")
}

func (ts tokens) obstacleInCall(i int) Obstacle {
	name, before := ts[i].name(), ts.at(i-1)
	arguments, rest, _ := ts[i+1:].group()
	switch {
	case before.is("."):
		return UnknownFunction
	case clockWords[name], clockFunctions[name], len(arguments.split(",")) < defaultToNow[name]:
		return ClockOrChance
	case scalars[name], aggregates[name], syntax[name], beforeParentheses[name]:
	case before.is("as", ":"): // a type with a length, or an alias with columns
	case rest.at(0).is("as") && rest.at(1).is("(", "materialized", "not"): // a common table expression with columns
	default:
		return UnknownFunction
	}
	return ""
}

// SaysNow reports whether a database may take a text for a moment that depends on its clock.
func SaysNow(text string) bool {
	first, clock, _ := strings.Cut(strings.TrimSpace(text), " ") // as in "today 10:00"
	return (clock == "" || strings.Contains(clock, ":")) && slices.ContainsFunc(clockTexts, func(word string) bool { return strings.EqualFold(first, word) })
}

// isSystem reports whether the database itself writes the table.
func (t Table) isSystem() bool {
	return systemSchemas[strings.ToLower(t.Schema)] || strings.HasPrefix(t.Name, "pg_") || strings.HasPrefix(t.Name, "sqlite_")
}

// Key says that a query returns nothing unless a table has a row in which a column equals an argument.
type Key struct {
	Table  Table
	Column string // in lower case
	Arg    int    // its place
}

// Keys returns those that are sure to hold for a query with this many arguments.
func Keys(sql string, args int, dialect Dialect) (keys []Key) {
	type place int
	places := make([]any, args)
	for i := range places {
		places[i] = place(i)
	}
	blocks, err := Select(sql, places, dialect)
	// An aggregate in a subquery may be over the outer rows, and so make a row of none.
	if err != nil || len(blocks) > 1 || !blocks[0].Direct || len(blocks[0].Sources) == 0 {
		return nil
	}
	b := blocks[0]
	for _, e := range b.Where.Equalities {
		ofFirst := e.Column.Qualifier == b.Sources[0].Alias || e.Column.Qualifier == "" && len(b.Sources) == 1
		if !ofFirst || len(e.Values) != 1 {
			continue
		}
		if arg, isArg := e.Values[0].Arg.(place); isArg {
			keys = append(keys, Key{b.Sources[0].Table, e.Column.Name, int(arg)})
		}
	}
	return keys
}
