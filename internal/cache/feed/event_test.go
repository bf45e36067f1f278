package feed

import (
	"reflect"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// The lease and the log are tested with whole instances, in package cache.

var oneOfEach = []Event{
	Begin{Opening: depend.Opening{
		Intent: "a", Change: depend.Change{Table: "items", Rows: []depend.Rows{7}}, Slow: true,
	}},
	End{Intent: "a"},
	Cancel{Intent: "b"},
	Added{NewKeys: invalidate.NewKeys{Filter: "items:id", Keys: []string{"a b|\x00"}}},
	Reset{Incarnation: "i"},
	Declare{Needs: []depend.Need{{Table: "items"}}},
	Retire{Needs: []depend.Need{{Role: depend.GiveKeys, Table: "items", Column: "id"}}},
	WantHeartbeat{},
	WantSnapshot{Filter: "items:id"},
	LogSaved{},
}

func TestEveryKindOfEventComesBackAsItWasSent(t *testing.T) {
	messages := encode(oneOfEach)
	got, ok := decode(string(messages[0]))
	if !ok || len(messages) != 1 || len(got) != len(kinds) || !reflect.DeepEqual(got, oneOfEach) {
		t.Errorf("%d messages: %+v", len(messages), got)
	}
}

func TestLargeChangeComesWholeInBoundedMessages(t *testing.T) {
	var sent, got []string
	for n := range 5000 {
		sent = append(sent, strconv.Itoa(n))
	}
	committed := invalidate.Report{Keys: []invalidate.NewKeys{{Filter: "items:id", Keys: sent}}}
	for _, message := range encode(endEvents("a", committed)) {
		if len(message) > 3*sharedMessageBytes {
			t.Errorf("a message of %d bytes", len(message))
		}
		events, _ := decode(string(message))
		for _, e := range events {
			added, _ := e.(Added)
			got = append(got, added.Keys...)
		}
	}
	if !slices.Equal(got, sent) {
		t.Errorf("%d keys", len(got))
	}
}

func TestEndThatIsOpenedAheadOfItsLastMessageLeavesNoIntentOpen(t *testing.T) {
	committed := invalidate.Report{Changes: []depend.Change{{Table: "items", Whole: true}}}
	events := endEvents("a", committed, slices.Repeat([]string{"another intent"}, 200)...)
	f, messages := New(Config{}), encode(events)
	log := f.view.Load().Log
	for i, message := range messages {
		id := stream.ID("1-" + strconv.Itoa(i))
		if i == len(messages)-1 {
			f.openAhead(id, events)
		}
		part, _ := decode(string(message))
		applyTo(log, positionOf(id), part...)
	}
	if open := log.OpenedBefore(time.Now().Add(time.Hour)); len(messages) < 2 || len(open) > 0 {
		t.Errorf("after %d messages, %v are open", len(messages), open)
	}
}

func TestMessageOfAnotherProtocolIsNotUnderstood(t *testing.T) {
	whole := string(encode(oneOfEach)[0])
	for _, message := range []string{
		"",
		"added items:id 7",
		"2." + whole[2:],
		whole[:len(whole)-1],
		whole + "x",
		fleet.Protocol + "\xff\x00\x00\x00\x00",
	} {
		if _, ok := decode(message); ok {
			t.Errorf("%q was understood", message)
		}
	}
}
