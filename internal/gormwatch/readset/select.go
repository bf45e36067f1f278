package readset

import (
	"database/sql"
	"database/sql/driver"
	"fmt"
	"slices"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/gormwatch/dbschema"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Select is a query that a loader is about to run.
type Select struct {
	SQL           string
	Args          []any
	Dialect       sqlscan.Dialect
	InTransaction bool
	// Stray is true if the loader has sent it past its handle and its context. Those are
	// seen for safety's sake, and must not fail a loader that would work if they were not.
	Stray    bool
	Describe func(sqlscan.Table) (*dbschema.Table, error)
}

// Watch is to be given a Select's rows, and returns those for the loader to read.
type Watch func(*sql.Rows) driver.Rows

// Select records a query. Watch is nil if its rows do not matter. The error is for one that cannot be cached at all.
func (r *Recorder) Select(s Select) (Watch, error) {
	blocks, unclear := sqlscan.Select(s.SQL, s.Args, s.Dialect)
	schemas, described := describe(s, blocks)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.hasSnapshot = r.hasSnapshot || s.InTransaction
	if r.unreliable = r.unreliable || !described; !described {
		return nil, nil
	}
	switch opaque, err := r.recordOpaque(schemas, unclear); {
	case err != nil && s.Stray:
		r.unreliable = true
		r.query.noteWhole(NoTable, "a load was not cached, because "+err.Error())
		return nil, nil
	case opaque:
		if err == nil && unclear != nil && !s.Stray {
			r.unnamed = fmt.Errorf("a SELECT is not analysed, because %w: list the tables that it reads in Policy.DependsOn", unclear)
		}
		return nil, err
	}
	p := newPlan(blocks, schemas)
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
		return func(rows *sql.Rows) driver.Rows { return watch(rows, keys) }, nil
	}
	return nil, nil
}

// describe returns the schema of each table that a query reads. Blocks may be only some of its blocks.
func describe(s Select, blocks []*sqlscan.Block) (schemas map[sqlscan.Table]*dbschema.Table, ok bool) {
	tables := sqlscan.Reads(s.SQL, s.Dialect)
	for _, b := range blocks {
		for _, source := range b.Sources {
			tables = append(tables, source.Table)
		}
	}
	schemas = map[sqlscan.Table]*dbschema.Table{}
	for _, table := range tables {
		if table.Name == "" || schemas[table] != nil {
			continue
		}
		var err error
		if schemas[table], err = s.Describe(table); err != nil {
			return nil, false
		}
	}
	return schemas, true
}

// recordOpaque depends on a query's whole tables if its SQL is unclear, or if one of them is opaque.
func (r *Recorder) recordOpaque(schemas map[sqlscan.Table]*dbschema.Table, unclear error) (opaque bool, err error) {
	var tables []string
	reason, readsOthers := "", unclear != nil
	for table, schema := range schemas {
		if tables = append(tables, table.Name); schema.Opaque != "" {
			reason, readsOthers = max(reason, fmt.Sprintf("a SELECT reads %s, and %s", table.Name, schema.Opaque)), readsOthers || !schema.SelfContained
		}
		if !schema.SelfContained && r.query.OrdinaryTablesOnly {
			return true, ErrNotOrdinary
		}
		if schema.View && !r.query.HasDependsOn && !slices.Contains(r.query.Declared, table.Name) {
			return true, fmt.Errorf("the loader reads %q, and %s: list the tables behind it in Policy.DependsOn", table.Name, schema.Opaque)
		}
	}
	if unclear != nil {
		reason = "a SELECT is not analysed, because " + unclear.Error()
	}
	if readsOthers {
		tables = append(tables, r.query.Declared...)
	}
	if reason != "" {
		r.whole(tables, reason)
	}
	return reason != "", nil
}
