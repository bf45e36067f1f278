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
// CASE may have ANDs of its own, and "||" is OR in MySQL.
var unsplittable = []string{"or", "xor", "|", "case"}

// andTerms splits a condition at its ANDs, where that is sure to keep its meaning.
func andTerms(ts tokens) (terms []tokens) {
	if ts.has(unsplittable...) {
		return []tokens{ts}
	}
	start, betweens := 0, 0
	for i, t := range ts {
		switch {
		case t.depth != ts[0].depth || ts.at(i-1).is("."):
		case t.is("between"):
			betweens++
		case t.is("and") && betweens > 0:
			betweens--
		case t.is("and"):
			terms = append(terms, ts[start:i])
			start = i + 1
		}
	}
	return slices.DeleteFunc(append(terms, ts[start:]), func(term tokens) bool { return len(term) == 0 })
}

var (
	// keywords may stand in a condition without being a column or a function.
	keywords = []string{
		"and", "or", "xor", "not", "in", "is", "like", "ilike", "glob", "escape", "between",
		"case", "when", "then", "else", "end", "null", "true", "false", "as", "collate", "distinct", "from", "div",
	}
	// deterministic functions give the same result for the same arguments. The
	// date functions are not among them, since an argument can say "now".
	deterministic = []string{
		"abs", "cast", "ceil", "char_length", "coalesce", "concat", "floor", "greatest", "hex", "if", "ifnull", "iif",
		"instr", "json_contains", "json_extract", "json_unquote", "least", "left", "length", "lower", "ltrim", "max",
		"min", "mod", "nullif", "replace", "right", "round", "rtrim", "substr", "substring", "trim", "upper",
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

// AfterUpdate returns a condition that every row which met c still meets after the assignments in set. It drops the
// term "column IS NULL" of an assigned column, as a soft delete has. It reports false if an assigned column appears
// in any other way, or if what is left is not Repeatable.
func (c Condition) AfterUpdate(set map[string]Value) (Condition, bool) {
	assigned := func(column string) bool { _, ok := set[column]; return ok }
	c.terms = slices.DeleteFunc(slices.Clone(c.terms), func(term tokens) bool {
		return assigned(term.nullColumn())
	})
	// Every name counts, since a column may be called "end".
	namesAssigned := func(t token) bool { return t.isName() && assigned(t.name()) }
	return c, c.Repeatable() && !slices.ContainsFunc(slices.Concat(c.terms...), namesAssigned)
}

// RequiresNull reports whether the condition has the term "column IS NULL".
func (c Condition) RequiresNull(column string) bool {
	return slices.ContainsFunc(c.terms, func(term tokens) bool { return term.nullColumn() == column })
}

// nullColumn returns the column of the term "column IS NULL", and "" for any other.
func (ts tokens) nullColumn() string {
	column, rest, _ := ts.path()
	if rest, ok := rest.cut("is", "null"); !ok || len(rest) > 0 {
		return ""
	}
	return column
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

// Bound returns the values to which the condition confines a column with = or IN. It reports false if the condition
// has no such term.
func (c Condition) Bound(column string) ([]Value, bool) {
	for _, e := range c.source.equalities(c.terms) {
		if e.Column.Name == column && e.Values != nil {
			return e.Values, true
		}
	}
	return nil, false
}

// Equality says that a column equals one of some values, or else another column.
type Equality struct {
	Column Ref
	Values []Value
	Other  Ref
}

// equalities returns the equalities that hold in every row that meets all the terms.
func (s source) equalities(terms []tokens) (all []Equality) {
	for _, term := range terms {
		if term.has(unsplittable...) {
			continue
		}
		if inside, rest, ok := term.group(); ok && len(rest) == 0 && !inside.startsQuery() && !inside.has(",") {
			all = append(all, s.equalities(andTerms(inside))...)
		}
		column, rest, ok := term.ref()
		if !ok || column.MayBeText {
			continue
		}
		if value, ok := rest.cut("="); ok {
			other, after, isColumn := value.ref()
			if isColumn && len(after) == 0 && !value[0].is("null") && !other.MayBeText {
				all = append(all, Equality{Column: column, Other: other}, Equality{Column: other, Other: column})
			} else {
				all = append(all, Equality{Column: column, Values: []Value{s.value(value)}})
			}
		} else if list, ok := rest.cut("in"); ok {
			if inside, after, ok := list.group(); ok && len(after) == 0 && !inside.has("select", "table", "values") {
				all = append(all, Equality{Column: column, Values: append([]Value{}, s.values(inside)...)})
			}
		}
	}
	return all
}
