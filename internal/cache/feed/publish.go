package feed

import (
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/cache/codec"
	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// The fleet's state is a hash beside the stream. Besides its members' marks, it has these fields:
//
//	incarnation    that of the last Reset
//	intent:<name>  the invalidate.Report of an open intent, which is its commit record
//	lease          the latest check of the feed; see lease.go
//	lease:other    the latest by another instance than that one's
//
// So an instance that has not heard an intent begin can still know of it, and can end it if its writer has died.
const intentField = "intent:"

var reports = codec.Must[invalidate.Report]()

// publishScript appends messages, and sets or with an empty value deletes some fields of the state. It returns the
// last message's ID, the member's next mark or 0 if Redis has lost that, and the latest check by any other member.
var publishScript = redisconn.NewScript(stream.Lua + `
local state, member, markField, confirmed, firstMessage = KEYS[3], ARGV[1], ARGV[2], tonumber(ARGV[3]), 5 + ARGV[4]
local id
for i = firstMessage, #ARGV do id = publish(ARGV[i]) end
for i = 5, firstMessage - 1, 2 do
  if ARGV[i + 1] == '' then redis.call('HDEL', state, ARGV[i]) else redis.call('HSET', state, ARGV[i], ARGV[i + 1]) end
end

local mark, lease, otherLease = unpack(redis.call('HMGET', state, markField, 'lease', 'lease:other'))
mark = confirmed > 0 and (tonumber(mark) or 0) >= confirmed and mark + 1 or 0
if mark > 0 then redis.call('HSET', state, markField, string.format('%.0f', mark)) end
if not lease then -- it may have been lost while it ran
  lease = id
  redis.call('HSET', state, 'lease', lease)
end
return {id, mark, string.sub(lease, 1, #member) == member and otherLease or lease}
`)

// field is one of the state's. An empty value deletes it.
type field struct{ name, value string }

// Begin implements invalidate.Channel.
func (f *Feed) Begin(via invalidate.Route, name string, r invalidate.Report) (invalidate.Receipt, error) {
	events := beginEvents(name, r)
	if f.conn == nil {
		return f.publish(via, events)
	}
	bounded := r.Bounded()
	record, _ := reports.Append(nil, &bounded) // it does not refer to itself
	return f.publish(via, events, field{intentField + name, string(record)})
}

// End implements invalidate.Channel. The change goes as an intent of its own, so that every log records all of it
// at once.
func (f *Feed) End(via invalidate.Route, committed invalidate.Report, names []string) (invalidate.Receipt, error) {
	exact := f.newName()
	events := append(beginEvents(exact, committed), AddedEvents(committed.Keys...)...)
	fields := make([]field, len(names))
	for i, name := range names {
		events, fields[i].name = append(events, Cancel{Intent: name}), intentField+name
	}
	return f.publish(via, append(events, End{Intent: exact}), fields...) // in the last message, for openAhead
}

// EndsLater implements invalidate.Channel.
func (f *Feed) EndsLater() bool { return f.conn != nil }

// Reset invalidates the whole cache, as background work.
func (f *Feed) Reset(extent fleet.Reset) error {
	e := Reset{Incarnation: keytext.Random()[:8], Extent: extent}
	_, err := f.publish(invalidate.InBackground, []Event{e}, field{fleet.IncarnationField, e.Incarnation})
	return err
}

// Send publishes events that are not about a write, as background work.
func (f *Feed) Send(events ...Event) error {
	_, err := f.publish(invalidate.InBackground, events)
	return err
}

// SendForeignReset has the instances of another protocol forget all that they hold in memory.
func (f *Feed) SendForeignReset(via invalidate.Route) error {
	_, err := stream.New(f.connFor(via), fleet.Base(f.conn.Prefix)).Publish(fleet.ForeignReset)
	return err
}

func (f *Feed) connFor(via invalidate.Route) *redisconn.Conn {
	if via == invalidate.InBackground {
		return f.conn
	}
	return f.cfg.Redis
}

// newName returns one that starts with the member's, and that no other call in the fleet returns.
func (f *Feed) newName() string {
	number := "#" + strconv.FormatUint(f.names.Add(1), 36)
	if f.conn == nil {
		return number
	}
	return f.cfg.Heartbeat.Member.ID + number
}

func (f *Feed) publish(via invalidate.Route, events []Event, fields ...field) (invalidate.Receipt, error) {
	if f.conn == nil || len(events) == 0 {
		f.applyInProcess(events)
		return invalidate.Receipt{Recorded: true}, nil
	}
	defer f.listener.Publishing(events)()
	member := f.cfg.Heartbeat.Member
	markField, confirmed := member.Mark()
	args := []any{member.ID, markField, confirmed, 2 * len(fields)}
	for _, field := range fields {
		args = append(args, field.name, field.value)
	}
	for _, message := range encode(events) {
		args = append(args, message)
	}
	sent := time.Now()
	cmd := publishScript.Cmd(f.stream.Keys(member.StateKey()), args...)
	if err := f.connFor(via).Run(publishScript, cmd); err != nil {
		return invalidate.Receipt{HeardAt: f.noteFailure(sent)}, err
	}
	reply, _ := cmd.Slice()
	id, _ := reply[0].(string)
	mark, _ := reply[1].(int64)
	lease, _ := reply[2].(string)
	member.Confirm(mark)
	if mark == 0 && confirmed > 0 {
		f.cfg.Heartbeat.Wake()
	}
	f.openAhead(stream.ID(id), events)
	return invalidate.Receipt{Recorded: mark > 0, HeardAt: f.leases.endOf(lease, time.Now())}, nil
}

func (f *Feed) applyInProcess(events []Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.position++
	f.apply(f.position, events)
}

// openAhead opens this instance's own intents in its log, without waiting for the follower to bring them. So a
// writer need not wait out its own lease. A log that replaces this one has no lease yet, and so will have them
// before it is used.
func (f *Feed) openAhead(at stream.ID, events []Event) {
	log := f.view.Load().log
	for _, e := range events {
		if begin, isBegin := e.(Begin); isBegin {
			log.OpenAhead(positionOf(at), begin.Opening)
		}
	}
}
