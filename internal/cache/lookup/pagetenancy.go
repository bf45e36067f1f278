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

// A page's handler gets none of its caller's context values, and one that asks for a value just does without. But
// a GORM callback that finds no tenant reads every tenant's rows, and so does a lookup whose Partition finds
// none. So the keys that those two ask for are noted, and are checked as in tenancy.go. There are no trials,
// which would run the handler many times.
//
// A handler may read other tables for another URL. So an entry names what was asked in its own load, and
// for which kind of query. An instance that does not know all that loads the same page to learn it.

// tenancyWatch is that of one load. It is safe for concurrent use.
type tenancyWatch struct {
	env   *Env
	asked *askedKeys
	who   caller
	load  context.Context

	mu    sync.Mutex // guards the fields below
	reads []readpath.Read
	names []string
}

// watchHandler makes a load that of a handler. It returns a function that gives the entry's Asked.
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

// noteRead runs GORM's callbacks, and so holds no lock: one of those may make a read of its own.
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

func (w *tenancyWatch) addRead(read readpath.Read) (isNew bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	isNew = !slices.Contains(w.reads, read)
	if isNew {
		w.reads = append(w.reads, read)
	}
	return isNew
}

func (w *tenancyWatch) notePartition(key any) {
	if w.isHidden(key) {
		w.note(key, "Partition", true)
	}
}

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

// askedFor returns the keys that GORM's callbacks ask for in a kind of query, but for those that every load
// has, such as the trace span's. Mostly there are none, which is remembered.
func (w *tenancyWatch) askedFor(read readpath.Read) []contextValue {
	quiet := w.asked.quiet.Load()
	if slices.Contains(*quiet, read) {
		return nil
	}
	_, asked := w.env.buildSQL(read, w.who.values)
	isInEveryLoad := func(v contextValue) bool { return !w.isHidden(v.key) && !w.who.isPartitionedBy(v.key) }
	asked = slices.DeleteFunc(asked, isInEveryLoad)
	if len(asked) == 0 && len(*quiet) < maxReads {
		w.asked.quiet.CompareAndSwap(quiet, with(*quiet, read))
	}
	return asked
}

// tellHandlerOfTenancy follows a read that a page's handler has made, which may have been a hit.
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

// Mistake returns an error if a value in a caller's context would have changed what the handler has read.
// Ask it before any page is sent. Once it has failed, Get lets such callers go past the cache.
func (p Pages[V]) Mistake(ctx context.Context) error {
	p.lookup.checkCallbacks(ctx)
	return p.lookup.asked.mistakeIn(ctx)
}
