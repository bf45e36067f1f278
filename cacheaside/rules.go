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

// Rules configures a scope by table. A rule holds for the tables of its name in every schema. The zero value is
// ready to use.
type Rules struct {
	// Default is the policy of the tables that have none of their own. Its Partition holds for all.
	Default Policy

	// Tables gives some tables a policy in place of Default. A query on several tables takes the
	// strictest of each field, and every policy's SecretColumns hold for all. Default: none.
	Tables map[string]Policy

	// Except lists tables that are left out: no query that reads one is cached. Unless
	// something else caches such a table, its writers pay nothing. Default: none.
	Except []string

	// InTransactions caches a transaction's reads too, until its first write, lock or uncached
	// statement. Those reads are of committed rows, but of no one snapshot. A transaction that
	// asks for another isolation level than READ COMMITTED is not cached. Default: false.
	InTransactions bool
}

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
			return r, fmt.Errorf("table %q: leave out the schema, since a rule holds for that name in all of them", name)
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

// policyOf returns that of a query on some tables, under resolved rules. It reports false if one is left out.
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

// strictest returns the policy that serves nothing which either of two resolved ones would not.
func (p Policy) strictest(other Policy) Policy {
	p.TTL, p.NullTTL, p.HardTTL = min(p.TTL, other.TTL), min(p.NullTTL, other.NullTTL), min(p.HardTTL, other.HardTTL)
	p.Refresh, p.StaleOnError = min(p.Refresh, other.Refresh), p.StaleOnError && other.StaleOnError
	p.Near, p.MaxStale = min(p.Near, other.Near), min(p.MaxStale, other.MaxStale)
	p.Jitter, p.HotKeys = max(p.Jitter, other.Jitter), max(p.HotKeys, other.HotKeys)
	p.CheckRate, p.SecretKeys = max(p.CheckRate, other.CheckRate), p.SecretKeys || other.SecretKeys
	p.IgnoreColumns = slices.DeleteFunc(slices.Clone(p.IgnoreColumns), func(name string) bool {
		return !slices.Contains(other.IgnoreColumns, name)
	})
	return p
}

// forLookup returns resolved rules as the read path has them.
func (r Rules) forLookup(c *Cache) lookup.Rules {
	forScope := func(p Policy) lookup.ScopePolicy {
		// Two scopes may run the same SQL, and one must not be served what the other keeps for longer.
		lifetimes := fmt.Sprint(p.TTL, p.NullTTL, p.HardTTL, p.Refresh, p.MaxStale)
		return lookup.ScopePolicy{Policy: p.forLookup(c, lookup.OfScope), Lifetimes: lifetimes, SecretColumns: p.SecretColumns}
	}
	return lookup.Rules{
		Default: forScope(r.Default),
		For: func(tables []string) (lookup.ScopePolicy, bool) {
			policy, isCached := r.policyOf(tables)
			return forScope(policy), isCached
		},
		LeavesOut:  r.leavesOut,
		CheckNames: r.namesCheck(c), Fingerprint: fmt.Sprint(r.Tables, r.Except), InTransactions: r.InTransactions,
	}
}

// namesCheck finds a misspelt name in the rules by table.
func (r Rules) namesCheck(c *Cache) lookup.NamesCheck {
	var named Policy
	for _, table := range slices.AppendSeq(slices.Clone(r.Except), maps.Keys(r.Tables)) {
		named.DependsOn = append(named.DependsOn, table)
		named.IgnoreColumns = append(named.IgnoreColumns, r.Tables[table].IgnoreColumns...)
	}
	return func() (bool, error) { return c.checkNames("rules", named) }
}
