package lookup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/gormwatch/sqlscan"
)

// maxVariants bounds the differently declared lookups of one column that a Cache keeps.
const maxVariants = 64

// Reader is a lookup of any type.
type Reader interface {
	Figures() Figures
	// Ready reports whether it caches, and has built its filter.
	Ready() bool
	// Purge records that all its entries are to go, and those of other lookups of the same column.
	Purge(*invalidate.ChangeSet)
	// HasOpenKeys is true if its keys are ours, which a user cannot name.
	HasOpenKeys() bool
	// PurgeKey is PurgeKeys for one key, which parse is to put in a pointer to its type.
	PurgeKey(ctx context.Context, parse func(key any) error, set *invalidate.ChangeSet) error

	filterOn(table sqlscan.Table, column string) *filter
	ownProfile(name string) (_ Profile, ok bool)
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
	byName map[string]Reader
	byID   map[readerID]Reader

	warnOnce sync.Once
}

func newRegistry() *registry {
	return &registry{byName: map[string]Reader{}, byID: map[readerID]Reader{}}
}

func (r *registry) all() map[string]Reader {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return maps.Clone(r.byName)
}

func (r *registry) find(id readerID) Reader {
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

func (r *registry) add(name string, id readerID, rd Reader) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byName[name], r.byID[id] = rd, rd
}

// Declare returns a lookup of a source. One that is refused leaves nothing behind.
func Declare[V any, K comparable](env *Env, src Source[V, K], policy Policy) (*Lookup[V, K], error) {
	if env.Coordinator.Tasks.Stopped() {
		return nil, errors.New("the cache is closed")
	}
	id := readerID{reflect.TypeFor[reader[V, K]](), src.Identity, fmt.Sprint(src.Tables, src.Queried), policy.Fingerprint}
	if src.purges == "" {
		src.purges = depend.Purges("lookup " + src.Name)
	}
	repeatable := src.Kind == OfRows || src.Kind.hasOpenKeys() // it is bound to no loader of the program's
	existing := func() (*Lookup[V, K], bool) {
		rd, ok := env.readers.find(id).(*reader[V, K])
		return &Lookup[V, K]{reader: rd, partition: policy.Partition}, ok && repeatable
	}
	if l, ok := existing(); ok {
		return l, nil
	}
	env.readers.declaring.Lock()
	defer env.readers.declaring.Unlock()
	l, ok := existing()
	if ok {
		return l, nil
	}

	most := 1
	if repeatable {
		most = maxVariants
	}
	name, kept := env.readers.freeName(src.Name, most)
	if !kept && !repeatable {
		return nil, errors.New("the name is taken")
	}
	// So many variants mean a policy that changes with each call. This one is not
	// kept, so that it is collected once its caller drops it, which a filter would not be.
	if !kept {
		policy.Filter = FilterPolicy{}
		env.readers.warnOnce.Do(func() {
			env.Loads.Logger.Warn("ginshield: one lookup is declared with ever new policies; the further ones get no filter and no stats. Declare it once, at start-up", "lookup", src.Name)
		})
	}
	var err error
	l.reader, err = newReader(env, src, policy)
	if err != nil {
		return nil, err
	}
	l.start()
	if kept {
		env.readers.add(name, id, l.reader)
	}
	return l, nil
}
