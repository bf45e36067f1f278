package cacheaside

import (
	"context"

	"github.com/ginshield/ginshield/internal/cache/lookup"
)

// Layer is the step of the read path that has answered a key.
type Layer string

// The layers, in the order in which a read meets them.
const (
	FromNearCache  Layer = "near_cache"
	FromFilter     Layer = "filter" // it knows that the key does not exist
	FromNullMarker Layer = "null_marker"
	FromStore      Layer = "store" // from memory, or from what the instances share
	// FromDatabase says that the caller needed a load, which it may have shared with others, and which may have failed.
	FromDatabase Layer = "database"
)

// Observe returns a context whose reads tell which layer has answered each key, as for a request's
// log line. They call report on their own goroutine, before they return. A loader's reads do not.
func Observe(ctx context.Context, report func(Layer)) context.Context {
	if report == nil {
		return lookup.Observe(ctx, nil)
	}
	return lookup.Observe(ctx, func(layer lookup.Layer) { report(Layer(layer)) })
}
