package feed

import (
	"context"
	"strings"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/depend"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// The fleet's state is a hash beside the stream, which holds what must outlast the feed's messages. Besides its
// members' marks, it has these fields:
//
//	incarnation    that of the last Reset
//	intent:<name>  the invalidate.Report of an open intent, which is its commit record
//	need:<need>    the ID of the message that has declared it
//	lease          the latest check of the feed; see lease.go
//	lease:other    the latest by another instance than that one's
const intentField, needField = "intent:", "need:"

var reports = codec.Must[invalidate.Report]()

// field is a change to one of those. An empty value deletes it.
type field struct{ name, value string }

// firstID is the value that gives a field the ID of its message, unless it has one.
const firstID = "*"

type state struct {
	incarnation string
	intents     map[string]invalidate.Report
	needs       map[depend.Need]depend.Position
}

func (f *Feed) readState() (state, error) {
	s := state{intents: map[string]invalidate.Report{}, needs: map[depend.Need]depend.Position{}}
	cmd := f.conn.Build().HGetAll(context.Background(), f.cfg.Heartbeat.Member.StateKey())
	if err := f.conn.Aside(0, cmd); err != nil {
		return s, err
	}
	s.incarnation = cmd.Val()[fleet.IncarnationField]
	for name, value := range cmd.Val() {
		var record invalidate.Report
		var need depend.Need
		if intent, ok := strings.CutPrefix(name, intentField); ok && reports.Decode(value, &record) == nil {
			s.intents[intent] = record
		} else if text, ok := strings.CutPrefix(name, needField); ok && needCodec.Decode(text, &need) == nil {
			s.needs[need] = positionOf(stream.ID(value))
		}
	}
	return s, nil
}
