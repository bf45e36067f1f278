// Package sqlscan reads just enough SQL to tell which tables and rows a
// statement touches. Whatever it does not recognise it reports as wider than
// it may be, never as narrower.
package sqlscan

import (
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

// Quote returns a name, from its parts that are not empty, as SQL.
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

type kind uint8

const (
	word   kind = iota // a keyword or a bare name
	quoted             // a quoted name
	text               // a string literal
	number
	param // a positional placeholder
	other // punctuation, or something that has no plain value
)

type token struct {
	text       string // without quotes
	kind       kind
	depth      int // parentheses around it; a parenthesis has the outer depth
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

func (t token) name() string { return strings.ToLower(t.text) }

type lexer struct {
	sql     string
	dialect Dialect
	at      int
	depth   int
	args    int  // the number of arguments that the placeholders need
	named   bool // some placeholder is not positional
}

func (l *lexer) all() tokens {
	ts := make(tokens, 0, len(l.sql)/4+1)
	for l.skipBlank(); l.at < len(l.sql); l.skipBlank() {
		t := token{start: l.at, depth: l.depth}
		l.read(&t)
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
			l.skipPast("\n")
		case strings.HasPrefix(rest, "/*"):
			l.skipComment()
		default:
			return
		}
	}
}

func (l *lexer) skipPast(end string) {
	_, rest, _ := strings.Cut(l.sql[l.at:], end)
	l.at = len(l.sql) - len(rest)
}

func (l *lexer) skipComment() {
	l.at += 2
	if rest := l.sql[l.at:]; l.dialect == MySQL && (strings.HasPrefix(rest, "!") || strings.HasPrefix(rest, "M!")) {
		l.at = len(l.sql) - len(strings.TrimLeft(rest, "M!0123456789")) // MySQL runs what follows
		l.named = true
		return
	}
	for open := 1; open > 0 && l.at < len(l.sql); l.at++ {
		if rest := l.sql[l.at:]; strings.HasPrefix(rest, "*/") {
			open, l.at = open-1, l.at+1
		} else if l.dialect == Postgres && strings.HasPrefix(rest, "/*") {
			open, l.at = open+1, l.at+1
		}
	}
}

func (l *lexer) read(t *token) {
	switch c := l.sql[l.at]; {
	case c == '\'':
		escapes := l.dialect == MySQL || l.dialect == Postgres && l.at > 0 && l.sql[l.at-1]|0x20 == 'e' && (l.at == 1 || !inWord(l.sql[l.at-2]))
		if t.kind, t.text = text, l.quote('\'', escapes); strings.Contains(t.text, `\`) {
			t.kind, t.text = other, "'" // its value depends on server settings
		}
	case c == '"' || c == '`':
		t.kind, t.text = quoted, l.quote(c, c == '"' && l.dialect == MySQL)
	case c == '[' && l.dialect != Postgres && l.dialect != MySQL:
		t.kind, t.text = quoted, l.quote(']', false)
	case c == '$' && l.dialect == Postgres:
		l.dollar(t)
	case inWord(c):
		t.kind, t.text = word, l.word()
		if strings.Trim(t.text, "0123456789") == "" {
			t.kind = number
		}
		l.named = l.named || c == '$'
	default:
		l.punctuation(t, c)
	}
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

// quote reads to the closing mark. A doubled mark stands for itself.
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
	return l.sql[start:]
}

// dollar reads PostgreSQL's $1 or $tag$string$tag$.
func (l *lexer) dollar(t *token) {
	start := l.at
	w := l.word()
	if n, err := strconv.Atoi(w[1:]); err == nil && n > 0 {
		t.kind, t.arg, l.args = param, n-1, max(l.args, n)
		return
	}
	t.kind, t.text = other, "$"
	if end := strings.IndexByte(w[1:], '$'); end >= 0 {
		l.at = start + end + 2
		l.skipPast(w[:end+2])
	}
}
