// Package sqlscan reads SQL to learn what a query reads and what a statement may write. When in doubt it gives the
// safe answer: a query is not understood, and a write may change anything.
//
// The lexer (lex.go) turns the SQL into tokens for one of four entry points:
//
//   - Select (query.go) parses a query by recursive descent, and accepts it only if the grammar accounts for
//     every token.
//   - Writes (write.go) scans any statement for the tables that it may change. It parses a simple INSERT, UPDATE or
//     DELETE in full (plain.go), so that the caller can work out which rows change.
//   - ReadBody (body.go) scans the text of a trigger, a routine or a view in the same way.
//   - Shape (shape.go) removes a statement's values, for statistics and logs.
//
// Nothing here knows the schema: package dbschema says what the names mean. Start in query.go or write.go.
package sqlscan

import (
	"regexp"
	"strconv"
	"strings"
)

// Dialect is the name of a GORM dialector.
type Dialect string

// The dialects whose statements are followed row by row.
const (
	SQLite   Dialect = "sqlite"
	Postgres Dialect = "postgres"
	MySQL    Dialect = "mysql"
)

// IsKnown reports whether d is SQLite, Postgres or MySQL.
func (d Dialect) IsKnown() bool { return d == SQLite || d == Postgres || d == MySQL }

// Quote quotes each part of a name, such as a schema and a table, and joins them with dots. It skips empty parts.
func (d Dialect) Quote(parts ...string) string {
	mark, quoted := "`", make([]string, 0, len(parts))
	if d == Postgres {
		mark = `"`
	}
	for _, part := range parts {
		if part != "" {
			quoted = append(quoted, mark+strings.ReplaceAll(part, mark, mark+mark)+mark)
		}
	}
	return strings.Join(quoted, ".")
}

// postgresNameLength is where PostgreSQL cuts a name off.
const postgresNameLength = 63

type kind uint8

const (
	word        kind = iota // a keyword or a bare name
	quoted                  // a quoted name
	text                    // a string literal
	encodedText             // a literal in dollar quotes, or with backslashes that a setting may make escapes
	number
	param // a positional placeholder
	other // punctuation
)

type token struct {
	text       string // without quotes
	kind       kind
	mayBeText  bool // in double quotes on MySQL, where sql_mode decides whether that is a string or a name
	depth      int  // parentheses around it; a parenthesis has the outer depth
	start, end int
	arg        int // a param's index among the arguments
}

// is reports whether the token is one of these keywords or punctuation marks.
func (t token) is(words ...string) bool {
	if t.kind != word && t.kind != other {
		return false
	}
	for _, w := range words {
		if len(w) == len(t.text) && strings.EqualFold(w, t.text) {
			return true
		}
	}
	return false
}

func (t token) isName() bool { return t.kind == word || t.kind == quoted }

func (t token) isText() bool { return t.kind == text || t.kind == encodedText }

// name returns the token's text in lower case.
func (t token) name() string { return strings.ToLower(t.text) }

type lexer struct {
	sql     string
	dialect Dialect
	at      int
	depth   int
	args    int  // the number of arguments that the placeholders need
	named   bool // some placeholder is not positional, or there is a variable
	// unclear is true if the database may divide the SQL into other tokens.
	unclear bool
}

// all returns the tokens of the whole SQL, without blanks and comments.
func (l *lexer) all() tokens {
	ts := make(tokens, 0, len(l.sql)/4+1)
	for l.skipBlank(); l.at < len(l.sql); l.skipBlank() {
		t := token{start: l.at, depth: l.depth}
		l.read(&t)
		if t.isName() && l.dialect == Postgres {
			t.text = t.text[:min(len(t.text), postgresNameLength)]
		}
		t.end = l.at
		ts = append(ts, t)
	}
	return ts
}

func (l *lexer) skipBlank() {
	for l.at < len(l.sql) {
		switch rest := l.sql[l.at:]; {
		case rest[0] <= ' ':
			l.at++
		case strings.HasPrefix(rest, "--") && (l.dialect != MySQL || len(rest) == 2 || rest[2] <= ' '),
			rest[0] == '#' && l.dialect == MySQL:
			l.skipLine()
		case strings.HasPrefix(rest, "/*"):
			l.skipComment()
		default:
			return
		}
	}
}

func (l *lexer) skipLine() {
	for l.at < len(l.sql) && l.sql[l.at] != '\n' && (l.sql[l.at] != '\r' || l.dialect != Postgres) {
		l.at++
	}
}

func (l *lexer) skipPast(end string) {
	_, rest, _ := strings.Cut(l.sql[l.at:], end)
	l.at = len(l.sql) - len(rest)
}

// skipComment skips a block comment, which only PostgreSQL lets nest. MySQL runs the content of "/*! ... */", so
// only the opening of such a comment is skipped.
func (l *lexer) skipComment() {
	l.at += 2
	if rest := l.sql[l.at:]; l.dialect == MySQL && (strings.HasPrefix(rest, "!") || strings.HasPrefix(rest, "M!")) {
		l.at = len(l.sql) - len(strings.TrimLeft(rest, "M!0123456789")) // MySQL runs what follows
		l.named = true
		return
	}
	for open := 1; open > 0 && l.at < len(l.sql); l.at++ {
		if rest := l.sql[l.at:]; strings.HasPrefix(rest, "*/") {
			open--
			l.at++
		} else if l.dialect == Postgres && strings.HasPrefix(rest, "/*") {
			open++
			l.at++
		}
	}
}

// read consumes the next token, and sets its kind and text in t.
func (l *lexer) read(t *token) {
	switch c := l.sql[l.at]; {
	case c == '\'':
		escapes := l.dialect == MySQL || l.dialect == Postgres && l.followsE()
		t.kind, t.text = text, l.quote('\'', escapes)
		if strings.Contains(t.text, `\`) {
			t.kind = encodedText
		}
	case c == '"' || c == '`':
		hasEscapes := strings.HasSuffix(strings.ToLower(l.sql[max(l.at-2, 0):l.at]), "u&") // as in U&"\0074"
		l.unclear = l.unclear || hasEscapes
		t.mayBeText = c == '"' && l.dialect == MySQL
		t.kind, t.text = quoted, l.quote(c, t.mayBeText)
	case c == '[' && l.dialect != Postgres && l.dialect != MySQL:
		t.kind, t.text = quoted, l.quote(']', false)
	case c == '$' && l.dialect == Postgres:
		l.dollar(t)
	case '0' <= c && c <= '9':
		l.number(t)
	case inWord(c):
		t.kind, t.text = word, l.word()
		l.named = l.named || c == '$'
	default:
		l.punctuation(t, c)
	}
}

// followsE reports whether the string that starts here has the prefix E, which allows backslash escapes on
// PostgreSQL.
func (l *lexer) followsE() bool {
	return l.at > 0 && l.sql[l.at-1]|0x20 == 'e' && (l.at == 1 || !inWord(l.sql[l.at-2]))
}

func (l *lexer) punctuation(t *token, c byte) {
	t.kind, t.text = other, l.sql[l.at:l.at+1]
	l.at++
	switch {
	case c == '(' || c == '[':
		l.depth++
	case c == ')' || c == ']':
		l.depth--
		t.depth--
	case c == '?' && l.dialect != Postgres:
		t.kind, t.arg = param, l.args
		l.args++
		l.named = l.named || l.at < len(l.sql) && '0' <= l.sql[l.at] && l.sql[l.at] <= '9'
	case (c == ':' || c == '@') && l.dialect != Postgres:
		l.named = true
	}
}

func inWord(c byte) bool {
	return 'a' <= c|0x20 && c|0x20 <= 'z' || '0' <= c && c <= '9' || c == '_' || c == '$' || c >= 0x80
}

func (l *lexer) word() string {
	start := l.at
	for l.at < len(l.sql) && inWord(l.sql[l.at]) {
		l.at++
	}
	return l.sql[start:l.at]
}

var numberPattern = regexp.MustCompile(`^(0[xX][0-9a-fA-F]+|\d+(\.\d*)?([eE][+-]?\d+)?)`)

// number reads a number, or a name that starts with a digit, as MySQL allows.
func (l *lexer) number(t *token) {
	start := l.at
	t.kind, t.text = number, l.word()
	if strings.Trim(t.text, "0123456789") == "" && !strings.HasPrefix(l.sql[l.at:], ".") {
		return
	}
	literal := numberPattern.FindString(l.sql[start:])
	if len(literal) < len(t.text) {
		t.kind = word
		l.unclear = l.unclear || l.dialect == Postgres // which reads "1from" as two tokens
		return
	}
	t.text = literal
	l.at = start + len(literal)
}

// quote reads up to the closing mark, and returns the text between the marks. A doubled mark stands for itself. If
// escapes is true, a mark after a backslash does not close the text.
func (l *lexer) quote(mark byte, escapes bool) string {
	start := l.at + 1
	for l.at = start; l.at < len(l.sql); l.at++ {
		c := l.sql[l.at]
		if escapes && c == '\\' || c == mark && l.at+1 < len(l.sql) && l.sql[l.at+1] == mark {
			l.at++
		} else if c == mark {
			l.at++
			return strings.ReplaceAll(l.sql[start:l.at-1], string([]byte{mark, mark}), string(mark))
		}
	}
	l.at = len(l.sql)
	l.unclear = true // the quote is never closed
	return l.sql[start:]
}

// dollar reads PostgreSQL's $1 or $tag$string$tag$.
func (l *lexer) dollar(t *token) {
	start := l.at
	w := l.word()
	if n, err := strconv.Atoi(w[1:]); err == nil && n > 0 {
		t.kind, t.arg = param, n-1
		l.args = max(l.args, n)
		return
	}
	t.kind, t.text = other, "$"
	if end := strings.IndexByte(w[1:], '$'); end >= 0 {
		l.at = start + end + 2
		t.kind = encodedText
		t.text, _, _ = strings.Cut(l.sql[l.at:], w[:end+2])
		l.skipPast(w[:end+2])
	}
}
