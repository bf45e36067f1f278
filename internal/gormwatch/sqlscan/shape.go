package sqlscan

import (
	"slices"
	"strings"
)

// Shape returns a statement without its values and comments, and with each list of values as "(...)".
//
// The id is equal for statements that differ only in values, comments and spacing. It does not tell IN from "=",
// since GORM writes a list of one value with "=".
func Shape(sql string, dialect Dialect) (shape, id string) {
	l := &lexer{sql: sql, dialect: dialect}
	ts := l.all()
	var shown, compared strings.Builder
	for i := 0; i < len(ts); i++ {
		t := ts[i]
		if i > 0 && ts[i-1].end < t.start {
			shown.WriteByte(' ')
		}
		part := sql[t.start:t.end]
		switch end := ts.listEnd(i, sql, dialect); {
		case end > i:
			part = t.text + "..." + ts[end].text
			i = end
		case ts.isValue(i, sql, dialect):
			part = "?"
		}
		shown.WriteString(part)
		compared.WriteString(" " + part)
		if l.unclear && (part == "?" || t.start != ts[i].start) { // what follows may be inside that value
			break
		}
	}
	return shown.String(), listsAsOneValue.Replace(compared.String())
}

var listsAsOneValue = strings.NewReplacer(" NOT IN (...)", " < > ?", " IN (...)", " = ?")

// isValue reports whether token i may be a literal or a placeholder, which a shape must not show.
func (ts tokens) isValue(i int, sql string, dialect Dialect) bool {
	t, before := ts[i], ts.at(i-1)
	switch t.kind {
	case text, encodedText, number, param:
		return true
	case quoted: // MySQL and SQLite may take double quotes for a text
		isName := before.is(".", "from", "join", "as") || ts.at(i+1).is(".")
		return sql[t.start] == '"' && dialect != Postgres && !isName
	}
	isBoolean := t.is("true", "false") && !before.is("is", "not")
	startsWithDigit := t.kind == word && '0' <= t.text[0] && t.text[0] <= '9' // as 0b11 does
	return isBoolean || startsWithDigit
}

// listEnd returns the end of the list of values that token i opens, or else i.
func (ts tokens) listEnd(i int, sql string, dialect Dialect) int {
	if !ts[i].is("(", "[") || !ts.at(i-1).is("in", "array") {
		return i
	}
	length := slices.IndexFunc(ts[i+1:], func(t token) bool { return t.depth <= ts[i].depth })
	for j := i + 1; j <= i+length; j++ {
		if !ts.isValue(j, sql, dialect) && !ts[j].is(",", "(", ")", "-", "null") {
			return i
		}
	}
	return i + 1 + length
}
