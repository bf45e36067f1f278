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

// Event is one item on the feed. It is one of the types in this file.
type Event interface{ isEvent() }

type event struct{}

func (event) isEvent() {}

type (
	// Begin opens an intent, or adds to it.
	Begin struct {
		event
		depend.Opening
	}

	// End closes an intent, and says that everything that the intent names may have changed.
	End struct {
		event
		Intent string
	}

	// Cancel closes an intent that has changed nothing, or whose change an End has just given exactly.
	Cancel struct {
		event
		Intent string
	}

	// Added carries new keys for filters. It comes before the End of the intent that covers those keys.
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

	// Retire takes needs out of the catalog.
	Retire struct {
		event
		Needs []depend.Need
	}

	// WantHeartbeat says that an instance is waiting for the others' heartbeats.
	WantHeartbeat struct{ event }

	// WantSnapshot asks the instances that have a complete filter to save a snapshot of it.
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

// kinds lists the types of event. A message identifies a type by its index here, so the order is part of
// fleet.Protocol.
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
			message, _ = c.Append(message, &typed) // only a cyclic value fails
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
	// itemsPerEvent is the most sets of rows, or keys, in one event. It bounds the size of a message, and so the
	// size of the feed.
	itemsPerEvent = 200
)

// encode packs events into messages. A message starts with fleet.Protocol. Its events follow, each behind a byte
// that gives its kind.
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

// decode returns a message's events. It reports false for a message that is not of this protocol.
func decode(message string) (events []Event, ok bool) {
	rest, ok := strings.CutPrefix(message, fleet.Protocol)
	if !ok {
		return nil, false
	}
	for rest != "" {
		if int(rest[0]) >= len(kinds) {
			return nil, false
		}
		e, next, err := kinds[rest[0]].decode(rest[1:])
		if err != nil {
			return nil, false
		}
		events = append(events, e)
		rest = next
	}
	return events, true
}

// beginEvents returns the events that open an intent on a report's changes.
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

// endEvents returns the events that publish a committed change. They open and end an intent of their own, so that
// every log records the whole change at once, however many messages it takes. The other intents are cancelled just
// before that End.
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
	// The End must be in the last message, since openAhead opens the intent unless the log has reached that message.
	return append(events, End{Intent: intent})
}
