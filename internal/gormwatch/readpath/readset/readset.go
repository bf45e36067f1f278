// Package readset learns what a Query's entry depends on from the SELECTs that its loader runs. A SELECT's answer
// can change in two ways, and they are tracked apart for each table that it reads:
//
//   - Which rows it returns, and in what order. The columns in its conditions, joins, order and aggregates decide
//     that. Its domain is the rows that a top-level = or IN confines it to, or else the whole table. An insert or a
//     delete within the domain changes the answer, and so does an update there of a deciding column.
//   - What those rows hold. That depends on the returned rows by primary key, and on the columns that it reads. If
//     the result does not show the keys, or is not made of single rows, every column that it reads counts as
//     deciding.
//
// Each SELECT goes through these steps:
//
//  1. Understand, in understand.go, checks the SQL against the schema. SQL that it refuses is not cached.
//  2. Recorder.Select, in select.go, has plan.go find the columns and domains, and asks writers to publish what
//     those need. SQL for which that is too hard depends on its whole tables.
//  3. While the loader reads the result, relay.go collects the keys in it.
//  4. Recorder.End, in this file, has source.go turn all that into dependencies, which package depend matches
//     against writes.
//
// Start at Recorder.Select.
package readset

import (
	"maps"
	"slices"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// maxBytes bounds the dependencies of one entry. Past it, the entry depends on whole tables.
const maxBytes = 256 << 10

// NoTable is the key in WholeTables for the reason why a load was not cached, since the tables of such a load are
// not known.
const NoTable = "*"

// Recorder collects what one load depends on. It is safe for concurrent use.
type Recorder struct {
	query   *Query
	require Require
	early   map[depend.Need]depend.Stamp // the stamps of the needs that were required before the load began

	mu           sync.Mutex                   // guards the fields below
	stamps       map[depend.Need]depend.Stamp // of every need that was required; zero if writers do not meet it
	needs        map[depend.Need]bool         // the needs that the entry relies on
	plans        []*plan
	batch        batch
	nested       []*depend.Set                          // the entries of other lookups that the load has used
	perKey       []func(key string) []depend.Dependency // for the sources that are split by key; see batch.go
	dependencies depend.Builder                         // without those of the plans, until End adds them
	// hasSnapshot is true if the loader has read in a transaction. Such a read may be as
	// of any moment since the load began, so it can rely only on the early needs.
	hasSnapshot bool
}

// Require asks writers to meet some needs, and returns a stamp for each, as depend.Tracker does.
type Require func([]depend.Need) []depend.Stamp

// Begin returns the Recorder of a load that is about to run. If the Query has KeyColumns, keys holds the exact
// texts of the load's keys.
func (q *Query) Begin(require Require, keys []string) *Recorder {
	r := &Recorder{
		query:   q,
		require: require,
		batch:   newBatch(keys, q.KeyColumns),
		stamps:  map[depend.Need]depend.Stamp{},
		needs:   map[depend.Need]bool{},
	}
	// The declared tables are included because the loader may read them where the plugin cannot see it.
	r.stamp(append(q.usualNeeds(), depend.Reporting(q.Declared...)...))
	r.early = maps.Clone(r.stamps)
	return r
}

// stamp asks writers to meet those of the needs that have no stamp yet, and keeps the stamps. It must come before
// the read that relies on the needs.
func (r *Recorder) stamp(needs []depend.Need) {
	needs = slices.DeleteFunc(slices.Clone(needs), func(need depend.Need) bool { _, has := r.stamps[need]; return has })
	if len(needs) == 0 {
		return
	}
	r.query.noteNeeds(needs...)
	for i, stamp := range r.require(needs) {
		r.stamps[needs[i]] = stamp
	}
}

// rely makes the entry valid only while writers meet the needs, and report their writes to the needs' tables.
func (r *Recorder) rely(needs ...depend.Need) {
	for _, need := range needs {
		needs = append(needs, depend.Need{Role: depend.ReportWrites, Table: need.Table})
	}
	r.stamp(needs)
	for _, need := range needs {
		r.needs[need] = true
	}
}

// whole makes the entry depend on every row of the tables. The reason is shown by Query.WholeTables.
func (r *Recorder) whole(tables []string, reason string) {
	r.rely(depend.Reporting(tables...)...)
	for _, table := range tables {
		r.dependencies.Add(depend.OnWhole(table))
		r.query.noteWhole(table, reason)
	}
}

// Whole records that the load is about to read some tables in a way that cannot be analysed.
func (r *Recorder) Whole(tables []string, reason string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.whole(tables, reason)
}

// Expect records that the load is about to call another lookup, which relies on the given needs. The dependencies
// cover an answer that comes without an entry, as when a filter rules the key out.
func (r *Recorder) Expect(needs []depend.Need, dependencies ...depend.Dependency) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rely(needs...)
	for _, need := range needs {
		r.query.noteAnalysed(need.Table)
	}
	r.dependencies.Add(dependencies...)
}

// Entry records that the load has used another lookup's entry, whose dependencies and needs become the load's too.
// If the two have different stamps for a need, the load is not cached.
func (r *Recorder) Entry(set *depend.Set) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dependencies.Add(set.Dependencies...)
	r.nested = append(r.nested, set)
	for _, met := range set.Needs {
		if own, has := r.stamps[met.Need]; has && own != met.Stamp {
			met.Stamp = 0
		}
		r.stamps[met.Need] = met.Stamp
		r.needs[met.Need] = true
		r.query.noteNeeds(met.Need)
		r.query.noteAnalysed(met.Table)
	}
}

// IsEmpty reports whether the load has not been seen to read any table, and its policy declares none in DependsOn.
func (r *Recorder) IsEmpty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.needs) == 0 && !r.query.HasDependsOn
}

// SetOf returns all that the answer for one of a load's keys depends on. Known holds further dependencies, which
// the load's caller knows by itself.
type SetOf func(key string, start depend.Start, known ...depend.Dependency) depend.Set

// End is called when the loader has returned. It returns the function that gives each key's dependencies, or nil if
// the load may not be cached.
func (r *Recorder) End() SetOf {
	r.mu.Lock()
	defer r.mu.Unlock()
	// Declared tables that the loader has never been seen to read count in full. But if it was seen to read nothing
	// and has no DependsOn, it may read more than its value's table, and is not cached.
	if len(r.needs) > 0 || r.query.HasDependsOn {
		r.whole(slices.DeleteFunc(r.query.NeverAnalysed(), func(table string) bool {
			return r.needs[depend.Need{Role: depend.ReportWrites, Table: table}] // whole already, for a better reason
		}), notRead)
	}
	if len(r.needs) == 0 {
		r.query.noteWhole(NoTable, "a load read no table through its *gorm.DB, and so was not cached")
		return nil
	}
	r.addPlans()
	needs := make([]depend.MetNeed, 0, len(r.needs))
	for need := range r.needs {
		if r.stamps[need] == 0 || r.hasSnapshot && r.early[need] == 0 {
			return nil
		}
		needs = append(needs, depend.MetNeed{Need: need, Stamp: r.stamps[need]})
	}
	for _, table := range r.tables() {
		r.dependencies.Add(depend.On(table, depend.ReadingAll(), depend.EveryQuery(table)))
	}
	return func(key string, start depend.Start, known ...depend.Dependency) depend.Set {
		known = slices.Clip(known)
		for _, of := range r.perKey {
			known = append(known, of(key)...)
		}
		return depend.Set{Start: start, Needs: needs, Dependencies: slices.Concat(r.dependencies.All, known)}
	}
}

// tables returns the tables that the entry depends on.
func (r *Recorder) tables() (tables []string) {
	for need := range r.needs {
		if need.Role == depend.ReportWrites {
			tables = append(tables, need.Table)
		}
	}
	return tables
}

// addPlans adds the dependencies of the SELECTs, whose rows have been read by now. If the dependencies exceed
// maxBytes, it replaces them with whole tables, and keeps only those on the purges of nested lookups.
func (r *Recorder) addPlans() {
	var hints []depend.Need
	for _, p := range r.plans {
		for _, source := range p.sources {
			hints = append(hints, source.hints()...)
			if r.batch.splits(source) {
				r.perKey = append(r.perKey, r.batch.dependencies(source))
				continue
			}
			r.dependencies.Add(source.dependencies()...)
		}
	}
	r.require(hints)
	if r.dependencies.Bytes > maxBytes {
		r.dependencies, r.perKey = depend.Builder{}, nil
		r.whole(r.tables(), "the load reads too many rows to depend on them one by one")
		for _, set := range r.nested {
			isOnRows := func(d depend.Dependency) bool { return !depend.IsPurges(d.Table) }
			r.dependencies.Add(slices.DeleteFunc(slices.Clone(set.Dependencies), isOnRows)...)
		}
	}
}
