package cacheaside

import (
	"errors"
	"fmt"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Package pagecache reaches newPagePolicy through this variable, so that it need not be public API.
func init() { lookup.NewPagePolicy = (*Cache).newPagePolicy }

// newPagePolicy resolves and validates the policy of one pagecache middleware, which then declares a lookup
// with that policy for each of its routes.
func (c *Cache) newPagePolicy(policy Policy) (*lookup.PagePolicy, error) {
	if policy.Bloom != (Bloom{}) {
		return nil, errors.New("policy: Bloom is for lookups; declare it with ByID, and call that in the handler")
	}
	if policy.CheckRate == 0 {
		policy.CheckRate = NoChecks // a page that shows the time would be taken for a wrong hit
	}
	policy, err := policy.resolve()
	if err != nil {
		return nil, err
	}
	_, tables, err := c.dependencies(nil, policy.DependsOn)
	if err != nil {
		return nil, err
	}
	p := &lookup.PagePolicy{
		Policy:        policy.forLookup(c, lookup.OfPage),
		Env:           c.lookups,
		Tables:        sortedSet(tables...),
		SecretColumns: policy.SecretColumns,
		Origin:        fmt.Sprint(thisBuild(), " ", c.lookups.NextPagePolicy(), " "),
	}
	_, err = p.CheckNames()
	return p, err
}
