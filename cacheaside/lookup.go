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

// declare registers a lookup of src with the cache. The policy must be resolved.
func declare[V any, K comparable](c *Cache, src lookup.Source[V, K], policy Policy) (*Lookup[V, K], error) {
	inner, err := lookup.Declare(c.lookups, src, policy.forLookup(c, src.Kind))
	if err != nil {
		return nil, err
	}
	return &Lookup[V, K]{c, inner}, nil
}

// Get returns the key's value, or gorm.ErrRecordNotFound if there is none. A miss can also fail with the
// load's error or with ErrOverloaded. Trouble with Redis fails no read, since the database is asked instead.
//
// Cancelling ctx ends this caller's wait, but not the load, which others may share. A *gin.Context is safe to
// pass.
//
// Get reads committed data, over a connection of its own. Inside a transaction, read through the transaction
// instead.
func (l *Lookup[V, K]) Get(ctx context.Context, key K) (value V, err error) {
	return l.inner.Get(ctx, key)
}

// GetMany is Get for several keys. Keys that are not found are left out of the map. ByID and ByColumn load
// their misses with one IN query for each 1,000 keys, and QueryMany with one load for each 100. Query and
// Func load each key separately, and concurrently.
func (l *Lookup[V, K]) GetMany(ctx context.Context, keys []K) (map[K]V, error) {
	return l.inner.GetMany(ctx, keys)
}

// Pin treats these keys as under NeverExpire, so that their readers never wait for an expired entry, as
// during a flash sale. Writes still invalidate them. Each call replaces the keys of the last, so Pin with no
// keys unpins all.
//
// Pin acts on this instance only, and loads nothing; see Warm.
func (l *Lookup[V, K]) Pin(keys ...K) { l.inner.Pin(keys) }
