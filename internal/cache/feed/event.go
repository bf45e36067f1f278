package feed

import (
	"reflect"
	"slices"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
)

// Event is one piece of news on the feed. It is one of the types in this file.
type Event interface{ isEvent() }

type event struct{}

func (event) isEvent() {}

type (
	// Begin opens an intent, or adds to it.
	Begin struct {
		event
		depend.Opening
	}

	// End closes an intent, and says that all of it may have changed.
	End struct {
		event
		Intent string
	}

	// Cancel closes an intent that has changed nothing, or whose change an End has just given exactly.
	Cancel struct {
		event
		Intent string
	}

	// Added has keys for filters. It comes before the end of the intent that covers them.
	Added struct {
		event
		invalidate.NewKeys
	}

	// Reset invalidates the whole cache.
	Reset struct {
		event
		Incarnation string
	}

	// Declare adds needs to the catalog, or keeps them there.
	Declare struct {
		event
		Needs []depend.Need
	}

	// Retire takes some out.
	Retire struct {
		event
		Needs []depend.Need
	}

	// WantHeartbeat says that an instance is waiting for the others' heartbeats.
	WantHeartbeat struct{ event }

	// WantSnapshot says that an instance would like one of a filter.
	WantSnapshot struct {
		event
		Filter invalidate.FilterName
	}

	// LogSaved says that an instance has saved a snapshot of its log.
	LogSaved struct{ event }
)

// kind is the encoding of one type of Event.
type kind struct {
	of     reflect.Type
	encode func(message []byte, e Event) []byte
	decode func(message string) (e Event, rest string, err error)
}

// kinds are known by their places, which are part of fleet.Protocol.
var kinds = []kind{
	kindOf[Begin](), kindOf[End](), kindOf[Cancel](), kindOf[Added](), kindOf[Reset](),
	kindOf[Declare](), kindOf[Retire](), kindOf[WantHeartbeat](), kindOf[WantSnapshot](), kindOf[LogSaved](),
}

func kindOf[E Event]() kind {
	c := codec.Must[E]()
	return kind{
		of: reflect.TypeFor[E](),
		encode: func(message []byte, e Event) []byte {
			typed, _ := e.(E)
			message, _ = c.Append(message, &typed) // no event refers to itself
			return message
		},
		decode: func(message string) (Event, string, error) {
			var e E
			rest, err := c.DecodeNext(message, &e)
			return e, rest, err
		},
	}
}

const (
	// Events share a message until it has this size, so that a small write is one message.
	sharedMessageBytes = 1024
	// itemsPerEvent bounds the size of a message, and so that of the feed.
	itemsPerEvent = 200
)

// encode starts each message with the protocol. Its events follow, each behind a byte for its kind.
func encode(events []Event) (messages [][]byte) {
	for _, e := range events {
		if len(messages) == 0 || len(messages[len(messages)-1]) >= sharedMessageBytes {
			messages = append(messages, append(make([]byte, 0, 256), fleet.Protocol...))
		}
		place := slices.IndexFunc(kinds, func(k kind) bool { return k.of == reflect.TypeOf(e) })
		last := &messages[len(messages)-1]
		*last = kinds[place].encode(append(*last, byte(place)), e)
	}
	return messages
}

// decode returns a message's events. It reports false for one that is not of this protocol.
func decode(message string) (events []Event, ok bool) {
	rest, ok := strings.CutPrefix(message, fleet.Protocol)
	for ok && rest != "" && int(rest[0]) < len(kinds) {
		e, next, err := kinds[rest[0]].decode(rest[1:])
		events, rest, ok = append(events, e), next, err == nil
	}
	if !ok || rest != "" {
		return nil, false
	}
	return events, true
}

// beginEvents opens an intent on a report's changes.
func beginEvents(intent string, r invalidate.Report) (events []Event) {
	add := func(c depend.Change) {
		events = append(events, Begin{Opening: depend.Opening{Intent: intent, Change: c, Slow: r.Slow}})
	}
	for _, c := range r.Changes {
		if c.Whole {
			add(c)
		}
		for rows := range slices.Chunk(c.Rows, itemsPerEvent) {
			add(depend.Change{Table: c.Table, Aspects: c.Aspects, Rows: rows})
		}
	}
	return events
}

// endEvents reports what has committed as an intent of its own, so that every log records all of it at once.
// It cancels some others before that ends.
func endEvents(intent string, committed invalidate.Report, others ...string) []Event {
	events := beginEvents(intent, committed)
	for _, added := range committed.Keys {
		if added.Unknown {
			events = append(events, Added{NewKeys: invalidate.NewKeys{Filter: added.Filter, Unknown: true}})
		}
		for keys := range slices.Chunk(added.Keys, itemsPerEvent) {
			events = append(events, Added{NewKeys: invalidate.NewKeys{Filter: added.Filter, Keys: keys}})
		}
	}
	for _, other := range others {
		events = append(events, Cancel{Intent: other})
	}
	return append(events, End{Intent: intent}) // in the last message, for openAhead
}
