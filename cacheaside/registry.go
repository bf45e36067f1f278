package cacheaside

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// maxVariants bounds the differently declared lookups of one column that a Cache keeps.
const maxVariants = 64

// anyReader is a reader of any type.
type anyReader interface {
	stats() LookupStats
	ready() bool
	filterOn(table sqlscan.Table, column string) (*column, *bloom.Filter)
	scope() string
	purgeKey(ctx context.Context, text string) error
}

// readerID is equal for two declarations that can share a reader.
type readerID struct {
	types            reflect.Type
	identity, tables string
	policy           string
}

// registry holds a cache's readers. A program may declare a scope, or a ByID
// or ByColumn lookup, again and again, even in a handler, so an equal declaration
// gets the reader that there is.
type registry struct {
	// declaring is held while a reader is made and started, which can wait for Redis.
	declaring sync.Mutex

	mu     sync.RWMutex // guards the fields below
	byName map[string]anyReader
	byID   map[readerID]anyReader

	warnOnce sync.Once
}

func newRegistry() *registry {
	return &registry{byName: map[string]anyReader{}, byID: map[readerID]anyReader{}}
}

func (r *registry) all() map[string]anyReader {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return maps.Clone(r.byName)
}

func (r *registry) find(id readerID) anyReader {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.byID[id]
}

// freeName numbers a name that repeats, up to a most. It reports false past that.
func (r *registry) freeName(name string, most int) (string, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for n, numbered := 1, name; n <= most; n, numbered = n+1, fmt.Sprintf("%s#%d", name, n+1) {
		if r.byName[numbered] == nil {
			return numbered, true
		}
	}
	return "", false
}

func (r *registry) add(name string, id readerID, rd anyReader) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byName[name], r.byID[id] = rd, rd
}

// declare returns a lookup of a source, under a resolved policy. One that is
// refused leaves nothing behind.
func declare[V any, K comparable](c *Cache, src source[V, K], policy Policy) (*Lookup[V, K], error) {
	if c.coordinator.Tasks.Stopped() {
		return nil, errors.New("the cache is closed")
	}
	id := readerID{reflect.TypeFor[reader[V, K]](), src.identity, fmt.Sprint(src.tables, src.queried), policy.fingerprint()}
	repeatable := src.kind == ofRows || src.kind == ofScope // it has no loader of the program's
	existing := func() (*Lookup[V, K], bool) {
		rd, ok := c.readers.find(id).(*reader[V, K])
		return &Lookup[V, K]{reader: rd, partition: policy.Partition}, ok && repeatable
	}
	if l, ok := existing(); ok {
		return l, nil
	}
	c.readers.declaring.Lock()
	defer c.readers.declaring.Unlock()
	l, ok := existing()
	if ok {
		return l, nil
	}

	most := 1
	if repeatable {
		most = maxVariants
	}
	name, kept := c.readers.freeName(src.name, most)
	if !kept && !repeatable {
		return nil, errors.New("the name is taken")
	}
	// So many variants mean a policy that changes with each call. This one is not
	// kept, so that it is collected once its caller drops it, which a filter would not be.
	if !kept {
		policy.Bloom, src.padded = Bloom{}, nil
		c.readers.warnOnce.Do(func() {
			c.loads.Logger.Warn("ginshield: one lookup is declared with ever new policies; the further ones get no filter and no stats. Declare it once, at start-up", "lookup", src.name)
		})
	}
	var err error
	if l.reader, err = newReader(c, src, policy); err != nil {
		return nil, err
	}
	if l.reader.start(); kept {
		c.readers.add(name, id, l.reader)
	}
	return l, nil
}
