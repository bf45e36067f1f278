package sqlscan

import "slices"

// Table is a table as a query names it.
type Table struct {
	Name          string // as TableName has it
	Schema, Exact string // as written, without quotes; Schema may be ""
	SQL           string
}

// table cuts a leading name such as schema.table.
func (ts tokens) table(sql string) (t Table, rest tokens, ok bool) {
	if t.Name, rest, ok = ts.path(); ok {
		last := len(ts) - len(rest) - 1
		t.Schema, t.Exact, t.SQL = ts.at(last-2).text, ts[last].text, sql[ts[0].start:ts[last].end]
	}
	return t, rest, ok
}

// Reads returns the tables that a query selects from or joins. Unlike Select, it takes any SQL.
func Reads(sql string, dialect Dialect) (tables []Table) {
	ts := (&lexer{sql: sql, dialect: dialect}).all()
	local := []string{"dual"}
	for i, t := range ts {
		// "name AS (" and "name (columns) AS (" define a common table expression.
		if t.isName() && ts.at(i-1).is("with", "recursive", ",") {
			if _, rest, _ := ts[i+1:].group(); rest.at(0).is("as") && rest.at(1).is("(", "materialized", "not") && !rest.shadows(t.name()) {
				local = append(local, t.name())
			}
		}
		if t.is("select") {
			tables = append(tables, ts[i:].selectedTables(sql)...)
		}
		// "TABLE name" is a query, and SQLite reads "IN name" as one.
		if t.is("table") || t.is("in") && dialect == SQLite {
			if table, rest, ok := ts[i+1:].table(sql); ok && !rest.at(0).is("(") {
				tables = append(tables, table)
			}
		}
	}
	return slices.DeleteFunc(tables, func(t Table) bool { return t.Schema == "" && slices.Contains(local, t.Name) })
}

// shadows reports whether the definition after a leading AS reads a real table of its own name.
func (ts tokens) shadows(name string) bool {
	body, _, _ := ts[ts.find("("):].group()
	return !body.has("union") && slices.Contains(body.names(), name) // with UNION it is recursion
}

// selectedTables reads the FROM clause of the SELECT that ts starts with.
func (ts tokens) selectedTables(sql string) []Table {
	if end := slices.IndexFunc(ts, func(t token) bool { return t.depth < ts[0].depth }); end >= 0 {
		ts = ts[:end]
	}
	ts = ts[:ts.find("where", "group", "having", "order", "limit", "union", "intersect", "except", "window", ";")]
	for i, t := range ts {
		if t.depth == ts[0].depth && t.is("from") && !ts.at(i-1).is("distinct") {
			return ts[i+1:].joinedTables(sql)
		}
	}
	return nil
}

func (ts tokens) joinedTables(sql string) (tables []Table) {
	for len(ts) > 0 {
		end := ts.find(",", "join", "straight_join")
		item := ts[:end]
		if item.at(0).is("only", "lateral") {
			item = item[1:]
		}
		if inside, _, ok := item.group(); ok && !inside.at(0).is("select", "with", "values") {
			tables = append(tables, inside.joinedTables(sql)...)
		} else if table, rest, ok := item.table(sql); ok && !rest.at(0).is("(") { // not a function
			tables = append(tables, table)
		}
		ts = ts[min(end+1, len(ts)):]
	}
	return tables
}
