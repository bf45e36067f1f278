package blacklist

import (
	"github.com/ginshield/ginshield/internal/redisconn"
	"github.com/ginshield/ginshield/internal/redisconn/stream"
)

var needs = redisconn.Needs{
	Component: "blacklist",
	Commands:  stream.Commands + "EXPIRE HDEL HGET HLEN HMGET HSCAN HSET HSETNX PERSIST ZADD ZCOUNT ZRANGEBYSCORE ZREM",
}

// luaRecords starts each script that works on records. It defines now, in Unix milliseconds; parse,
// which returns a record's version, its kind, whether it is unexpired, and its end; and store,
// which publishes and stores a record. The keys come from syncer.keys:
//
//   - KEYS[1] and KEYS[2] are the feed's.
//   - KEYS[3] is the hash of records.
//   - KEYS[4] is a sorted set of the expiry times of all records that have one.
//   - KEYS[5] is the same for automatic bans only, to count those in force.
//   - KEYS[6] is the hash of the subject's strikes.
const luaRecords = stream.Lua + `
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function parse(stored)
  local version, kind, ends = string.match(stored or '', '^1 (%d+) (%a+) (%d+) ')
  ends = tonumber(ends) or 0
  return tonumber(version) or 0, kind, kind ~= nil and (ends == 0 or ends > now), ends
end

local function store(field, stored)
  local _, kind, _, ends = parse(stored)
  publish(field .. '\n' .. stored)
  redis.call('HSET', KEYS[3], field, stored)
  redis.call('ZREM', KEYS[4], field)
  redis.call('ZREM', KEYS[5], field)
  if ends > 0 then redis.call('ZADD', KEYS[4], string.format('%.0f', ends), field) end
  if kind == 'auto' then redis.call('ZADD', KEYS[5], string.format('%.0f', ends), field) end
  if kind == 'lifted' then redis.call('DEL', KEYS[6]) end
end
`

// saveScript stores the record ARGV[2] in the field ARGV[1] if it replaces the record there, by the
// rule of record.replaces. It returns the record that the field holds afterwards. A stored record
// of an unknown format is left alone.
var saveScript = redisconn.NewScript(luaRecords + `
local function replaces(new, old)
  local version, kind, live, ends = parse(new)
  local oldVersion, oldKind, oldLive, oldEnds = parse(old)
  if new == old or not oldKind then return false end
  if not oldLive then return true end
  if not live and oldKind == 'auto' then return false end
  if version ~= oldVersion then return version > oldVersion end
  if ends ~= oldEnds then return oldEnds ~= 0 and (ends == 0 or ends > oldEnds) end
  return oldKind == 'lifted' and kind ~= 'lifted'
end

local old = redis.call('HGET', KEYS[3], ARGV[1])
if old and not replaces(ARGV[2], old) then return old end
store(ARGV[1], ARGV[2])
return ARGV[2]
`)

// swapScript stores the record ARGV[3] in the field ARGV[1] if that field holds ARGV[2] or nothing.
// It returns the record that the field holds afterwards.
var swapScript = redisconn.NewScript(luaRecords + `
local old = redis.call('HGET', KEYS[3], ARGV[1])
if old and old ~= ARGV[2] then return old end
store(ARGV[1], ARGV[3])
return ARGV[3]
`)

// strikeScript adds strikes to a subject's count, and makes the ban if they earn one. It returns
// the strikes in the window, the subject's automatic bans so far, and one of: the new ban's record,
// "full" if AutoBan.MaxBans prevented the ban, or "" if none was earned.
//
// The strikes are dropped if the subject is banned already, or has a tombstone that is newer than
// the version that the sender knows. strikes.send has the arguments.
var strikeScript = redisconn.NewScript(luaRecords + `
local field, reason = ARGV[1], ARGV[2]
local function arg(i) return tonumber(ARGV[i]) end
local strikes, known, needed, window, first, longest, forget, most = ` +
	`arg(3), arg(4), arg(5), arg(6), arg(7), arg(8), arg(9), arg(10)

local version, kind, live = parse(redis.call('HGET', KEYS[3], field))
if live and (kind ~= 'lifted' or version > known) then return {0, 0, ''} end

local tally = redis.call('HMGET', KEYS[6], 'count', 'ends', 'level')
local count, ends, level = tonumber(tally[1]) or 0, tonumber(tally[2]) or 0, tonumber(tally[3]) or 0
if ends <= now then count, ends = 0, now + window end
count = count + strikes

local made, duration = '', 0
if count >= needed then
  count, ends, made = 0, 0, 'full'
  if redis.call('ZCOUNT', KEYS[5], string.format('(%.0f', now), '+inf') < most then
    duration = math.min(first * 2 ^ math.min(level, 40), longest)
    level = level + 1
    made = string.format('1 %.0f auto %.0f ', math.max(version, known) + 1, now + duration) .. reason
    store(field, made)
  end
end
redis.call('HSET', KEYS[6], 'count', count, 'ends', string.format('%.0f', ends), 'level', level)
redis.call('PEXPIRE', KEYS[6], string.format('%.0f', level > 0 and math.max(duration + forget, ends - now) or window))
return {count, level, made}
`)

// sweepScript drops up to 500 records that expired over a minute ago, and returns their number.
// During that minute the subject's next automatic ban takes its version from the expired record, so
// a mirror whose clock lags, and which still holds that record, accepts the new ban.
var sweepScript = redisconn.NewScript(luaRecords + `
local due = redis.call('ZRANGEBYSCORE', KEYS[4], '-inf', string.format('%.0f', now - 60000), 'LIMIT', 0, 500)
for _, field in ipairs(due) do
  redis.call('HDEL', KEYS[3], field)
  redis.call('ZREM', KEYS[4], field)
  redis.call('ZREM', KEYS[5], field)
end
return #due
`)

// epochScript returns the field ARGV[1] of the hash of records, after setting it to ARGV[2] if it
// is missing. The HDEL deletes nothing, but Redis lets a script that has begun to write go on when
// memory is full; stream.Lua does the same.
var epochScript = redisconn.NewScript(`
redis.call('HDEL', KEYS[1], '')
redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])
return redis.call('HGET', KEYS[1], ARGV[1])
`)
