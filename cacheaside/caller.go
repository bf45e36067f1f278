package cacheaside

import (
	"context"
	"errors"
	"sync"

	"go.opentelemetry.io/otel/trace"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch"
)

// ginContextKey is the key under which a *gin.Context returns itself.
const ginContextKey = "_gin-gonic/gin/contextkey"

// caller is all that a load may learn from the context of a Get. The context
// itself is never kept: a *gin.Context is reused for the next user's request,
// and one caller's values must not shape a result that others share.
type caller struct {
	tenant  string
	values  []contextValue  // those that Policy.Partition read
	parent  *gormwatch.Load // set if the Get comes from inside a load
	warming bool
}

type contextValue struct{ key, value any }

func (v contextValue) isContext() bool {
	_, isContext := v.value.(context.Context)
	return isContext || v.key == ginContextKey && v.value != nil
}

// callerOf examines the context of a read.
func callerOf(ctx context.Context, partition func(context.Context) string) (c caller, err error) {
	if err := ctx.Err(); err != nil {
		return c, err
	}
	if c.parent = gormwatch.LoadOf(ctx); partition == nil {
		return c, nil
	}
	r := &recorder{Context: ctx}
	c.tenant = partition(r)
	c.values = r.values
	for _, v := range c.values {
		if v.isContext() {
			return c, errors.New("cacheaside: Policy.Partition read a whole context, which a load may not keep: read the tenant's own key")
		}
	}
	return c, nil
}

// forLoad describes the caller to the cache that has this plugin.
func (c caller) forLoad(ctx context.Context, plugin *gormwatch.Plugin) load.Caller {
	span, values := trace.SpanFromContext(ctx), c.values
	return load.Caller{
		Tenant: c.tenant,
		Nested: c.parent != nil && c.parent.Owner == plugin,
		Context: func(ctx context.Context) context.Context {
			for _, v := range values {
				ctx = context.WithValue(ctx, v.key, v.value)
			}
			return trace.ContextWithSpan(ctx, span)
		},
	}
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

// borrowed is a context for a query that a caller waits for. It has the caller's
// values and ends with the caller's context, but lets go of that when the call
// returns: database/sql watches a context from goroutines that can outlive the call.
type borrowed struct {
	context.Context
	mu   sync.RWMutex // guards from
	from context.Context
}

func borrow(from context.Context) (ctx context.Context, giveBack func()) {
	own, cancel := context.WithCancel(context.Background())
	b, done := &borrowed{Context: own, from: from}, from.Done()
	go func() {
		select {
		case <-done:
			cancel()
		case <-own.Done():
		}
	}()
	return b, func() {
		cancel()
		b.mu.Lock()
		defer b.mu.Unlock()
		b.from = context.Background()
	}
}

func (b *borrowed) Value(key any) any {
	b.mu.RLock()
	defer b.mu.RUnlock()
	if v := (contextValue{key, b.from.Value(key)}); !v.isContext() {
		return v.value
	}
	return nil
}
