package cacheaside

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Func returns a lookup of values that are not from the database, such as an HTTP call's.
// No write invalidates them: they last until their TTL, or Invalidate. Otherwise it is
// like Query, and gorm.ErrRecordNotFound is cached as there. Each Func has its own
// Options.MaxLoads, so that a slow service does not hold up the database's loads.
// The lookups that it calls load within that bound.
func Func[V any, K comparable](cache *Cache, name string, load func(ctx context.Context, key K) (V, error), policy Policy) (*Lookup[V, K], error) {
	l, err := declareFunc(cache, name, load, policy)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: Func %q: %w", name, err)
	}
	return l, nil
}

func declareFunc[V any, K comparable](cache *Cache, name string, load func(context.Context, K) (V, error), policy Policy) (*Lookup[V, K], error) {
	policy, err := policy.resolve()
	switch {
	case err != nil:
		return nil, err
	case !validName.MatchString(name) || load == nil:
		return nil, errNameOrLoader
	case policy.Bloom != Bloom{} || len(policy.DependsOn) > 0 || policy.lenient() || len(policy.SecretColumns) > 0 || policy.CheckRate > 0:
		return nil, errors.New("policy: Bloom, DependsOn, IgnoreColumns, MaxStale, SecretColumns and CheckRate are for values from the database")
	}
	return declare(cache, lookup.Source[V, K]{
		Kind: lookup.OfFunc, Name: name, Identity: "func " + name + thisBuild(), MaxBatch: 1,
		Query: lookup.OneByOne(func(tx *gorm.DB, key K) (V, error) { return load(tx.Statement.Context, key) }),
	}, policy)
}
