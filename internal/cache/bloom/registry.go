package bloom

import (
	"sync"

	"github.com/ginshield/ginshield/internal/cache/feed"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// Registry holds an instance's filters, so that lookups share them and events
// reach them. The zero Registry is empty. It is safe for concurrent use.
type Registry struct {
	mu      sync.RWMutex // guards filters, which is only appended to
	filters []*Filter
}

// Add returns the filter that has cfg.Key, which it makes if there is none. If the filter is new, the caller must
// call its Run.
func (r *Registry) Add(cfg Config) (f *Filter, isNew bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, known := range r.filters {
		if known.cfg.Key == cfg.Key {
			return known, false
		}
	}
	f = New(cfg)
	r.filters = append(r.filters, f)
	return f, true
}

// Hear passes an event on to the filters that it concerns.
func (r *Registry) Hear(e feed.Event) {
	switch e := e.(type) {
	case feed.Added:
		if e.Unknown {
			r.each(e.Filter, (*Filter).Reset)
		} else {
			r.each(e.Filter, func(f *Filter) { f.Add(e.Keys) })
		}
	case feed.Reset:
		r.each("", (*Filter).Reset)
	case feed.WantSnapshot:
		r.each(e.Filter, (*Filter).Want)
	}
}

// each visits the filters that have the given name, or all the filters if the name is "".
func (r *Registry) each(name invalidate.FilterName, visit func(*Filter)) {
	r.mu.RLock()
	filters := r.filters
	r.mu.RUnlock()
	for _, f := range filters {
		if name == "" || name == f.cfg.Name {
			visit(f)
		}
	}
}
