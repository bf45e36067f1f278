package dbschema

import (
	"iter"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Sources is what some views and functions read, as far as their definitions tell.
type Sources struct {
	Tables []string
	// Incomplete is true if some definition cannot be read, or builds SQL as it runs.
	Incomplete bool
	// Unfollowed is true if they read such a table, or the state of the session.
	Unfollowed bool
	ReadsClock bool
}

// SourcesOf takes names, of which those of tables and functions count.
func (s *Schema) SourcesOf(names iter.Seq2[string, sqlscan.Use]) (sources Sources) {
	seenTables, seenRoutines := map[*Table]bool{}, map[*routine]bool{}
	var visit func(iter.Seq2[string, sqlscan.Use])
	enter := func(body *sqlscan.Body) {
		if body == nil {
			sources.Incomplete = true
			return
		}
		sources.Incomplete = sources.Incomplete || body.Anything
		sources.Unfollowed = sources.Unfollowed || body.ReadsSession
		sources.ReadsClock = sources.ReadsClock || body.ReadsClock
		visit(body.Names())
	}
	visit = func(names iter.Seq2[string, sqlscan.Use]) {
		for name, use := range names {
			for _, t := range s.tables[name] {
				if seenTables[t] {
					continue
				}
				seenTables[t] = true
				sources.Tables = append(sources.Tables, strings.ToLower(t.Name))
				sources.Unfollowed = sources.Unfollowed || t.Kind == Unfollowed
				if t.Kind == View || t.definition != nil {
					enter(t.definition)
				}
			}
			for _, r := range s.routines[name] {
				if !seenRoutines[r] && (use == sqlscan.Call || use == sqlscan.Field && r.takesRow) {
					seenRoutines[r] = true
					enter(r.body)
				}
			}
		}
	}
	visit(names)
	return sources
}
