package cacheaside

import (
	"context"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Lookup reads values of type V by keys of type K, through the cache. The
// callers that miss a key, on any number of instances, share one load, and each
// gets its own copy of the result. Make a Lookup once, with ByID, ByColumn,
// Query, QueryMany or Func. It is safe for concurrent use.
type Lookup[V any, K comparable] struct {
	cache *Cache
	inner *lookup.Lookup[V, K]
}

// declare returns a lookup of a source, under a resolved policy.
func declare[V any, K comparable](c *Cache, src lookup.Source[V, K], policy Policy) (*Lookup[V, K], error) {
	inner, err := lookup.Declare(c.lookups, src, policy.forLookup(c, src.Kind))
	if err != nil {
		return nil, err
	}
	return &Lookup[V, K]{c, inner}, nil
}

// Get returns the key's value, or gorm.ErrRecordNotFound if there is none.
// Cancelling ctx ends the wait, not a load that others may share. A
// *gin.Context is safe to pass.
//
// Get reads committed data. Inside a transaction, read through the transaction.
func (l *Lookup[V, K]) Get(ctx context.Context, key K) (value V, err error) {
	return l.inner.Get(ctx, key)
}

// GetMany returns the values of the keys that have one. The misses of a ByID or
// ByColumn lookup take one IN query for each 1,000, and those of a QueryMany one
// load for each 100. Others are loaded side by side.
func (l *Lookup[V, K]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	return l.inner.GetMany(ctx, keys)
}

// Pin makes these keys, and no others, never expire on this instance, as under
// NeverExpire: a flash sale's products, say. Writes invalidate them as ever.
// Pin with no keys ends it.
func (l *Lookup[V, K]) Pin(keys ...K) { l.inner.Pin(keys) }
