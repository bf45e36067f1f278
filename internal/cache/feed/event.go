package feed

import (
	"encoding/binary"
	"reflect"
	"slices"
	"strings"
	"time"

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
		Extent      fleet.Reset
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

	// WantKeys asks some members to repeat the keys that they have added within a span; see package recall.
	WantKeys struct {
		event
		Request string
		Span    time.Duration
		Members []string
	}

	// KeysRepeated says that a member has done so.
	KeysRepeated struct {
		event
		Member   string
		Requests []string
	}
)

// kind is the encoding of one type of Event.
type kind struct {
	of     reflect.Type
	encode func(Event) []byte
	decode func(string) (Event, error)
}

// kinds are known by their places, which are part of fleet.Protocol.
var kinds = []kind{
	kindOf[Begin](), kindOf[End](), kindOf[Cancel](), kindOf[Added](), kindOf[Reset](),
	kindOf[WantHeartbeat](), kindOf[WantSnapshot](), kindOf[LogSaved](), kindOf[WantKeys](), kindOf[KeysRepeated](),
}

func kindOf[E Event]() kind {
	c := codec.Must[E]()
	return kind{
		of: reflect.TypeFor[E](),
		encode: func(e Event) []byte {
			typed, _ := e.(E)
			encoded, _ := c.Append(make([]byte, 0, 128), &typed) // no event refers to itself
			return encoded
		},
		decode: func(encoded string) (Event, error) {
			var e E
			err := c.Decode(encoded, &e)
			return e, err
		},
	}
}

const (
	// Events share a message up to this size, so that a small write is one message.
	sharedMessageBytes = 1024
	// itemsPerEvent bounds the size of a message, and so that of the feed.
	itemsPerEvent = 200
	// A message starts with the protocol. Each event follows with its kind and the 4 bytes of its length.
	eventHeader = 5
)

func encode(events []Event) (messages [][]byte) {
	for _, e := range events {
		place := slices.IndexFunc(kinds, func(k kind) bool { return k.of == reflect.TypeOf(e) })
		body := kinds[place].encode(e)
		if len(messages) == 0 || len(messages[len(messages)-1])+len(body) > sharedMessageBytes {
			messages = append(messages, append(make([]byte, 0, 256), fleet.Protocol...))
		}
		last := &messages[len(messages)-1]
		*last = binary.LittleEndian.AppendUint32(append(*last, byte(place)), uint32(len(body)))
		*last = append(*last, body...)
	}
	return messages
}

// decode returns a message's events. It reports false for one that is not of this protocol.
func decode(message string) (events []Event, ok bool) {
	rest, ok := strings.CutPrefix(message, fleet.Protocol)
	for ok && len(rest) >= eventHeader {
		place, length := int(rest[0]), int(binary.LittleEndian.Uint32([]byte(rest[1:eventHeader])))
		rest = rest[eventHeader:]
		if place >= len(kinds) || length > len(rest) {
			return nil, false
		}
		e, err := kinds[place].decode(rest[:length])
		if err != nil {
			return nil, false
		}
		events, rest = append(events, e), rest[length:]
	}
	return events, ok && rest == ""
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

// AddedEvents returns those that tell filters of some keys.
func AddedEvents(all ...invalidate.NewKeys) (events []Event) {
	for _, added := range all {
		if added.Unknown {
			events = append(events, Added{NewKeys: invalidate.NewKeys{Filter: added.Filter, Unknown: true}})
		}
		for keys := range slices.Chunk(added.Keys, itemsPerEvent) {
			events = append(events, Added{NewKeys: invalidate.NewKeys{Filter: added.Filter, Keys: keys}})
		}
	}
	return events
}
