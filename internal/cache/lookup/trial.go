package lookup

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/ginshield/ginshield/internal/cache/load"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/readset"
	"github.com/ginshield/ginshield/internal/gormwatch/readpath/replay"
)

// trialRounds is how often a value must be seen to make a difference, so that chance is not taken for a difference.
const trialRounds = 3

// finding is what a trial says of some context values; see tenancy.go.
type finding int

const (
	// undecided says that the loads have failed, or were cut short.
	undecided finding = iota
	// harmless says that the values make no difference.
	harmless
	// callersTransaction says that the values put the load in the caller's transaction. That is no mistake: a lookup
	// is meant to read committed data.
	callersTransaction
	// changesTheLoad says that the values change the SQL, its arguments or the result.
	changesTheLoad
)

// trial loads a key alternately without and with some of its caller's context values, and says whether the values
// make a difference.
func (rd *reader[V, K]) trial(ctx context.Context, who caller, key K, values []contextValue) finding {
	informed := who
	informed.values = slices.Concat(who.values, values)
	before := rd.transcribe(ctx, who, key)
	for range trialRounds {
		given := rd.transcribe(ctx, informed, key)
		switch {
		case before.incomplete || given.incomplete || before.Err != nil && given.Err != nil:
			return undecided
		case given.inTransaction && !before.inTransaction:
			return callersTransaction
		case !rd.differs(given, before, before):
			return harmless
		}
		after := rd.transcribe(ctx, who, key)
		if !after.incomplete && !rd.differs(given, before, after) {
			return harmless
		}
		before = after
	}
	if before.incomplete {
		return undecided
	}
	return changesTheLoad
}

// transcript is what one load has sent and found.
type transcript struct {
	load.Result
	sent          map[string]int // counts each SQL text and each argument
	inTransaction bool
	incomplete    bool // the load has got no slot, or was cut short
}

// sqlComment matches a comment. Comparisons of SQL leave comments out, since one may hold a request's ID.
var sqlComment = regexp.MustCompile(`(?s)/\*.*?\*/`)

// transcribe loads a key without sharing or caching the result, and records the SQL and the arguments that the load
// sends.
func (rd *reader[V, K]) transcribe(ctx context.Context, who caller, key K) transcript {
	t := transcript{sent: map[string]int{}}
	var mu sync.Mutex // guards t and ended, since a loader may run queries concurrently
	ended := false    // a goroutine that the loader has started may outlive the load
	who.values = append(slices.Clip(who.values), contextValue{transcriptKey, func(query readpath.Sent) {
		mu.Lock()
		defer mu.Unlock()
		if ended {
			return
		}
		t.inTransaction = t.inTransaction || query.InTransaction
		words := strings.Fields(sqlComment.ReplaceAllString(query.SQL, ""))
		for _, part := range append([]any{strings.Join(words, " ")}, query.Args...) {
			_, text, _ := replay.CopyArgs(nil, []any{part})
			t.sent[string(text)]++
		}
	}})
	until, cancel := endingWith(rd.env.Coordinator.Tasks.Context(), ctx)
	defer cancel()
	t.Result = rd.loader.LoadUncached(until, rd.forLoad(ctx, who, nil), key)
	mu.Lock()
	defer mu.Unlock()
	ended = true
	t.incomplete = until.Err() != nil || ctx.Err() != nil || errors.Is(t.Err, load.ErrOverloaded)
	return t
}

// differs reports whether the load t lacks some SQL, argument or result that the loads before and after it agree
// on. What those two do not agree on, such as the time, changes by itself and is ignored.
func (rd *reader[V, K]) differs(t, before, after transcript) bool {
	for part, count := range before.sent {
		if t.sent[part] < min(count, after.sent[part]) {
			return true
		}
	}
	return rd.agree(before.Result, after.Result, readset.Fixed) && !rd.agree(before.Result, t.Result, readset.Fixed)
}
