// Package stream is a change feed on a Redis stream, whose followers notice gaps.
//
// Pub/sub would be simpler, but it loses events in silence:
//
//  1. A subscriber's connection breaks.
//  2. An event is published.
//  3. The client subscribes again, and never learns that it missed one.
//
// Here every event carries the ID of the event before it, and a head key holds the ID
// of the last. A follower has missed something if the next event's predecessor is not
// the follower's position, or if the stream does not lead to the head: the stream was
// trimmed, lost or rolled back. The follower then has its owner rebuild its state.
// Only about the last 10,000 events are kept.
//
// Start in feed.go, which publishes and reads events. follower.go has the loop that follows them.
package stream

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/breaker"
)

// ErrGap says that events are missing.
var ErrGap = errors.New("feed: events are missing")

// Lua defines the function publish(event), which appends an event and returns its ID, for a script
// whose first two keys are Feed.Keys.
//
// Its first write sets the head key to expire in a millisecond, and its last sets the head anew.
// That has two reasons. Redis lets a script that has written go on even when memory is full, which
// is safe because the stream is bounded. And a script that fails halfway leaves no head, so
// followers notice. A DEL would do both, but a Cluster that is moving the slot does not let a
// deleted key be set again.
//
// A stream that starts afresh would give its first event the sequence number 0 within the
// millisecond. The lost stream may have used the same ID, and its followers would then see no gap.
// So the first sequence number is made from the microsecond, which leaves room for 4,000 events in
// each microsecond.
const Lua = `
local function publish(event)
  local prev = redis.pcall('GET', KEYS[2])
  if type(prev) ~= 'string' then prev = '' end
  redis.call('PEXPIRE', KEYS[2], 1)
  local id = '*'
  if prev == '' then
    redis.call('DEL', KEYS[1])
    local now = redis.call('TIME')
    id = string.format('%d%03d-%d', now[1], math.floor(now[2] / 1000), (now[2] % 1000 + 1) * 4000)
  end
  id = redis.call('XADD', KEYS[1], 'MAXLEN', '~', 10000, id, 'p', prev, 'e', event)
  redis.call('SET', KEYS[2], id)
  return id
end
`

// Commands lists the Redis commands that a feed uses; see redisconn.Needs.
const Commands = "GET MGET PEXPIRE SET TIME XADD XREAD "

var publishScript = redisconn.NewScript(Lua + `return publish(ARGV[1])`)

// pageSize is the most events that one read returns.
const pageSize = 500

// ID is a position in a feed. The empty ID is no position.
type ID string

func (id ID) compare(other ID) int {
	ms, seq := id.parts()
	otherMS, otherSeq := other.parts()
	return cmp.Or(cmp.Compare(ms, otherMS), cmp.Compare(seq, otherSeq))
}

func (id ID) parts() (ms, seq uint64) {
	before, after, _ := strings.Cut(string(id), "-")
	ms, _ = strconv.ParseUint(before, 10, 64)
	seq, _ = strconv.ParseUint(after, 10, 64)
	return ms, seq
}

// Ordinal returns a number that grows with the ID, and is 0 for the empty one.
func (id ID) Ordinal() uint64 {
	ms, seq := id.parts()
	return ms<<22 + seq // milliseconds fit in 42 bits until the year 2109
}

// Feed is an ordered log of events in Redis, which any instance may append to and follow. It is
// safe for concurrent use.
type Feed struct {
	conn         *redisconn.Conn
	stream, head string
}

// New returns the feed whose keys start with base, which must hold a hash tag.
func New(conn *redisconn.Conn, base string) *Feed {
	return &Feed{conn: conn, stream: base + ":feed", head: base + ":head"}
}

// Keys returns the keys that Lua needs, followed by more.
func (f *Feed) Keys(more ...string) []string {
	return append([]string{f.stream, f.head}, more...)
}

// Publish appends events, and returns the ID of the last.
func (f *Feed) Publish(events ...string) (ID, error) {
	cmds := make([]*redis.Cmd, len(events))
	for i, event := range events {
		cmds[i] = publishScript.Cmd(f.Keys(), event)
	}
	if err := f.conn.Run(publishScript, cmds...); err != nil || len(cmds) == 0 {
		return "", err
	}
	id, err := cmds[len(cmds)-1].Text()
	return ID(id), err
}

// Head returns the ID of the latest event, or "" if the feed is lost.
func (f *Feed) Head() (ID, error) {
	var head [1]string
	err := f.conn.Get([]string{f.head}, head[:])
	return ID(head[0]), err
}

// Oldest returns the ID of the first event that is still kept, or "" if there is none.
func (f *Feed) Oldest(ctx context.Context) (ID, error) {
	messages, err := f.read(ctx, "0", 0)
	if len(messages) == 0 {
		return "", err
	}
	return ID(messages[0].ID), nil
}

// Replay calls apply for every event after from, in order, at least up to the present head. It
// returns ErrGap if any of those events is missing.
func (f *Feed) Replay(ctx context.Context, from ID, apply func(id ID, event string)) error {
	head, err := f.Head()
	if err != nil {
		return err
	}
	for reached := from == head; !reached; {
		messages, err := f.read(ctx, from, 0)
		if err != nil {
			return err
		}
		if len(messages) == 0 {
			return ErrGap
		}
		from, err = walk(from, messages, apply)
		if err != nil {
			return err
		}
		reached = from.compare(head) >= 0
	}
	return nil
}

// read returns up to pageSize messages that come after an ID. If there are none and block is
// positive, it waits that long for one.
func (f *Feed) read(ctx context.Context, after ID, block time.Duration) ([]redis.XMessage, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	args := &redis.XReadArgs{Streams: []string{f.stream, string(after)}, Count: pageSize, Block: -1}
	if block > 0 {
		args.Block = block
	}
	cmd := f.conn.Build().XRead(ctx, args)
	err := f.conn.DoUnbatched(block, cmd)
	switch {
	case errors.Is(err, redis.Nil):
		return nil, nil
	case block > 0 && errors.As(err, new(breaker.Timeout)):
		// The blocking read was late. That counts as a refusal only if it held events back.
		missed, readErr := f.read(ctx, after, 0)
		if len(missed) > 0 { // the connection had gone silent
			f.conn.Refused(err)
		}
		return missed, readErr
	case redis.HasErrorPrefix(err, "WRONGTYPE") || redis.HasErrorPrefix(err, "Invalid stream ID"):
		// Something has overwritten one of the feed's keys. Delete the head, so that the next
		// publish starts the feed afresh.
		deleteErr := f.conn.Do(redisconn.Cmd(1, "del", f.head))
		return nil, errors.Join(ErrGap, deleteErr)
	case err != nil:
		return nil, err
	}
	return cmd.Val()[0].Messages, nil
}

// walk applies the messages that follow the position at, and returns the new position. It stops
// with ErrGap at a message whose predecessor is not the position. An empty event only moves the
// position.
func walk(at ID, messages []redis.XMessage, apply func(ID, string)) (ID, error) {
	for _, m := range messages {
		if prev, _ := m.Values["p"].(string); ID(prev) != at {
			return at, ErrGap
		}
		if event, _ := m.Values["e"].(string); event != "" {
			apply(ID(m.ID), event)
		}
		at = ID(m.ID)
	}
	return at, nil
}
