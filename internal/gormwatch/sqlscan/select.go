package sqlscan

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Block is one SELECT: a whole query, a subquery, or one side of a UNION.
type Block struct {
	Outer   *Block // the one that it is nested in, if any
	Sources []Source
	Outputs []Output
	Where   Filter
	// Order is the names in GROUP BY, HAVING, ORDER BY and what follows them.
	Order []Ref
	// Direct is true if each row of the query's result is made of one row of each
	// source. It is false for a nested block, and with aggregates, DISTINCT or UNION.
	Direct bool
	Offset bool  // some rows may be skipped
	Limit  int64 // 0 if there is none, or it is computed
	// SortedBy is the first term of ORDER BY, if that is a name.
	SortedBy   Ref
	Descending bool

	combined bool // by UNION or its kin
}

// Source is one item of a FROM clause.
type Source struct {
	Table // the zero Table for a subquery
	Alias string
	Left  bool // it is joined by LEFT JOIN
	On    Filter
}

// Filter is a WHERE or an ON clause.
type Filter struct {
	Refs       []Ref
	Equalities []Equality
}

// Output is one item of a select list.
type Output struct {
	Refs []Ref
	// Name is its alias if it has one, and else its last word.
	Name string
	// Plain is true if it is Refs[0] itself, which is a column or a star.
	Plain bool

	unnamed string // its SQL in lower case, if it is computed and has no AS
}

// MayBeCalled reports whether another clause may mean this item by a name.
// A database names an item that has no alias after some part of its SQL.
func (o Output) MayBeCalled(name string) bool {
	return name == o.Name || strings.Contains(o.unnamed, name)
}

// Select returns the blocks of a query that is to run with args, the outermost first.
// Its error says what it does not understand, in words for the query's author.
func Select(sql string, args []any, dialect Dialect) ([]*Block, error) {
	l := &lexer{sql: sql, dialect: dialect}
	statements := l.all().split(";")
	switch {
	case len(statements) != 1:
		return nil, errors.New("it is not one statement")
	case l.named || l.args != len(args) || hasNamed(args):
		return nil, errors.New("it has variables or named placeholders")
	}
	p := &selectParser{source: source{sql, args, dialect}}
	p.query(statements[0], nil)
	return p.blocks, p.err
}

type selectParser struct {
	source
	blocks []*Block
	err    error // the first
}

func (p *selectParser) fail(format string, args ...any) {
	if p.err == nil {
		p.err = fmt.Errorf(format, args...)
	}
}

func (p *selectParser) unexpected(t token) { p.fail("it has %s", strings.ToUpper(t.text)) }

// query reads blocks that are joined by UNION and its kin.
func (p *selectParser) query(ts tokens, outer *Block) {
	for first := true; p.err == nil; first = false {
		end := ts.find("union", "intersect", "except")
		p.block(ts[:end], outer, !first || end < len(ts))
		if end == len(ts) {
			return
		}
		ts, _ = ts[end+1:].cut("all")
	}
}

func (p *selectParser) block(ts tokens, outer *Block, combined bool) {
	ts, ok := ts.cut("select")
	if !ok {
		p.unexpected(ts.at(0))
		return
	}
	b := &Block{Outer: outer, Direct: outer == nil && !combined && !ts.at(0).is("distinct", "distinctrow"), Offset: ts.has("offset"), combined: combined}
	p.blocks = append(p.blocks, b)

	order := ts.clause("group", "having", "order", "limit")
	where := ts[:order].clause("where")
	from := ts[:where].clause("from")
	for _, item := range ts[:from].split(",") {
		b.Outputs = append(b.Outputs, p.output(b, item))
	}
	p.sources(b, ts[min(from+1, where):where])
	b.Where = p.filter(b, ts[min(where+1, order):order])
	p.order(b, ts[order:])
}

// clause is find for the keyword that starts a clause.
func (ts tokens) clause(words ...string) int {
	at := ts.find(words...)
	if at < len(ts) && ts.at(at-1).is("distinct") && ts.at(at-2).is("is", "not") { // IS DISTINCT FROM
		return at + 1 + ts[at+1:].clause(words...)
	}
	return at
}

func (p *selectParser) output(b *Block, ts tokens) Output {
	last := ts[len(ts)-1]
	out := Output{Refs: p.refs(b, ts), Name: last.name()}
	if _, rest, ok := ts.ref(); ok {
		out.Plain = len(rest) == 0 || len(rest) == 2 && rest[0].is("as")
	}
	// EXISTS reads nothing of the rows that it finds.
	if last.is("*") && !ts.at(len(ts)-2).is(".") && (b.combined || !p.testsExistence(last)) {
		out.Refs, out.Plain = append(out.Refs, Ref{Name: "*"}), len(ts) == 1
	}
	if !out.Plain && !ts.has("as") {
		out.unnamed = strings.ToLower(p.sql[ts[0].start:last.end])
	}
	return out
}

func (p *selectParser) testsExistence(item token) bool {
	before := strings.ToLower(strings.Join(strings.Fields(p.sql[max(item.start-30, 0):item.start]), ""))
	return strings.HasSuffix(before, "exists(select")
}

func (p *selectParser) filter(b *Block, ts tokens) Filter {
	return Filter{Refs: p.refs(b, ts), Equalities: p.equalities(andTerms(ts))}
}

func (p *selectParser) order(b *Block, ts tokens) {
	b.Order = p.refs(b, ts)
	limit := ts.find("limit")
	b.Offset = b.Offset || ts[limit:].has(",")
	b.Direct = b.Direct && !ts.has("group", "having")
	b.Limit = p.limit(ts[min(limit+1, len(ts)):])
	if terms, ok := ts[:limit].cut("order", "by"); ok {
		name, rest, _ := terms[:terms.find(",")].ref()
		if len(rest) == 0 || len(rest) == 1 && rest[0].is("asc", "desc") {
			b.SortedBy, b.Descending = name, rest.at(0).is("desc")
		}
	}
	for i, t := range ts[:limit] {
		if t.depth != ts[0].depth || !t.is("by", ",") {
			continue
		}
		// A number there stands for an item of the select list.
		term := slices.DeleteFunc(slices.Clone(ts[i+1:]), func(t token) bool { return t.is("(", "+") })
		b.Direct = b.Direct && term.at(0).kind != number && term.at(0).kind != param
	}
}

// limit reads "count", "count OFFSET skip" or "skip, count".
func (p *selectParser) limit(ts tokens) int64 {
	if comma := ts.find(","); comma < len(ts) {
		ts = ts[comma+1:]
	}
	count, _ := strconv.ParseInt(fmt.Sprint(p.value(ts[:ts.find("offset")]).Arg), 10, 64)
	return count
}

// joinWords end a source, or its ON clause.
var joinWords = []string{",", "join", "inner", "cross", "left", "right", "full", "natural", "straight_join"}

func (p *selectParser) sources(b *Block, ts tokens) {
	for left := false; len(ts) > 0 && p.err == nil; {
		end := ts.find(joinWords...)
		for ts.at(end).is("left", "right") && ts.at(end+1).is("(") { // the functions
			end += 1 + ts[end+1:].find(joinWords...)
		}
		p.addSource(b, ts[:end], left)
		if ts = ts[end:]; len(ts) == 0 {
			return
		}
		if left = ts[0].is("left"); left || ts[0].is("inner", "cross") {
			ts, _ = ts[1:].cut("outer")
		}
		if !ts.at(0).is(",", "join") {
			p.fail("it has a %s JOIN", strings.ToUpper(ts.at(0).text))
			return
		}
		ts = ts[1:]
	}
}

func (p *selectParser) addSource(b *Block, ts tokens, left bool) {
	s := Source{Left: left}
	ts, _ = ts.cut("lateral")
	if inside, rest, ok := ts.group(); ok && inside.at(0).is("select") {
		p.query(inside, b)
		ts = rest
	} else if s.Table, ts, ok = ts.table(p.sql); !ok {
		p.fail("it has joins in parentheses, or a list of values")
	} else if ts.at(0).is("(") {
		p.fail("it selects from the function %s", s.Name)
	}
	s.Alias = s.Name
	if ts, _ = ts.cut("as"); ts.at(0).isName() && !ts[0].is("on", "using", "use", "force", "ignore") && !ts.at(1).is("(") {
		s.Alias, ts = ts[0].name(), ts[1:]
	}
	if ts.at(0).is("use", "force", "ignore") { // an index hint
		_, ts, _ = ts[ts.find("("):].group()
	}
	switch on, ok := ts.cut("on"); {
	case ok && !on.has("on"):
		s.On = p.filter(b, on)
	case len(ts) > 0:
		p.unexpected(ts[0])
	case left:
		p.fail("it has a LEFT JOIN without ON")
	}
	b.Sources = append(b.Sources, s)
}
