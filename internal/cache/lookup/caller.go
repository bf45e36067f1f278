package lookup

import (
	"context"
	"errors"
	"net/http"
	"reflect"
	"slices"

	"go.opentelemetry.io/otel/trace"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/conns"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
)

// ginContextKey is the key under which a *gin.Context returns itself.
const ginContextKey = "_gin-gonic/gin/contextkey"

// contextKey is the type of this package's own.
type contextKey int

const (
	readOptionsKey contextKey = iota
	selectArgKey              // a scope's load finds its *readpath.Select under it
	pageTaskKey               // a page's load finds its *pageTask under it
	transcriptKey             // a load finds its readpath.Load.Transcribe under it
)

// caller is all that a load may learn from the context of a Get. The context
// itself is never kept: a *gin.Context is reused for the next user's request,
// and one caller's values must not shape a result that others share.
type caller struct {
	tenant   string
	values   []contextValue   // those that Policy.Partition read
	parent   *readpath.Load   // set if the Get comes from inside a load
	passing  readset.Obstacle // why the read goes past the cache, if it does
	warming  bool
	observer func(Layer) // may be nil
	profile  *profile
	waiter   *waiter // set while the caller of a page waits for loads

	// These are as in a scope's readpath.Select.
	tables                   []string
	inTransaction, onReplica bool
}

type contextValue struct{ key, value any }

func (v contextValue) isContext() bool {
	_, isContext := v.value.(context.Context)
	return isContext || v.key == ginContextKey && v.value != nil
}

// callerOf examines the context of a read, and returns the one to go on with.
func (l *Lookup[V, K]) callerOf(ctx context.Context) (_ context.Context, who caller, err error) {
	ctx, who.parent = l.env.originOf(ctx)
	err = ctx.Err()
	if err == nil {
		err = l.describe(ctx, &who)
	}
	if err != nil && who.parent != nil {
		who.parent.Uncacheable.Store(true) // its loader may swallow the error
	}
	return ctx, who, err
}

// describe fills in a caller whose parent is known.
func (l *Lookup[V, K]) describe(ctx context.Context, who *caller) error {
	c := l.env
	who.profile = &l.profile
	opts := readOptionsOf(ctx)
	if who.parent == nil {
		who.observer = opts.observer
	}
	if l.partition != nil {
		r := &recorder{Context: ctx}
		who.tenant = l.partition(r)
		who.values = r.values
	}
	if slices.ContainsFunc(who.values, contextValue.isContext) {
		return errors.New("cacheaside: Policy.Partition read a whole context, which a load may not keep: read the tenant's own key")
	}
	switch {
	case c.Off.Load():
		who.passing = readset.Off
	case opts.bypass:
		who.passing = readset.Bypassed
	case l.source.Kind != OfFunc:
		who.passing = c.Monitor.Obstacle(ctx, who.isPartitionedBy)
	}
	return nil
}

func (c caller) isPartitionedBy(key any) bool {
	return slices.ContainsFunc(c.values, func(v contextValue) bool { return v.key == key })
}

// originOf finds the load that a read comes from, and adds the values of its Gin request to its context.
func (c *Env) originOf(ctx context.Context) (context.Context, *readpath.Load) {
	parent, request := readpath.LoadOf(ctx), ginRequest(ctx)
	if request != nil {
		ctx = withRequest{ctx, request.Context()}
	}
	if parent != nil {
		return ctx, parent
	}
	parent = readpath.Labelled()
	if parent == nil && request == nil && ctx.Done() == nil { // perhaps a loader has passed context.Background()
		parent = readpath.Running()
	}
	if !parent.RecordsFor(c.Handle) && (parent == nil || parent.Handler == nil) {
		return ctx, nil
	}
	return ctx, parent
}

// ginRequest returns the Request of the *gin.Context that ctx is, or is made from.
func ginRequest(ctx context.Context) *http.Request {
	c := reflect.ValueOf(ctx.Value(ginContextKey))
	if c.Kind() != reflect.Pointer || c.Elem().Kind() != reflect.Struct {
		return nil
	}
	field := c.Elem().FieldByName("Request")
	if !field.IsValid() {
		return nil
	}
	request, _ := reflect.TypeAssert[*http.Request](field)
	return request
}

// withRequest is a *gin.Context with the values of its request, which Gin hides unless its engine has
// ContextWithFallback.
type withRequest struct {
	context.Context
	request context.Context
}

func (c withRequest) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.request.Value(key)
}

// holdsSlot reports whether the caller is a load, and so must not wait for a second slot.
func (c caller) holdsSlot(handle *conns.Handle) bool {
	if c.parent != nil && c.parent.Owner == handle {
		return true
	}
	running := readpath.Running()
	if running == nil || running.Owner != handle {
		return false
	}
	if c.parent == nil && running.Tables != nil { // a Func depends on nothing that it reads
		running.Uncacheable.Store(true) // it has not passed its context, and is not told what it depends on
	}
	return true
}

// forLoad describes a caller to the reader's loader.
func (rd *reader[V, K]) forLoad(ctx context.Context, who caller, view depend.View) load.Caller {
	span, values := trace.SpanFromContext(ctx), who.values
	if rd.source.Kind == OfPage {
		values = rd.withPageTask(ctx, who)
		span = trace.SpanFromContext(context.Background()) // a handler could put the caller's in its response
	}
	return load.Caller{
		Tenant:  who.tenant,
		View:    view,
		Private: who.profile.secret.Load(),
		Tables:  rd.tablesFor(who),
		Nested:  who.holdsSlot(rd.env.Handle),
		Context: func(ctx context.Context) context.Context {
			if rd.asked != nil && rd.source.Kind != OfPage { // see watchHandler
				ctx = asking{ctx, rd.asked}
			}
			return trace.ContextWithSpan(withValues(ctx, values), span)
		},
	}
}

// tablesFor returns those among which a caller's load shares the slots.
func (rd *reader[V, K]) tablesFor(who caller) []string {
	if who.tables != nil || rd.source.Kind == OfFunc { // whose slots are its own
		return who.tables
	}
	tables := rd.Tables()
	if len(tables) == 0 && rd.source.Kind != OfScope { // it has not read any yet
		return []string{rd.source.purges}
	}
	return tables
}

func withValues(ctx context.Context, values []contextValue) context.Context {
	for _, v := range values {
		ctx = context.WithValue(ctx, v.key, v.value)
	}
	return ctx
}

// recorder notes the values that are read through it.
type recorder struct {
	context.Context
	values []contextValue
}

func (r *recorder) Value(key any) any {
	value := r.Context.Value(key)
	r.values = append(r.values, contextValue{key, value})
	return value
}
