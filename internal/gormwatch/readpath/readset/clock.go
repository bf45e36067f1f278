package readset

import (
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// readsClock adds to what the parser has found the cases that depend on the types of columns.
func (r *Reading) readsClock() bool {
	q := r.Query
	return q.ReadsClock || q.ClockTexts > r.clockTextsInTextColumns() || r.datesReadClock()
}

// clockTextsInTextColumns counts those that are plain texts after all, as in name = 'today'.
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

// datesReadClock follows the names that may become dates through aliases, to the columns that they may stand for.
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
