package sqlscan

import (
	"errors"
	"fmt"
	"strings"
)

// maxNesting bounds the parser's recursion.
const maxNesting = 200

var errTooDeep = fmt.Errorf("it is nested over %d deep", maxNesting)

// parser reads a query by recursive descent. It takes the constructs of all three dialects,
// since the database rejects those that it lacks. After the first error it sees only the
// end of the input, so that every loop ends and no function need check.
type parser struct {
	Query
	source
	ts      tokens
	at      int
	nesting int
	err     error

	common            []Source // the common table expressions in scope
	callsDateFunction bool
	isCombined        bool // the outermost query has UNION or its kin
}

func (p *parser) peek() token { return p.ts.at(p.at) }

func (p *parser) ahead(n int) token { return p.ts.at(p.at + n) }

func (p *parser) rest() tokens { return p.ts[p.at:] }

// since returns the tokens that have been read from a place on.
func (p *parser) since(start int) tokens { return p.ts[min(start, p.at):p.at] }

// take reads a sequence of words, if they all come next.
func (p *parser) take(words ...string) bool {
	_, found := p.rest().cut(words...)
	if found {
		p.at += len(words)
	}
	return found
}

// takeAny reads one of some words, if it comes next.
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

func (p *parser) fail(err error) {
	if p.err == nil {
		p.err = err
	}
	p.at = len(p.ts)
}

func (p *parser) unexpected() {
	switch t := p.peek(); {
	case p.at == len(p.ts):
		p.fail(errors.New("it ends early"))
	case t.kind == word || t.kind == other:
		p.fail(fmt.Errorf("it has %s", strings.ToUpper(t.text)))
	default: // which may be a client's input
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
var endsItem = wordSet(`cross except fetch for force from full group having ignore indexed inner intersect into join left
	limit lock minus natural not offset on order outer partition procedure returning right straight_join tablesample
	union use using where window with`)

// alias reads one, if it comes next.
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
