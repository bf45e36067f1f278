package sqlscan

import (
	"slices"
	"strings"
)

// sources reads a FROM clause.
func (p *parser) sources(b *Block) {
	defer p.nested()()
	for left, more := false, true; more; left, more = p.join() {
		first := len(b.Sources)
		p.fromItem(b)
		if len(b.Sources) == first { // DUAL, or an error
			continue
		}
		b.Sources[first].Left = left
		switch {
		case p.take("on"):
			b.Sources[first].On = p.filter(b)
		case p.take("using"):
			p.imprecise("USING")
			for _, name := range p.names() {
				b.Order = append(b.Order, Ref{Name: name})
			}
		case left:
			p.imprecise("a LEFT JOIN without ON")
		}
	}
}

// join reads the comma or the JOIN between two sources, if one comes next. left is true for a LEFT JOIN.
func (p *parser) join() (left, found bool) {
	if p.take(",") || p.dialect == MySQL && p.take("straight_join") {
		return false, true
	}
	start := p.at
	for p.takeAny("natural", "inner", "cross", "left", "right", "full", "outer") {
		kind := p.ahead(-1)
		left = left || kind.is("left")
		if kind.is("natural", "right", "full") {
			p.imprecise("a " + strings.ToUpper(kind.text) + " JOIN")
		}
	}
	if p.at == start && !p.peek().is("join") {
		return false, false
	}
	p.expect("join")
	return left, p.err == nil
}

// fromItem reads one item of a FROM clause, which is several sources if it is joins in parentheses.
func (p *parser) fromItem(b *Block) {
	if p.dialect != SQLite {
		p.take("lateral")
	}
	if p.dialect == Postgres {
		p.take("only")
	}
	var s Source
	_, afterName, isName := p.rest().path()
	switch {
	case p.dialect == MySQL && p.take("dual"):
		return
	case p.opensQuery():
		s.Rows = p.subquery(b, false)
	case p.take("("):
		p.imprecise("joins in parentheses")
		p.sources(b)
		p.expect(")")
		return
	case isName && afterName.at(0).is("("):
		p.imprecise("a function in FROM")
		s.Alias = p.call(b, &b.Order)
		s.Unnamed = true
		p.take("with", "ordinality")
	default:
		s = p.tableSource()
	}
	if alias, found := p.alias(); found {
		s.Alias = alias
		s.Columns = append(p.names(), s.Columns...)
	}
	if len(s.Columns) > 0 && s.Rows == nil {
		p.imprecise("names for a table's columns")
	}
	p.indexHints()
	b.Sources = append(b.Sources, s)
}

// opensQuery reports whether a parenthesis comes next that holds a query, and not joins or an expression.
func (p *parser) opensQuery() bool {
	inside, _, ok := p.rest().group()
	for ok && !inside.startsQuery() {
		var rest tokens
		inside, rest, ok = inside.group()
		ok = ok && (len(rest) == 0 || rest[0].is("union", "intersect", "except", "order", "limit"))
	}
	return ok
}

// tableSource reads the name of a table or of a common table expression.
func (p *parser) tableSource() (s Source) {
	table, rest, ok := p.table(p.rest())
	if !ok {
		p.unexpected()
		return s
	}
	p.at = len(p.ts) - len(rest)
	for _, common := range slices.Backward(p.common) {
		if table.Schema == "" && common.Name == table.Name {
			s = common
			break
		}
	}
	s.Table, s.Alias = table, table.Name
	return s
}

func (p *parser) indexHints() {
	if p.take("indexed", "by") {
		p.name()
	}
	p.take("not", "indexed")
	for p.takeAny("use", "force", "ignore") {
		p.expectAny("index", "key")
		if p.take("for") && !p.take("join") {
			p.expectAny("order", "group")
			p.expect("by")
		}
		p.names()
	}
}
