package lookup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// NewPagePolicy makes a PagePolicy. Package cacheaside sets it and package pagecache calls it, so that cacheaside
// need not export a function for that. Its type mentions cacheaside, which this package cannot import:
//
//	func(*cacheaside.Cache, cacheaside.Policy) (*PagePolicy, error)
var NewPagePolicy any

// PagePolicy is what the routes behind one middleware share.
type PagePolicy struct {
	Policy
	Env           *Env
	Tables        []string // the tables in DependsOn
	SecretColumns readset.Columns
	// Origin is equal for the same middleware in other instances of this program.
	Origin string
}

// NextPagePolicy returns a new number for a PagePolicy's Origin, since two routers of one program may have routes
// that look alike.
func (e *Env) NextPagePolicy() int64 { return e.pagePolicies.Add(1) }

// Pages is the lookup of one route's responses. It is a Query whose loader is the
// route's handler, which comes with each caller; see render.go. It is safe for concurrent use.
type Pages[V any] struct{ lookup *Lookup[V, pageKey] }

// PageKey is the part of a page's key that comes from the request.
type PageKey struct {
	Text string
	// Shown is how many of Text's first bytes may be shown in Stats.
	Shown int
}

// pageKey is the whole key of a page.
type pageKey struct {
	PageKey
	// values encodes all the context values that Policy.Partition has read. Partition's result is not enough: the
	// handler sees the whole values, and authentication may have loaded them from rows that the cache has not seen
	// read.
	values string
}

// String returns the key as HotKey.Key shows it.
func (k pageKey) String() string { return k.Text[:k.Shown] }

// encodeValues returns a text that is equal for equal context values. It reports false if a value is not plain
// data.
func encodeValues(values []contextValue) (_ string, ok bool) {
	if len(values) == 0 {
		return "", true
	}
	encoded := make([]byte, 0, 64)
	var err error
	for i := 0; err == nil && i < len(values); i++ {
		encoded, _, err = codec.AppendCanonical(encoded, values[i].value)
	}
	return string(encoded), err == nil
}

// valuesLookSecret reports whether a context value may hold a secret, judging by the name of its key and the names
// of its fields.
func valuesLookSecret(values []contextValue) bool {
	return slices.ContainsFunc(values, func(v contextValue) bool {
		_, signature, _ := codec.AppendCanonical(nil, v.value)
		return readset.LooksSecret(fmt.Sprintf("%T %[1]v %s", v.key, signature))
	})
}

// DeclarePages returns the lookup of a route. Routes with equal names and handlers share their entries.
func DeclarePages[V any](p *PagePolicy, name string, handlers []string) (Pages[V], error) {
	l, err := Declare(p.Env, Source[V, pageKey]{
		Kind: OfPage, Name: name, Identity: fmt.Sprint("page ", p.Origin, name, handlers), Tables: p.Tables,
		Reads:         &readset.Query{Declared: p.Tables, HasDependsOn: len(p.Tables) > 0, Ignored: p.Ignored},
		SecretColumns: p.SecretColumns, MaxBatch: 1, Query: render[V],
	}, p.Policy)
	return Pages[V]{l}, err
}

// Page is the answer for one request.
type Page[V any] struct {
	// Value is shared by all callers, and must not be changed. It is set if Layer is not "".
	Value V
	Layer Layer
	// These are set only after a load. Stored is true if the Value has been cached. Stale is true if the Value is
	// the old one, as when its reload has failed.
	Stored, Stale bool
	// Obstacle says why there is no Value. Get has counted it already.
	Obstacle readset.Obstacle
	// Declined is true if the request is to run the handler itself, but within the bound on loads; see Pages.RunInSlot.
	Declined bool
}

// Get returns a request's page. On a miss or a reload it has the function from visit.Render run the handler, either
// on this goroutine or later on another.
func (p Pages[V]) Get(visit Visit[V], request PageKey) (Page[V], error) {
	l := p.lookup
	var who caller
	if err := l.describe(visit, &who); err != nil {
		return Page[V]{}, err
	}
	if l.env.Coordinator.Tasks.Stopped() {
		who.passing = readset.Off
	} else if err := l.asked.mistakeIn(visit); err != nil {
		who.passing = readset.Mistake
		who.profile.noteReading(nil, err.Error())
	}
	if who.passing != "" {
		p.CountUncached(who.passing)
		return Page[V]{Obstacle: who.passing}, nil
	}
	values, isData := encodeValues(who.values)
	if !isData {
		p.CountUncached(readset.UnknownType)
		return Page[V]{Obstacle: readset.UnknownType, Declined: true}, nil
	}
	key := pageKey{request, values}
	if l.env.DryRun {
		p.countDry(visit, who, key)
		return Page[V]{Obstacle: dryRun}, nil
	}
	return p.read(visit, who, key)
}

// read takes a page through the read path. It turns a declined load, or a closed cache, into a Page with an
// Obstacle.
func (p Pages[V]) read(visit Visit[V], who caller, key pageKey) (Page[V], error) {
	reads := [1]keyRead[V, pageKey]{{key: key, lifetime: &p.lookup.policy.Lifetime}}
	r := &reads[0]
	err := p.lookup.read(visit, who, reads[:])
	if err == nil && r.err == nil {
		page := Page[V]{Value: r.value, Layer: r.layer}
		if r.layer == FromDatabase {
			page.Stale = r.due && time.Now().UnixMilli() >= r.entry.RefreshAt
			page.Stored = !r.uncacheable && r.miss.obstacle == ""
		}
		return page, nil
	}
	if err == nil {
		err = r.err
	}
	obstacle := obstacleOf(err)
	if p.lookup.env.Coordinator.Tasks.Stopped() {
		obstacle = readset.Off // a route outlives its cache
	}
	if obstacle == "" {
		return Page[V]{}, err
	}
	p.CountUncached(obstacle)
	return Page[V]{Obstacle: obstacle, Declined: obstacle != readset.Off}, nil
}

// countDry is Get's part in a dry run. If the page would have missed, it runs the handler as a load. If it would
// have hit, it leaves the handler to the request.
func (p Pages[V]) countDry(visit Visit[V], who caller, key pageKey) {
	task := p.lookup.newPageTask(visit, who)
	task.dry = true
	who.values = append(who.values, contextValue{pageTaskKey, task})
	_, _ = p.read(visit, who, key) // no error of the cache's may show
	if task.panicked != nil {
		panic(task.panicked)
	}
}

// dryRun is the Obstacle of every page in a dry run. It is not counted.
const dryRun readset.Obstacle = "dry run"

// CountUncached counts a request whose response is not stored.
func (p Pages[V]) CountUncached(obstacle readset.Obstacle) {
	p.lookup.countUncached(&p.lookup.profile, obstacle)
}

// RunInSlot runs a handler in a slot, for a response that is neither shared nor stored. The handler is given a function
// that frees the slot early.
func (p Pages[V]) RunInSlot(ctx context.Context, handler func(release func())) error {
	l := p.lookup
	if l.env.DryRun || l.env.Off.Load() {
		handler(func() {})
		return nil
	}
	var who caller
	tables := l.tablesFor(who)
	nested := who.holdsSlot(l.env.Handle)
	freeSlot, err := l.loader.TakeSlot(ctx, load.Caller{Tables: tables, Nested: nested})
	if errors.Is(err, load.ErrOverloaded) {
		l.counts.Load.Shed.Add(1)
		return err
	} else if err != nil {
		return ctx.Err()
	}
	holder := &readpath.Load{Owner: l.env.Handle} // so that the handler's reads do not wait for a second slot
	holder.Begin()
	release := func() {
		holder.End()
		freeSlot()
	}
	defer release()
	holder.FollowHandler(ctx, func(context.Context) { handler(release) })
	return nil
}

// IsInPage reports whether a request has been made by the handler of a page, or by a loader.
func IsInPage(ctx context.Context) bool {
	labelled := readpath.Labelled()
	return readpath.LoadOf(ctx) != nil || labelled != nil && labelled.Handler != nil
}

// declineHandler returns a declined error if a handler's response is for its own caller alone, and otherwise nil. A
// response that merely cannot be cached just now, as while Redis is away, is still shared with the waiting callers.
func declineHandler(watched *readpath.Load, statementFailed, hasView bool) error {
	switch uncacheable := watched.Uncacheable.Load(); {
	case watched.Handler.Wrote.Load():
		return declined{readset.Wrote}
	case watched.Obstacle() != "":
		return declined{watched.Obstacle()}
	case statementFailed:
		return declined{readset.FailedStatement}
	case uncacheable && hasView:
		return declined{readset.UncachedLookup}
	case !uncacheable && watched.Recorder.IsEmpty():
		return declined{readset.NothingRead}
	}
	return nil
}
