package sqlscan

import (
	"slices"
	"strconv"
	"strings"
)

// Condition is a WHERE clause, or the lack of one.
type Condition struct {
	source source
	terms  []tokens // all must hold
}

// unsplittable are the words beside which an AND may not join two terms.
// BETWEEN and CASE have ANDs of their own, and "||" is OR in MySQL.
var unsplittable = []string{"or", "xor", "|", "between", "case"}

// andTerms splits a condition at its ANDs, where that is sure to keep its meaning.
func andTerms(ts tokens) []tokens {
	if ts.has(unsplittable...) {
		return []tokens{ts}
	}
	return ts.split("and")
}

var (
	// keywords may stand in a condition without being a column or a function.
	keywords = []string{
		"and", "or", "xor", "not", "in", "is", "like", "ilike", "glob", "escape", "between", "case", "when", "then", "else", "end",
		"null", "true", "false", "as", "collate", "distinct", "from", "div",
	}
	// deterministic functions give the same result for the same arguments. The
	// date functions are not among them, since an argument can say "now".
	deterministic = []string{
		"abs", "cast", "ceil", "char_length", "coalesce", "concat", "floor", "greatest", "hex", "if", "ifnull", "iif", "instr",
		"json_contains", "json_extract", "json_unquote", "least", "left", "length", "lower", "ltrim", "max", "min", "mod", "nullif",
		"replace", "right", "round", "rtrim", "substr", "substring", "trim", "upper",
	}
	// volatile words read other rows, a sequence or the clock, and need no parentheses.
	volatile = []string{
		"select", "table", "for", "nextval", "current_date", "current_time", "current_timestamp",
		"localtime", "localtimestamp", "sysdate", "utc_date", "utc_time", "utc_timestamp",
	}
)

// Repeatable reports whether there is a condition, and whether it depends only
// on the row, so that it can be evaluated a second time to the same result. Any
// function that is not known to be deterministic makes it false.
func (c Condition) Repeatable() bool {
	for _, ts := range c.terms {
		for i, t := range ts {
			isCall := t.isName() && ts.at(i+1).is("(") && !t.is(keywords...)
			if t.is(volatile...) || isCall && (!t.is(deterministic...) || ts.at(i-1).is(".")) {
				return false
			}
		}
	}
	return len(c.terms) > 0
}

// Columns returns the names in the condition that may be columns.
func (c Condition) Columns() (names []string) {
	for _, ts := range c.terms {
		for i, t := range ts {
			if t.isName() && !t.is(keywords...) && !ts.at(i+1).is("(", ".") {
				names = append(names, t.name())
			}
		}
	}
	return names
}

// AfterUpdate returns a condition that every row which met c still meets after
// these assignments. It can drop the test "column IS NULL" of an assigned column,
// as a soft delete has, and reports false if such a column counts in another way.
func (c Condition) AfterUpdate(set map[string]Value) (Condition, bool) {
	assigned := func(column string) bool { _, ok := set[column]; return ok }
	c.terms = slices.DeleteFunc(slices.Clone(c.terms), func(term tokens) bool {
		column, rest, _ := term.path()
		rest, isNullTest := rest.cut("is", "null")
		return assigned(column) && isNullTest && len(rest) == 0
	})
	// Every name counts, since a column may be called "end".
	return c, c.Repeatable() && !slices.ContainsFunc(slices.Concat(c.terms...), func(t token) bool { return t.isName() && assigned(t.name()) })
}

// SQL returns the condition on its own, with its arguments numbered from one.
func (c Condition) SQL() (sql string, args []any) {
	texts := make([]string, len(c.terms))
	for i, ts := range c.terms {
		var b strings.Builder
		from := ts[0].start
		for _, t := range ts {
			if t.kind == param {
				args = append(args, c.source.args[t.arg])
				b.WriteString(c.source.sql[from:t.start] + c.source.dialect.Placeholder(len(args)))
				from = t.end
			}
		}
		texts[i] = b.String() + c.source.sql[from:ts[len(ts)-1].end]
	}
	return strings.Join(texts, " AND "), args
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
func (c Condition) Bound(column string) ([]Value, bool) {
	for _, term := range c.terms {
		if term.has(unsplittable...) {
			continue
		}
		if inside, rest, ok := term.group(); ok && len(rest) == 0 && !inside.at(0).is("select", "with") {
			if values, ok := (Condition{c.source, andTerms(inside)}).Bound(column); ok {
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
