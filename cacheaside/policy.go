package cacheaside

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/ginshield/ginshield/internal/cache/entry"
	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Policy configures one lookup, scope or cached route. The zero value is ready to use: a field that is left
// zero takes its default.
//
// An entry is called stale when it is past its TTL. That means only that it is old, and not that its rows
// have changed. Only IgnoreColumns, MaxStale and Near let a read return a value that a write has outdated.
type Policy struct {
	// TTL is the longest time for which an entry is fresh. Writes through GORM invalidate at once whatever
	// the TTL, so a long one is safe. It bounds how long unread entries take memory, and how long a write
	// that the cache cannot see stays hidden. It must be at least 1 ms. Default: 5 minutes.
	TTL time.Duration

	// NullTTL takes the place of TTL for an answer of "not found": gorm.ErrRecordNotFound from a lookup, a
	// scope's result without rows, or a cached route's 404. It must be at least 1 ms. Default: 30 s, or TTL
	// if that is shorter.
	NullTTL time.Duration

	// Jitter is the largest fraction by which an entry's TTL, NullTTL and HardTTL are shortened at random, so
	// that entries that were loaded together do not expire together. It must be below 1. NoJitter turns it
	// off. Default: 0.2.
	Jitter float64

	// Refresh says whether a read that finds a stale entry waits for a load, or gets the stale value while
	// the entry is reloaded. Default: OnMiss, which waits.
	Refresh Refresh

	// HardTTL is the age at which a stale entry is no longer served. It may be set only if Refresh is
	// ByOneCaller or InBackground, and must be longer than TTL. Default: twice the TTL.
	HardTTL time.Duration

	// StaleOnError keeps serving a stale entry, up to its HardTTL, while its reloads fail. It may be set only
	// if Refresh is ByOneCaller or InBackground. Default: false, so the first failed reload drops the entry.
	StaleOnError bool

	// Bloom gives a lookup a filter that rejects keys that do not exist before they reach the database. It is
	// for ByID, ByColumn, Query and QueryMany, and is refused with memcached alone. A scope cannot declare a
	// filter, but uses those of the lookups. Default: no filter.
	Bloom Bloom

	// HotKeys is how many of the most requested keys to track, up to 10,000. These hot keys are listed in
	// LookupStats.HotKeys, and their entries are reloaded shortly before they expire. It needs a key type
	// without pointers. Default: 0, or 100 with NearHot.
	HotKeys int

	// Near turns on the near cache, for all keys or for the hot ones. Without it, an instance serves from
	// memory only within 2 ms of having asked Redis for recent writes. That check costs a quiet instance a
	// round trip, and delays other instances' writes by up to 2 ms. The near cache skips the check. An
	// instance still sees its own writes at once, but those of other instances up to a second late.
	//
	// It needs a key type without pointers, and is refused with memcached alone. Default: NearOff.
	Near Near

	// NearBytes bounds the memory of a lookup that has Near. Such a lookup does not count towards
	// Options.MaxBytes, unless the cache has no Redis. Default: 32 MiB.
	NearBytes int64

	// Partition returns the tenant that a caller belongs to, which it must read with ctx.Value. Each tenant
	// has its own entries. Partition does not filter rows: that remains the job of your loader or GORM
	// callback.
	//
	// A load is shared by many callers, so it runs on a context of its own. That context holds the values
	// that Partition has read from the caller's, and no others. Without Partition, a read fails if a value in
	// its context is found to change what is loaded. That check is certain only for GORM's callbacks: a value that
	// a loader or a hook reads is tried until three different ones have changed nothing. A scope needs no
	// Partition for a tenant that shows in its SQL. Default: none.
	Partition func(context.Context) string

	// DependsOn lists, as models or table names, the tables that a load reads out of the cache's sight. Any
	// write to such a table invalidates all the lookup's entries.
	//   - For a Query or a cached route, list the tables behind a view or a database function, and those that
	//     are read without the cache's *gorm.DB. Listing a table that the load's SELECTs name changes
	//     nothing, so it does not cover a second read of that table which the cache does not see.
	//   - For ByID and ByColumn, list the other tables that the model's hooks read.
	//
	// The many-to-many tables between listed models are included. A name that the database does not have is
	// an error. A scope and a Func refuse DependsOn. Default: none.
	DependsOn []any

	// IgnoreColumns names columns whose updates do not invalidate, such as a count of views. An entry shows
	// their old values, and the order that those gave, for as long as it is served. Do not Save a row that
	// was read this way, since that would write the old values back.
	//
	// Write each name as the database has it, in lower case, as "column" or "table.column". GORM's Update
	// also assigns updated_at, so list that column too, or use UpdateColumn. IgnoreColumns is refused with
	// memcached alone. Default: none.
	IgnoreColumns []string

	// MaxStale is the age up to which an entry is served whatever has been written since its load, so that a
	// key is reloaded at most once in that time. It also lets a query that reads the clock be cached for that
	// long. Invalidate, InvalidateAll and InvalidateTables still act at once, and so does a write that
	// outdates "not found". As with IgnoreColumns, do not Save a row that was read this way.
	//
	// If set, it must be between 1 ms and the TTL. Default: 0, so every write shows at once.
	MaxStale time.Duration

	// SecretColumns names columns whose values must stay out of Redis and memcached. Write the names as for
	// IgnoreColumns.
	//   - ByID and ByColumn leave those fields zero, so do not Save such a row.
	//   - A Query that selects such a column fails.
	//   - A scope keeps such a result in this process's memory alone.
	//
	// A column whose name suggests a secret, such as password_hash, token or api_key, need not be listed:
	// every kind of read keeps a result that has one in memory alone. Default: none.
	SecretColumns []string

	// SecretKeys keeps a lookup's keys out of the store and out of Stats, which get only hashes of them. The
	// hashes have no salt, so they hide a random key but not a guessable one. The keys of a column whose name
	// suggests a secret are always hashed. SecretKeys is required if SecretColumns lists the column that
	// holds the keys. Default: false.
	SecretKeys bool

	// CheckRate is the fraction of hits, up to 1, that are compared with the database in the background, to
	// find writes that the cache has not seen. A confirmed difference is logged, is counted in
	// LookupStats.Differed, and invalidates the entry's tables. NoChecks turns the checks off, which suits a
	// loader that computes with the clock or with chance.
	//
	// Default: about one hit a second over all the instance's reads, after its first minute. A cached route's
	// hits are not checked by default, and a Func's never are.
	//
	// A difference counts only if the database says the same again a second and a half later, and no known write
	// explains it. A loader that computes with the clock or with chance in Go can still be taken for wrong, so give it
	// NoChecks.
	CheckRate float64
}

// NoJitter is the Policy.Jitter that gives every entry its full TTL.
const NoJitter = -1

// NoChecks is the Policy.CheckRate under which no hit is compared with the database.
const NoChecks = -1

// Refresh is a way to replace an entry that is past its TTL. A reload is always started by a read, and no
// Refresh serves an entry that a write has invalidated.
type Refresh int

const (
	// OnMiss lets the entry expire at its TTL. The next callers wait for one shared load.
	OnMiss Refresh = iota
	// ByOneCaller has one caller wait for the reload, while the others get the stale value.
	ByOneCaller
	// InBackground gives every caller the stale value, while one load renews it in the background.
	InBackground
	// NeverExpire is InBackground without a HardTTL, and keeps the stale value even if reloads fail. An entry
	// expires only when nobody has read it for 29 days. Writes still invalidate it.
	NeverExpire
)

// Near says which keys the near cache serves, and so which reads may lag up to a second behind other
// instances' writes. See Policy.Near.
type Near int

const (
	// NearOff turns the near cache off, so that no read lags.
	NearOff Near = iota
	// NearHot uses the near cache for the hot keys only; see Policy.HotKeys.
	NearHot
	// NearAll uses the near cache for every key.
	NearAll
)

// Bloom configures a lookup's Bloom filter, a compact summary of the keys in a column that each instance
// holds in memory. A key that is not in the filter gets gorm.ErrRecordNotFound, and nothing is loaded or
// stored for it.
//
// The filter is built in the background by a scan of the column, and lets every key through until then.
// Cache.Ready waits for it. The zero value means no filter.
//
// A text key passes the filter in any spelling that a collation might equate with a row's. So that a client cannot turn
// one real key into endless loads, an instance loads at most 16 unusual spellings of a key in a minute, and further
// ones get ErrOverloaded. In Keys, count twice each row whose key has mixed case, accents or leading zeros.
type Bloom struct {
	// Keys is the number of keys expected, and is required for a filter. Each takes 1.8 bytes at the default
	// FalsePositiveRate. A filter that fills up is rebuilt at twice the size. Default: 0, no filter.
	Keys int

	// FalsePositiveRate is the fraction of absent keys that the filter lets through to the database. It must
	// be at least 1e-9, and below 1. Default: 0.001.
	FalsePositiveRate float64

	// RebuildEvery is the time between scans of the column. A scan drops deleted keys, and finds keys that
	// other programs have inserted. It must be at least 1 s. Default: 1 hour.
	RebuildEvery time.Duration

	// NeverLags makes the filter of a lookup that has Policy.Near check with Redis before it rejects a key.
	// Otherwise that filter may hide another instance's new row for up to a second. Without Near it has no
	// effect. Default: false.
	NeverLags bool

	// Column names the column that holds every key that has a result, as "column" or "table.column". It must
	// be in the value's model or in a model of Policy.DependsOn, and should have an index. Any other key
	// gives gorm.ErrRecordNotFound, so the loader must give that error for such a key too. A filter on a
	// Query or QueryMany requires Column, and ByID and ByColumn refuse it. Default: none.
	Column string
}

// forLookup converts a resolved policy to the form that package lookup takes.
func (p Policy) forLookup(c *Cache, kind lookup.Kind) lookup.Policy {
	toCheck := p
	if kind == lookup.OfRows { // byColumn has already checked these columns against the model
		toCheck.IgnoreColumns, toCheck.SecretColumns = nil, nil
	}
	return lookup.Policy{
		Lifetime:         p.lifetime(p.Refresh),
		PinnedLifetime:   p.lifetime(NeverExpire),
		OneCallerReloads: p.Refresh == ByOneCaller,
		Filter: lookup.FilterPolicy{
			Keys:      p.Bloom.Keys,
			Rate:      p.Bloom.FalsePositiveRate,
			Every:     p.Bloom.RebuildEvery,
			NeverLags: p.Bloom.NeverLags,
		},
		HotKeys:     p.HotKeys,
		Near:        p.Near != NearOff,
		NearOnlyHot: p.Near == NearHot,
		NearBytes:   p.NearBytes,
		Partition:   p.Partition,
		Ignored:     p.IgnoreColumns,
		SecretKeys:  p.SecretKeys,
		CheckRate:   p.CheckRate,
		Identity:    p.identity(),
		Fingerprint: p.fingerprint(),
		CheckNames:  func() (bool, error) { return c.checkNames("policy: DependsOn", toCheck) },
	}
}

// lifetime returns how entries age under a resolved policy, with refresh in place of p.Refresh.
func (p Policy) lifetime(refresh Refresh) entry.Lifetime {
	return entry.Lifetime{
		TTL:          p.TTL,
		HardTTL:      p.HardTTL,
		NullTTL:      p.NullTTL,
		Jitter:       p.Jitter,
		ServesStale:  refresh != OnMiss,
		KeepsOnError: p.StaleOnError || refresh == NeverExpire,
		Endless:      refresh == NeverExpire,
		MaxStale:     p.MaxStale,
	}
}

// fingerprint returns a text that is equal for policies whose lookups can share their loads and stats. It
// ignores which function Partition is, and how DependsOn is written.
func (p Policy) fingerprint() string {
	partitioned := p.Partition != nil
	p.Partition, p.DependsOn = nil, nil
	return fmt.Sprintf("%+v %t", p, partitioned)
}

// identity returns the fields of a resolved policy that decide what an entry holds, or when it is valid.
// Lookups that differ in these must not share entries.
func (p Policy) identity() string {
	return fmt.Sprintf(" %q %q %t %t", p.IgnoreColumns, p.SecretColumns, p.SecretKeys, p.MaxStale > 0)
}

// lenient reports whether an entry may outlive a write that changes its answer.
func (p Policy) lenient() bool { return len(p.IgnoreColumns) > 0 || p.MaxStale > 0 }

// resolve fills in the defaults, sorts the lists of columns, and validates the result.
func (p Policy) resolve() (Policy, error) {
	keepsStale := p.Refresh == ByOneCaller || p.Refresh == InBackground
	if !keepsStale && (p.HardTTL != 0 || p.StaleOnError) {
		return p, errors.New("policy: HardTTL and StaleOnError need Refresh to be ByOneCaller or InBackground")
	}
	p.TTL = cmp.Or(p.TTL, 5*time.Minute)
	p.NullTTL = cmp.Or(p.NullTTL, min(30*time.Second, p.TTL))
	p.Jitter = cmp.Or(p.Jitter, 0.2)
	p.NearBytes = cmp.Or(p.NearBytes, 32<<20)
	p.HardTTL = cmp.Or(p.HardTTL, 2*p.TTL)
	if !keepsStale {
		p.HardTTL = p.TTL
	}
	if p.Jitter == NoJitter {
		p.Jitter = 0
	}
	if p.Near == NearHot {
		p.HotKeys = cmp.Or(p.HotKeys, 100)
	}
	var bloomErr, ignoreErr, secretErr error
	p.Bloom, bloomErr = p.Bloom.resolve()
	p.IgnoreColumns, ignoreErr = columnNames("IgnoreColumns", p.IgnoreColumns)
	p.SecretColumns, secretErr = columnNames("SecretColumns", p.SecretColumns)
	return p, cmp.Or(p.validate(keepsStale), bloomErr, ignoreErr, secretErr)
}

// validColumn matches "column" and "table.column". It allows no capitals, so that the name of a Go field is
// refused, rather than accepted and never matched.
var validColumn = regexp.MustCompile(`^([\p{Ll}\p{Lo}\pN_$]+\.)?[\p{Ll}\p{Lo}\pN_$]+$`)

// columnNames validates a policy's list of columns, and returns a sorted copy. Errors call the list what.
func columnNames(what string, names []string) ([]string, error) {
	for _, name := range names {
		if !validColumn.MatchString(name) {
			return nil, fmt.Errorf(
				`policy: %s has %q: want the database's name in lower case, as "column" or "table.column"`,
				what, name)
		}
	}
	return sortedSet(names...), nil
}

func (p Policy) validate(keepsStale bool) (err error) {
	switch {
	case p.TTL < time.Millisecond || p.NullTTL < time.Millisecond:
		err = fmt.Errorf("policy: TTL %v and NullTTL %v must be at least 1ms", p.TTL, p.NullTTL)
	case keepsStale && p.HardTTL <= p.TTL:
		err = fmt.Errorf("policy: HardTTL %v must be longer than TTL %v", p.HardTTL, p.TTL)
	case !(p.Jitter >= 0 && p.Jitter < 1):
		err = fmt.Errorf("policy: Jitter %v must be below 1 and not negative, or NoJitter", p.Jitter)
	case p.Refresh < OnMiss || p.Refresh > NeverExpire:
		err = fmt.Errorf("policy: Refresh %d is not a strategy", p.Refresh)
	case p.Near < NearOff || p.Near > NearAll || p.NearBytes < 0:
		err = fmt.Errorf("policy: Near %d with NearBytes %d: want NearOff, NearHot or NearAll, and a positive size",
			p.Near, p.NearBytes)
	case p.HotKeys < 0 || p.HotKeys > 10_000:
		err = fmt.Errorf("policy: HotKeys %d must be between 0 and 10,000", p.HotKeys)
	default:
		err = p.validateOptIns()
	}
	return err
}

func (p Policy) validateOptIns() (err error) {
	switch {
	case p.MaxStale != 0 && (p.MaxStale < time.Millisecond || p.MaxStale > p.TTL):
		err = fmt.Errorf("policy: MaxStale %v must be between 1ms and the TTL, %v", p.MaxStale, p.TTL)
	case !(p.CheckRate >= 0 && p.CheckRate <= 1) && p.CheckRate != NoChecks:
		err = fmt.Errorf("policy: CheckRate %v must be between 0 and 1, or NoChecks", p.CheckRate)
	}
	return err
}

func (b Bloom) resolve() (Bloom, error) {
	if b == (Bloom{}) {
		return b, nil
	}
	b.FalsePositiveRate = cmp.Or(b.FalsePositiveRate, 0.001)
	b.RebuildEvery = cmp.Or(b.RebuildEvery, time.Hour)
	switch {
	case b.Keys <= 0 || int64(b.Keys) > 10_000_000_000:
		return b, fmt.Errorf("policy: Bloom.Keys %d must be between 1 and 10,000,000,000", b.Keys)
	case !(b.FalsePositiveRate >= 1e-9 && b.FalsePositiveRate < 1):
		return b, fmt.Errorf("policy: Bloom.FalsePositiveRate %v must be below 1, and 1e-9 at least",
			b.FalsePositiveRate)
	case b.RebuildEvery < time.Second:
		return b, fmt.Errorf("policy: Bloom.RebuildEvery %v must be at least 1s", b.RebuildEvery)
	}
	return b, nil
}
