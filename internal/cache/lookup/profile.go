package lookup

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/boundedmap"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
	"github.com/ginshield/ginshield/internal/metrics"
)

const (
	// maxProfiles bounds the profiles of all scopes' queries.
	maxProfiles = 2048
	// maxSQL bounds the bytes that are kept of a profile's SQL, and of its detail.
	maxSQL = 2048
	// maxCallers is the most call sites that a Profile shows.
	maxCallers = 8
)

// profile holds an instance's statistics for one shape of query. A scope has a profile for each shape, and any
// other lookup has a single one. It is safe for concurrent use.
type profile struct {
	hits   atomic.Int64 // counted only for a scope; any other lookup's hits are in its Counts
	misses Misses
	// These are the database's time in nanoseconds: for loads, and for the reads that have gone past the cache.
	loading, passing atomic.Int64
	// costs is the sum of Entry.Cost over the entries that callers have waited for, and entries is their number.
	// Any instance may have loaded them.
	costs, entries atomic.Int64
	// secret is true once an entry has been Secret.
	secret   atomic.Bool
	differed atomic.Int64  // hits that were found to be wrong
	callers  metrics.Tally // by call site, the reads that memory has not answered

	mu          sync.Mutex // guards the fields below
	sql, detail string
	tables      []string
	// spanned is the last table whose write has invalidated an entry that depends on all of that table's rows.
	spanned string
}

// Worth implements boundedmap.Entry, so that the shapes that have taken or saved the most time are kept.
func (p *profile) Worth(int64) float64 { return float64(1 + p.spent() + p.saved(p.hits.Load())) }

func (p *profile) spent() time.Duration { return time.Duration(p.loading.Load() + p.passing.Load()) }

// saved estimates the database time that the cache has saved: what all hits and misses would have taken at the mean
// cost of a load, less the time of the loads that were run.
func (p *profile) saved(hits int64) time.Duration {
	mean := p.costs.Load() / max(p.entries.Load(), 1)
	return time.Duration(max(mean*(hits+p.misses.All.Load())-p.loading.Load(), 0))
}

// noteCaller counts the line of the program that has made the current read.
func (p *profile) noteCaller() {
	if site := callSite(); site != "" {
		p.callers.Add(site)
	}
}

// noteSQL records the SQL to show, in the form that sqlscan.Shape returns. GORM writes a list of one value with
// "=", so one shape has several spellings. The spelling that shows the most lists is kept.
func (p *profile) noteSQL(shape string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sql == "" || strings.Count(shape, "(...)") > strings.Count(p.sql, "(...)") {
		p.sql = shortened(shape)
	}
}

// shortened cuts the middle out of a long text, since a query's conditions are at its end.
func shortened(text string) string {
	if len(text) > maxSQL {
		text = text[:maxSQL/2] + " … " + text[len(text)-maxSQL/2:]
	}
	return strings.Clone(strings.ToValidUTF8(text, ""))
}

// noteReading records the tables that the query reads, and what exactly keeps it from being cached, if anything
// does.
func (p *profile) noteReading(tables []string, detail string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tables, p.detail = tables, shortened(detail)
}

func (p *profile) noteSpanned(table string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spanned = strings.Clone(table)
}

// shape returns the profile's SQL, or "" if none has been noted.
func (p *profile) shape() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sql
}

// Profile is a snapshot of the statistics of one shape of query; see cacheaside.QueryStats.
type Profile struct {
	Lookup, SQL, Detail string
	Callers, Tables     []string
	Hits                int64
	*Misses
	Spent, Saved time.Duration
	Secret       bool
	Differed     int64
}

// snapshot returns the profile's statistics, with the most frequent call sites first.
func (p *profile) snapshot(lookup string, hits int64) Profile {
	counts := p.callers.Counts()
	callers := slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b))
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	detail := p.detail
	if detail == "" && p.spanned != "" {
		const format = `writes anywhere in %s can invalidate it, since no "=" or IN with values confines it there`
		detail = fmt.Sprintf(format, p.spanned)
	}
	return Profile{
		Lookup: lookup, SQL: p.sql, Detail: detail, Callers: callers[:min(len(callers), maxCallers)],
		Tables: slices.Clone(p.tables), Hits: hits, Misses: &p.misses, Spent: p.spent(),
		Saved: p.saved(hits), Secret: p.secret.Load(), Differed: p.differed.Load(),
	}
}

// profiles holds the profiles of all scopes' queries, by a hash of their shapes.
type profiles struct {
	*boundedmap.Map[uint64, *profile]
	dialect sqlscan.Dialect
}

// of returns the profile of a statement's shape, which it makes if there is none.
func (ps profiles) of(sql string) *profile {
	shape, id := sqlscan.Shape(sql, ps.dialect)
	hash := maphash.String(seed, id)
	shard := ps.Lock(hash)
	p, found := shard.Get(hash)
	if !found {
		p = &profile{}
		shard.Put(hash, p, found, 0)
	}
	shard.Unlock()
	p.noteSQL(shape)
	return p
}

// Profiles returns the profiles of the scopes' queries, of the routes, and of the other lookups that have been
// read. Funcs have none.
func (e *Env) Profiles() (all []Profile) {
	for _, p := range e.scopes.profiles.Values() {
		all = append(all, p.snapshot(ScopeName, p.hits.Load()))
	}
	for name, rd := range e.Readers() {
		if p, ok := rd.ownProfile(name); ok {
			all = append(all, p)
		}
	}
	return all
}

// ownProfile returns the lookup's single profile. It reports false for a scope, for a Func, and for a lookup other
// than a page that has not been read.
func (rd *reader[V, K]) ownProfile(name string) (_ Profile, ok bool) {
	if rd.source.Kind == OfScope || rd.source.Kind == OfFunc {
		return Profile{}, false
	}
	p := rd.profile.snapshot(name, rd.counts.allHits())
	p.Tables = slices.Clone(rd.Tables())
	if rd.source.Reads != nil {
		p.Detail = cmp.Or(rd.source.Reads.Refusal(), p.Detail)
	}
	return p, p.Hits > 0 || len(p.Callers) > 0 || rd.source.Kind == OfPage
}

// noteSQL gives a lookup's profile the first SELECT that the lookup sends. It is the OnSQL of the lookup's loads.
func (rd *reader[V, K]) noteSQL(sql string) {
	if rd.source.Kind != OfScope && rd.profile.shape() == "" {
		shape, _ := sqlscan.Shape(sql, rd.env.scopes.profiles.dialect)
		rd.profile.noteSQL(shape)
	}
}
