package lookup

import "context"

// Layer is the part of the cache that has answered a key; see cacheaside.Layer.
type Layer string

// The layers.
const (
	FromNearCache  Layer = "near_cache"
	FromFilter     Layer = "filter"
	FromNullMarker Layer = "null_marker"
	FromStore      Layer = "store"
	FromDatabase   Layer = "database"
)

// readOptions is what Bypass and Observe leave in a context. One key serves both, so that a read looks once.
type readOptions struct {
	bypass   bool
	observer func(Layer)
}

func readOptionsOf(ctx context.Context) readOptions {
	opts, _ := ctx.Value(readOptionsKey).(readOptions)
	return opts
}

// Observe returns a context whose reads call report, for each key, with the layer that has answered it.
func Observe(ctx context.Context, report func(Layer)) context.Context {
	opts := readOptionsOf(ctx)
	opts.observer = report
	return context.WithValue(ctx, readOptionsKey, opts)
}

// Bypass returns a context whose reads go to the database.
func Bypass(ctx context.Context) context.Context {
	opts := readOptionsOf(ctx)
	opts.bypass = true
	return context.WithValue(ctx, readOptionsKey, opts)
}

// reportLayers calls an observer for each key. A key without an answer, and every key of a dry run, is reported as
// FromDatabase.
func (rd *reader[V, K]) reportLayers(observer func(Layer), reads []keyRead[V, K]) {
	for i := range reads {
		if reads[i].answered() && !rd.env.DryRun {
			observer(reads[i].layer)
		} else {
			observer(FromDatabase)
		}
	}
}
