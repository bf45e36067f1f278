package sqlscan

import (
	"regexp"
	"strings"
)

// A database may read its clock when it makes a date of another type's value. The parser
// knows no types, so it notes the names that may be so converted, in Query.MayBecomeDates.
//
// PostgreSQL and SQLite read the clock for a text such as "now", and only in a cast or a date function.
// MySQL gives a time of day today's date wherever a date is wanted, as in "created_at > opens".
// So on MySQL every use of a name counts, except where no date can be wanted: see isWholeItem
// and comparesWithValues.

var dateType = regexp.MustCompile(`^(date|time|ts(tz)?(multi)?range)`)

// noteCast records whether a cast of operand to typeName may read the clock.
func (p *parser) noteCast(operand tokens, typeName string) {
	switch {
	case p.dialect == MySQL && typeName == "time":
		p.ReadsClock = true
	case p.dialect == Postgres && dateType.MatchString(typeName):
		p.noteDateOf(operand)
	}
}

// noteDateFunction records whether the call that has just been read may make a date from the clock.
func (p *parser) noteDateFunction(name string, arguments tokens) {
	switch {
	case p.dialect != MySQL && dateFunctions[name] > 0:
		p.noteDateOf(arguments)
	case name == "time", name == "str_to_date" && !p.isFormatOfDate(arguments.at(len(arguments)-1)):
		p.noteTimeOfDay()
	}
}

// noteDateOf adds the names in operand to MayBecomeDates.
func (p *parser) noteDateOf(operand tokens) {
	for _, t := range operand {
		if t.isName() {
			p.MayBecomeDates = append(p.MayBecomeDates, t.name())
		}
	}
}

// noteName adds a name to MayBecomeDates on MySQL, where it may be a TIME column. The name has just been read, from
// token start on.
func (p *parser) noteName(name Ref, start int) {
	if p.dialect == MySQL && !p.isWholeItem(start) && !p.rest().comparesWithValues() {
		p.MayBecomeDates = append(p.MayBecomeDates, name.Name)
	}
}

// noteTimeOfDay follows a call or a literal that gives a time of day. MySQL may add today's date to such a value,
// so the query counts as reading the clock.
func (p *parser) noteTimeOfDay() {
	if p.dialect == MySQL && !p.rest().comparesWithValues() {
		p.ReadsClock = true
	}
}

// isWholeItem reports whether the tokens from start on are a whole item of the outermost select list, GROUP BY or
// ORDER BY. The database uses such a value without converting it.
func (p *parser) isWholeItem(start int) bool {
	opens := p.ts.at(start-1).is("select", "distinct", "by", ",")
	ends := p.at == len(p.ts) || p.peek().is(",", "as", "from", "asc", "desc", "having", "order", "limit")
	return opens && ends && p.ts[start].depth == 0 && !p.isCombined
}

// comparesWithValues reports whether ts starts with a comparison to values, such as ">= ?". MySQL then converts the
// values, and not the operand before ts.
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

// isFormatOfDate reports whether a format for STR_TO_DATE has a year, so that the result is not a mere time of day.
func (p *parser) isFormatOfDate(t token) bool {
	return strings.Contains(strings.ToLower(p.textOf(t)), "%y")
}
