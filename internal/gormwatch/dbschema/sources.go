package dbschema

import (
	"iter"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Sources is what some views and functions read, as far as their definitions tell.
type Sources struct {
	Tables []string
	// Incomplete is true if some definition cannot be read, builds SQL as it runs, or names a table or a function
	// that is not known.
	Incomplete bool
	// Unfollowed is true if they read a table of the kind Unfollowed, or the state of the session.
	Unfollowed bool
	ReadsClock bool
}

// SourcesOf returns what the tables, views and functions among names read, directly or through others. It ignores
// any other name.
func (s *Schema) SourcesOf(names iter.Seq2[string, sqlscan.Use]) (sources Sources) {
	seenTables, seenRoutines := map[*Table]bool{}, map[*routine]bool{}
	var visit func(iter.Seq2[string, sqlscan.Use])
	enter := func(body *sqlscan.Body) {
		if body == nil {
			sources.Incomplete = true
			return
		}
		isUnknown := func(name string) bool { return len(s.tables[name]) == 0 }
		namesUnknown := s.callsUnknown(body) || slices.ContainsFunc(body.From, isUnknown)
		sources.Incomplete = sources.Incomplete || body.Anything || namesUnknown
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
				if !seenRoutines[r] && r.isCalledBy(use) {
					seenRoutines[r] = true
					enter(r.body)
				}
			}
		}
	}
	visit(names)
	return sources
}

// readsOnlyOperands reports whether an operator's function is known to read nothing but its operands, though it has
// not been declared immutable.
func (s *Schema) readsOnlyOperands(o operator) bool {
	sources := s.SourcesOf(func(yield func(string, sqlscan.Use) bool) { yield(o.function, sqlscan.Call) })
	readsMore := len(sources.Tables) > 0 || sources.Incomplete || sources.Unfollowed || sources.ReadsClock
	return s.HasRoutine(o.function) && !readsMore
}
