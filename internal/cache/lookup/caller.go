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

// contextKey is the type of this package's own context keys.
type contextKey int

const (
	readOptionsKey contextKey = iota // holds the readOptions of Bypass and Observe
	selectArgKey                     // holds the *readpath.Select that a scope's load is to send
	pageTaskKey                      // holds the *pageTask of a page's load
	transcriptKey                    // holds the readpath.Load.Transcribe function of a trial's load
)

// caller is all that a load may learn from the context of a Get. The context
// itself is never kept: a *gin.Context is reused for the next user's request,
// and one caller's values must not shape a result that others share.
type caller struct {
	tenant   string
	values   []contextValue   // what a load's context gets: the values that Policy.Partition read, and our own
	parent   *readpath.Load   // the load whose loader has made this read, or nil
	passing  readset.Obstacle // why the read goes past the cache; "" if it does not
	warming  bool             // the read comes from Warm
	observer func(Layer)      // see Observe; may be nil
	profile  *profile         // where the read is counted
	waiter   *waiter          // set while the caller of a page waits for loads

	// These are set only for a scope's query: the tables that it names, and two fields of its readpath.Select.
	tables                   []string
	inTransaction, onReplica bool
}

type contextValue struct{ key, value any }

// isContext reports whether the value is itself a context, which a load must not keep.
func (v contextValue) isContext() bool {
	_, isContext := v.value.(context.Context)
	return isContext || v.key == ginContextKey && v.value != nil
}

// callerOf describes the caller of a read from its context, and returns the context that the read is to go on with.
// It fails if ctx has ended, or if Policy.Partition misbehaves.
func (l *Lookup[V, K]) callerOf(ctx context.Context) (_ context.Context, who caller, err error) {
	ctx, who.parent = l.env.originOf(ctx)
	err = ctx.Err()
	if err == nil {
		err = l.describe(ctx, &who)
	}
	if err != nil && who.parent != nil {
		who.parent.Uncacheable.Store(true) // the parent's loader may swallow the error
	}
	return ctx, who, err
}

// describe fills in a caller from its context: its tenant, its observer, and whether its read must go past the
// cache. The caller's parent must be set already.
func (l *Lookup[V, K]) describe(ctx context.Context, who *caller) error {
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
		return errors.New("cacheaside: Policy.Partition read a whole context, which a load may not keep: " +
			"read the tenant's own key")
	}
	switch {
	case l.env.Off.Load():
		who.passing = readset.Off
	case opts.bypass:
		who.passing = readset.Bypassed
	case l.source.Kind != OfFunc:
		who.passing = l.env.Monitor.Obstacle(ctx, who.isPartitionedBy)
	}
	return nil
}

// isPartitionedBy reports whether Policy.Partition has read a context key for this caller.
func (c caller) isPartitionedBy(key any) bool {
	return slices.ContainsFunc(c.values, func(v contextValue) bool { return v.key == key })
}

// originOf returns the load whose loader has made a read, or nil. If ctx comes from a *gin.Context, the context
// that it returns also has the values of the Gin request.
//
// The load is found by the context, or else by the goroutine. One that is found by the goroutine counts only if it
// records its reads for this cache, or runs a page's handler.
func (e *Env) originOf(ctx context.Context) (context.Context, *readpath.Load) {
	parent := readpath.LoadOf(ctx)
	request := ginRequest(ctx)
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
	if !parent.RecordsFor(e.Handle) && (parent == nil || parent.Handler == nil) {
		return ctx, nil
	}
	return ctx, parent
}

// ginRequest returns the Request of the *gin.Context that ctx is, or is made from, and otherwise nil. It uses
// reflection so that the cache need not import Gin.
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

// holdsSlot reports whether the caller is a load of this cache, and so must not wait for a second slot. If that
// load is running on this goroutine but is not the caller's parent, holdsSlot also marks it uncacheable: its loader
// has not passed its context on, so the load is not told what this read depends on.
func (c caller) holdsSlot(handle *conns.Handle) bool {
	if c.parent != nil && c.parent.Owner == handle {
		return true
	}
	running := readpath.Running()
	if running == nil || running.Owner != handle {
		return false
	}
	if c.parent == nil && running.Tables != nil { // a Func depends on nothing that it reads
		running.Uncacheable.Store(true)
	}
	return true
}

// forLoad describes a caller to package load. The load's context gets the caller's trace span and who.values, and
// nothing else from ctx.
func (rd *reader[V, K]) forLoad(ctx context.Context, who caller, view depend.View) load.Caller {
	span, values := trace.SpanFromContext(ctx), who.values
	if rd.source.Kind == OfPage {
		values = rd.withPageTask(ctx, who)
		span = trace.SpanFromContext(context.Background()) // a handler could put the caller's span in a shared response
	}
	return load.Caller{
		Tenant:  who.tenant,
		View:    view,
		Private: who.profile.secret.Load(),
		Tables:  rd.tablesFor(who),
		Nested:  who.holdsSlot(rd.env.Handle),
		Context: func(ctx context.Context) context.Context {
			if rd.asked != nil && rd.source.Kind != OfPage { // for a page, watchHandler notes the keys
				ctx = asking{ctx, rd.asked}
			}
			return trace.ContextWithSpan(withValues(ctx, values), span)
		},
	}
}

// tablesFor returns the tables that a caller's load counts against when the slots are shared out.
func (rd *reader[V, K]) tablesFor(who caller) []string {
	if who.tables != nil || rd.source.Kind == OfFunc { // a Func has slots of its own
		return who.tables
	}
	tables := rd.Tables()
	if len(tables) == 0 && rd.source.Kind != OfScope { // no table is known yet, so the lookup counts as a table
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

// recorder is a context that records each key that it is asked for, with the value that it has returned.
type recorder struct {
	context.Context
	values []contextValue
}

func (r *recorder) Value(key any) any {
	value := r.Context.Value(key)
	r.values = append(r.values, contextValue{key, value})
	return value
}
