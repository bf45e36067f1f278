package cacheaside

import (
	"context"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/replay"
)

const (
	maxAskedKeys = 32
	// trialRounds is how often a value must be seen to make a difference, so that chance does not pass for one.
	trialRounds = 3
	// trialPause follows a trial that the database has failed.
	trialPause = 10 * time.Second
)

// askedKeys catches a lookup that needs Policy.Partition and has none.
//
// A load's context has none of its caller's values. So a callback that scopes by tenant
// finds no tenant, and every tenant's rows are loaded. But a logger that wants a request's
// ID asks the context just the same, and does no harm. To tell the two apart:
//
//  1. Loads note the keys that they ask their context for.
//  2. The first caller that has a value under one of those runs a trial: it loads its key
//     with and without its values, and compares the SQL, the arguments and the results.
//  3. If they differ, every read that has such a value fails from then on, hit or miss.
type askedKeys struct {
	mu   sync.Mutex // held while keys is replaced
	keys atomic.Pointer[[]*askedKey]

	trying    chan struct{} // holds a value during a trial
	nextTrial atomic.Int64  // Unix milliseconds
	mistaken  atomic.Bool   // some key matters
}

type askedKey struct {
	key            any
	tried, matters atomic.Bool
}

func newAskedKeys() *askedKeys {
	a := &askedKeys{trying: make(chan struct{}, 1)}
	a.keys.Store(new([]*askedKey))
	return a
}

func (a *askedKeys) note(key any) {
	isNew := func() bool {
		keys := *a.keys.Load()
		return len(keys) < maxAskedKeys && !slices.ContainsFunc(keys, func(k *askedKey) bool { return k.key == key })
	}
	if _, own := key.(contextKey); own || !reflect.ValueOf(key).Comparable() || !isNew() {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if isNew() {
		a.keys.Store(new(append(slices.Clone(*a.keys.Load()), &askedKey{key: key})))
	}
}

// untriedIn returns the keys that a context has a value for and that have had no trial, or an error for one that matters.
func (a *askedKeys) untriedIn(ctx context.Context) (untried []*askedKey, err error) {
	for _, k := range *a.keys.Load() {
		switch tried, matters := k.tried.Load(), k.matters.Load(); {
		case tried && !matters, ctx.Value(k.key) == nil:
		case matters:
			return nil, fmt.Errorf("what it loads depends on the caller's context value %T(%[1]v), which a shared load does not get: set Policy.Partition to a function that reads it", k.key)
		default:
			untried = append(untried, k)
		}
	}
	return untried, nil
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
	for a := rd.asked; ; {
		untried, err := a.untriedIn(ctx)
		if err != nil {
			return &load.Error{Lookup: rd.source.name, Cause: err}
		}
		if len(untried) == 0 || time.Now().UnixMilli() < a.nextTrial.Load() {
			return nil
		}
		if who.holdsSlot(rd.cache.plugin) { // a trial in progress may be waiting for that
			rd.try(ctx, who, key, untried)
			continue
		}
		select {
		case a.trying <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		if untried, _ = a.untriedIn(ctx); len(untried) > 0 && time.Now().UnixMilli() >= a.nextTrial.Load() {
			rd.try(ctx, who, key, untried)
		}
		<-a.trying
	}
}

// try finds out whether the caller's values under some keys matter.
func (rd *reader[V, K]) try(ctx context.Context, who caller, key K, untried []*askedKey) {
	informed := who
	for _, k := range *rd.asked.keys.Load() {
		if value := ctx.Value(k.key); value != nil {
			informed.values = append(slices.Clip(informed.values), contextValue{k.key, value})
		}
	}
	matter, before := true, rd.transcribe(ctx, who, key)
	for round := 0; matter && round < trialRounds; round++ {
		with := rd.transcribe(ctx, informed, key)
		if before.undecided() || with.undecided() || before.Err != nil && with.Err != nil {
			rd.asked.nextTrial.Store(time.Now().Add(trialPause).UnixMilli())
			return
		}
		if matter = rd.differs(with, before, before); matter {
			after := rd.transcribe(ctx, who, key)
			matter, before = rd.differs(with, before, after), after
		}
	}
	for _, k := range untried {
		k.matters.Store(matter)
		k.tried.Store(true)
	}
	if matter && !rd.asked.mistaken.Swap(true) {
		_ = rd.purge() // so that other instances load it too, and find out; a failure is made good later
	}
}

// transcript is what one load has sent and found.
type transcript struct {
	load.Result
	sent map[string]int // counts each SQL text and each argument
}

func (t transcript) undecided() bool { return t.Err == load.ErrOverloaded || t.Err == load.ErrClosed } //nolint:errorlint // it has had no slot

var sqlComment = regexp.MustCompile(`(?s)/\*.*?\*/`) // which may hold a request's ID

func (rd *reader[V, K]) transcribe(ctx context.Context, who caller, key K) transcript {
	t := transcript{sent: map[string]int{}}
	var mu sync.Mutex // a loader may query side by side
	who.values = append(slices.Clip(who.values), contextValue{transcriptKey, func(sql string, args []any) {
		mu.Lock()
		defer mu.Unlock()
		for _, part := range append([]any{strings.Join(strings.Fields(sqlComment.ReplaceAllString(sql, "")), " ")}, args...) {
			_, text, _ := replay.CopyArgs(nil, []any{part})
			t.sent[string(text)]++
		}
	}})
	t.Result = rd.loader.Aside(rd.forLoad(ctx, who), key)
	return t
}

// differs reports whether a load lacks something that the loads before and after it
// agree on. What they do not agree on, such as the time, changes by itself.
func (rd *reader[V, K]) differs(t, before, after transcript) bool {
	for part, count := range before.sent {
		if t.sent[part] < min(count, after.sent[part]) {
			return true
		}
	}
	return rd.sameResult(before.Result, after.Result) && !rd.sameResult(before.Result, t.Result)
}
