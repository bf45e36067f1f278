package sqlscan

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

func (ts tokens) startsQuery() bool { return ts.at(0).is("select", "with", "values", "table") }

// query reads one or more blocks that are joined by UNION, INTERSECT or EXCEPT, and returns the first.
// onlyExistence is true for the operand of EXISTS, where "SELECT *" reads no column.
func (p *parser) query(outer *Block, onlyExistence bool) *Block {
	defer p.nested()()
	inScope := len(p.common)
	defer func() { p.common = p.common[:inScope] }()
	if p.take("with") {
		p.commonTables(outer)
	}
	first := p.term(outer)
	combined := false
	for p.takeAny("union", "intersect", "except") {
		p.takeAny("all", "distinct")
		p.term(outer).Direct = false
		first.Direct = false
		combined = true
	}
	p.orderAndLimit(first)
	selectsOnlyStar := len(first.Outputs) == 1 && first.Outputs[0].Name == "*"
	if onlyExistence && selectsOnlyStar && !combined && len(first.Order) == 0 {
		first.Outputs = nil
	}
	return first
}

// commonTables reads the definitions after WITH, and brings them into scope.
func (p *parser) commonTables(outer *Block) {
	p.imprecise("WITH")
	recursive := p.take("recursive")
	p.list(func() {
		name := p.name()
		columns := p.names()
		defined := Source{Table: Table{Name: name}, Columns: columns, Rows: &Block{}}
		p.expect("as")
		p.take("not")
		p.take("materialized")
		if recursive {
			p.common = append(p.common, defined)
		}
		*defined.Rows = *p.subquery(outer, false)
		p.common = append(p.common, defined)
	})
}

func (p *parser) subquery(outer *Block, onlyExistence bool) *Block {
	p.expect("(")
	b := p.query(outer, onlyExistence)
	p.expect(")")
	return b
}

// term reads one operand of a UNION: a SELECT, VALUES, TABLE, or a query in parentheses.
func (p *parser) term(outer *Block) *Block {
	if p.peek().is("(") {
		p.imprecise("a query in parentheses")
		return p.subquery(outer, false)
	}
	b := &Block{Outer: outer, Direct: outer == nil}
	p.Blocks = append(p.Blocks, b)
	switch {
	case p.take("values"):
		p.imprecise("VALUES")
		b.Sources = []Source{{Unnamed: true}}
		b.Outputs = []Output{star}
		p.expressions(b, &b.Order)
	case p.take("table"):
		p.imprecise("TABLE")
		b.Sources = []Source{p.tableSource()}
		b.Outputs = []Output{star}
	default:
		p.block(b)
	}
	return b
}

var star = Output{Refs: []Ref{{Name: "*"}}, Name: "*", Plain: true}

// block reads a SELECT up to its ORDER BY.
func (p *parser) block(b *Block) {
	p.expect("select")
	p.modifiers(b)
	p.list(func() { b.Outputs = append(b.Outputs, p.output(b)) })
	if p.peek().is("into") {
		p.fail(ErrNotASelect)
	}
	if p.take("from") {
		p.sources(b)
	}
	if p.take("where") {
		b.Where = p.filter(b)
	}
	if p.take("group", "by") {
		b.Direct = false
		p.expressions(b, &b.Order)
		p.take("with", "rollup")
	}
	if p.take("having") {
		b.Direct = false
		p.expression(b, &b.Order)
	}
	if p.take("window") {
		p.list(func() {
			p.name()
			p.expect("as")
			p.window(b, &b.Order)
		})
	}
}

// modifiers reads the words between SELECT and the select list, such as DISTINCT.
func (p *parser) modifiers(b *Block) {
	switch {
	case p.take("distinct", "on", "("):
		b.Direct = false
		p.expressions(b, &b.Order)
		p.expect(")")
	case p.take("distinct"), p.dialect == MySQL && p.take("distinctrow"):
		b.Direct = false
	default:
		p.take("all")
	}
	for p.dialect == MySQL && p.takeAny("high_priority", "straight_join", "sql_no_cache", "sql_calc_found_rows") {
		p.ReadsSession = p.ReadsSession || p.ahead(-1).is("sql_calc_found_rows")
	}
}

func (p *parser) output(b *Block) (out Output) {
	if p.take("*") {
		return star
	}
	start := p.at
	p.expression(b, &out.Refs)
	ts := p.since(start)
	if len(ts) == 0 {
		return out
	}
	_, afterName, isName := ts.ref()
	out.Plain = isName && len(afterName) == 0 && len(out.Refs) == 1 && !out.Refs[0].MayBeText
	alias, aliased := p.alias()
	if aliased {
		out.Name = alias
		return out
	}
	last := ts[len(ts)-1]
	out.Name = last.name()
	if !out.Plain {
		out.unnamed = strings.ToLower(p.sql[ts[0].start:last.end])
	}
	return out
}

func (p *parser) filter(b *Block) (f Filter) {
	start := p.at
	p.expression(b, &f.Refs)
	if p.err == nil {
		f.Equalities = p.equalities(andTerms(p.since(start)))
	}
	return f
}

func (p *parser) orderAndLimit(b *Block) {
	if p.take("order", "by") {
		start := p.at
		p.sortKeys(b, &b.Order)
		b.noteOrder(p.since(start))
	}
	for p.peek().is("limit", "offset", "fetch") {
		p.limit(b)
	}
	if p.peek().is("for") && p.ahead(1).is("update", "share", "no", "key") || p.peek().is("lock") {
		p.Locks = true
		p.unexpected()
	}
}

// noteOrder sets SortedBy and Descending from the terms of ORDER BY, and clears Direct if a term may be a position.
func (b *Block) noteOrder(ts tokens) {
	keys := ts.split(",")
	for i, key := range keys {
		name, rest, _ := key.ref()
		isOnlyName := len(rest) == 0 || len(rest) == 1 && rest[0].is("asc", "desc")
		if i == 0 && isOnlyName && !name.MayBeText {
			b.SortedBy, b.Descending = name, rest.at(0).is("desc")
		}
		// A number in ORDER BY stands for an item of the select list.
		bare := slices.DeleteFunc(slices.Clone(key), func(t token) bool { return t.is("(", "+") })
		b.Direct = b.Direct && bare.at(0).kind != number && bare.at(0).kind != param
	}
}

func (p *parser) sortKeys(b *Block, refs *[]Ref) {
	p.list(func() {
		p.expression(b, refs)
		p.takeAny("asc", "desc")
		if p.take("nulls") {
			p.expectAny("first", "last")
		}
	})
}

// limit reads one of LIMIT, OFFSET and FETCH.
func (p *parser) limit(b *Block) {
	count := func() int64 {
		start := p.at
		p.expression(b, &b.Order)
		n, _ := strconv.ParseInt(fmt.Sprint(p.value(p.since(start)).Arg), 10, 64)
		return n
	}
	switch {
	case p.take("limit", "all"):
	case p.take("limit"):
		b.Limit = count()
		if p.take(",") {
			b.Offset = true // the first number was the offset
			b.Limit = count()
		}
	case p.take("offset"):
		b.Offset = true
		count()
		p.takeAny("row", "rows")
	default:
		p.expect("fetch")
		p.expectAny("first", "next")
		b.Limit = 1
		if !p.peek().is("row", "rows") {
			b.Limit = count()
		}
		p.expectAny("row", "rows")
		p.expect("only")
	}
}
