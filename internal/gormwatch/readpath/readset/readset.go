// Package readset learns what a Query's entry depends on from the SELECTs that its
// loader runs. A SELECT's answer can change in two ways, and for each table that it
// reads they are tracked apart (source.go):
//
//   - Which rows it returns, and in what order. The columns in its conditions, joins,
//     order and aggregates decide that. Its domain is the rows that a top-level = or IN
//     confines it to, or else the whole table. An insert or a delete within the domain
//     changes the answer, and so does an update there of a deciding column.
//   - What those rows hold. That depends on the returned rows by primary key, and on
//     the columns that it reads. If the result does not show the keys, or is not made
//     of single rows, every column that it reads counts as deciding.
//
// For each SELECT, in select.go, plan.go finds those columns and domains in the SQL,
// and relay.go the keys in the result. SQL for which that is too hard depends on its whole
// tables, and SQL that understand.go does not accept is not cached. Package depend matches all this against writes.
package readset

import (
	"maps"
	"slices"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// maxBytes bounds the dependencies of one entry. Past it, the entry depends on whole tables.
const maxBytes = 256 << 10

// NoTable stands in WholeTables for a load that was not cached, since its tables are not known.
const NoTable = "*"

// Recorder collects what one load depends on. It is safe for concurrent use.
type Recorder struct {
	query   *Query
	require Require
	early   map[depend.Need]depend.Stamp // those that were met before the load began

	mu           sync.Mutex // guards the fields below
	stamps       map[depend.Need]depend.Stamp
	needs        map[depend.Need]bool // those of them that the entry relies on
	plans        []*plan
	batch        batch
	nested       []*depend.Set // the entries of other lookups that it has used
	perKey       []func(key string) []depend.Dependency
	dependencies depend.Builder // less those of the plans, until End
	// hasSnapshot is true if the loader has read in a transaction. Such a read may be as
	// of any moment since the load began, so it can rely only on the early needs.
	hasSnapshot bool
}

// Require is as in depend.Tracker.
type Require func([]depend.Need) []depend.Stamp

// Begin returns the Recorder of a load that is about to run. Keys is their exact texts, if the Query has KeyColumns.
func (q *Query) Begin(require Require, keys []string) *Recorder {
	r := &Recorder{
		query: q, require: require,
		batch: newBatch(keys, q.KeyColumns), stamps: map[depend.Need]depend.Stamp{}, needs: map[depend.Need]bool{},
	}
	r.stamp(append(q.usualNeeds(), depend.Reporting(q.Declared...)...)) // the loader may read declared tables out of sight
	r.early = maps.Clone(r.stamps)
	return r
}

// stamp has writers meet some needs. It must come before the read that relies on them.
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

// rely makes the entry count only while writers meet the needs, and report their tables.
func (r *Recorder) rely(needs ...depend.Need) {
	for _, need := range needs {
		needs = append(needs, depend.Need{Role: depend.ReportWrites, Table: need.Table})
	}
	r.stamp(needs)
	for _, need := range needs {
		r.needs[need] = true
	}
}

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

// Expect records that the load is about to ask another lookup, which relies on some needs. The
// dependencies are those of an answer that comes with no entry.
func (r *Recorder) Expect(needs []depend.Need, dependencies ...depend.Dependency) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rely(needs...)
	for _, need := range needs {
		r.query.noteAnalysed(need.Table)
	}
	r.dependencies.Add(dependencies...)
}

// Entry records that the load has used another lookup's entry.
func (r *Recorder) Entry(set *depend.Set) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.dependencies.Add(set.Dependencies...)
	r.nested = append(r.nested, set)
	for _, met := range set.Needs {
		if own, has := r.stamps[met.Need]; has && own != met.Stamp {
			met.Stamp = 0
		}
		r.stamps[met.Need], r.needs[met.Need] = met.Stamp, true
		r.query.noteNeeds(met.Need)
		r.query.noteAnalysed(met.Table)
	}
}

// IsEmpty reports whether the load has not been seen to read any table, and is not declared to.
func (r *Recorder) IsEmpty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.needs) == 0 && !r.query.HasDependsOn
}

// SetOf gives all that one key's answer depends on. Known is what the load's caller knows of that.
type SetOf func(key string, start depend.Start, known ...depend.Dependency) depend.Set

// End returns nil if the load may not be cached.
func (r *Recorder) End() SetOf {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.needs) > 0 || r.query.HasDependsOn { // a loader that works out of sight may read more than its value's table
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

func (r *Recorder) tables() (tables []string) {
	for need := range r.needs {
		if need.Role == depend.ReportWrites {
			tables = append(tables, need.Table)
		}
	}
	return tables
}

// addPlans adds the dependencies of the SELECTs, whose rows have been read by now.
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
