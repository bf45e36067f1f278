package sqlscan

import "strings"

// MySQL gives a time of day today's date wherever a date is wanted, as in "created_at > opens".
// The parser knows no types, so it takes any use for such a place, but for two that cannot be one.

// noteName is for a name that has been read from start on, and may be that of a TIME column.
func (p *parser) noteName(name Ref, start int) {
	if p.dialect == MySQL && !p.isWholeItem(start) && !p.rest().comparesWithValues() {
		p.MayTakeDate = append(p.MayTakeDate, name.Name)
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
