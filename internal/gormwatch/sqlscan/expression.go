package sqlscan

import (
	"database/sql/driver"
	"strings"
)

// An expression is read as operands with operators between them. Precedence is left
// out, since it changes neither which tokens belong to it nor which names it has.

var (
	// reserved holds the words that cannot start an operand.
	reserved = wordSet(`and as between distinct else for from group having in into is join limit on or order select
		table then union using when where with`)
	infixWords = wordSet(`and or xor div mod between like ilike glob regexp rlike escape overlaps`)
)

const operatorMarks = "+-*/<>=~!@#%^&|?"

func (t token) isOperator() bool {
	return t.kind == other && len(t.text) == 1 && strings.Contains(operatorMarks, t.text)
}

func (p *parser) expressions(b *Block, refs *[]Ref) { p.list(func() { p.expression(b, refs) }) }

// expression reads an expression in block b, and adds its names to refs. Its subqueries become blocks of their own.
func (p *parser) expression(b *Block, refs *[]Ref) {
	defer p.nested()()
	for more := true; more; more = p.infix() {
		for p.operator() || p.take("not") || p.dialect == MySQL && p.take("binary") {
			continue
		}
		start := p.at
		p.operand(b, refs)
		for p.postfix(p.since(start), b, refs) {
			continue
		}
	}
}

// operator reads a run of punctuation, if it comes next.
func (p *parser) operator() bool {
	start := p.at
	for p.peek().isOperator() && (p.at == start || p.peek().start == p.ahead(-1).end) {
		p.at++
	}
	if p.at > start && p.dialect == Postgres {
		p.Operators = append(p.Operators, p.sql[p.ts[start].start:p.ahead(-1).end])
	}
	return p.at > start
}

// infix reads an operator that another operand follows, if it comes next.
func (p *parser) infix() bool {
	if p.peek().is("not") && (infixWords[p.ahead(1).name()] || p.ahead(1).is("similar")) {
		p.at++
	}
	switch t := p.peek(); {
	case t.kind == word && infixWords[t.name()]:
		p.at++
	case p.dialect == SQLite && p.take("match"):
		p.imprecise("MATCH")
	case p.take("is"):
		p.take("not")
		p.take("distinct", "from")
	default:
		return p.operator() || p.take("similar", "to") || p.take("at", "time", "zone") || p.take("member", "of")
	}
	return true
}

// postfix reads a suffix of an operand, such as a cast, a subscript or IN (...), if one comes next.
func (p *parser) postfix(operand tokens, b *Block, refs *[]Ref) bool {
	switch {
	case p.take(":", ":"):
		p.cast(operand)
	case p.take("collate"):
		p.name()
	case p.take("in"), p.take("not", "in"):
		p.inList(b, refs)
	case p.take("["):
		p.expression(b, refs)
		if p.take(":") {
			p.expression(b, refs)
		}
		p.expect("]")
	case p.dialect == MySQL:
		return false
	default:
		return p.takeAny("isnull", "notnull") || p.take("not", "null")
	}
	return true
}

// inList reads what follows IN.
func (p *parser) inList(b *Block, refs *[]Ref) {
	switch {
	case p.take("(", ")"):
	case p.peek().is("(") || p.dialect != SQLite: // or the second operand of POSITION
		p.operand(b, refs)
	default:
		p.imprecise("IN before a table")
		p.Blocks = append(p.Blocks, &Block{Outer: b, Sources: []Source{p.tableSource()}, Outputs: []Output{star}})
	}
}

func (p *parser) operand(b *Block, refs *[]Ref) {
	defer p.nested()()
	switch t := p.peek(); {
	case t.kind == number, t.kind == param, t.isText():
		p.literal()
	case t.is(".") && p.ahead(1).kind == number:
		p.at += 2
	case p.opensQuery():
		p.subquery(b, false)
	case p.take("("):
		p.expressions(b, refs)
		p.expect(")")
	case !t.isName() || t.kind == word && reserved[t.name()]:
		p.unexpected()
	case t.kind == quoted || p.ahead(1).is("."):
		p.nameOrCall(b, refs)
	default:
		if !p.keywordOperand(b, refs) {
			p.nameOrCall(b, refs)
		}
	}
}

// literal reads a number, a string or a placeholder, and counts it in ClockTexts if it may say "now".
func (p *parser) literal() {
	t := p.peek()
	isPattern := p.ahead(-1).is("like", "ilike", "glob") && !p.ahead(1).is(":")
	p.at++
	// A string such as E'\x6eow' may spell the word in escapes.
	hasEscapes := t.kind == encodedText && p.dialect == Postgres && p.ahead(-2).is("e")
	if !isPattern && (hasEscapes || SaysNow(p.textOf(t))) {
		p.ClockTexts++
	}
	if t.kind == encodedText && strings.Contains(t.text, `\'`) {
		p.at--
		p.unexpected() // where the string ends depends on a setting of the server
	}
}

// textOf returns a token's text. For a placeholder it returns the text of the argument.
func (p *parser) textOf(t token) string {
	if t.kind == param {
		return TextOf(p.args[t.arg])
	}
	return t.text
}

// TextOf returns an argument if it is sent as text, and otherwise "".
func TextOf(arg any) string {
	value, _ := driver.DefaultParameterConverter.ConvertValue(arg) // nil after an error
	switch value := value.(type) {
	case string:
		return value
	case []byte:
		return string(value)
	}
	return ""
}

// keywordOperand reads an operand that starts with a keyword, such as CASE or EXISTS, if one comes next.
func (p *parser) keywordOperand(b *Block, refs *[]Ref) bool {
	t, next := p.peek(), p.ahead(1)
	switch {
	case p.takeAny("null", "true", "false"), p.dialect != SQLite && p.followsIs() && p.take("unknown"):
	case p.take("case"):
		p.caseExpression(b, refs)
	case t.is("exists") && next.is("("):
		p.at++
		p.subquery(b, true)
	case t.is("any", "all", "some", "array") && next.is("("):
		p.at++
		p.operand(b, refs)
	case p.take("array", "["):
		if !p.peek().is("]") {
			p.expressions(b, refs)
		}
		p.expect("]")
	case p.dialect == MySQL && p.take("match", "("):
		p.fullText(b, refs)
	case p.dialect == MySQL && p.take("interval"):
		p.expression(b, refs)
		p.name() // the unit
	case next.isText() && p.prefixesText(t):
		p.at++
		p.literal()
		if t.is("time") {
			p.noteTimeOfDay()
		}
		if t.is("interval") {
			p.takeAny("year", "month", "day", "hour", "minute", "second")
		}
	default:
		return p.niladic()
	}
	return true
}

// prefixesText reports whether a word before a text gives its type or its encoding. Otherwise the text is an alias.
func (p *parser) prefixesText(t token) bool {
	if p.dialect == SQLite {
		return t.is("x") && t.end == p.ahead(1).start
	}
	encodes := t.is("x", "b", "n", "e") && t.end == p.ahead(1).start
	return encodes || t.is("date", "time", "timestamp", "timestamptz", "interval", "_utf8mb4", "_binary")
}

// niladic reads a function that needs no parentheses, if it comes next.
func (p *parser) niladic() bool {
	switch name := p.peek().name(); {
	case p.ahead(1).is("("):
		return false
	case clockWords[name]:
		p.ReadsClock = true
	case sessionWords[name], name == "user" && p.dialect == Postgres:
		p.ReadsSession = true
	default:
		return false
	}
	p.at++
	return true
}

func (p *parser) caseExpression(b *Block, refs *[]Ref) {
	if !p.peek().is("when") {
		p.expression(b, refs)
	}
	for p.take("when") {
		p.expression(b, refs)
		p.expect("then")
		p.expression(b, refs)
	}
	if p.take("else") {
		p.expression(b, refs)
	}
	p.expect("end")
}

// fullText reads the rest of MySQL's MATCH (columns) AGAINST (text).
func (p *parser) fullText(b *Block, refs *[]Ref) {
	p.imprecise("MATCH")
	p.expressions(b, refs)
	p.expect(")", "against", "(")
	p.operand(b, refs)
	if !p.take("in", "boolean", "mode") {
		p.take("in", "natural", "language", "mode")
		p.take("with", "query", "expansion")
	}
	p.expect(")")
}

func (p *parser) nameOrCall(b *Block, refs *[]Ref) {
	start := p.at
	r, rest, ok := p.rest().ref()
	switch {
	case !ok:
		p.unexpected()
	case rest.at(0).is("("):
		p.call(b, refs)
	default:
		*refs = append(*refs, r)
		p.at = len(p.ts) - len(rest)
		p.noteName(r, start)
	}
}

func (p *parser) followsIs() bool {
	return p.ahead(-1).is("is") || p.ahead(-1).is("not") && p.ahead(-2).is("is")
}
