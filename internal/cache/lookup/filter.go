package lookup

import (
	"context"
	"fmt"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/keytext"
)

// filter is a Bloom filter, and the column whose values it holds.
type filter struct {
	*bloom.Filter
	column *Column
}

// probe is a question for a filter: has any row this value?
type probe struct {
	filter *filter
	text   string
}

func (rd *reader[V, K]) startFilter() {
	env, c, policy := rd.env, rd.source.Column, rd.policy.Filter
	shape := keytext.Digest(fmt.Sprint(c.model.Table, policy.Keys, policy.Rate) + env.Keyspace())[:8]
	rd.filter = &filter{column: c, Filter: env.Coordinator.Filter(c.need(depend.AnnounceKeys), bloom.Config{
		Key:    fmt.Sprint(env.Coordinator.Prefix, ":filter:", invalidate.FilterOf(c.Table(), c.field.DBName), ":", shape),
		Keys:   policy.Keys,
		Rate:   policy.Rate,
		Every:  policy.Every,
		Logger: env.Loads.Logger.With("table", c.model.Table, "column", c.field.DBName),
		// While the cache is being rolled out, and so is off or in a dry run, instances without it insert keys unseen.
		Ready: func() bool { return !env.Off.Load() && !env.DryRun && env.Monitor.Settled() && env.Monitor.Uniform() },
		Scan:  func(ctx context.Context, page func([]string)) error { return c.scan(ctx, env, page) },
	})}
	if rd.policy.Partition != nil {
		rd.tenants = boundedmap.New[uint64, served](maxTenants)
	}
	if !c.integer() {
		rd.spellings = newSpellingLimit(rd.filter.Filter)
	}
}

// dependency returns what the absence of a value depends on.
func (f *filter) dependency(text string) depend.Dependency {
	return f.column.appearing(text, depend.Reading(f.column.field.DBName))
}

// lacks reports whether a key is in the filter for no row that has some value.
//
// A writer announces its keys only after its commit. Until then its intent is open, so the filter is
// believed only while no intent covers the value. It is asked again after that, since one may just have ended.
func (f *filter) lacks(view depend.View, key, text string) bool {
	return f.Absent(key) && view.Start([]depend.Dependency{f.dependency(text)}).Verdict == depend.Current && f.Absent(key)
}

func (p probe) isAbsent(view depend.View) bool {
	return p.filter.lacks(view, colkey.FilterKey(p.text), p.text)
}

// probeOf reports false if no filter can tell of a key.
func (rd *reader[V, K]) probeOf(r *keyRead[V, K]) (p probe, ok bool) {
	if r.probe != nil {
		return *r.probe, true
	}
	if rd.filter != nil {
		p.filter = rd.filter
		p.text, _, ok = rd.names.text(r.key)
	}
	return p, ok
}

// fromFilter answers the keys that no row has.
func (rd *reader[V, K]) fromFilter(who caller, view depend.View, reads []keyRead[V, K]) {
	for i := range reads {
		r := &reads[i]
		if r.answered() {
			continue
		}
		if p, ok := rd.probeOf(r); ok && p.isAbsent(view) && rd.filterServes(who) {
			rd.countFiltered(r)
			r.fail(FromFilter, gorm.ErrRecordNotFound)
		}
	}
}
