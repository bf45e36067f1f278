package sqlscan

import (
	"database/sql"
	"maps"
	"slices"
	"strconv"
)

// Verb is the kind of a plain statement.
type Verb int

// The verbs. An INSERT that ignores conflicts is an Insert.
const (
	Insert Verb = iota
	Upsert
	Update
	Delete
)

// Plain is a statement on one table, with no alias, join, order or limit.
// Column names are in lower case.
type Plain struct {
	SQL      string // the statement, without a closing semicolon or comment
	Verb     Verb
	Table    string
	Schema   string // "" unless it is written
	TableSQL string // as written, with its schema and quotes
	Named    Table

	Set   map[string]Value // an Update's or Upsert's assignments
	Where Condition

	Columns []string // of an Insert or Upsert
	Rows    [][]Value
	Target  []string // an Upsert's conflict columns; none if any unique index counts

	Returns   bool     // there is a RETURNING clause
	Returning []string // the columns of a RETURNING clause that lists only columns

	rest tokens // what follows the table's name
}

// CallsUnknownFunction reports whether the statement calls a function that is not known to be built in.
func (p *Plain) CallsUnknownFunction() bool { return len(p.rest.unknownCalls()) > 0 }

// Origin says where a value comes from.
type Origin int

// The origins.
const (
	Default  Origin = iota // the column's default
	Computed               // an expression
	Given                  // an argument, a literal or NULL
	Incoming               // in an Upsert, the same column of the row being inserted
)

// Value is one value in a statement.
type Value struct {
	Origin Origin
	Arg    any // if Given
}

// source is the SQL that some tokens come from, with its arguments.
type source struct {
	sql     string
	args    []any
	dialect Dialect
}

func (s source) value(ts tokens) Value {
	if len(ts) != 1 {
		return Value{Origin: Computed}
	}
	switch t := ts[0]; {
	case t.kind == param:
		return Value{Given, s.args[t.arg]}
	case t.kind == text:
		return Value{Given, t.text}
	case t.is("default"):
		return Value{Origin: Default}
	case t.is("null"):
		return Value{Origin: Given}
	case t.kind == number:
		if n, err := strconv.ParseInt(t.text, 10, 64); err == nil {
			return Value{Given, n}
		}
	}
	return Value{Origin: Computed}
}

func (s source) values(list tokens) (values []Value) {
	for _, part := range list.split(",") {
		values = append(values, s.value(part))
	}
	return values
}

func hasNamed(args []any) bool {
	return slices.ContainsFunc(args, func(arg any) bool { _, named := arg.(sql.NamedArg); return named })
}

// parsePlain parses one statement, and returns nil if it is not Plain.
func parsePlain(s source, ts tokens) *Plain {
	if hasNamed(s.args) {
		return nil
	}
	p := &Plain{SQL: s.sql[:ts[len(ts)-1].end]}
	if at := ts.find("returning"); at < len(ts) {
		clause := ts[at+1:]
		p.Returning, _ = clause.nameList()
		isList := len(p.Returning) > 0 || len(clause) == 1 && clause[0].is("*")
		if s.dialect == MySQL && !isList { // the word may be a name, since only MariaDB reserves it
			return nil
		}
		p.Returns = true
		ts = ts[:at]
	}
	parsed := false
	if rest, ok := ts.cut("update"); ok {
		p.Verb = Update
		rest = p.cutTable(s, rest)
		parsed = p.parseUpdate(s, rest)
	} else if rest, ok := ts.cut("delete", "from"); ok {
		p.Verb = Delete
		rest = p.cutTable(s, rest)
		parsed = p.parseWhere(s, rest)
	} else if rest, ok := ts.cut("insert"); ok {
		rest, _ = rest.cut("or", "ignore")
		rest, _ = rest.cut("ignore")
		rest, ok = rest.cut("into")
		if !ok {
			return nil
		}
		rest = p.cutTable(s, rest)
		parsed = p.parseInsert(s, rest)
	}
	if !parsed || p.Table == "" {
		return nil
	}
	return p
}

// cutTable records the table whose name ts starts with, and returns the tokens after the name.
func (p *Plain) cutTable(s source, ts tokens) tokens {
	table, rest, _ := s.table(ts)
	p.Table, p.Schema, p.TableSQL = table.Name, table.Schema, table.SQL
	p.Named = table
	p.rest = rest
	return rest
}

func (p *Plain) parseUpdate(s source, ts tokens) bool {
	ts, ok := ts.cut("set")
	end := ts.find("where", "from", "order", "limit")
	return ok && p.parseSet(s, ts[:end]) && p.parseWhere(s, ts[end:])
}

func (p *Plain) parseWhere(s source, ts tokens) bool {
	if len(ts) == 0 {
		return true
	}
	ts, ok := ts.cut("where")
	p.Where = Condition{s, andTerms(ts)}
	return ok && len(ts) > 0 && !ts.has("order", "limit", "current")
}

func (p *Plain) parseSet(s source, ts tokens) bool {
	p.Set = map[string]Value{}
	for _, part := range ts.split(",") {
		column, rest, named := part.path()
		expr, assigned := rest.cut("=")
		isField := s.dialect == Postgres && part.at(1).is(".") // of a column with a composite type
		_, twice := p.Set[column]
		if !named || !assigned || twice || column == "rowid" || isField {
			return false
		}
		switch name, after, isName := expr.path(); {
		case isName && name == column && len(after) == 0 && expr[0].name() == "excluded",
			len(expr) == 4 && expr[0].is("values") && expr[2].name() == column:
			p.Set[column] = Value{Origin: Incoming}
		case isName && name == column && len(expr) == 1 && s.sql[expr[0].start] != '"':
			// id = id changes nothing. In double quotes, though, MySQL may read the second id as a string.
		default:
			p.Set[column] = s.value(expr)
		}
	}
	return true
}

func (p *Plain) parseInsert(s source, ts tokens) bool {
	if rest, ok := ts.cut("default", "values"); ok {
		p.Rows = [][]Value{nil}
		return p.parseConflict(s, rest)
	}
	columns, ts, listed := ts.group()
	ts, valued := ts.cut("values")
	var named bool
	p.Columns, named = columns.nameList()
	if !listed || !valued || !named || slices.Contains(p.Columns, "rowid") {
		return false
	}
	for more := true; more; ts, more = ts.cut(",") {
		row, rest, ok := ts.group()
		values := s.values(row)
		if !ok || len(values) != len(p.Columns) {
			return false
		}
		p.Rows = append(p.Rows, values)
		ts = rest
	}
	return p.parseConflict(s, ts)
}

// parseConflict parses what follows the rows of an INSERT: nothing, ON DUPLICATE KEY UPDATE, or ON CONFLICT.
func (p *Plain) parseConflict(s source, ts tokens) bool {
	if len(ts) == 0 {
		return true
	}
	assignments, ok := ts.cut("on", "duplicate", "key", "update")
	if !ok {
		ts, ok = ts.cut("on", "conflict")
		if !ok || ts.has("conflict") {
			return false
		}
		if target, _, listed := ts.group(); listed {
			p.Target, _ = target.nameList()
		}
		action := ts[ts.find("do"):]
		if _, ignores := action.cut("do", "nothing"); ignores {
			return true
		}
		assignments, ok = action.cut("do", "update", "set")
		if !ok {
			return false
		}
	}
	if !p.parseSet(s, assignments[:assignments.find("where")]) {
		return false
	}
	if len(p.Set) > 0 {
		p.Verb = Upsert
	}
	return true
}

// Column returns what each inserted row gives the column.
func (p *Plain) Column(name string) []Value {
	values := make([]Value, len(p.Rows))
	if at := slices.Index(p.Columns, name); at >= 0 {
		for i, row := range p.Rows {
			values[i] = row[at]
		}
	}
	return values
}

// Distrusting returns a copy of the statement in which a value is Computed unless keeps reports that the table
// stores it as it is given. If the statement assigns any column, the copy also assigns a Computed value to each
// column in changing, which are those that the database sets by itself.
func (p *Plain) Distrusting(keeps func(column string, value Value) bool, changing []string) *Plain {
	changed := *p
	changed.Set, changed.Rows = maps.Clone(p.Set), slices.Clone(p.Rows)
	for column, value := range p.Set {
		if !keeps(column, value) {
			changed.Set[column] = Value{Origin: Computed}
		}
	}
	for i := 0; len(p.Set) > 0 && i < len(changing); i++ {
		changed.Set[changing[i]] = Value{Origin: Computed}
	}
	for r, row := range p.Rows {
		for i, value := range row {
			if !keeps(p.Columns[i], value) {
				changed.Rows[r] = slices.Clone(changed.Rows[r])
				changed.Rows[r][i] = Value{Origin: Computed}
			}
		}
	}
	return &changed
}
