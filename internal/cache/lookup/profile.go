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
	maxProfiles = 2048
	// maxSQL bounds the bytes of a profile's SQL, and of its detail.
	maxSQL     = 2048
	maxCallers = 8
)

// profile is what an instance has seen of one shape of query. A lookup is one shape. It is safe for concurrent use.
type profile struct {
	hits   atomic.Int64 // of a scope; a lookup has its Counts
	misses Misses
	// These are the database's time in nanoseconds: for loads, and for the reads that have gone past the cache.
	loading, passing atomic.Int64
	// costs is the sum of entry.Cost over some number of entries, from any instance.
	costs, entries atomic.Int64
	// secret is true once an entry has been Secret.
	secret   atomic.Bool
	differed atomic.Int64
	callers  metrics.Tally

	mu          sync.Mutex // guards the fields below
	sql, detail string
	tables      []string
	spanned     string // the last table that has invalidated it, and in which it depends on every row
}

// Worth keeps the shapes that have taken, or saved, the most time.
func (p *profile) Worth(int64) float64 { return float64(1 + p.spent() + p.saved(p.hits.Load())) }

func (p *profile) spent() time.Duration { return time.Duration(p.loading.Load() + p.passing.Load()) }

// saved is what the hits and the misses would have cost, less what their loads have.
func (p *profile) saved(hits int64) time.Duration {
	mean := p.costs.Load() / max(p.entries.Load(), 1)
	return time.Duration(max(mean*(hits+p.misses.All.Load())-p.loading.Load(), 0))
}

func (p *profile) noteCaller() {
	if site := callSite(); site != "" {
		p.callers.Add(site)
	}
}

// noteSQL takes that of sqlscan.Shape. It prefers a spelling that shows a list.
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

// noteReading takes the tables that the query reads, and what exactly keeps it from being cached.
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

func (p *profile) shape() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sql
}

// Profile is as cacheaside.QueryStats.
type Profile struct {
	Lookup, SQL, Detail string
	Callers, Tables     []string
	Hits                int64
	*Misses
	Spent, Saved time.Duration
	Secret       bool
	Differed     int64
}

func (p *profile) snapshot(lookup string, hits int64) Profile {
	counts := p.callers.Counts()
	callers := slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b))
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	detail := p.detail
	if detail == "" && p.spanned != "" {
		detail = fmt.Sprintf(`writes anywhere in %s can invalidate it, since no "=" or IN with values confines it there`, p.spanned)
	}
	return Profile{
		Lookup: lookup, SQL: p.sql, Detail: detail, Callers: callers[:min(len(callers), maxCallers)],
		Tables: slices.Clone(p.tables), Hits: hits, Misses: &p.misses, Spent: p.spent(),
		Saved: p.saved(hits), Secret: p.secret.Load(), Differed: p.differed.Load(),
	}
}

// profiles is those of the scopes' queries, by a hash of their shapes.
type profiles struct {
	*boundedmap.Map[uint64, *profile]
	dialect sqlscan.Dialect
}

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

// Profiles returns those of the scopes' queries, and of the lookups that have been read and are not Funcs.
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

// noteSQL is a readpath.Load's OnSQL. A lookup shows the first SELECT that it has sent.
func (rd *reader[V, K]) noteSQL(sql string) {
	if rd.source.Kind != OfScope && rd.profile.shape() == "" {
		shape, _ := sqlscan.Shape(sql, rd.env.scopes.profiles.dialect)
		rd.profile.noteSQL(shape)
	}
}
