package monitor

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/trace"
)

// A driver's hooks can set up a connection from the context of the query that takes it out of the
// pool, as pgx's ResetSession can choose a tenant's search path. No SQL shows that. But the hook must
// ask the context, so the keys that it asks for are found out once, at the start. From the moment
// that any statement's context has a value under such a key, only the reads that are partitioned by
// that value are cached.

// contextKey is a key that the driver asks a context for. It is in use once a statement has had a value under it.
type contextKey struct {
	key   any
	inUse atomic.Bool
}

// Observe notes whether a statement's context has a value that the driver may set a connection up from. It must be
// called for every statement, before the statement gets its connection.
func (m *Monitor) Observe(ctx context.Context) {
	for _, k := range *m.contextKeys.Load() {
		if k.inUse.Load() || ctx.Value(k.key) == nil {
			continue
		}
		m.contextChooses.Store(true)
		m.mu.RLock()
		for _, d := range m.own {
			d.session.doubts.Add(1) // so that the loads in progress are not cached
			d.altered.Add(1)
		}
		m.mu.RUnlock()
		if !k.inUse.Swap(true) {
			m.cfg.Logger.Warn("ginshield: the driver sets connections up from a context value, "+
				"so only reads whose Policy.Partition reads it are cached",
				"context_key", fmt.Sprintf("%T(%[1]v)", k.key))
		}
	}
}

// findContextKeys learns which keys the driver asks a context for when it hands out a connection. It takes a
// connection twice, and watches only the second time. The first time may open a connection, which asks for more
// keys, such as those of a dialer's tracing.
func (d *Database) findContextKeys(ctx context.Context) {
	// The span's key is answered, and so not noted, since a load is given its caller's span.
	spy := &spy{Context: trace.ContextWithSpan(ctx, trace.SpanFromContext(ctx))}
	for _, ctx := range []context.Context{ctx, spy} {
		_, release, err := d.connect(ctx)
		if err != nil {
			return
		}
		release()
	}
	d.foundContextKeys.Store(true)
	m := d.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	keys := slices.Clone(*m.contextKeys.Load())
	for _, key := range spy.asked() {
		keys = append(keys, &contextKey{key: key})
	}
	m.contextKeys.Store(&keys)
}

// spy is a context that notes the keys that it is asked for and has no value for.
type spy struct {
	context.Context
	mu   sync.Mutex // guards keys
	keys []any
}

func (s *spy) Value(key any) any {
	value := s.Context.Value(key)
	s.mu.Lock()
	defer s.mu.Unlock()
	if value == nil && reflect.ValueOf(key).Comparable() && !slices.Contains(s.keys, key) {
		s.keys = append(s.keys, key)
	}
	return value
}

func (s *spy) asked() []any {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.keys)
}
