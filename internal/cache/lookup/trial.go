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

// trialRounds is how often a value must be seen to make a difference, so that chance does not pass for one.
const trialRounds = 3

// finding is what a trial says of some context values; see tenancy.go.
type finding int

const (
	undecided finding = iota
	harmless
	// callersTransaction is no mistake: a lookup is meant to read committed data.
	callersTransaction
	changesTheLoad
)

// trial loads a key with and without some of its caller's values, in turn.
func (rd *reader[V, K]) trial(ctx context.Context, who caller, key K, values []contextValue) finding {
	informed := who
	informed.values = slices.Concat(who.values, values)
	before := rd.transcribe(ctx, who, key)
	for range trialRounds {
		with := rd.transcribe(ctx, informed, key)
		switch {
		case before.incomplete || with.incomplete || before.Err != nil && with.Err != nil:
			return undecided
		case with.inTransaction && !before.inTransaction:
			return callersTransaction
		case !rd.differs(with, before, before):
			return harmless
		}
		after := rd.transcribe(ctx, who, key)
		if !after.incomplete && !rd.differs(with, before, after) {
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
	incomplete    bool // it has had no slot, or was cut short
}

var sqlComment = regexp.MustCompile(`(?s)/\*.*?\*/`) // which may hold a request's ID

func (rd *reader[V, K]) transcribe(ctx context.Context, who caller, key K) transcript {
	t := transcript{sent: map[string]int{}}
	var mu sync.Mutex // a loader may query side by side
	ended := false    // a goroutine of its own may go on
	who.values = append(slices.Clip(who.values), contextValue{transcriptKey, func(query readpath.Sent) {
		mu.Lock()
		defer mu.Unlock()
		if ended {
			return
		}
		t.inTransaction = t.inTransaction || query.InTransaction
		for _, part := range append([]any{strings.Join(strings.Fields(sqlComment.ReplaceAllString(query.SQL, "")), " ")}, query.Args...) {
			_, text, _ := replay.CopyArgs(nil, []any{part})
			t.sent[string(text)]++
		}
	}})
	until, cancel := endingWith(rd.env.Coordinator.Tasks.Context(), ctx)
	defer cancel()
	t.Result = rd.loader.Aside(until, rd.forLoad(ctx, who, nil), key)
	mu.Lock()
	defer mu.Unlock()
	ended = true
	t.incomplete = until.Err() != nil || ctx.Err() != nil || errors.Is(t.Err, load.ErrOverloaded)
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
	return rd.agree(before.Result, after.Result, readset.Fixed) && !rd.agree(before.Result, t.Result, readset.Fixed)
}
