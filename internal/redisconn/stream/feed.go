// Package stream is a change feed on a Redis stream, whose followers notice gaps.
//
// Pub/sub would be simpler, but it loses events in silence:
//
//  1. A subscriber's connection breaks.
//  2. An event is published.
//  3. The client subscribes again, and never learns that it missed one.
//
// Here every event names the one before it, and a head key names the last. A
// follower that meets another predecessor than its own position, or a head that it
// cannot reach, has missed something: the stream was trimmed, lost or rolled back.
// Its owner then starts afresh. Only about the last 10,000 events are kept.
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

// Lua defines publish(event) for a script whose first two keys are Feed.Keys.
// It starts by making the head expire, for two reasons. Redis lets a script that has
// written go on even when memory is full, and the stream is bounded. And a script that
// fails halfway leaves no head. A DEL would do both, but a Cluster that is moving the
// slot does not let a deleted key be set again.
//
// A stream that starts afresh would number its first event 0 within the millisecond,
// as the lost one may have done, and a follower of that one would see no gap. So
// the first number comes from the microsecond, which leaves room for 4,000 events in each.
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

// Commands lists what a feed needs of Redis; see redisconn.Needs.
const Commands = "GET MGET PEXPIRE SET TIME XADD XREAD "

var publishScript = redisconn.NewScript(Lua + `return publish(ARGV[1])`)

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

// Feed is safe for concurrent use.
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

// Replay passes on every event after from, at least up to the present head.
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

func (f *Feed) read(ctx context.Context, after ID, block time.Duration) ([]redis.XMessage, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	args := &redis.XReadArgs{Streams: []string{f.stream, string(after)}, Count: pageSize, Block: -1}
	if block > 0 {
		args.Block = block
	}
	cmd := f.conn.Build().XRead(ctx, args)
	switch err := f.conn.Aside(block, cmd); {
	case errors.Is(err, redis.Nil):
		return nil, nil
	case block > 0 && errors.As(err, new(breaker.Timeout)):
		missed, readErr := f.read(ctx, after, 0)
		if len(missed) > 0 { // so the connection had gone silent, and events are late
			f.conn.Refused(err)
		}
		return missed, readErr
	case redis.HasErrorPrefix(err, "WRONGTYPE") || redis.HasErrorPrefix(err, "Invalid stream ID"):
		// Something overwrote a key. Without its head the feed starts afresh.
		return nil, errors.Join(ErrGap, f.conn.Do(redisconn.Cmd(1, "del", f.head)))
	case err != nil:
		return nil, err
	}
	return cmd.Val()[0].Messages, nil
}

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
