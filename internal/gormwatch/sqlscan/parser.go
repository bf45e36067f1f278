package sqlscan

import (
	"errors"
	"fmt"
	"strings"
)

// maxNesting bounds the parser's recursion.
const maxNesting = 200

var errTooDeep = fmt.Errorf("it is nested over %d deep", maxNesting)

// parser reads a query by recursive descent. It accepts the constructs of all three dialects, since the database
// rejects those that it lacks. After the first error the parser sees only the end of the input, so every loop ends
// and no method has to check for an error.
//
// A method that is named after a construct consumes that construct. Where it takes b and refs, b is the block that
// is being read, and the names that the method meets are appended to refs.
type parser struct {
	Query
	source
	ts      tokens
	at      int
	nesting int
	err     error

	common            []Source // the common table expressions in scope
	callsDateFunction bool
	isCombined        bool // the outermost query has UNION, INTERSECT or EXCEPT
}

func (p *parser) peek() token { return p.ts.at(p.at) }

func (p *parser) ahead(n int) token { return p.ts.at(p.at + n) }

func (p *parser) rest() tokens { return p.ts[p.at:] }

// since returns the tokens that have been consumed from index start on.
func (p *parser) since(start int) tokens { return p.ts[min(start, p.at):p.at] }

// take consumes a sequence of words if they all come next, and reports whether they did.
func (p *parser) take(words ...string) bool {
	_, found := p.rest().cut(words...)
	if found {
		p.at += len(words)
	}
	return found
}

// takeAny consumes the next token if it is one of words, and reports whether it was.
func (p *parser) takeAny(words ...string) bool {
	found := p.peek().is(words...)
	if found {
		p.at++
	}
	return found
}

func (p *parser) expect(words ...string) {
	if !p.take(words...) {
		p.unexpected()
	}
}

func (p *parser) expectAny(words ...string) {
	if !p.takeAny(words...) {
		p.unexpected()
	}
}

// fail records err, unless there is an earlier error, and skips the rest of the input.
func (p *parser) fail(err error) {
	if p.err == nil {
		p.err = err
	}
	p.at = len(p.ts)
}

// unexpected fails with an error that describes the next token.
func (p *parser) unexpected() {
	switch t := p.peek(); {
	case p.at == len(p.ts):
		p.fail(errors.New("it ends early"))
	case t.kind == word || t.kind == other:
		p.fail(fmt.Errorf("it has %s", strings.ToUpper(t.text)))
	default: // the token may be a client's input, so the error does not quote it
		p.fail(fmt.Errorf("it has a value or a name that is not expected, at byte %d", t.start))
	}
}

// nested counts a level of recursion until leave is called.
func (p *parser) nested() (leave func()) {
	p.nesting++
	if p.nesting > maxNesting {
		p.fail(errTooDeep)
	}
	return func() { p.nesting-- }
}

// imprecise sets Query.Imprecise, unless an earlier construct has set it.
func (p *parser) imprecise(construct string) {
	if p.Imprecise == "" {
		p.Imprecise = construct
	}
}

// list reads one or more items with commas between them.
func (p *parser) list(item func()) {
	for more := true; more; more = p.take(",") {
		item()
	}
}

func (p *parser) name() string {
	t := p.peek()
	if !t.isName() {
		p.unexpected()
		return ""
	}
	p.at++
	return t.name()
}

// names reads "(a, b)", if that comes next.
func (p *parser) names() (names []string) {
	if p.take("(") {
		p.list(func() { names = append(names, p.name()) })
		p.expect(")")
	}
	return names
}

// endsItem holds the words that are no alias unless they follow AS.
var endsItem = wordSet(`cross except fetch for force from full group having ignore indexed inner intersect into join
	left limit lock minus natural not offset on order outer partition procedure returning right straight_join
	tablesample union use using where window with`)

// alias reads an alias, with or without AS, if one comes next.
func (p *parser) alias() (name string, found bool) {
	explicit := p.take("as")
	t := p.peek()
	switch {
	case t.kind == text && p.dialect != Postgres:
		p.at++
		return t.name(), true
	case explicit, t.kind == quoted, t.kind == word && !endsItem[t.name()]:
		return p.name(), true
	}
	return "", false
}
