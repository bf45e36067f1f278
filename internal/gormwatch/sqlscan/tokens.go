package sqlscan

import (
	"slices"
	"strings"
)

type tokens []token

// at returns token i, or a token that matches nothing.
func (ts tokens) at(i int) token {
	if i < 0 || i >= len(ts) {
		return token{kind: other}
	}
	return ts[i]
}

// find returns the index of the first token that is one of words, or len(ts). It looks only at the depth of the
// first token, and skips a word that follows a dot.
func (ts tokens) find(words ...string) int {
	for i, t := range ts {
		if t.depth == ts[0].depth && t.is(words...) && !ts.at(i-1).is(".") {
			return i
		}
	}
	return len(ts)
}

func (ts tokens) has(words ...string) bool { return ts.find(words...) < len(ts) }

// split divides ts at each separator that find sees, and drops the empty parts.
func (ts tokens) split(separator string) (parts []tokens) {
	for len(ts) > 0 {
		i := ts.find(separator)
		if i > 0 {
			parts = append(parts, ts[:i])
		}
		ts = ts[min(i+1, len(ts)):]
	}
	return parts
}

// cut removes the given words from the start, if they are all there.
func (ts tokens) cut(words ...string) (tokens, bool) {
	for i, w := range words {
		if !ts.at(i).is(w) {
			return ts, false
		}
	}
	return ts[len(words):], true
}

// group cuts a leading parenthesis into its inside and what follows.
func (ts tokens) group() (inside, rest tokens, ok bool) {
	if end := ts.closing(); end > 0 {
		return ts[1:end], ts[end+1:], true
	}
	return nil, ts, false
}

// closing returns the index of the ")" that matches a leading "(", or -1.
func (ts tokens) closing() int {
	if !ts.at(0).is("(") {
		return -1
	}
	return slices.IndexFunc(ts, func(t token) bool { return t.depth == ts[0].depth && t.is(")") })
}

// path cuts a leading name such as schema.table, and returns its last part.
func (ts tokens) path() (name string, rest tokens, ok bool) {
	i := 0
	for ts.at(i).isName() && ts.at(i+1).is(".") {
		i += 2
	}
	if !ts.at(i).isName() {
		return "", ts, false
	}
	return ts[i].name(), ts[i+1:], true
}

// nameList reads "a, b, c".
func (ts tokens) nameList() (names []string, ok bool) {
	for _, part := range ts.split(",") {
		name, rest, ok := part.path()
		if !ok || len(rest) > 0 {
			return nil, false
		}
		names = append(names, name)
	}
	return names, true
}

// names returns, in lower case, every token that may be a name.
func (ts tokens) names() (names []string) {
	for _, t := range ts {
		if t.isName() || t.kind == text { // SQLite takes a string where it wants a name
			names = append(names, t.name())
		}
	}
	return names
}

// Table is a table as a statement names it.
type Table struct {
	Name          string // in the form that TableName returns
	Schema, Exact string // without quotes, and in the case that the database reads; Schema may be ""
	SQL           string // as written, with its schema and quotes
}

// TableName returns a table's name as this package reports it: in lower case
// and without its schema.
func TableName(name string) string {
	return strings.ToLower(strings.Trim(name[strings.LastIndexByte(name, '.')+1:], "`\"[]"))
}

// table cuts a leading name such as schema.table.
func (s source) table(ts tokens) (t Table, rest tokens, ok bool) {
	t.Name, rest, ok = ts.path()
	if !ok {
		return t, rest, false
	}
	exact := func(part token) string {
		if part.kind == word && s.dialect == Postgres {
			return part.name()
		}
		return part.text
	}
	last := len(ts) - len(rest) - 1
	t.Schema, t.Exact, t.SQL = exact(ts.at(last-2)), exact(ts[last]), s.sql[ts[0].start:ts[last].end]
	return t, rest, true
}

// Ref is a name in an expression, in lower case. Most are columns, but only the schema can tell.
type Ref struct {
	Qualifier string // a source's alias, or ""
	Name      string // "*" for every column
	MayBeText bool   // in double quotes on MySQL, so it may be a string literal
}

// ref cuts a leading name such as table.column or table.*.
func (ts tokens) ref() (r Ref, rest tokens, ok bool) {
	i := 0
	for ts.at(i).isName() && ts.at(i+1).is(".") {
		r.Qualifier = ts[i].name()
		i += 2
	}
	if last := ts.at(i); !last.isName() && (i == 0 || !last.is("*")) {
		return Ref{}, ts, false
	}
	r.Name = ts[i].name()
	r.MayBeText = i == 0 && ts[0].mayBeText
	return r, ts[i+1:], true
}

// Covers reports whether r may refer to source s: it has no qualifier, or its qualifier is the alias of s.
func (r Ref) Covers(s Source) bool { return r.Qualifier == "" || r.Qualifier == s.Alias }
