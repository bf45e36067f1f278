package readset

import (
	"slices"

	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// readsClock adds to what the parser has found the cases that depend on the types of columns.
func (r *Reading) readsClock() bool {
	q := r.Query
	return q.ReadsClock || q.ClockTexts > r.clockTextsInTextColumns() || slices.ContainsFunc(q.MayTakeDate, r.isTimeOfDay)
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

// isTimeOfDay reports whether a name may be that of a TIME column, or an alias of one.
func (r *Reading) isTimeOfDay(name string) bool {
	names := []string{name}
	for _, out := range r.Query.Blocks[0].Outputs {
		if out.Plain && out.Name == name {
			names = append(names, out.Refs[0].Name)
		}
	}
	for _, t := range r.Tables {
		if slices.ContainsFunc(names, func(name string) bool { return t.Columns[name].IsTimeOfDay }) {
			return true
		}
	}
	return false
}
