package sqlscan

import (
	"strconv"
	"strings"
)

// Condition is a WHERE clause, or the lack of one.
type Condition struct {
	source source
	tokens tokens
}

// Repeatable reports whether there is a condition, and whether it depends only
// on the row, so that a locked row that met it once still meets it.
func (c Condition) Repeatable() bool {
	return len(c.tokens) > 0 && !c.tokens.hasAtAnyDepth("select", "random", "rand", "randomblob", "uuid", "gen_random_uuid",
		"nextval", "now", "sysdate", "clock_timestamp", "statement_timestamp", "current_timestamp", "utc_timestamp", "unix_timestamp", "unixepoch") &&
		!strings.Contains(strings.ToLower(c.source.sql[c.tokens[0].start:]), "'now'")
}

// SQL returns the condition on its own, with its arguments numbered from one.
func (c Condition) SQL() (sql string, args []any) {
	var b strings.Builder
	from := c.tokens[0].start
	for _, t := range c.tokens {
		if t.kind == param {
			args = append(args, c.source.args[t.arg])
			b.WriteString(c.source.sql[from:t.start] + c.source.dialect.Placeholder(len(args)))
			from = t.end
		}
	}
	return b.String() + c.source.sql[from:c.tokens[len(c.tokens)-1].end], args
}

// Placeholder returns the mark for the nth argument, counted from one.
func (d Dialect) Placeholder(n int) string {
	if d == Postgres {
		return "$" + strconv.Itoa(n)
	}
	return "?"
}

// Bound returns values among which the column's must be in every row that
// meets the condition, if the condition says so with = or IN.
func (c Condition) Bound(column string) ([]Value, bool) { return c.bound(c.tokens, column) }

func (c Condition) bound(ts tokens, column string) ([]Value, bool) {
	// BETWEEN and CASE have ANDs of their own, and "||" is OR in MySQL.
	if ts.has("or", "xor", "|", "between", "case") {
		return nil, false
	}
	for _, term := range ts.split("and") {
		if inside, rest, ok := term.group(); ok && len(rest) == 0 && !inside.at(0).is("select", "with") {
			if values, ok := c.bound(inside, column); ok {
				return values, true
			}
		}
		name, rest, ok := term.path()
		if !ok || name != column {
			continue
		}
		if value, ok := rest.cut("="); ok {
			return []Value{c.source.value(value)}, true
		}
		if list, ok := rest.cut("in"); ok {
			if inside, after, ok := list.group(); ok && len(after) == 0 {
				return c.source.values(inside), true
			}
		}
	}
	return nil, false
}
