package cacheaside

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/lookup"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// Rules configures a scope table by table; see Cache.NewScope. Name each table without its schema: a rule
// holds for the tables of that name in every schema. The zero value is ready to use.
type Rules struct {
	// Default is the policy of the tables that are not in Tables. Its Partition holds for all tables, and may
	// be set nowhere else. Default: the zero Policy.
	Default Policy

	// Tables gives some tables, by name, a policy that replaces Default and inherits no other field from it.
	// A query on several tables takes the strictest of each field: the shortest times, the Refresh and Near
	// that serve least, and only the IgnoreColumns that all their policies list. Every policy's SecretColumns
	// hold for all tables. Default: none.
	Tables map[string]Policy

	// Except names tables that are left out: no query that reads one of them is cached. Unless another scope
	// or a lookup caches such a table, writes to it send nothing to Redis. Default: none.
	Except []string

	// InTransactions caches a transaction's reads too, until its first write, lock or uncached statement.
	// Each such read returns the latest committed rows, so the reads do not share a snapshot, even where that
	// is the database's default. A transaction that asks for an isolation level other than READ COMMITTED is
	// not cached. Default: false, so every read in a transaction goes to the database.
	InTransactions bool
}

// resolve validates the rules, resolves their policies and normalises the tables' names. It also collects
// every policy's SecretColumns in Default.
func (r Rules) resolve() (resolved Rules, err error) {
	resolved = Rules{Tables: map[string]Policy{}, InTransactions: r.InTransactions}
	resolved.Default, err = r.Default.resolveForScope()
	if err != nil {
		return r, err
	}
	for _, name := range r.Except {
		resolved.Except = append(resolved.Except, sqlscan.TableName(name))
	}
	for name, policy := range r.Tables {
		table := sqlscan.TableName(name)
		if _, repeats := resolved.Tables[table]; repeats || slices.Contains(resolved.Except, table) {
			return r, fmt.Errorf("table %q has two rules", name)
		}
		if strings.Contains(name, ".") { // a lenient policy would reach the other schemas' tables
			return r, fmt.Errorf("table %q: leave out the schema, since a rule holds for that name in all of them",
				name)
		}
		if policy.Partition != nil {
			return r, fmt.Errorf("table %q: set Partition in Default, where it holds for all tables", name)
		}
		resolved.Tables[table], err = policy.resolveForScope()
		if err != nil {
			return r, fmt.Errorf("table %q: %w", name, err)
		}
		resolved.Default.SecretColumns = sortedSet(append(resolved.Default.SecretColumns, policy.SecretColumns...)...)
	}
	return resolved, nil
}

func (p Policy) resolveForScope() (Policy, error) {
	if len(p.DependsOn) > 0 || p.Bloom != (Bloom{}) {
		return p, errors.New("policy: DependsOn and Bloom are for lookups; a scope uses the filter that ByID declares")
	}
	return p.resolve()
}

// policyOf returns the policy of a query on some tables, under resolved rules. It reports false if one of the
// tables is in Except.
func (r Rules) policyOf(tables []string) (policy Policy, isCached bool) {
	if r.leavesOut(tables) {
		return policy, false
	}
	for i, table := range tables {
		own, hasOwn := r.Tables[table]
		if !hasOwn {
			own = r.Default
		}
		if i == 0 {
			policy = own
		}
		policy = policy.strictest(own)
	}
	policy.Partition, policy.SecretColumns = r.Default.Partition, r.Default.SecretColumns
	return policy, true
}

func (r Rules) leavesOut(tables []string) bool {
	return slices.ContainsFunc(tables, func(table string) bool { return slices.Contains(r.Except, table) })
}

// strictest combines two resolved policies into one that serves an entry only if both of them would.
func (p Policy) strictest(other Policy) Policy {
	// NeverExpire puts no limit on a stale entry, so only the other policy's limits count.
	switch {
	case p.Refresh == other.Refresh:
	case p.Refresh == NeverExpire:
		p.HardTTL, p.StaleOnError = other.HardTTL, other.StaleOnError
	case other.Refresh == NeverExpire:
		other.HardTTL, other.StaleOnError = p.HardTTL, p.StaleOnError
	}
	p.TTL = min(p.TTL, other.TTL)
	p.NullTTL = min(p.NullTTL, other.NullTTL)
	p.HardTTL = min(p.HardTTL, other.HardTTL)
	p.Refresh = min(p.Refresh, other.Refresh)
	p.Near = min(p.Near, other.Near)
	p.MaxStale = min(p.MaxStale, other.MaxStale)
	p.Jitter = max(p.Jitter, other.Jitter)
	p.HotKeys = max(p.HotKeys, other.HotKeys)
	p.CheckRate = max(p.CheckRate, other.CheckRate)
	p.StaleOnError = p.StaleOnError && other.StaleOnError
	p.SecretKeys = p.SecretKeys || other.SecretKeys
	p.IgnoreColumns = slices.DeleteFunc(slices.Clone(p.IgnoreColumns), func(name string) bool {
		return !slices.Contains(other.IgnoreColumns, name)
	})
	return p
}

// forLookup converts resolved rules to the form that package lookup takes.
func (r Rules) forLookup(c *Cache) lookup.Rules {
	forScope := func(p Policy) lookup.ScopePolicy {
		// Two scopes may run the same SQL, and one must not be served what the other keeps for longer.
		lifetimes := fmt.Sprint(p.TTL, p.NullTTL, p.HardTTL, p.Refresh, p.MaxStale)
		return lookup.ScopePolicy{
			Policy:        p.forLookup(c, lookup.OfScope),
			Lifetimes:     lifetimes,
			SecretColumns: p.SecretColumns,
		}
	}
	return lookup.Rules{
		Default: forScope(r.Default),
		For: func(tables []string) (lookup.ScopePolicy, bool) {
			policy, isCached := r.policyOf(tables)
			return forScope(policy), isCached
		},
		LeavesOut:      r.leavesOut,
		CheckNames:     r.namesCheck(c),
		Fingerprint:    fmt.Sprint(r.Tables, r.Except),
		InTransactions: r.InTransactions,
	}
}

// namesCheck returns a check that the database has the tables in Except and Tables, and the IgnoreColumns of
// their policies.
func (r Rules) namesCheck(c *Cache) lookup.NamesCheck {
	var named Policy
	for _, table := range slices.AppendSeq(slices.Clone(r.Except), maps.Keys(r.Tables)) {
		named.DependsOn = append(named.DependsOn, table)
		named.IgnoreColumns = append(named.IgnoreColumns, r.Tables[table].IgnoreColumns...)
	}
	return func() (bool, error) { return c.checkNames("rules", named) }
}
