package readset

import (
	"maps"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
)

// RowUse describes how the SELECTs of a ByID or ByColumn lookup have used its table. The lookup's rows are known
// from its keys, so all that is left to learn is which columns matter.
type RowUse struct {
	Table    string
	Readings []*Reading
	// Ignored holds the columns whose updates do not invalidate an entry.
	Ignored Columns
}

// Schema returns the table's schema, or nil if no SELECT has named the table.
func (u RowUse) Schema() *dbschema.Table {
	for _, r := range u.Readings {
		for name, t := range r.Tables {
			if name.Name == u.Table {
				return t
			}
		}
	}
	return nil
}

// Found returns the aspects on which a row that was found depends.
func (u RowUse) Found() []depend.Aspect {
	if len(u.Ignored) == 0 {
		return depend.ReadingAll()
	}
	aspects, _ := u.aspects(func(s *source) map[string]bool { return s.read })
	return aspects
}

// Missing returns the aspects whose change can make a row appear under a key that had none, and the columns behind
// those aspects. The columns are just "*" if any column may do that.
func (u RowUse) Missing() (aspects []depend.Aspect, columns []string) {
	return u.aspects(func(s *source) map[string]bool { return s.deciding })
}

// aspects collects the columns that of picks from each use of the table, and returns their aspects and names. If a
// SELECT could not be analysed, it returns all columns.
func (u RowUse) aspects(of func(*source) map[string]bool) ([]depend.Aspect, []string) {
	columns := map[string]bool{}
	for _, r := range u.Readings {
		if r.Refusal.Obstacle != "" || r.whyWhole() != "" {
			return depend.ReadingAll(), []string{allColumns}
		}
		for _, s := range newPlan(r.Query.Blocks, r.Tables).sources {
			if s.Name == u.Table {
				s.ignore(u.Ignored)
				maps.Copy(columns, of(s))
			}
		}
	}
	if len(columns) == 0 || columns[allColumns] {
		return depend.ReadingAll(), []string{allColumns}
	}
	names := slices.Sorted(maps.Keys(columns))
	return depend.Reading(names...), names
}
