package cacheaside

import (
	"context"
	"errors"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
)

// source is where a lookup's values come from, and so all that tells ByColumn from Query.
type source[V any, K comparable] struct {
	name     string
	identity string   // all else that shapes a value
	scope    string   // of the keys' versions
	column   *column  // holds the keys; nil for a Query without a filter
	byColumn bool     // rows are cached under the column's values
	tables   []string // the model's own and Policy.DependsOn, which is all that ByColumn may read
	queried  []string // for ByColumn, those of them where any write matters
	// reads learns what a Query's loads read. It is nil for ByColumn.
	reads    *readset.Query
	maxBatch int
	query    func(tx *gorm.DB, keys []K) []loaded[V]

	// namedIn reports whether a log may name a value's row. It is nil for a Query.
	namedIn func(log invalidate.RowLog, value V) bool
	// padded answers for a key with trailing spaces, if it can; see padded.go. It may be nil.
	padded func(ctx context.Context, who caller, key K) (answer loaded[V], ok bool)
}

// loaded is the result of a query for one key.
type loaded[V any] struct {
	value       V
	err         error
	uncacheable bool // see load.Result
}

// sharedVersions names the version keys that every entry depends on.
func (src *source[V, K]) sharedVersions() []string {
	if !src.byColumn {
		return []string{invalidate.ScopeVersion(src.scope), invalidate.Epoch}
	}
	return append([]string{invalidate.Epoch, invalidate.ScopeVersion(src.scope)}, tableVersions(src.queried)...)
}

func tableVersions(tables []string) []string {
	names := make([]string, len(tables))
	for i, table := range tables {
		names[i] = invalidate.TableVersion(table)
	}
	return names
}

// run queries the primary database for a load, and encodes what it finds.
func (src *source[V, K]) run(ctx context.Context, c *Cache, values *codec.Codec[V], keys []K) []load.Result {
	watched := &gormwatch.Load{Owner: c.plugin, Tables: append([]string{}, src.tables...)}
	if src.reads != nil {
		watched.Recorder = src.reads.Begin(c.coordinator.Tracker)
	}
	answers := src.query(watched.Session(ctx, c.db), keys)
	common := load.Result{Err: watched.Err(), Uncacheable: watched.Uncacheable.Load()}
	if src.reads != nil && common.Err == nil {
		common.Dependencies, common.Err = watched.Recorder.End()
		common.Uncacheable = common.Uncacheable || common.Dependencies == ""
	}
	results := slices.Repeat([]load.Result{common}, len(keys))
	for i, answer := range answers {
		switch result := &results[i]; {
		case common.Err != nil:
		case errors.Is(answer.err, gorm.ErrRecordNotFound):
			result.Null = true
		case answer.err != nil:
			result.Err = answer.err
		default:
			encoded, err := values.Append(nil, &answers[i].value)
			result.Value, result.Err, result.Uncacheable = string(encoded), err, common.Uncacheable || answer.uncacheable
		}
	}
	return results
}
