package cluster

import (
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn"
)

// Each member has a hash of its own beside the membership, which serves as a write-ahead
// log. It holds a record for each commit in progress: the encoded change set, under the
// name of the write intent. When a member is found gone, any other replays its records.
//
// The hash also holds a mark, a counter that goes up with each of the member's commits and
// heartbeats. A Redis that has a lower mark than it once confirmed has gone back in time. The
// mark then stays as it is, so that the member's next heartbeat will notice.

// recordScript sets a record, or with no text erases it, and returns the mark.
var recordScript = redisconn.NewScript(`
local records, confirmed, name, text = KEYS[1], tonumber(ARGV[1]), ARGV[2], ARGV[3]
-- A write comes first, so that the script may go on when memory is full.
if type(redis.pcall('HDEL', records, name)) ~= 'number' then return 0 end
local mark = tonumber(redis.call('HGET', records, 'mark')) or 0
if mark < confirmed then return 0 end
if text ~= '' then redis.call('HSET', records, name, text) end
redis.call('HSET', records, 'mark', string.format('%.0f', mark + 1))
return mark + 1
`)

// goneScript returns the hash of a member that is gone. Once it has been dropped, that is a mark alone.
var goneScript = redisconn.NewScript(`
if redis.call('HEXISTS', KEYS[1], 'w:' .. ARGV[1]) == 0 then return {'mark', '0'} end
local records = redis.pcall('HGETALL', KEYS[2])
return records.err and {} or records
`)

// dropScript deletes a member's records, unless it is in the membership and is not leaving.
var dropScript = redisconn.NewScript(`
if ARGV[2] == '1' or redis.call('HEXISTS', KEYS[1], 'm:' .. ARGV[1]) == 0 then
  redis.call('HDEL', KEYS[1], 'm:' .. ARGV[1], 'w:' .. ARGV[1])
  redis.call('DEL', KEYS[2])
end
return 0
`)

// keysOf names the membership and a member's records.
func (m *member) keysOf(id string) []string {
	return []string{m.key, m.conn.Prefix + ":{cache}:records:" + id}
}

// Record writes down the change set of a commit that is about to happen, or erases the record
// if that is empty. It reports false if Redis answers but would not keep the record where the
// others look for it. It needs Redis. The calls, which may be none, share its round trip.
func (h *Heartbeat) Record(via *redisconn.Conn, name, changeSet string, with redisconn.Calls) (recorded bool, err error) {
	m := h.member
	if m.mark.Load() == 0 {
		return false, via.RunTogether(with)
	}
	cmd := recordScript.Cmd(m.keysOf(m.id)[1:], m.mark.Load(), name, changeSet)
	if err := via.RunTogether(with, redisconn.Calls{Script: recordScript, Cmds: []*redis.Cmd{cmd}}); err != nil {
		return false, err
	}
	mark, _ := cmd.Int64()
	if m.confirm(mark); mark == 0 {
		h.Wake()
	}
	return mark > 0, nil
}

func (m *member) confirm(mark int64) {
	for old := m.mark.Load(); old < mark && !m.mark.CompareAndSwap(old, mark); {
		old = m.mark.Load()
	}
}

// recordsOf returns those of a member that is gone. Complete is false if Redis has lost them.
func (m *member) recordsOf(id string) (changeSets []string, complete bool, err error) {
	cmd := goneScript.Cmd(m.keysOf(id), id)
	if err := m.conn.Run(goneScript, cmd); err != nil {
		return nil, false, err
	}
	fields, err := cmd.StringSlice()
	for pair := range slices.Chunk(fields, 2) {
		if pair[0] == "mark" {
			complete = true
		} else {
			changeSets = append(changeSets, pair[1])
		}
	}
	return changeSets, complete, err
}

// drop deletes what is left of a member that is gone, or ends this one's membership.
func (m *member) drop(id string) error {
	return m.conn.Run(dropScript, dropScript.Cmd(m.keysOf(id), id, id == m.id))
}
