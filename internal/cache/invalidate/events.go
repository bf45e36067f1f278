package invalidate

import (
	"iter"
	"slices"
	"strings"
)

// Event is news for what instances hold in process, which the store cannot
// invalidate: filters and near caches. Events travel on the change feed.
type Event struct {
	Kind  EventKind
	Scope string // for Added, KeysLost and WantSnapshot
	Keys  []string
}

// EventKind is the first word of an event. A reader skips a kind that it does not know.
type EventKind string

// The kinds.
const (
	Changed       EventKind = "changed" // Keys are version keys that were deleted
	Added         EventKind = "added"   // Keys are new keys of the scope
	KeysLost      EventKind = "lost"    // the scope has new keys that nobody knows
	Flushed       EventKind = "all"     // anything may have changed
	WantSnapshot  EventKind = "want"    // an instance would like a snapshot of the scope's filter
	WantHeartbeat EventKind = "beat"    // an instance is waiting for the others' heartbeats
)

const (
	wordsPerLine = 200
	// Lines share a message up to this size, so that a small change is one message.
	sharedMessageBytes = 1024
)

// EncodeEvents returns the feed's messages for events. Each is lines of words,
// and is of bounded size.
func EncodeEvents(events ...Event) (messages []string) {
	add := func(line string) {
		if last := len(messages) - 1; last >= 0 && len(messages[last])+len(line) < sharedMessageBytes {
			messages[last] += "\n" + line
		} else {
			messages = append(messages, line)
		}
	}
	for _, e := range events {
		head := strings.TrimSuffix(string(e.Kind)+" "+e.Scope, " ")
		if len(e.Keys) == 0 {
			add(head)
		}
		for words := range slices.Chunk(e.Keys, wordsPerLine) {
			add(head + " " + strings.Join(words, " "))
		}
	}
	return messages
}

// DecodeEvents yields the events of one message.
func DecodeEvents(message string) iter.Seq[Event] {
	return func(yield func(Event) bool) {
		for line := range strings.SplitSeq(message, "\n") {
			words := strings.Split(line, " ")
			e := Event{Kind: EventKind(words[0]), Keys: words[1:]}
			if e.Kind != Changed && len(e.Keys) > 0 {
				e.Scope, e.Keys = e.Keys[0], e.Keys[1:]
			}
			if !yield(e) {
				return
			}
		}
	}
}
