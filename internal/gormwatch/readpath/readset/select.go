package readset

import (
	"database/sql"
	"database/sql/driver"
	"fmt"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
)

// Select is a query that a loader is about to run.
type Select struct {
	*Reading
	InTransaction bool
	// Stray is true if the loader has sent it past its handle and its context. Those are
	// seen for safety's sake, and must not fail a loader that would work if they were not.
	Stray bool
}

// Watch is to be given a Select's rows, and returns those for the loader to read.
type Watch func(*sql.Rows) driver.Rows

// Select records a query. Watch is nil if its rows do not matter. An Obstacle keeps
// the load from being cached, and the error is for a mistake in the lookup's policy.
func (r *Recorder) Select(s Select) (Watch, Obstacle, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hasSnapshot = r.hasSnapshot || s.InTransaction
	refusal, err := r.query.refusalOf(s)
	if refusal.Obstacle != "" {
		r.query.noteWhole(NoTable, "a load was not cached, because "+refusal.Because)
		return nil, refusal.Obstacle, err
	}
	if reason := s.whyWhole(); reason != "" {
		tables := append(s.TableNames(), s.Sources.Tables...)
		if s.Indirect.Obstacle != "" {
			tables = append(tables, r.query.Declared...)
		}
		r.whole(tables, reason)
		return nil, "", nil
	}

	p := newPlan(s.Query.Blocks, s.Tables)
	r.batch.mark(p)
	var needs []depend.Need
	for _, source := range p.sources {
		source.ignore(r.query.Ignored)
		needs = append(append(needs, source.needs()...), depend.Need{Role: depend.ReportWrites, Table: source.Name})
		r.query.noteAnalysed(source.Name)
	}
	r.rely(needs...)
	r.plans = append(r.plans, p)
	if keys := p.keys(); len(keys) > 0 {
		return func(rows *sql.Rows) driver.Rows { return watch(rows, keys) }, "", nil
	}
	return nil, "", nil
}

// refusalOf says why a SELECT keeps its load from being cached, if it does.
func (q *Query) refusalOf(s Select) (_ Finding, mistake error) {
	switch {
	case s.Refusal.Obstacle != "":
		return s.Refusal, nil
	case s.Indirect.Obstacle == "" || q.OrdinaryTablesOnly:
		return s.Indirect, nil
	}
	for table, t := range s.Tables {
		if t.Kind == dbschema.View && !q.HasDependsOn && !slices.Contains(q.Declared, table.Name) {
			mistake = fmt.Errorf("the loader reads %q, and %s: list the tables behind it in Policy.DependsOn", table.Name, t.Opaque)
		}
	}
	if mistake == nil && (!s.Sources.Incomplete || q.HasDependsOn && HasStoredTable(s.Schema, q.Declared)) {
		return Finding{}, nil
	}
	if len(s.Tables)+len(s.Sources.Tables) == 0 {
		mistake = fmt.Errorf("a SELECT is not analysed, because %s: list the tables that it reads in Policy.DependsOn", s.Indirect.Because)
	}
	if s.Stray {
		mistake = nil
	}
	return Finding{s.Indirect.Obstacle, s.Indirect.Because + ", and Policy.DependsOn does not say which tables that reads"}, mistake
}

// HasStoredTable reports whether some of the names is that of a table, and not of a view.
func HasStoredTable(s *dbschema.Schema, names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.ContainsFunc(s.Named(name), func(t *dbschema.Table) bool { return t.Kind != dbschema.View })
	})
}

// whyWhole says why only the tables of a query can be told, and not their rows. It is "" if those can.
func (r *Reading) whyWhole() (reason string) {
	switch {
	case r.Indirect.Obstacle != "":
		return "a SELECT is not analysed, because " + r.Indirect.Because
	case r.Query.Imprecise != "":
		return "a SELECT is not analysed, because it has " + r.Query.Imprecise
	}
	for table, t := range r.Tables {
		if t.Opaque != "" {
			reason = max(reason, fmt.Sprintf("a SELECT reads %s, and %s", table.Name, t.Opaque))
		}
	}
	return reason
}
