package invalidate

import (
	"iter"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/depend"
)

// Event is news for what instances hold in process, which the store cannot
// invalidate: filters, near caches and the log of changes. Events travel on the change feed.
type Event struct {
	Kind  EventKind
	Scope string
	Keys  []string
	At    depend.Position // where it stands in the feed; not sent
}

// EventKind is the first word of an event. A reader skips a kind that it does not know.
type EventKind string

// The kinds.
const (
	Changed       EventKind = "changed" // Keys are version keys that were deleted
	Added         EventKind = "added"   // Keys are new keys of the scope
	KeysLost      EventKind = "lost"    // the scope has new keys that nobody knows
	Flushed       EventKind = "all"     // anything may have changed; see DataLost
	WantSnapshot  EventKind = "want"    // an instance would like a snapshot of the scope's filter
	WantHeartbeat EventKind = "beat"    // an instance is waiting for the others' heartbeats

	// For package recall.
	WantKeys     EventKind = "recall"   // the members in Keys are to announce their recent keys again
	KeysRepeated EventKind = "recalled" // the member that is the Scope has, for the requests in Keys

	// For package depend. Change reads the first two.
	Writing  EventKind = "writing"  // a write intent covers a change
	Written  EventKind = "written"  // its commit is over
	Finished EventKind = "finished" // the intent, which is the Scope, has ended
	LogSaved EventKind = "saved"    // an instance has saved a snapshot of its log
)

// DataLost is the Scope of a Flushed event whose only cause is that Redis lost data.
// Every writer is still accounted for, so filters may yet be proved complete.
const DataLost = "data"

func changedEvent(versions ...string) Event {
	return Event{Kind: Changed, Keys: versions}
}

// Change returns the content of a Writing or Written event.
func (e Event) Change() (intent string, brief bool, c depend.Change) {
	intent, aspects, _ := strings.Cut(e.Scope, ":")
	return intent, strings.HasPrefix(intent, briefIntent), depend.ParseChange(aspects, e.Keys)
}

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
			if len(e.Keys) > 0 && e.Kind != Changed {
				e.Scope, e.Keys = e.Keys[0], e.Keys[1:]
			}
			if !yield(e) {
				return
			}
		}
	}
}
