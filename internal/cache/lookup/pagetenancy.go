package lookup

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/keytext"
)

// A page's handler gets none of its caller's context values, and a handler that asks for a value just does without.
// But a GORM callback that finds no tenant reads every tenant's rows, and so does a lookup whose Partition finds no
// tenant. So the context keys that callbacks and Partitions ask for are noted, and are checked as in tenancy.go.
// There are no trials, which would run the handler many times.
//
// A handler may read other tables for another URL. So a page's entry names the keys that were asked for in its own
// load, each with the kind of query that asked. An instance that does not know all those names loads the same page
// to learn them.

// tenancyWatch notes the context keys that are asked for during one load of a page. It is safe for concurrent use.
type tenancyWatch struct {
	env   *Env
	asked *askedKeys
	who   caller
	load  context.Context

	mu    sync.Mutex      // guards the fields below
	reads []readpath.Read // the kinds of query that the handler has made
	names []string        // for the entry's Asked
}

// watchHandler marks a load as a handler's, and starts its tenancyWatch. The function that it returns gives the
// entry's Asked, once the handler has run.
func (rd *reader[V, K]) watchHandler(ctx context.Context, watched *readpath.Load) (asked func() string) {
	task, _ := ctx.Value(pageTaskKey).(*pageTask[V])
	w := &tenancyWatch{env: rd.env, asked: rd.asked, who: task.who, load: ctx}
	watched.Handler = &readpath.Handler{
		OnRead: w.noteRead, OnPartition: w.notePartition,
		Bypasses: func(ctx context.Context) bool { return readOptionsOf(ctx).bypass },
	}
	return func() string {
		w.mu.Lock()
		defer w.mu.Unlock()
		return strings.Join(w.names, "")
	}
}

// isHidden reports whether a caller's value under a key would not reach the handler.
func (w *tenancyWatch) isHidden(key any) bool {
	_, isOwn := key.(contextKey)
	return !isOwn && w.load.Value(key) == nil && !w.who.isPartitionedBy(key)
}

// noteRead notes the hidden context keys that GORM's callbacks ask for in a kind of query. If there is no room to
// check that kind later, the keys are assumed to matter. It holds no lock while the callbacks run, since a callback
// may make a read of its own.
func (w *tenancyWatch) noteRead(read readpath.Read) {
	if !w.addRead(read) {
		return
	}
	for _, v := range w.askedFor(read) {
		if w.isHidden(v.key) {
			canBeChecked := w.asked.noteRead(read)
			w.note(v.key, fmt.Sprint(read.Model, read.Table, read.Rows), !canBeChecked)
		}
	}
}

// addRead records a kind of query, and reports whether it is new in this load.
func (w *tenancyWatch) addRead(read readpath.Read) (isNew bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	isNew = !slices.Contains(w.reads, read)
	if isNew {
		w.reads = append(w.reads, read)
	}
	return isNew
}

// notePartition notes a context key that the Partition of a nested lookup has read. If hidden, such a key always
// matters.
func (w *tenancyWatch) notePartition(key any) {
	if w.isHidden(key) {
		w.note(key, "Partition", true)
	}
}

// note records that asker, which is a kind of query or a Partition, has asked for a context key. If matters is set,
// callers that have a value under the key go past the cache from then on.
func (w *tenancyWatch) note(key any, asker string, matters bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	name := keytext.Digest(nameOf(key) + asker)[:nameLength]
	if slices.Contains(w.names, name) {
		return
	}
	w.names = append(w.names, name)
	w.asked.note(key)
	for _, k := range *w.asked.keys.Load() {
		if k.key == key && matters {
			k.matters.Store(true)
		}
	}
	w.asked.addKnown(name)
}

// askedFor returns the context keys that GORM's callbacks ask for in a kind of query, except the keys that every
// load has, such as the trace span's. Mostly there are none, and that is remembered so that the SQL is not built
// again.
func (w *tenancyWatch) askedFor(read readpath.Read) []contextValue {
	quiet := w.asked.quiet.Load()
	if slices.Contains(*quiet, read) {
		return nil
	}
	_, asked := w.env.buildSQL(read, w.who.values)
	isInEveryLoad := func(v contextValue) bool { return !w.isHidden(v.key) && !w.who.isPartitionedBy(v.key) }
	asked = slices.DeleteFunc(asked, isInEveryLoad)
	if len(asked) == 0 && len(*quiet) < maxQueryKinds {
		w.asked.quiet.CompareAndSwap(quiet, appended(*quiet, read))
	}
	return asked
}

// tellHandlerOfTenancy is called after a read that a page's handler has made. It tells the page's load which
// context keys the lookup's Partition reads, and which kinds of query its loads make, since a hit runs no callback
// that would show that.
func (rd *reader[V, K]) tellHandlerOfTenancy(who caller) {
	for _, v := range who.values {
		who.parent.Handler.OnPartition(v.key)
	}
	if rd.asked == nil {
		return
	}
	for _, read := range *rd.asked.reads.Load() {
		who.parent.Handler.OnRead(read)
	}
}

// TenancyError returns an error if a value in a caller's context would have changed what the handler has read. Call it
// before sending any page. Once it has returned an error, Get lets callers with such a value go past the cache.
func (p Pages[V]) TenancyError(ctx context.Context) error {
	p.lookup.checkCallbacks(ctx)
	return p.lookup.asked.mistakeIn(ctx)
}
