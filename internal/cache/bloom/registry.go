package bloom

import "sync"

// Registry holds an instance's filters, so that lookups share them and events
// reach them. The zero Registry is empty. It is safe for concurrent use.
type Registry struct {
	mu      sync.RWMutex // guards filters, which is only appended to
	filters []scoped
}

type scoped struct {
	scope string
	*Filter
}

// Add returns the filter that has cfg.Key, which it makes if there is none. The
// caller must Run one that is new.
func (r *Registry) Add(scope string, cfg Config) (f *Filter, isNew bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, known := range r.filters {
		if known.cfg.Key == cfg.Key {
			return known.Filter, false
		}
	}
	f = New(cfg)
	r.filters = append(r.filters, scoped{scope, f})
	return f, true
}

// Each visits the filters of a scope, or all of them for "".
func (r *Registry) Each(scope string, visit func(*Filter)) {
	r.mu.RLock()
	filters := r.filters
	r.mu.RUnlock()
	for _, f := range filters {
		if scope == "" || scope == f.scope {
			visit(f.Filter)
		}
	}
}
