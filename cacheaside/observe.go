package cacheaside

import (
	"context"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Layer is the step of the read path that has answered a key.
type Layer string

// The layers, in the order in which a read meets them.
const (
	// FromNearCache is a hit in the near cache; see Policy.Near.
	FromNearCache Layer = "near_cache"
	// FromFilter says that the Bloom filter knew that the key does not exist.
	FromFilter Layer = "filter"
	// FromNullMarker is a hit on an entry that says "not found".
	FromNullMarker Layer = "null_marker"
	// FromStore is any other hit, whether in this instance's memory or in Redis or memcached.
	FromStore Layer = "store"
	// FromDatabase says that the caller needed a load. The load may have been shared with other callers,
	// and may have failed.
	FromDatabase Layer = "database"
)

// Observe returns a context whose reads call report with the layer that has answered each key, for example to
// add it to a request's log line. A read calls report on its own goroutine, before it returns. Reads that a
// loader makes are not reported.
func Observe(ctx context.Context, report func(Layer)) context.Context {
	if report == nil {
		return lookup.Observe(ctx, nil)
	}
	return lookup.Observe(ctx, func(layer lookup.Layer) { report(Layer(layer)) })
}
