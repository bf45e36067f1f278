package readset

import (
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// readsClock reports whether the answer may change with the clock. To what the parser has found, it adds the cases
// that depend on the types of columns.
func (r *Reading) readsClock() bool {
	q := r.Query
	return q.ReadsClock || q.ClockTexts > r.clockTextsInTextColumns() || r.datesReadClock()
}

// clockTextsInTextColumns counts the texts such as 'now' that are compared with a text column, as in name =
// 'today', and so do not read the clock after all.
func (r *Reading) clockTextsInTextColumns() (count int) {
	for _, b := range r.Query.Blocks {
		if len(b.Sources) == 0 || r.Query.Imprecise != "" || r.Query.ClockTexts == 0 {
			continue
		}
		for _, e := range b.Where.Equalities {
			for _, v := range e.Values {
				if sqlscan.SaysNow(sqlscan.TextOf(v.Arg)) && r.isText(b, e.Column) {
					count++
				}
			}
		}
	}
	return count
}

func (r *Reading) isText(b *sqlscan.Block, ref sqlscan.Ref) bool {
	return slices.ContainsFunc(b.Sources, func(s sqlscan.Source) bool {
		t := r.Tables[s.Table]
		return t != nil && ref.Covers(s) && t.Columns[ref.Name].Class == dbschema.Text
	})
}

// datesReadClock reports whether the query may make a date of a column for which the database consults its clock,
// such as a text that may be 'now'. It follows aliases to the columns that they may stand for.
func (r *Reading) datesReadClock() bool {
	names := slices.Clone(r.Query.MayBecomeDates)
	seen := map[string]bool{}
	for i := 0; i < len(names); i++ {
		name := names[i]
		if seen[name] {
			continue
		}
		seen[name] = true
		for _, t := range r.Tables {
			if t.Columns[name].DateReadsClock(r.Schema.Dialect) {
				return true
			}
		}
		names = append(names, r.Query.NamesBehind(name)...)
	}
	return false
}
