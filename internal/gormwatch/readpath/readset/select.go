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
	// Stray is true if the loader has sent the query without its own handle and context. Such queries are recorded
	// for safety's sake, and must not fail a loader that would work if they went unseen.
	Stray bool
}

// Watch takes the rows of a Select, and returns the rows for the loader to read instead. Those collect the result's
// keys as they are read.
type Watch func(*sql.Rows) driver.Rows

// Select records a query before it runs. The Watch is nil if the query's rows do not matter. An Obstacle keeps the
// load from being cached, and the error is for a mistake in the lookup's policy.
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
		needs = append(needs, source.needs()...)
		needs = append(needs, depend.Need{Role: depend.ReportWrites, Table: source.Name})
		r.query.noteAnalysed(source.Name)
	}
	r.rely(needs...)
	r.plans = append(r.plans, p)
	if keys := p.keys(); len(keys) > 0 {
		return func(rows *sql.Rows) driver.Rows { return watch(rows, keys) }, "", nil
	}
	return nil, "", nil
}

// refusalOf returns why a SELECT keeps its load from being cached, or the zero Finding. Mistake is set if the
// program must list tables in Policy.DependsOn.
func (q *Query) refusalOf(s Select) (_ Finding, mistake error) {
	switch {
	case s.Refusal.Obstacle != "":
		return s.Refusal, nil
	case s.Indirect.Obstacle == "" || q.OrdinaryTablesOnly:
		return s.Indirect, nil
	}
	for table, t := range s.Tables {
		if t.Kind == dbschema.View && !q.HasDependsOn && !slices.Contains(q.Declared, table.Name) {
			mistake = fmt.Errorf("the loader reads %q, and %s: list the tables behind it in Policy.DependsOn",
				table.Name, t.Opaque)
		}
	}
	if mistake == nil && (!s.Sources.Incomplete || q.HasDependsOn && HasStoredTable(s.Schema, q.Declared)) {
		return Finding{}, nil
	}
	if len(s.Tables)+len(s.Sources.Tables) == 0 {
		mistake = fmt.Errorf("a SELECT is not analysed, because %s: list the tables that it reads in Policy.DependsOn",
			s.Indirect.Because)
	}
	if s.Stray {
		mistake = nil
	}
	because := s.Indirect.Because + ", and Policy.DependsOn does not say which tables that reads"
	return Finding{s.Indirect.Obstacle, because}, mistake
}

// HasStoredTable reports whether at least one of the names is a table in s, and not a view.
func HasStoredTable(s *dbschema.Schema, names []string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.ContainsFunc(s.Named(name), func(t *dbschema.Table) bool { return t.Kind != dbschema.View })
	})
}

// whyWhole returns why the query must depend on its whole tables, or "" if it can depend on particular rows.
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
