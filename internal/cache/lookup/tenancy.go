package lookup

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
)

const (
	maxAskedKeys  = 32
	maxKnownNames = 256
	// trialValues is how many values of a key are tried, since the first may mean "no tenant" or "all of them".
	trialValues = 3
	// trialPause follows a trial that the database has failed, or that its caller has given up.
	trialPause = 10 * time.Second
)

// askedKeys catches a lookup that needs Policy.Partition and has none.
//
// A load's context has none of its caller's values. So a callback that scopes by tenant
// finds no tenant, and every tenant's rows are loaded. But a logger that wants a request's
// ID asks the context just the same, and does no harm. To tell the two apart:
//
//  1. Loads note the keys that they ask their context for.
//  2. The first few callers that have a new value under one of those run a trial: they load
//     their key with and without it, and compare the SQL, the arguments and the results.
//  3. If they differ, every read that has such a value fails from then on, hit or miss.
//
// A key that GORM's callbacks ask for is checked for every value, by having them build the SQL, in callbacks.go.
// And an instance that has had only hits has noted no key, so each entry names those of
// its lookup. An instance that does not know them all runs one load to learn them.
type askedKeys struct {
	mu   sync.Mutex // held while one of the next three is replaced
	keys atomic.Pointer[[]*askedKey]
	// known is the names of keys, as in entries, that have been asked for here or that a load has failed to learn.
	known atomic.Pointer[[]string]
	reads atomic.Pointer[[]readpath.Read] // that loads have made
	quiet atomic.Pointer[[]readpath.Read] // those of a page in which no callback asks for a key

	trying    chan struct{} // holds a value during a trial
	nextTrial atomic.Int64  // Unix milliseconds
	mistaken  atomic.Bool   // some key matters
}

type askedKey struct {
	key           any
	name          string
	builds        atomic.Pointer[builds] // nil until the first
	harmless      atomic.Pointer[[]any]  // the values that have been found so
	isTransaction atomic.Bool
	matters       atomic.Bool
}

// untriedIn reports whether a context has a value under the key that needs a trial.
func (k *askedKey) untriedIn(ctx context.Context) bool {
	harmless := *k.harmless.Load()
	if len(harmless) >= trialValues || k.isTransaction.Load() {
		return false
	}
	value := ctx.Value(k.key)
	return value != nil && (!reflect.ValueOf(value).Comparable() || !slices.Contains(harmless, value))
}

func newAskedKeys() *askedKeys {
	a := &askedKeys{trying: make(chan struct{}, 1)}
	a.keys.Store(new([]*askedKey))
	a.known.Store(new([]string))
	a.reads.Store(new([]readpath.Read))
	a.quiet.Store(new([]readpath.Read))
	return a
}

func (a *askedKeys) note(key any) {
	isNew := func() bool {
		keys := *a.keys.Load()
		return len(keys) < maxAskedKeys && !slices.ContainsFunc(keys, func(k *askedKey) bool { return k.key == key })
	}
	if _, own := key.(contextKey); own || !reflect.ValueOf(key).Comparable() || !isNew() || isOfStandardLibrary(key) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if isNew() {
		k := &askedKey{key: key, name: nameOf(key)}
		a.known.Store(with(*a.known.Load(), k.name))
		k.harmless.Store(new([]any))
		a.keys.Store(with(*a.keys.Load(), k))
	}
}

func with[T any](list []T, item T) *[]T {
	longer := append(slices.Clip(list), item)
	return &longer
}

// isOfStandardLibrary recognises a key that only Go itself can set, such as the one that a dialer asks for.
func isOfStandardLibrary(key any) bool {
	return strings.HasPrefix(reflect.TypeOf(key).PkgPath(), "internal/")
}

// mistakeIn returns an error if a context has a value under a key that matters.
func (a *askedKeys) mistakeIn(ctx context.Context) error {
	for _, k := range *a.keys.Load() {
		if k.matters.Load() && ctx.Value(k.key) != nil {
			return fmt.Errorf("what it loads depends on the caller's context value %T(%[1]v), which a shared load does not get: set Policy.Partition to a function that reads it", k.key)
		}
	}
	return nil
}

// dueIn returns a key whose value in a context is due for a trial, or nil.
func (a *askedKeys) dueIn(ctx context.Context) *askedKey {
	for _, k := range *a.keys.Load() {
		if k.untriedIn(ctx) && time.Now().UnixMilli() >= a.nextTrial.Load() {
			return k
		}
	}
	return nil
}

// upTo returns a context's values under a key and those that were asked for before it, since one may lead a load
// to the next.
func (a *askedKeys) upTo(ctx context.Context, last *askedKey) (values []contextValue) {
	for _, k := range *a.keys.Load() {
		if value := ctx.Value(k.key); value != nil && !k.isTransaction.Load() {
			values = append(values, contextValue{k.key, value})
		}
		if k == last {
			break
		}
	}
	return values
}

// asking is the root of a load's context, which is reached by the keys that it has no value for.
type asking struct {
	context.Context
	asked *askedKeys
}

func (c asking) Value(key any) any {
	value := c.Context.Value(key)
	if value == nil {
		c.asked.note(key)
	}
	return value
}

// checkTenancy follows the read of a key, and fails it if the caller's context would have changed the answer.
func (rd *reader[V, K]) checkTenancy(ctx context.Context, who caller, key K) error {
	rd.checkCallbacks(ctx)
	for a := rd.asked; ; {
		if err := a.mistakeIn(ctx); err != nil {
			return &load.Error{Lookup: rd.source.Name, Cause: err}
		}
		if a.dueIn(ctx) == nil {
			return nil
		}
		err := rd.inTurn(ctx, who, func(ctx context.Context) {
			if due := a.dueIn(ctx); due != nil && a.mistakeIn(ctx) == nil {
				rd.try(ctx, who, key, due)
			}
		})
		if err != nil {
			return err
		}
	}
}

// inTurn runs a trial after the one in progress, which may make it needless. It fails if the caller cannot wait for both.
func (rd *reader[V, K]) inTurn(ctx context.Context, who caller, trial func(context.Context)) error {
	ctx, stop := rd.env.whileWaiting(ctx, who)
	defer stop()
	if who.holdsSlot(rd.env.Handle) { // the one in progress may be waiting for that
		trial(ctx)
		return ctx.Err()
	}
	select {
	case rd.asked.trying <- struct{}{}:
		defer func() { <-rd.asked.trying }()
		trial(ctx)
	case <-ctx.Done():
	}
	return ctx.Err()
}

// try finds out whether the caller's value under a context key matters.
func (rd *reader[V, K]) try(ctx context.Context, who caller, key K, asked *askedKey) {
	switch rd.trial(ctx, who, key, rd.asked.upTo(ctx, asked)) {
	case undecided:
		rd.asked.nextTrial.Store(time.Now().Add(trialPause).UnixMilli())
	case harmless:
		harmless := append(slices.Clone(*asked.harmless.Load()), ctx.Value(asked.key))
		asked.harmless.Store(&harmless)
	case callersTransaction:
		asked.isTransaction.Store(true)
	case changesTheLoad:
		rd.noteMistake(asked)
	}
}

func (rd *reader[V, K]) noteMistake(asked *askedKey) {
	asked.matters.Store(true)
	if !rd.asked.mistaken.Swap(true) {
		rd.env.Loads.Logger.Error("ginshield: what a lookup loads depends on its caller's context, so it caches nothing; set Policy.Partition",
			"lookup", rd.source.Name, "context_key", fmt.Sprintf("%T(%[1]v)", asked.key))
	}
}
