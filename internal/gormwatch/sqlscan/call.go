package sqlscan

import "strings"

// call reads a function call, with its WITHIN GROUP, FILTER and OVER clauses, and returns the function's name.
func (p *parser) call(b *Block, refs *[]Ref) string {
	function, rest, _ := p.rest().ref()
	p.at = len(p.ts) - len(rest)
	p.expect("(")
	start := p.at
	arguments := p.arguments(function.Name, b, refs)
	inside := p.since(start)
	p.expect(")")
	p.noteCall(function, arguments, b)
	p.noteDateFunction(function.Name, inside)

	if p.take("within", "group", "(", "order", "by") {
		p.sortKeys(b, refs)
		p.expect(")")
	}
	if p.take("filter", "(", "where") {
		p.expression(b, refs)
		p.expect(")")
	}
	if p.take("over") {
		b.Direct = false
		p.window(b, refs)
	}
	return function.Name
}

// noteCall records a call in the Query, with what the function reads besides its arguments.
func (p *parser) noteCall(function Ref, arguments int, b *Block) {
	name := function.Name
	p.Functions = append(p.Functions, name)
	p.callsDateFunction = p.callsDateFunction || dateFunctions[name] > 0
	switch {
	case sessionFunctions[name], sessionWords[name]:
		p.ReadsSession = true
	case clockWords[name], clockFunctions[name], arguments < dateFunctions[name]:
		p.ReadsClock = true
	case function.Qualifier != "" || !isBuiltIn(name):
		p.Unknown = append(p.Unknown, name)
	}
	b.Direct = b.Direct && !aggregates[name]
}

// arguments reads a call's arguments, with the keywords that some functions have between them, and counts them.
func (p *parser) arguments(function string, b *Block, refs *[]Ref) (count int) {
	switch {
	case p.peek().is(")"):
		return 0
	case p.take("*"):
		return 1
	case function == "extract", function == "timestampdiff", function == "timestampadd":
		p.name() // a unit
		p.expectAny("from", ",")
	case function == "trim" && p.dialect != SQLite:
		p.takeAny("both", "leading", "trailing")
		p.take("from")
	default:
		p.takeAny("distinct", "all")
	}
	for more := true; more; more = p.takeAny(",", "from", "for") {
		count++
		start := p.at
		p.expression(b, refs)
		operand := p.since(start)
		if p.takeAny("as", "using") || function == "convert" && p.dialect == MySQL && p.take(",") {
			p.cast(operand)
		}
	}
	if p.take("order", "by") {
		p.sortKeys(b, refs)
	}
	if p.take("separator") {
		p.operand(b, refs)
	}
	return count
}

// cast reads the type that an operand is converted to.
func (p *parser) cast(operand tokens) {
	p.Operators = append(p.Operators, "::")
	name := p.name()
	if p.take(".") {
		name = p.name()
	}
	if strings.HasPrefix(name, "reg") { // such as regclass, which looks a name up
		p.Unknown = append(p.Unknown, name)
	}
	p.noteCast(operand, name)
	p.takeAny("precision", "varying", "integer")
	if p.take("(") {
		p.list(p.number)
		p.expect(")")
	}
	if p.peek().is("with", "without") && p.ahead(1).is("time") {
		p.at++
		p.expect("time", "zone")
	}
	if p.take("character", "set") {
		p.name()
	}
	for p.take("[", "]") {
		continue
	}
}

func (p *parser) number() {
	if p.peek().kind != number {
		p.unexpected()
		return
	}
	p.at++
}

// window reads the name of a window, or its definition in parentheses.
func (p *parser) window(b *Block, refs *[]Ref) {
	if !p.take("(") {
		p.name()
		return
	}
	if p.peek().isName() && !p.peek().is("partition", "order", "rows", "range", "groups") {
		p.name()
	}
	if p.take("partition", "by") {
		p.expressions(b, refs)
	}
	if p.take("order", "by") {
		p.sortKeys(b, refs)
	}
	if p.takeAny("rows", "range", "groups") {
		p.take("between")
		for more := true; more; more = p.take("and") {
			p.frameBound(b, refs)
		}
	}
	p.expect(")")
}

func (p *parser) frameBound(b *Block, refs *[]Ref) {
	if p.take("current", "row") {
		return
	}
	if !p.take("unbounded") {
		p.operand(b, refs)
	}
	p.expectAny("preceding", "following")
}
