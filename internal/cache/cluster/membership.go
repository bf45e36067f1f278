package cluster

import (
	"encoding/json"
	"sync/atomic"
	"time"

	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
)

const (
	// HeartbeatEvery is how often a member renews its place.
	HeartbeatEvery = time.Second
	// Timeout is the silence after which a member counts as gone.
	Timeout = 8 * time.Second
	// itemLife is how long an item stays in the catalog once nobody declares it.
	// It outlasts a deploy, so that a restart finds its entries still valid.
	itemLife = 10 * time.Minute
	// fullEvery is how often a member that has no news renews its items all the same.
	fullEvery = time.Minute
)

// The membership is one hash, with these fields. Times are Redis's, in microseconds.
//
//	m:<member>  "<deadline> <time of the last view that the member applied>"
//	w:<member>  the server that holds its records if it has a journal, or "". It outlives m: until those are replayed
//	i:<item>    "<deadline> <time it was added>", or 0 for that time once it is retired
//	server      the identity of the Redis that holds the hash, or "" if no member may ask for it
//	h:<database>  the time of the last heartbeat of a member that is established on that database; see join.go
//	beat        "<time of the last heartbeat of any member> <digest of the hash, but for the times that move on>"
//	scan        "<time at which the hash was last gone through> <View.Applied, as of then>"
//	joins       View.Joins
//	flush       a time, while the whole cache must be invalidated
//	lost        the same time, if the only reason is that data was lost
//
// heartbeatScript renews one member and its items, removes the members that have
// gone silent, retires the items that nobody renews, and returns the hash.
//
// If every member did all that once a second, the cost would grow with the square of the fleet.
// So one that has no news sends a brief heartbeat, with the digest of its last view and no items.
// It goes through the hash only if no other has since that view, and gets it back only if the digest differs.
var heartbeatScript = redisconn.NewScript(`
local hash, records, id, server, formerServer, flushed = KEYS[1], KEYS[2], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local resumed, suspect, lapsed, journaled = ARGV[5] == '1', ARGV[6] == '1', ARGV[7] == '1', ARGV[8] == '1'
local applied, mark, joins = tonumber(ARGV[9]), tonumber(ARGV[10]), ARGV[11]
local timeout, life, declared = tonumber(ARGV[12]), tonumber(ARGV[13]), tonumber(ARGV[14])
local establishedOn, known, firstItem = ARGV[15], tonumber(ARGV[16]), 17
local brief = known > 0
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function get(field) return redis.call('HGET', hash, field) end
local function pair(deadline, time) return string.format('%.0f %.0f', deadline, time) end
local function split(value)
  local deadline, time = string.match(value or '', '^(%d+) (%d+)$')
  return tonumber(deadline), tonumber(time)
end

-- A write comes first, so that the script may go on when memory is full.
for _, key in ipairs(KEYS) do
  if type(redis.pcall('HDEL', key, '')) ~= 'number' then redis.call('DEL', key) end
end
if get('flush') == flushed then redis.call('HDEL', hash, 'flush', 'lost') end

-- Has Redis lost what this member wrote? If so, put back what it knew.
-- A member that may not ask for the server's identity has no opinion on it.
local present, storedServer = get('m:' .. id), get('server')
local moved = not storedServer or server ~= '' and storedServer ~= '' and storedServer ~= server
local storedMark = tonumber(redis.call('HGET', records, 'mark')) or 0
local lost = suspect or moved and (mark == 0 or storedServer ~= formerServer)
  or present and storedMark < mark or not present and mark > 0 and not lapsed
if brief and (lost or not present) then return {} end
if lost then
  for i = firstItem + declared, #ARGV do
    redis.call('HSETNX', hash, ARGV[i], string.sub(ARGV[i], 1, 1) == 'm' and pair(now + timeout, 0) or pair(now + life, now))
  end
end

mark = math.max(mark, storedMark) + 1
redis.call('HSET', records, 'mark', string.format('%.0f', mark))
redis.call('HSET', hash, 'server', server == '' and storedServer or server)
if establishedOn ~= '' then redis.call('HSET', hash, 'h:' .. establishedOn, string.format('%.0f', now)) end
redis.call('HSET', hash, 'm:' .. id, pair(now + timeout, applied), 'w:' .. id, journaled and server or '')
if tonumber(joins) > (tonumber(get('joins')) or 0) then redis.call('HSET', hash, 'joins', joins) end
for i = firstItem, firstItem + declared - 1 do
  local _, added = split(get(ARGV[i]))
  -- A retired item can come back only after a member has cleaned up and removed it.
  if added ~= 0 then redis.call('HSET', hash, ARGV[i], pair(now + life, added or now)) end
end

local lastBeat, digest = split(get('beat'))
local scannedAt, allApplied = split(get('scan'))
local function finish(view)
  local summary = {'beat', pair(now, digest), 'scan', pair(scannedAt, allApplied)}
  redis.call('HSET', hash, unpack(summary))
  if known == digest then view = {'same', ''} end
  for _, word in ipairs({'now', pair(mark, now), 'joined', present and '0' or '1', unpack(summary)}) do table.insert(view, word) end
  return view
end
if brief and known == digest and (scannedAt or 0) > applied then return finish() end

-- If no member has been heard lately, Redis was away, and their silence is not theirs.
local allPeersSilent = resumed and now - (lastBeat or 0) > timeout / 4
local unheard = get('flush') and get('flush') ~= get('lost')
local fields = redis.call('HGETALL', hash)
local changed = false
for i = 1, #fields, 2 do
  local field, deadline, time = fields[i], split(fields[i + 1])
  local member = string.match(field, '^m:(.*)')
  if member and allPeersSilent and deadline then
    redis.call('HSET', hash, field, pair(math.max(deadline, now + timeout / 2), time))
  elseif member and (deadline or 0) < now then
    redis.call('HDEL', hash, field)
    if server == '' or not journaled or get('w:' .. member) ~= server then unheard, changed = true, true end
  elseif string.sub(field, 1, 2) == 'i:' and deadline and deadline < now and time ~= 0 then
    redis.call('HSET', hash, field, pair(deadline, 0))
  elseif string.sub(field, 1, 2) == 'h:' and (tonumber(fields[i + 1]) or 0) < now - timeout then
    redis.call('HDEL', hash, field)
  end
end
if lost or changed then
  local at = string.format('%.0f', now)
  redis.call('HSET', hash, 'flush', at, 'lost', unheard and '' or at)
end

local view, lasting = redis.call('HGETALL', hash), {}
scannedAt, allApplied = now, applied
for i = 1, #view, 2 do
  local field, value, kind = view[i], view[i + 1], string.sub(view[i], 1, 2)
  if kind == 'm:' then
    allApplied, value = math.min(allApplied, (select(2, split(value)))), ''
  elseif kind == 'i:' then
    value = string.match(value, '%d*$')
  end
  if field ~= 'beat' and field ~= 'scan' and kind ~= 'h:' then table.insert(lasting, field .. ' ' .. value) end
end
digest = 1 + tonumber('0x' .. string.sub(redis.sha1hex(table.concat(lasting, ' ')), 1, 13))
return finish(view)
`)

// removeScript deletes each field that still has the value that follows it in ARGV.
var removeScript = redisconn.NewScript(`
for i = 1, #ARGV, 2 do
  if redis.call('HGET', KEYS[1], ARGV[i]) == ARGV[i + 1] then redis.call('HDEL', KEYS[1], ARGV[i]) end
end
return 0
`)

// member is one instance's place in the membership. It joins with its first heartbeat.
type member struct {
	conn    *redisconn.Conn
	key, id string
	mark    atomic.Int64 // the highest that Redis has confirmed; see records.go

	// What the last full heartbeat said, and when. Only a tick uses them.
	told   standing
	toldAt int64
}

func newMember(conn *redisconn.Conn) *member {
	return &member{conn: conn, key: conn.Prefix + ":{cache}:roll", id: Protocol + keytext.Random()}
}

// report is what a member says in a heartbeat.
type report struct {
	standing
	declared []Item
	last     View // the last view that it was given
	applied  View // the last that it has acted on in full, flush included
	// establishedOn names its database, once it is established.
	establishedOn string

	settled bool // it awaited nothing after that view
	resumed bool // an outage has just ended
	suspect bool // data may be lost in a way that its mark would not show
	lapsed  bool // it has been silent for so long that it may have been found gone
}

// standing is the part of a report that is news when it changes.
type standing struct {
	server       string
	joins        int64
	declarations int  // which are never taken back
	journaled    bool // what it cannot record in Redis, it writes to the journal
}

// heartbeat renews the member, briefly if it can.
func (m *member) heartbeat(r report) (View, error) {
	if !m.hasNews(r) {
		if v, err := m.send(r, r.last.digest, nil, nil); err != nil || v.Now != 0 {
			return v, err
		}
	}
	v, err := m.send(r, 0, r.declared, r.last.fields)
	m.told, m.toldAt = r.standing, v.Now
	return v, err
}

func (m *member) hasNews(r report) bool {
	return !r.settled || r.resumed || r.suspect || r.standing != m.told ||
		len(r.last.gone)+len(r.last.retired) > 0 || r.last.Now-m.toldAt >= fullEvery.Microseconds()
}

// send runs the script. It returns the zero View if a brief heartbeat will not do.
func (m *member) send(r report, digest int64, items []Item, fields []any) (View, error) {
	args := []any{
		m.id, r.server, r.last.server, r.applied.flushAt, r.resumed, r.suspect, r.lapsed, r.journaled,
		r.applied.Now, m.mark.Load(), r.joins, Timeout.Microseconds(), (itemLife + fullEvery).Microseconds(), len(items),
		r.establishedOn, digest,
	}
	for _, item := range items {
		text, _ := json.Marshal(item) // strings and booleans always encode
		args = append(args, "i:"+string(text))
	}
	cmd := heartbeatScript.Cmd(m.keysOf(m.id), append(args, fields...)...)
	if err := m.conn.Run(heartbeatScript, cmd); err != nil {
		return View{}, err
	}
	reply, err := cmd.StringSlice()
	v := parseView(reply, r.last)
	m.confirm(v.mark)
	return v, err
}

// remove deletes retired items.
func (m *member) remove(retired []retiredItem) error {
	var args []any
	for _, item := range retired {
		args = append(args, item.field, item.value)
	}
	return m.conn.Run(removeScript, removeScript.Cmd([]string{m.key}, args...))
}
