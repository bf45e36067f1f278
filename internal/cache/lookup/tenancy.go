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
	// maxAskedKeys bounds askedKeys.keys, and maxKnownNames bounds askedKeys.known.
	maxAskedKeys  = 32
	maxKnownNames = 256
	// trialValues is how many values of a key are tried, since the first may mean "no tenant" or "all of them".
	trialValues = 3
	// trialPause is the time without trials after one that the database has failed, or that its caller has given
	// up.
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
// A key that GORM's callbacks ask for is checked for every value, by having the callbacks build the SQL; see
// callbacks.go. An instance that has had only hits has noted no key, so each entry names the keys that its lookup's
// loads have asked for. An instance that does not know them all runs one load to learn them; see learn.go.
type askedKeys struct {
	mu   sync.Mutex // held while keys, known or reads is replaced; readers take no lock
	keys atomic.Pointer[[]*askedKey]
	// known holds the names, as in Entry.Asked, that need no load to learn them: a load here has asked for the
	// key, or has been run to learn it.
	known atomic.Pointer[[]string]
	reads atomic.Pointer[[]readpath.Read] // the kinds of query that loads have made
	quiet atomic.Pointer[[]readpath.Read] // a page's kinds of query in which no callback asks for a key

	trying    chan struct{} // holds a value during a trial
	nextTrial atomic.Int64  // no trial starts before this time, in Unix milliseconds
	mistaken  atomic.Bool   // some key matters, so nothing is cached
}

// askedKey is a context key that a load has asked for in vain, and what is known of callers' values under it.
type askedKey struct {
	key           any
	name          string                 // see nameOf
	builds        atomic.Pointer[builds] // nil until checkCallbacks has built the SQL
	harmless      atomic.Pointer[[]any]  // the values that trials have found to change nothing
	isTransaction atomic.Bool            // the key holds the caller's transaction, which a load is meant to do without
	matters       atomic.Bool            // a value under the key changes what is loaded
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

// note records that a load has asked for a context key. It ignores the keys of this package and of the standard
// library.
func (a *askedKeys) note(key any) {
	isNew := func() bool {
		keys := *a.keys.Load()
		return len(keys) < maxAskedKeys && !slices.ContainsFunc(keys, func(k *askedKey) bool { return k.key == key })
	}
	_, isOwn := key.(contextKey)
	if isOwn || !reflect.ValueOf(key).Comparable() || !isNew() || isOfStandardLibrary(key) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if isNew() {
		k := &askedKey{key: key, name: nameOf(key)}
		a.known.Store(appended(*a.known.Load(), k.name))
		k.harmless.Store(new([]any))
		a.keys.Store(appended(*a.keys.Load(), k))
	}
}

// appended returns a copy of a list with one more item, to be stored in an atomic.Pointer.
func appended[T any](list []T, item T) *[]T {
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
			return fmt.Errorf("what it loads depends on the caller's context value %T(%[1]v), "+
				"which a shared load does not get: set Policy.Partition to a function that reads it", k.key)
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

// upTo returns a context's values under the key last, and under the keys that were asked for before it. A load may
// ask for one key only once it has a value for another.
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

// asking is the root of a load's context. A key reaches it only if the load has no value for that key, and is then
// noted.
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

// checkTenancy is called after the read of a key. It runs the trials that are due for the caller's context values,
// and returns an error if one of those values would have changed the answer.
func (rd *reader[V, K]) checkTenancy(ctx context.Context, who caller, key K) error {
	rd.checkCallbacks(ctx)
	a := rd.asked
	for {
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

// inTurn runs a lookup's trials one at a time, since the trial in progress may make the next needless. It fails if
// the caller's context ends before its own trial has.
func (rd *reader[V, K]) inTurn(ctx context.Context, who caller, trial func(context.Context)) error {
	ctx, stop := rd.env.whileWaiting(ctx, who)
	defer stop()
	if who.holdsSlot(rd.env.Handle) { // it must not queue: the trial in progress may be waiting for its slot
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

// try runs a trial of the caller's value under a context key, and records the finding.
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

// noteMistake records that a context key matters, which stops the lookup from caching. It logs the first such key.
func (rd *reader[V, K]) noteMistake(asked *askedKey) {
	asked.matters.Store(true)
	if !rd.asked.mistaken.Swap(true) {
		const message = "ginshield: what a lookup loads depends on its caller's context, so it caches nothing; " +
			"set Policy.Partition"
		rd.env.Loads.Logger.Error(message, "lookup", rd.source.Name, "context_key", fmt.Sprintf("%T(%[1]v)", asked.key))
	}
}
