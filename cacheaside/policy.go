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

// Policy configures one lookup, scope or cached route. The zero value is ready to use. Only
// IgnoreColumns and MaxStale serve a value that a write has outdated: elsewhere
// "stale" means only past its TTL.
type Policy struct {
	// TTL is how long an entry is fresh, at most. Default: 5 minutes.
	TTL time.Duration

	// NullTTL is how long "no such row" is remembered. Default: 30 s, or TTL if that is shorter.
	NullTTL time.Duration

	// Jitter is the largest share by which an entry's TTLs are cut at random,
	// so that entries filled together do not expire together. NoJitter turns
	// it off. Default: 0.2.
	Jitter float64

	// Refresh says what happens past the TTL. Default: OnMiss.
	Refresh Refresh

	// HardTTL is how long ByOneCaller and InBackground may serve an entry. Default: twice the TTL.
	HardTTL time.Duration

	// StaleOnError keeps serving an entry up to its HardTTL while loads fail.
	// Default: false, the first failure drops it.
	StaleOnError bool

	// Bloom rejects keys that do not exist before they reach the database. Default: off.
	Bloom Bloom

	// HotKeys is how many of the most requested keys to track. They show in
	// LookupStats and are reloaded before they expire. Default: 0, or 100 with NearHot.
	HotKeys int

	// Near lets hits come from memory without the check that keeps them exact, which costs a quiet
	// instance a round trip, and other instances' writes a moment. An instance then sees its own
	// writes at once and other instances' within a second. Default: NearOff.
	Near Near

	// NearBytes bounds the memory of a lookup with Near, in place of Options.MaxBytes. Default: 32 MiB.
	NearBytes int64

	// Partition returns the tenant that a caller belongs to. Each tenant has
	// its own entries. A load's context holds the values that Partition read
	// from the caller's, and no others. Without it, a read fails if a value in
	// its context would change what is loaded. Default: none.
	Partition func(context.Context) string

	// DependsOn lists, as models or table names, the tables that a Query reads
	// through a view or a function. Any write to one of those invalidates its
	// entries. A table that its SELECTs name may be listed too, at no cost. For
	// ByID and ByColumn it lists the other tables that the model's hooks read.
	// Many-to-many tables between listed models are included. Default: none.
	DependsOn []any

	// IgnoreColumns names columns, in lower case as "column" or "table.column", whose
	// updates do not invalidate, such as a count of views. An entry shows their old
	// values, and the order that those gave, until its TTL. Default: none.
	IgnoreColumns []string

	// MaxStale serves an entry up to this age whatever has been written since, so that a
	// key is reloaded at most once in that time. It is at most the TTL. Invalidate still
	// acts at once, and so does a write that outdates "no such row". Default: 0.
	MaxStale time.Duration

	// SecretColumns names columns, as IgnoreColumns does, that must stay out of the store. ByID and
	// ByColumn leave their fields zero, and a Query that selects one fails. A scope keeps such a result
	// in this process's memory alone, as every read does whose columns have names such as
	// password_hash, token or api_key. Default: none.
	SecretColumns []string

	// SecretKeys keeps keys out of the store and of Stats, as is done for those
	// of a column with such a name. Only hashes of them are sent. Default: false.
	SecretKeys bool

	// CheckRate is the share of hits, up to 1, that are compared with the database in the background. A
	// difference is counted and logged, and invalidates its tables. NoChecks turns that off.
	// Default: about one hit a second over all the instance's reads, after its first minute, but
	// none of a cached response.
	CheckRate float64
}

// NoJitter is the Policy.Jitter that gives every entry its full TTL.
const NoJitter = -1

// NoChecks is the Policy.CheckRate under which no hit is compared with the database.
const NoChecks = -1

// Refresh is a way to replace an entry that is past its TTL.
type Refresh int

const (
	// OnMiss lets the entry expire. The next callers wait for one load.
	OnMiss Refresh = iota
	// ByOneCaller has one caller reload while the others get the current value.
	ByOneCaller
	// InBackground gives every caller the current value while one load renews it.
	InBackground
	// NeverExpire is InBackground with no HardTTL, whether loads fail or not.
	// An entry is dropped only when nobody has read it for 29 days.
	NeverExpire
)

// Near says which reads may lag behind other instances' writes.
type Near int

const (
	// NearOff lets none.
	NearOff Near = iota
	// NearHot lets those of the hot keys.
	NearHot
	// NearAll lets all.
	NearAll
)

// Bloom configures a lookup's filter, which each instance holds in memory.
type Bloom struct {
	// Keys is the number of keys expected. The filter grows past it by a
	// rebuild. Default: 0, no filter.
	Keys int

	// FalsePositiveRate is the share of unknown keys that get through. Default: 0.001.
	FalsePositiveRate float64

	// RebuildEvery is the time between scans, which drop deleted keys and find
	// those that other programs inserted. Default: 1 hour.
	RebuildEvery time.Duration

	// NeverLags is for a lookup with Near, whose filter may otherwise hide
	// another instance's new row for up to a second. Default: false.
	NeverLags bool

	// Column is for Query, and required there: the column, or "table.column",
	// that holds every key with a result. Any other key gives
	// gorm.ErrRecordNotFound, so the loader must say the same of it. Index it.
	Column string
}

// forLookup returns a resolved policy as the read path has it.
func (p Policy) forLookup(c *Cache, kind lookup.Kind) lookup.Policy {
	named := p
	if kind == lookup.OfRows { // its columns have been found in its model
		named.IgnoreColumns, named.SecretColumns = nil, nil
	}
	return lookup.Policy{
		Lifetime: p.lifetime(p.Refresh), PinnedLifetime: p.lifetime(NeverExpire), OneCallerReloads: p.Refresh == ByOneCaller,
		Filter:  lookup.FilterPolicy{Keys: p.Bloom.Keys, Rate: p.Bloom.FalsePositiveRate, Every: p.Bloom.RebuildEvery, NeverLags: p.Bloom.NeverLags},
		HotKeys: p.HotKeys, Near: p.Near != NearOff, NearOnlyHot: p.Near == NearHot, NearBytes: p.NearBytes,
		Partition: p.Partition, Ignored: p.IgnoreColumns, SecretKeys: p.SecretKeys, CheckRate: p.CheckRate,
		Identity: p.identity(), Fingerprint: p.fingerprint(),
		CheckNames: func() (bool, error) { return c.checkNames("policy: DependsOn", named) },
	}
}

// lifetime returns how entries age under a resolved policy, with this strategy.
func (p Policy) lifetime(refresh Refresh) entry.Lifetime {
	return entry.Lifetime{
		TTL: p.TTL, HardTTL: p.HardTTL, NullTTL: p.NullTTL, Jitter: p.Jitter,
		ServesStale: refresh != OnMiss, KeepsOnError: p.StaleOnError || refresh == NeverExpire, Endless: refresh == NeverExpire,
		MaxStale: p.MaxStale,
	}
}

// fingerprint is equal for policies that differ only in which function Partition
// is, and in how DependsOn is written.
func (p Policy) fingerprint() string {
	partitioned := p.Partition != nil
	p.Partition, p.DependsOn = nil, nil
	return fmt.Sprintf("%+v %t", p, partitioned)
}

// identity is the part of a resolved policy that decides what an entry holds, or when it counts.
func (p Policy) identity() string {
	return fmt.Sprintf(" %q %q %t %t", p.IgnoreColumns, p.SecretColumns, p.SecretKeys, p.MaxStale > 0)
}

// lenient reports whether an entry may outlive a write that changes its answer.
func (p Policy) lenient() bool { return len(p.IgnoreColumns) > 0 || p.MaxStale > 0 }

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

// validColumn takes no capitals, so that a field's name is refused rather than never matched.
var validColumn = regexp.MustCompile(`^([\p{Ll}\p{Lo}\pN_$]+\.)?[\p{Ll}\p{Lo}\pN_$]+$`)

// columnNames returns a sorted copy of some names.
func columnNames(what string, names []string) ([]string, error) {
	for _, name := range names {
		if !validColumn.MatchString(name) {
			return nil, fmt.Errorf(`policy: %s has %q: want the database's name in lower case, as "column" or "table.column"`, what, name)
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
		err = fmt.Errorf("policy: Near %d with NearBytes %d: want NearOff, NearHot or NearAll, and a positive size", p.Near, p.NearBytes)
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
		return b, fmt.Errorf("policy: Bloom.FalsePositiveRate %v must be below 1, and 1e-9 at least", b.FalsePositiveRate)
	case b.RebuildEvery < time.Second:
		return b, fmt.Errorf("policy: Bloom.RebuildEvery %v must be at least 1s", b.RebuildEvery)
	}
	return b, nil
}
