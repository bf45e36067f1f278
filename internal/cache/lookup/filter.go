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

// probe is a question for a filter: does any row have this text in the filter's column?
type probe struct {
	filter *filter
	text   string
}

// startFilter gives the reader its Bloom filter, which lookups with the same column and settings share.
func (rd *reader[V, K]) startFilter() {
	env, c, policy := rd.env, rd.source.Column, rd.policy.Filter
	name := invalidate.FilterOf(c.Table(), c.field.DBName)
	settings := keytext.Digest(fmt.Sprint(c.model.Table, policy.Keys, policy.Rate) + env.Keyspace())[:8]
	rd.filter = &filter{column: c, Filter: env.Coordinator.Filter(c.need(depend.AnnounceKeys), bloom.Config{
		Key:    fmt.Sprint(env.Coordinator.Prefix, ":filter:", name, ":", settings),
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

// lacks reports whether it is certain that no row has put key in the filter. Key is a filter key that package
// colkey has made from the column value text.
//
// A writer announces its keys only after its commit. Until then its intent is open, so the filter is believed only
// while no intent covers the value. The filter is then asked a second time, since an intent may have ended, and
// announced the key, between the first two questions.
func (f *filter) lacks(view depend.View, key, text string) bool {
	if !f.Absent(key) {
		return false
	}
	start := view.Start([]depend.Dependency{f.dependency(text)})
	return start.Verdict == depend.Current && f.Absent(key)
}

// isAbsent reports whether it is certain that no row has the probe's value.
func (p probe) isAbsent(view depend.View) bool {
	return p.filter.lacks(view, colkey.FilterKey(p.text), p.text)
}

// probeOf returns the question to ask a filter about a key. It reports false if there is no filter, or if the key
// has no text to ask about.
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

// fromFilter answers "not found" for the unanswered keys that a filter knows no row to have.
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
