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

// The fleet's state is a hash beside the stream, which holds what must outlast the feed's messages. Besides the
// members' marks (see fleet.Member), it has these fields:
//
//	incarnation    the incarnation of the last Reset
//	intent:<name>  the invalidate.Report of an open intent, which is its commit record
//	need:<need>    the ID of the message that first declared the need
//	lease          the name of the latest check of the feed; see lease.go
//	lease:other    the name of the latest check by any instance but the one that made the check in "lease"
const intentField, needField = "intent:", "need:"

var reports = codec.Must[invalidate.Report]()

// field is a change to one field of the state. An empty value deletes the field.
type field struct{ name, value string }

// firstID is a special value for a field. It sets the field to the ID of the published message, unless the field
// already has a value.
const firstID = "*"

// state is the decoded state hash.
type state struct {
	incarnation string
	intents     map[string]invalidate.Report
	needs       map[depend.Need]depend.Position
}

// readState reads the state hash. It skips the fields that it cannot decode.
func (f *Feed) readState() (state, error) {
	s := state{intents: map[string]invalidate.Report{}, needs: map[depend.Need]depend.Position{}}
	cmd := f.conn.Build().HGetAll(context.Background(), f.cfg.Heartbeat.Member.StateKey())
	if err := f.conn.DoUnbatched(0, cmd); err != nil {
		return s, err
	}
	s.incarnation = cmd.Val()[fleet.IncarnationField]
	for name, value := range cmd.Val() {
		if intent, isIntent := strings.CutPrefix(name, intentField); isIntent {
			var record invalidate.Report
			if err := reports.Decode(value, &record); err == nil {
				s.intents[intent] = record
			}
		}
		if encoded, isNeed := strings.CutPrefix(name, needField); isNeed {
			var need depend.Need
			if err := needCodec.Decode(encoded, &need); err == nil {
				s.needs[need] = positionOf(stream.ID(value))
			}
		}
	}
	return s, nil
}
