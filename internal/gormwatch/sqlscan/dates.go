package sqlscan

import (
	"regexp"
	"strings"
)

// A database may read its clock when it makes a date of another type's value. The parser
// knows no types, so it notes the names that may be so converted, in Query.MayBecomeDates.
//
// PostgreSQL and SQLite do that for a text such as "now", and only in a cast or a date function.
// MySQL gives a time of day today's date wherever a date is wanted, as in "created_at > opens".
// So there any use counts, but for two that cannot be such a place.

var dateType = regexp.MustCompile(`^(date|time|ts(tz)?(multi)?range)`)

// noteCast is for one of an operand to a type.
func (p *parser) noteCast(operand tokens, typeName string) {
	switch {
	case p.dialect == MySQL && typeName == "time":
		p.ReadsClock = true
	case p.dialect == Postgres && dateType.MatchString(typeName):
		p.noteDateOf(operand)
	}
}

// noteDateFunction is for any call that has just been read.
func (p *parser) noteDateFunction(name string, arguments tokens) {
	switch {
	case p.dialect != MySQL && dateFunctions[name] > 0:
		p.noteDateOf(arguments)
	case name == "time", name == "str_to_date" && !p.isFormatOfDate(arguments.at(len(arguments)-1)):
		p.noteTimeOfDay()
	}
}

func (p *parser) noteDateOf(operand tokens) {
	for _, t := range operand {
		if t.isName() {
			p.MayBecomeDates = append(p.MayBecomeDates, t.name())
		}
	}
}

// noteName is for a name that has been read from start on, and may be that of a TIME column.
func (p *parser) noteName(name Ref, start int) {
	if p.dialect == MySQL && !p.isWholeItem(start) && !p.rest().comparesWithValues() {
		p.MayBecomeDates = append(p.MayBecomeDates, name.Name)
	}
}

// noteTimeOfDay is for a call or a literal that has just been read, and makes one.
func (p *parser) noteTimeOfDay() {
	if p.dialect == MySQL && !p.rest().comparesWithValues() {
		p.ReadsClock = true
	}
}

// isWholeItem reports whether what has been read from start on is returned, grouped or sorted as it is.
func (p *parser) isWholeItem(start int) bool {
	opens := p.ts.at(start-1).is("select", "distinct", "by", ",")
	ends := p.at == len(p.ts) || p.peek().is(",", "as", "from", "asc", "desc", "having", "order", "limit")
	return opens && ends && p.ts[start].depth == 0 && !p.isCombined
}

// comparesWithValues reports whether they start with a test such as ">= ?", which converts only the values.
func (ts tokens) comparesWithValues() bool {
	isValue := func(i int) bool { return (ts.at(i).kind == param || ts.at(i).isText()) && !ts.at(i+1).isOperator() }
	switch first := ts.at(0); {
	case first.is("is"):
		return true
	case first.is("between"):
		return isValue(1) && ts.at(2).is("and") && isValue(3)
	case first.is("in") && ts.at(1).is("("):
		i := 2
		for isValue(i) && ts.at(i+1).is(",") {
			i += 2
		}
		return isValue(i) && ts.at(i+1).is(")")
	}
	i := 0
	for ts.at(i).is("<", "=", ">", "!") {
		i++
	}
	return i > 0 && isValue(i)
}

// isFormatOfDate reports whether a token has a year, so that STR_TO_DATE makes no time of day by it.
func (p *parser) isFormatOfDate(t token) bool {
	return strings.Contains(strings.ToLower(p.textOf(t)), "%y")
}
