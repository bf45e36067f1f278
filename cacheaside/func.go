package cacheaside

import (
	"context"
	"errors"
	"fmt"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Func returns a lookup of values that are not from the database, such as the results of an HTTP call. No
// write invalidates them: they last until their TTL, or until Lookup.Invalidate. The name and the errors of
// load are treated as in Query, so return gorm.ErrRecordNotFound to have "not found" cached.
//
// Each Func has Options.MaxLoads slots of its own, so that a slow service does not hold up the database's
// loads. The lookups that load calls run within the Func's slot.
//
// Func refuses the fields of Policy that are about tables: Bloom, DependsOn, IgnoreColumns, MaxStale,
// SecretColumns and CheckRate.
func Func[V any, K comparable](
	cache *Cache, name string, load func(ctx context.Context, key K) (V, error), policy Policy,
) (*Lookup[V, K], error) {
	l, err := declareFunc(cache, name, load, policy)
	if err != nil {
		return nil, fmt.Errorf("cacheaside: Func %q: %w", name, err)
	}
	return l, nil
}

func declareFunc[V any, K comparable](
	cache *Cache, name string, load func(context.Context, K) (V, error), policy Policy,
) (*Lookup[V, K], error) {
	policy, err := policy.resolve()
	hasTableOptions := policy.Bloom != Bloom{} || len(policy.DependsOn) > 0 || policy.lenient() ||
		len(policy.SecretColumns) > 0 || policy.CheckRate > 0
	switch {
	case err != nil:
		return nil, err
	case !validName.MatchString(name) || load == nil:
		return nil, errNameOrLoader
	case hasTableOptions:
		return nil, errors.New("policy: Bloom, DependsOn, IgnoreColumns, MaxStale, SecretColumns and CheckRate " +
			"are for values from the database")
	}
	return declare(cache, lookup.Source[V, K]{
		Kind: lookup.OfFunc, Name: name, Identity: "func " + name + thisBuild(), MaxBatch: 1,
		Query: lookup.OneByOne(func(tx *gorm.DB, key K) (V, error) { return load(tx.Statement.Context, key) }),
	}, policy)
}
