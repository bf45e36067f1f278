package cacheaside

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/trace"

	"github.com/ginshield/ginshield/internal/gormwatch"
)

// ginContextKey is the key under which a *gin.Context returns itself.
const ginContextKey = "_gin-gonic/gin/contextkey"

// caller is all that a load may learn from the context of a Get. The context
// itself is never kept: a *gin.Context is reused for the next user's request,
// and one caller's values must not shape a result that others share.
type caller struct {
	tenant string
	values []contextValue // those that Policy.Partition read
	span   trace.Span
	parent *gormwatch.Load // set if the Get comes from inside a load
}

type contextValue struct{ key, value any }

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

func (l *Lookup[V, K]) callerOf(ctx context.Context) (c caller, err error) {
	if err := ctx.Err(); err != nil {
		return c, err
	}
	if c.parent = gormwatch.LoadOf(ctx); c.parent != nil {
		if err := c.parent.Reads(l.source.tables); err != nil {
			return c, err
		}
	}
	if l.policy.Partition == nil {
		return c, nil
	}
	r := &recorder{Context: ctx}
	c.tenant = l.policy.Partition(r)
	c.values = r.values
	for _, v := range c.values {
		if _, isContext := v.value.(context.Context); isContext || v.key == ginContextKey && v.value != nil {
			return c, errors.New("cacheaside: Policy.Partition read a whole context, which a load may not keep: read the tenant's own key")
		}
	}
	return c, nil
}

// into returns a context with the caller's values and span, which ends with ctx.
func (c caller) into(ctx context.Context) context.Context {
	for _, v := range c.values {
		ctx = context.WithValue(ctx, v.key, v.value)
	}
	return trace.ContextWithSpan(ctx, c.span)
}
