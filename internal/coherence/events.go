package coherence

import (
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/ginshield/ginshield/internal/cache/bloom"
	"github.com/ginshield/ginshield/internal/change"
)

// An event is lines of words. A line's first word says what it is, and a line
// of an unknown kind is skipped.
const (
	eventTokens = "changed" // tokens that near caches must drop
	eventKeys   = "added"   // a scope, and its new keys
	eventLost   = "lost"    // a scope that has new keys which nobody knows
	eventWant   = "want"    // a scope whose filter an instance would like a snapshot of
	eventAll    = "all"     // anything may have changed
	eventBeat   = "beat"    // an instance is waiting for the others' beats

	wordsPerEvent = 200
)

func events(set *change.Set) (events []string) {
	add := func(head string, words []string) {
		for part := range slices.Chunk(words, wordsPerEvent) {
			line := head + " " + strings.Join(part, " ")
			if last := len(events) - 1; last >= 0 && len(events[last])+len(line) < 1024 {
				events[last] += "\n" + line
			} else {
				events = append(events, line)
			}
		}
	}
	fresh, lost := set.Filters()
	for scope, keys := range fresh {
		add(eventKeys+" "+scope, keys)
	}
	for _, scope := range lost {
		add(eventLost, []string{scope})
	}
	if set.Near {
		add(eventTokens, set.Tokens())
	}
	return events
}

// broadcast sends events to the others, and applies them here without waiting
// for the follower. In that order: a snapshot that is loading replays the feed
// only as far as it then goes.
func (k *Keeper) broadcast(events ...string) (err error) {
	if k.feed != nil && len(events) > 0 {
		err = k.feed.Publish(events...)
	}
	for _, event := range events {
		k.apply(event)
	}
	return err
}

func eachLine(event string, visit func(kind, scope string, words []string)) {
	for line := range strings.SplitSeq(event, "\n") {
		words := strings.Split(line, " ")
		if kind := words[0]; len(words) > 1 && kind != eventTokens {
			visit(kind, words[1], words[2:])
		} else {
			visit(kind, "", words[1:])
		}
	}
}

func (k *Keeper) apply(event string) {
	eachLine(event, func(kind, scope string, words []string) {
		switch kind {
		case eventTokens:
			for _, token := range words {
				k.versions.of(token).Add(1)
			}
		case eventBeat:
			k.wake()
		case eventAll:
			k.versions.of(Epoch).Add(1)
			k.eachFilter("", (*bloom.Filter).Reset)
		case eventLost:
			k.eachFilter(scope, (*bloom.Filter).Reset)
		case eventWant:
			k.eachFilter(scope, (*bloom.Filter).Want)
		case eventKeys:
			k.eachFilter(scope, func(f *bloom.Filter) { f.Add(words) })
		}
	})
}

// eachFilter visits the filters of a scope, or all of them for "".
func (k *Keeper) eachFilter(scope string, visit func(*bloom.Filter)) {
	k.mu.Lock()
	filters := slices.Collect(maps.Values(k.filters[scope]))
	if scope == "" {
		for _, byKey := range k.filters {
			filters = slices.AppendSeq(filters, maps.Values(byKey))
		}
	}
	k.mu.Unlock()
	for _, f := range filters {
		visit(f)
	}
}

// versions stands in for tokens in process. A near-cache entry notes its
// tokens' counters before it reads the store, and holds while they are
// unchanged. Tokens that share a counter cost each other a miss, no more.
type versions [1 << 16]atomic.Uint32

var versionSeed = maphash.MakeSeed()

func (v *versions) of(token string) *atomic.Uint32 {
	return &v[maphash.String(versionSeed, token)%uint64(len(v))]
}

// Version returns a token's counter in process.
func (k *Keeper) Version(token string) *atomic.Uint32 { return k.versions.of(token) }
