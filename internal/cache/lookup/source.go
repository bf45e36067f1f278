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
	Kind Kind
	Name string
	// Identity stands for everything else that shapes a value, such as the program's build. It goes into the
	// entries' keys.
	Identity string
	// Column is the column that holds the keys. It is nil unless the source is OfRows, or has a filter.
	Column *Column
	// Tables is the model's own table and those in DependsOn. A source of rows may read no others.
	Tables []string
	// Queried is, for a source of rows, the tables in DependsOn. Any write to one of them invalidates every entry.
	Queried []string
	// Reads learns from each load's SELECTs what the entry depends on. It is nil for rows, and for a Func.
	Reads         *readset.Query
	SecretColumns readset.Columns
	MaxBatch      int // the most keys in one call of Query
	Query         Query[V, K]

	purges string   // the imaginary table that Invalidate writes to; see depend.Purges
	rows   *rowKeys // nil unless the source is OfRows
}

// Query asks the database for some keys, and returns a result for each.
type Query[V any, K comparable] func(tx *gorm.DB, keys []K) []Loaded[V]

// Kind says which function has declared a lookup.
type Kind int

// The kinds.
const (
	OfRows  Kind = iota // ByID or ByColumn
	OfQuery             // Query or QueryMany
	OfScope             // a GORM scope that caches
	OfFunc              // Func
	OfPage              // a route of package pagecache
)

// hasOpenKeys reports whether clients choose the keys freely, so that only eviction bounds the entries in the store.
func (k Kind) hasOpenKeys() bool { return k == OfScope || k == OfPage }

// Loaded is the result of a Query for one key.
type Loaded[V any] struct {
	Value V
	Err   error

	uncacheable bool // see load.Result
	null        bool // the Value is a response that says "not found", and is cached as a null marker
}

// OneByOne turns a function that loads one key into a Query, for a Source whose MaxBatch is 1. It returns nil if
// the function is nil.
func OneByOne[V any, K comparable](load func(*gorm.DB, K) (V, error)) Query[V, K] {
	if load == nil {
		return nil
	}
	return func(tx *gorm.DB, keys []K) []Loaded[V] {
		value, err := load(tx, keys[0])
		return []Loaded[V]{{Value: value, Err: err}}
	}
}

// needs returns what writers must publish for the source's entries, as far as that is known before any load.
func (src *Source[V, K]) needs(memcachedAlone bool) (needs []depend.Need) {
	switch {
	case src.Kind == OfFunc: // its entries depend on no table
	case src.Kind == OfRows:
		needs = src.rows.needs(src.Queried)
		if !src.rows.byPrimary() {
			needs = append(needs, depend.Need{Role: depend.Decides, Table: src.Column.Table(), Column: "*"})
		}
	case memcachedAlone: // an instance cannot hear what the others' queries have read
		needs = depend.Reporting(fleet.AnyTable)
	default: // each load adds the needs of the SELECTs that it runs
		needs = depend.Reporting(src.Tables...)
	}
	return needs
}

// load is the last step of a miss: package load calls it for the keys that neither memory nor the store could
// answer. It queries the primary database, and returns for each key the encoded value and what that depends on. If
// view is nil, no result is cacheable.
func (rd *reader[V, K]) load(ctx context.Context, view depend.View, requests []load.Request[K]) []load.Result {
	src := &rd.source
	if err := rd.checkNames(); err != nil {
		return slices.Repeat([]load.Result{{Err: mistake{err}}}, len(requests))
	}

	// 1. Note the log's position before the query, so that any write from here on outdates the entry.
	keys := make([]K, len(requests))
	texts := make([]string, len(requests))
	starts := make([]depend.Start, len(requests))
	for i, r := range requests {
		keys[i] = r.Key
		texts[i], _, _ = rd.names.text(r.Key)
		if view != nil {
			starts[i] = view.Start(r.Known)
		}
	}

	// 2. Prepare to watch the loader's SQL. Without a view, every need gets a zero stamp, which means "not met".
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

	// 3. Run the loader.
	var answers []Loaded[V]
	began := time.Now()
	statementFailed := watched.Run(func() { answers = src.Query(watched.Session(ctx, rd.env.DB), keys) })

	// 4. Work out what holds for all the keys: a mistake, an obstacle, a secret, and each key's share of the time.
	common := rd.commonResult(watched)
	if src.Kind == OfPage {
		common.Asked = askedOfHandler()
		common.Err = cmp.Or(common.Err, declineHandler(watched, statementFailed, view != nil))
	}
	common.Cost = max(int64(time.Since(began))-watched.Overhead.Load(), 0) / int64(len(keys))
	for i := range requests {
		if spent := requests[i].Spent; spent != nil {
			spent.Add(common.Cost)
		}
	}

	// 5. Encode each answer, and give it its dependencies. An answer without those is returned but not cached.
	var dependenciesOf dependenciesOf[V]
	mayCache := view != nil && common.Err == nil && watched.Obstacle() == "" && !statementFailed
	if mayCache {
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

// mistake marks an error that lies in a policy, and that the read would not have without the cache. A dry run
// counts such an error, and does not return it.
type mistake struct{ error }

func (m mistake) Unwrap() error { return m.error }

// dependenciesOf returns all that the answer for one of a load's keys depends on. It is given the key's index in
// the batch, the key's text, and the state of the log before the query.
type dependenciesOf[V any] func(index int, text string, start depend.Start, answer *Loaded[V]) depend.Set

// watch returns the readpath.Load that watches the SQL of a load of some keys. Call conclude once the loader has
// run. Conclude returns the function that gives each key's dependencies, or nil if nothing may be cached.
func (rd *reader[V, K]) watch(
	keys []K, require readset.Require,
) (watched *readpath.Load, conclude func() dependenciesOf[V]) {
	src := &rd.source
	watched = &readpath.Load{Owner: rd.env.Handle, Direct: src.Kind == OfScope, OneKey: src.MaxBatch == 1}
	if src.Kind == OfFunc { // a Func may read any table, and only a purge invalidates its entries
		return watched, func() dependenciesOf[V] {
			return func(_ int, text string, start depend.Start, _ *Loaded[V]) depend.Set {
				return depend.Set{Start: start, Dependencies: rd.knownOf(text)}
			}
		}
	}
	watched.Tables = append([]string{}, src.Tables...) // never nil, which would allow any table
	watched.SecretColumns = src.SecretColumns
	if src.Kind == OfRows {
		return watched, rd.watchRows(watched, require)
	}
	// The recorder splits a batch's dependencies among its keys by their texts in the KeyColumns.
	inColumn := make([]string, len(keys))
	if len(src.Reads.KeyColumns) > 0 {
		for i := range keys {
			inColumn[i] = colkey.TextOf(keys[i])
		}
	}
	watched.Recorder = src.Reads.Begin(require, inColumn)
	return watched, func() dependenciesOf[V] {
		setOf := watched.Recorder.End()
		if setOf == nil {
			return nil
		}
		return func(index int, text string, start depend.Start, _ *Loaded[V]) depend.Set {
			return setOf(inColumn[index], start, rd.knownOf(text)...)
		}
	}
}

// commonResult returns the part of the result that is the same for all the keys of a load that has run. It declines
// a load that has read the clock, unless MaxStale bounds the entry's age.
func (rd *reader[V, K]) commonResult(watched *readpath.Load) (common load.Result) {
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
		common.Ordering++ // the program's loader may range over a map, or make anything of the rows' order
	}
	common.Uncacheable = watched.Uncacheable.Load()
	common.Secret = watched.Secret.Load() || rd.mayReadSecretsUnseen()
	if rd.asked != nil {
		common.Asked = rd.asked.names()
		common.Uncacheable = common.Uncacheable || rd.asked.mistaken.Load()
	}
	return common
}

// mayReadSecretsUnseen reports whether the loader may read a secret that no SQL of its own shows. For a Func it
// goes by the lookup's name and the names in its value's type. For a Query or a page it goes by the columns of the
// tables that are declared, but are not seen to be read.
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

// encode adds one key's answer to a result that already holds what is common to the load: the encoded value, a null
// marker, or an error.
func (rd *reader[V, K]) encode(answer *Loaded[V], result *load.Result) {
	switch {
	case errors.Is(answer.Err, load.ErrDeclined):
		result.Err = answer.Err
	case result.Err != nil: // the error of the whole load stands
	case errors.Is(answer.Err, gorm.ErrRecordNotFound):
		result.Null = true
	case answer.Err != nil:
		result.Err = answer.Err
	default:
		encoded, err := rd.values.Append(make([]byte, 0, 256), &answer.Value)
		result.Value, result.Err = string(encoded), err
		result.Null = answer.null
		result.Uncacheable = result.Uncacheable || answer.uncacheable
	}
}
