package lookup

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"gorm.io/gorm"

	"github.com/ginshield/ginshield/internal/cache/colkey"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// Source is where a lookup's values come from, and so all that tells one kind of lookup from another.
type Source[V any, K comparable] struct {
	Kind     Kind
	Name     string
	Identity string   // all else that shapes a value
	Column   *Column  // holds the keys; nil unless they are rows', or have a filter
	Tables   []string // the model's own and those in DependsOn, which is all that a source of rows may read
	Queried  []string // for a source of rows, those of them where any write matters
	// Reads learns what each load reads. It is nil for rows, and for a Func.
	Reads         *readset.Query
	SecretColumns readset.Columns
	MaxBatch      int
	Query         Query[V, K]

	purges string   // the table that Invalidate writes to; see depend.Purges
	rows   *rowKeys // nil unless it is of rows
}

// Query asks the database for some keys, and returns a result for each.
type Query[V any, K comparable] func(tx *gorm.DB, keys []K) []Loaded[V]

// Kind is the function that has declared a lookup.
type Kind int

// The kinds.
const (
	OfRows  Kind = iota // ByID or ByColumn
	OfQuery             // Query or QueryMany
	OfScope
	OfFunc
	OfPage // a route of package pagecache
)

// hasOpenKeys reports whether clients choose the keys freely, so that only eviction bounds the entries in the store.
func (k Kind) hasOpenKeys() bool { return k == OfScope || k == OfPage }

// Loaded is the result of a Query for one key.
type Loaded[V any] struct {
	Value V
	Err   error

	uncacheable bool // see load.Result
	null        bool // the Value says "not found"
}

// OneByOne makes a Query of a function for one key, unless that is nil.
func OneByOne[V any, K comparable](load func(*gorm.DB, K) (V, error)) Query[V, K] {
	if load == nil {
		return nil
	}
	return func(tx *gorm.DB, keys []K) []Loaded[V] {
		value, err := load(tx, keys[0])
		return []Loaded[V]{{Value: value, Err: err}}
	}
}

// needs returns what the source is known to need of writers before any load.
func (src *Source[V, K]) needs(memcachedAlone bool) (needs []depend.Need) {
	switch {
	case src.Kind == OfFunc:
	case src.Kind == OfRows:
		needs = src.rows.needs(src.Queried)
		if !src.rows.byPrimary() {
			needs = append(needs, depend.Need{Role: depend.Decides, Table: src.Column.Table(), Column: "*"})
		}
	case memcachedAlone: // an instance cannot hear what the others' queries have read
		needs = depend.Reporting(fleet.AnyTable)
	default: // its loads add the rest as they go
		needs = depend.Reporting(src.Tables...)
	}
	return needs
}

// load queries the primary database, and encodes what it finds.
func (rd *reader[V, K]) load(ctx context.Context, view depend.View, requests []load.Request[K]) []load.Result {
	src := &rd.source
	if err := rd.checkNames(); err != nil {
		return slices.Repeat([]load.Result{{Err: mistake{err}}}, len(requests))
	}
	// The position comes before the query, so that any write from here on outdates the entry.
	keys, texts, starts := make([]K, len(requests)), make([]string, len(requests)), make([]depend.Start, len(requests))
	for i, r := range requests {
		keys[i] = r.Key
		texts[i], _, _ = rd.names.text(r.Key)
		if view != nil {
			starts[i] = view.Start(r.Known)
		}
	}
	require := func(needs []depend.Need) []depend.Stamp { return make([]depend.Stamp, len(needs)) }
	if view != nil {
		require = rd.env.Coordinator.Tracker.Require
	}
	watched, conclude := rd.watch(keys, require)
	watched.Transcribe, _ = ctx.Value(transcriptKey).(func(readpath.Sent))
	if rd.asked != nil && !src.Kind.hasOpenKeys() { // a scope's SQL is built with its caller's context
		watched.OnModel = rd.asked.noteModel
	}
	var askedOfHandler func() string
	if src.Kind == OfPage {
		askedOfHandler = rd.watchHandler(ctx, watched)
	}
	watched.OnSQL = rd.noteSQL
	var answers []Loaded[V]
	began := time.Now()
	statementFailed := watched.Run(func() { answers = src.Query(watched.Session(ctx, rd.env.DB), keys) })

	common := rd.conclude(watched)
	if src.Kind == OfPage {
		common.Asked = askedOfHandler()
		common.Err = cmp.Or(common.Err, declineHandler(watched, statementFailed, view != nil))
	}
	common.Cost = max(int64(time.Since(began))-watched.Overhead.Load(), 0) / int64(len(keys))
	for i := 0; i < len(requests) && requests[i].Spent != nil; i++ {
		requests[i].Spent.Add(common.Cost)
	}
	var dependenciesOf dependenciesOf[V]
	if view != nil && common.Err == nil && watched.Obstacle() == "" && !statementFailed {
		dependenciesOf = conclude()
	}
	common.Uncacheable = common.Uncacheable || dependenciesOf == nil
	results := slices.Repeat([]load.Result{common}, len(keys))
	for i := range answers {
		rd.encode(&answers[i], &results[i])
		if dependenciesOf != nil && results[i].Err == nil {
			results[i].Set = dependenciesOf(i, texts[i], starts[i], &answers[i])
		}
	}
	return results
}

// mistake is an error in a policy, which the read would not have without the cache.
type mistake struct{ error }

func (m mistake) Unwrap() error { return m.error }

// dependenciesOf gives all that the answer for one of a load's keys depends on.
type dependenciesOf[V any] func(place int, text string, start depend.Start, answer *Loaded[V]) depend.Set

// watch returns the Load of some keys. Call conclude when it has run. That returns nil if nothing may be cached.
func (rd *reader[V, K]) watch(keys []K, require readset.Require) (watched *readpath.Load, conclude func() dependenciesOf[V]) {
	src := &rd.source
	watched = &readpath.Load{Owner: rd.env.Handle, Direct: src.Kind == OfScope, OneKey: src.MaxBatch == 1}
	if src.Kind == OfFunc { // it may read any table
		return watched, func() dependenciesOf[V] {
			return func(_ int, text string, start depend.Start, _ *Loaded[V]) depend.Set {
				return depend.Set{Start: start, Dependencies: rd.knownOf(text)}
			}
		}
	}
	watched.Tables, watched.SecretColumns = append([]string{}, src.Tables...), src.SecretColumns
	if src.Kind == OfRows {
		return watched, rd.watchRows(watched, require)
	}
	inColumn := make([]string, len(keys)) // by which a batch is split
	for i := 0; len(src.Reads.KeyColumns) > 0 && i < len(keys); i++ {
		inColumn[i] = colkey.TextOf(keys[i])
	}
	watched.Recorder = src.Reads.Begin(require, inColumn)
	return watched, func() dependenciesOf[V] {
		setOf := watched.Recorder.End()
		if setOf == nil {
			return nil
		}
		return func(place int, text string, start depend.Start, _ *Loaded[V]) depend.Set {
			return setOf(inColumn[place], start, rd.knownOf(text)...)
		}
	}
}

// conclude returns what holds for all the keys of a load that has run.
func (rd *reader[V, K]) conclude(watched *readpath.Load) (common load.Result) {
	if err := watched.Err(); err != nil {
		common.Err = mistake{err}
	}
	common.Timed = watched.Timed.Load()
	if common.Timed && rd.policy.Lifetime.MaxStale == 0 {
		watched.Decline(readset.ClockOrChance)
	}
	common.Obstacle = watched.Obstacle()
	common.Ordering, common.Inputs = watched.Repeatability()
	if (rd.source.Kind == OfQuery || rd.source.Kind == OfPage) && common.Ordering < readset.AnyRows {
		common.Ordering++ // its loader may range over a map, or make anything of the rows' order
	}
	common.Uncacheable, common.Secret = watched.Uncacheable.Load(), watched.Secret.Load() || rd.mayReadSecretsUnseen()
	if rd.asked != nil {
		common.Asked = rd.asked.names()
		common.Uncacheable = common.Uncacheable || rd.asked.mistaken.Load()
	}
	return common
}

// mayReadSecretsUnseen goes by a Func's type, and by the tables that a Query has declared and is not seen to read.
func (rd *reader[V, K]) mayReadSecretsUnseen() bool {
	var names string
	switch rd.source.Kind {
	case OfFunc:
		names = rd.source.Name + " " + rd.values.Signature
	case OfQuery, OfPage:
		names = strings.Join(readset.ColumnsOf(rd.env.Monitor.Main.Last(), rd.source.Reads.NeverAnalysed()), " ")
	}
	return readset.LooksSecret(names)
}

// encode completes a result that has what is common to its load.
func (rd *reader[V, K]) encode(answer *Loaded[V], result *load.Result) {
	switch {
	case errors.Is(answer.Err, load.ErrDeclined):
		result.Err = answer.Err
	case result.Err != nil:
	case errors.Is(answer.Err, gorm.ErrRecordNotFound):
		result.Null = true
	case answer.Err != nil:
		result.Err = answer.Err
	default:
		encoded, err := rd.values.Append(make([]byte, 0, 256), &answer.Value)
		result.Value, result.Null, result.Err = string(encoded), answer.null, err
		result.Uncacheable = result.Uncacheable || answer.uncacheable
	}
}
