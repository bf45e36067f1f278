package feed

import (
	"strconv"
	"time"

	"github.com/ginshield/ginshield/internal/cache/fleet"
	"github.com/ginshield/ginshield/internal/cache/invalidate"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

// publishScript appends messages to the stream, and sets some fields of the state. It returns the last message's
// ID, the member's new mark (see fleet.Member) or 0 if Redis has lost the mark, and the name of the latest check
// by any other member.
var publishScript = redisconn.NewScript(stream.Lua + `
local state, member, markField, confirmed, firstMessage = KEYS[3], ARGV[1], ARGV[2], tonumber(ARGV[3]), 5 + ARGV[4]
local id
for i = firstMessage, #ARGV do id = publish(ARGV[i]) end
for i = 5, firstMessage - 1, 2 do
  local name, value = ARGV[i], ARGV[i + 1]
  if value == '' then redis.call('HDEL', state, name)
  elseif value == '` + firstID + `' then redis.call('HSETNX', state, name, id)
  else redis.call('HSET', state, name, value) end
end

local mark, lease, otherLease = unpack(redis.call('HMGET', state, markField, 'lease', 'lease:other'))
mark = confirmed > 0 and (tonumber(mark) or 0) >= confirmed and mark + 1 or 0
if mark > 0 then redis.call('HSET', state, markField, string.format('%.0f', mark)) end
if not lease then -- Redis may have lost the name of a check whose lease still runs
  lease = id
  redis.call('HSET', state, 'lease', lease)
end
return {id, mark, string.sub(lease, 1, #member) == member and otherLease or lease}
`)

// Begin implements invalidate.Channel. It also stores the report in the state, so that another instance can end
// the intent if this one dies.
func (f *Feed) Begin(via invalidate.Route, name string, r invalidate.Report) (invalidate.Receipt, error) {
	events := beginEvents(name, r)
	if f.conn == nil {
		return f.publish(via, events)
	}
	bounded := r.Bounded()
	record, _ := reports.Append(nil, &bounded) // only a cyclic value fails
	return f.publish(via, events, field{intentField + name, string(record)})
}

// End implements invalidate.Channel.
func (f *Feed) End(via invalidate.Route, committed invalidate.Report, names []string) (invalidate.Receipt, error) {
	fields := make([]field, len(names))
	for i, name := range names {
		fields[i].name = intentField + name
	}
	return f.publish(via, endEvents(f.NewName(), committed, names...), fields...)
}

// EndsLater implements invalidate.Channel.
func (f *Feed) EndsLater() bool { return f.conn != nil }

// Reset invalidates the whole cache, as background work.
func (f *Feed) Reset() error {
	e := Reset{Incarnation: keytext.Random()[:8]}
	_, err := f.publish(invalidate.InBackground, []Event{e}, field{fleet.IncarnationField, e.Incarnation})
	return err
}

// Send publishes events that are not about a write, as background work.
func (f *Feed) Send(events ...Event) error {
	_, err := f.publish(invalidate.InBackground, events)
	return err
}

// SendForeignReset tells the instances of another protocol to forget all that they hold in memory.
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

// NewName implements invalidate.Channel. The name starts with this member's ID, which tells others whose it is.
func (f *Feed) NewName() string {
	return f.member + "/" + strconv.FormatUint(f.names.Add(1), 36)
}

// publish sends events and changes fields of the state, atomically and in one round trip. In process it applies
// the events at once.
func (f *Feed) publish(via invalidate.Route, events []Event, fields ...field) (invalidate.Receipt, error) {
	if f.conn == nil || len(events) == 0 {
		f.applyInProcess(events)
		return invalidate.Receipt{Recorded: true}, nil
	}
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
		leasesEnd := f.noteFailure(sent)
		return invalidate.Receipt{LeasesEndAt: leasesEnd}, err
	}
	reply, _ := cmd.Slice()
	id, _ := reply[0].(string)
	mark, _ := reply[1].(int64)
	lease, _ := reply[2].(string)
	member.Confirm(mark)
	if mark == 0 && confirmed > 0 { // Redis has lost data or dropped this member, which the heartbeat repairs
		f.cfg.Heartbeat.Wake()
	}
	f.openAhead(stream.ID(id), events)
	leasesEnd := f.leases.observe(lease, time.Now())
	return invalidate.Receipt{Recorded: mark > 0, LeasesEndAt: leasesEnd}, nil
}

func (f *Feed) applyInProcess(events []Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.position++
	f.apply(f.position, events)
}

// openAhead opens this instance's own intents in its log, without waiting for the follower to deliver them. So a
// writer need not wait out its own instance's lease. A log that replaces this one has no lease yet, and so will
// have reached the intents before it is used.
func (f *Feed) openAhead(at stream.ID, events []Event) {
	log := f.view.Load().Log
	for _, e := range events {
		if begin, isBegin := e.(Begin); isBegin {
			log.OpenAhead(positionOf(at), begin.Opening)
		}
	}
}
