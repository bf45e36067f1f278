package cacheaside

import (
	"context"
	"errors"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/cluster"
	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
)

// source is where a lookup's values come from, and so all that tells ByColumn from Query.
type source[V any, K comparable] struct {
	name     string
	identity string   // all else that shapes a value
	scope    string   // of the keys' versions
	column   *column  // holds the keys; nil for a Query without a filter
	byColumn bool     // rows are cached under the column's values
	tables   []string // all that a load may read
	queried  []string // those of them where any write matters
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
	names := []string{invalidate.Epoch}
	if src.byColumn {
		names = append(names, invalidate.ScopeVersion(src.scope))
	}
	for _, table := range src.queried {
		names = append(names, invalidate.ScopeVersion(cluster.Scope(table, "")))
	}
	return names
}

// run queries the primary database for a load, and encodes what it finds.
func (src *source[V, K]) run(ctx context.Context, c *Cache, values *codec.Codec[V], keys []K) []load.Result {
	watched := &gormwatch.Load{Owner: c.plugin, Tables: src.tables}
	answers := src.query(watched.Session(ctx, c.db), keys)
	results := make([]load.Result, len(keys))
	for i, answer := range answers {
		switch {
		case watched.Err() != nil:
			results[i].Err = watched.Err()
		case errors.Is(answer.err, gorm.ErrRecordNotFound):
			results[i].Null = true
		case answer.err != nil:
			results[i].Err = answer.err
		default:
			encoded, err := values.Append(nil, &answers[i].value)
			results[i] = load.Result{Value: string(encoded), Err: err, Uncacheable: answer.uncacheable}
		}
	}
	return results
}
