package cacheaside

import (
	"context"
	"errors"
	"slices"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
	"github.com/ginshield/ginshield/internal/gormwatch/readset"
)

// source is where a lookup's values come from, and so all that tells one kind of lookup from another.
type source[V any, K comparable] struct {
	kind     kind
	name     string
	identity string   // all else that shapes a value
	scope    string   // of the keys' versions
	column   *column  // holds the keys; nil unless they are rows', or have a filter
	tables   []string // the model's own and Policy.DependsOn, which is all that a keyed source may read
	queried  []string // for a keyed source, those of them where any write matters
	// reads learns what each load reads. It is nil if the source is keyed, or of a Func.
	reads    *readset.Query
	secret   readset.Columns
	maxBatch int
	query    func(tx *gorm.DB, keys []K) []loaded[V]

	// namedIn reports whether a log may name a value's row. It is nil unless the source is keyed.
	namedIn func(log invalidate.RowLog, value V) bool
	// padded answers for a key with trailing spaces, if it can; see padded.go. It may be nil.
	padded func(ctx context.Context, who caller, key K) (answer loaded[V], ok bool)
}

// kind is the function that has declared a lookup.
type kind int

const (
	ofRows  kind = iota // ByID or ByColumn
	ofQuery             // Query or QueryMany
	ofScope
	ofFunc
)

// keyed reports whether writers delete the version keys of its rows. Otherwise an entry
// holds what it depends on, and is judged by the writes on the feed.
func (src *source[V, K]) keyed() bool { return src.kind == ofRows && src.reads == nil }

// loaded is the result of a query for one key.
type loaded[V any] struct {
	value       V
	err         error
	uncacheable bool // see load.Result
}

// maxStaleScope is shared by all lookups with Policy.MaxStale. Their entries outlive any
// write, so a purge of tables, from whichever instance, reaches them by its version key.
var maxStaleScope = invalidate.LookupScope("(max-stale)")

// sharedVersions names the version keys that every entry depends on.
func (src *source[V, K]) sharedVersions(policy Policy) []string {
	switch {
	case policy.MaxStale > 0:
		return []string{invalidate.ScopeVersion(src.scope), invalidate.ScopeVersion(maxStaleScope), invalidate.Epoch}
	case !src.keyed():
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

// load queries the primary database, and encodes what it finds.
func (rd *reader[V, K]) load(ctx context.Context, keys []K) []load.Result {
	src := &rd.source
	if err := rd.checkNames(); err != nil {
		return slices.Repeat([]load.Result{{Err: err}}, len(keys))
	}
	texts := src.keyTexts(keys)
	watched := src.newLoad(rd.cache, texts)
	watched.Transcribe, _ = ctx.Value(transcriptKey).(func(gormwatch.Sent))
	if rd.asked != nil && src.kind != ofScope { // whose SQL is built with its caller's context
		watched.OnModel = rd.asked.noteModel
	}
	var answers []loaded[V]
	statementFailed := watched.Run(func() { answers = src.query(watched.Session(ctx, rd.cache.db), keys) })
	common, dependenciesOf := rd.conclude(watched, len(keys))
	common.Uncacheable = common.Uncacheable || statementFailed

	results := slices.Repeat([]load.Result{common}, len(keys))
	for i, answer := range answers {
		result := &results[i]
		if dependenciesOf != nil {
			result.Dependencies = dependenciesOf(texts[i])
		}
		switch {
		case errors.Is(answer.err, load.ErrDeclined):
			result.Err = answer.err
		case common.Err != nil:
		case errors.Is(answer.err, gorm.ErrRecordNotFound):
			result.Null = true
		case answer.err != nil:
			result.Err = answer.err
		default:
			encoded, err := rd.values.Append(nil, &answers[i].value)
			result.Value, result.Err, result.Uncacheable = string(encoded), err, common.Uncacheable || answer.uncacheable
		}
	}
	return results
}

// conclude returns what holds for all the keys of a load that has run, and a function for what each depends on. That may be nil.
func (rd *reader[V, K]) conclude(watched *gormwatch.Load, keys int) (common load.Result, dependenciesOf func(key string) depend.Set) {
	common.Err, common.Timed = watched.Err(), watched.Timed.Load()
	if common.Timed && rd.policy.MaxStale == 0 {
		watched.Decline(readset.ClockOrChance)
	}
	for i := 0; watched.Obstacle() != "" && common.Err == nil && i < keys; i++ {
		rd.counts.uncached.Add(string(watched.Obstacle()))
	}
	common.Uncacheable = watched.Uncacheable.Load()
	if rd.source.reads != nil && common.Err == nil && watched.Obstacle() == "" {
		dependenciesOf = watched.Recorder.End()
		common.Uncacheable = common.Uncacheable || dependenciesOf == nil
	}
	if rd.asked != nil {
		common.Asked = rd.asked.names()
		common.Uncacheable = common.Uncacheable || rd.asked.mistaken.Load()
	}
	return common, dependenciesOf
}

// keyTexts returns the keys as their column has them, if a batch is split by one, and else empty texts.
func (src *source[V, K]) keyTexts(keys []K) []string {
	texts := make([]string, len(keys))
	for i := 0; src.reads != nil && len(src.reads.KeyColumns) > 0 && i < len(keys); i++ {
		texts[i] = colkey.TextOf(keys[i])
	}
	return texts
}

func (src *source[V, K]) newLoad(c *Cache, keyTexts []string) *gormwatch.Load {
	if src.kind == ofFunc {
		return &gormwatch.Load{Owner: c.plugin} // it may read any table
	}
	watched := &gormwatch.Load{Owner: c.plugin, Tables: append([]string{}, src.tables...), Secret: src.secret}
	if src.keyed() {
		watched.Key, watched.HasDependsOn = src.column.key(), len(src.queried) > 0
	}
	if src.reads != nil {
		watched.Recorder = src.reads.Begin(c.coordinator.Tracker, keyTexts)
	}
	return watched
}
