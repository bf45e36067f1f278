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
	// Figures returns the lookup's statistics.
	Figures() Figures
	// Ready reports whether writers publish what the lookup needs, and its filter, if any, is built or refused.
	Ready() bool
	// Purge records in a change set that all the lookup's entries are invalid, and so are those of other lookups
	// of the same column.
	Purge(*invalidate.ChangeSet)
	// IsScopeOrPage reports whether the lookup is a scope or a page. The cache makes their keys, so a user cannot
	// name one.
	IsScopeOrPage() bool
	// PurgeKey is PurgeKeys for one key. Parse is given a pointer to a value of the key's type, and must fill it in.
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
// gets the existing reader.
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

// freeName returns the first of "name", "name#2", "name#3" and so on that no reader has. It reports false if the
// first limit of them are all taken.
func (r *registry) freeName(name string, limit int) (string, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for n := 1; n <= limit; n++ {
		numbered := name
		if n > 1 {
			numbered = fmt.Sprintf("%s#%d", name, n)
		}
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

// Declare returns a lookup of a source. Equal declarations of rows, scopes or pages share a reader. A Query or a
// Func can be declared only once under a name. A declaration that is refused leaves nothing behind.
func Declare[V any, K comparable](env *Env, src Source[V, K], policy Policy) (*Lookup[V, K], error) {
	if env.Coordinator.Tasks.Stopped() {
		return nil, errors.New("the cache is closed")
	}
	id := readerID{
		types:    reflect.TypeFor[reader[V, K]](),
		identity: src.Identity,
		tables:   fmt.Sprint(src.Tables, src.Queried),
		policy:   policy.Fingerprint,
	}
	if src.purges == "" {
		src.purges = depend.Purges("lookup " + src.Name)
	}
	repeatable := src.Kind == OfRows || src.Kind.hasOpenKeys() // the reader holds no loader of the program's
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

	variants := 1
	if repeatable {
		variants = maxVariants
	}
	name, register := env.readers.freeName(src.Name, variants)
	if !register && !repeatable {
		return nil, errors.New("the name is taken")
	}
	// So many variants mean a policy that changes with each call. This reader is not registered, so that it is
	// garbage collected once its caller drops it. It gets no filter, since a filter would never be collected.
	if !register {
		policy.Filter = FilterPolicy{}
		env.readers.warnOnce.Do(func() {
			const message = "ginshield: one lookup is declared with ever new policies; " +
				"the further ones get no filter and no stats. Declare it once, at start-up"
			env.Loads.Logger.Warn(message, "lookup", src.Name)
		})
	}
	var err error
	l.reader, err = newReader(env, src, policy)
	if err != nil {
		return nil, err
	}
	l.start()
	if register {
		env.readers.add(name, id, l.reader)
	}
	return l, nil
}
