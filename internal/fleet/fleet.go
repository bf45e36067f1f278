// Package fleet keeps, in one Redis hash, the roll of a cache's instances and
// the catalog of what they cache.
//
// The roll answers two questions: has every writer heard of this lookup, and
// has a writer vanished that may have owed an invalidation?
package fleet

import (
	"encoding/json"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ginshield/ginshield/internal/catalog"
	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
)

const (
	// BeatEvery is how often a member is to call Beat.
	BeatEvery = time.Second
	// Timeout is the silence after which a member counts as gone.
	Timeout = 8 * time.Second
	// itemLife is how long an item stays in the catalog once nobody declares it.
	itemLife = 10 * time.Minute
)

// The hash has the fields "server", "flush", "beat", "m:<member>" and "i:<item>".
// Members and items hold "<deadline> <time>" in Redis's microseconds: for a
// member the time of the last view that it applied, for an item the time it
// was added, or 0 once it has been retired.
var beatScript = redisconn.NewScript(`
local roll, me, applied, server, flushed, resumed = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'
local timeout, life, declared = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function pair(deadline, time) return string.format('%.0f %.0f', deadline, time) end
local function split(value)
  local deadline, time = string.match(value or '', '^(%d+) (%d+)$')
  return tonumber(deadline), tonumber(time)
end

-- A write comes first, so that the script may go on when memory is full.
if type(redis.pcall('HDEL', roll, '')) ~= 'number' then redis.call('DEL', roll) end
if redis.call('HGET', roll, 'flush') == flushed then redis.call('HDEL', roll, 'flush') end

-- Another server, lost data, or this member was taken for gone: put back what it knew.
local flush = redis.call('HGET', roll, 'server') ~= server or resumed and server == ''
  or applied ~= '0' and redis.call('HEXISTS', roll, me) == 0
if flush then
  redis.call('HSET', roll, 'server', server)
  for i = 9 + declared, #ARGV do
    redis.call('HSETNX', roll, ARGV[i], string.sub(ARGV[i], 1, 1) == 'm' and pair(now + timeout, 0) or pair(now + life, now))
  end
end

redis.call('HSET', roll, me, pair(now + timeout, tonumber(applied)))
for i = 9, 8 + declared do
  local _, added = split(redis.call('HGET', roll, ARGV[i]))
  -- Entries from before an item was retired have missed their invalidations.
  if added == 0 then flush = true end
  redis.call('HSET', roll, ARGV[i], pair(now + life, added ~= 0 and added or now))
end

-- If nobody has beaten lately, Redis was away and the others could not either.
local hushed = resumed and now - (split(redis.call('HGET', roll, 'beat')) or 0) > timeout / 4
redis.call('HSET', roll, 'beat', pair(now, 0))

local fields = redis.call('HGETALL', roll)
for i = 1, #fields, 2 do
  local field, deadline, time = fields[i], split(fields[i + 1])
  local member = string.sub(field, 1, 2) == 'm:'
  if member and hushed and deadline then
    redis.call('HSET', roll, field, pair(math.max(deadline, now + timeout / 2), time))
  elseif member and (deadline or 0) < now then
    redis.call('HDEL', roll, field)
    flush = true
  elseif string.sub(field, 1, 2) == 'i:' and deadline and deadline < now and time ~= 0 then
    redis.call('HSET', roll, field, pair(deadline, 0))
  end
end
if flush then redis.call('HSET', roll, 'flush', string.format('%.0f', now)) end

local view = redis.call('HGETALL', roll)
table.insert(view, 'now')
table.insert(view, pair(0, now))
return view
`)

// View is the roll at one moment. Times are Redis's, in microseconds.
type View struct {
	Now int64
	// Items gives the time at which each was added.
	Items map[catalog.Item]int64
	// Applied is a time whose view, or a later one, every member has applied.
	Applied int64
	Members int
	// Flush is set while the whole cache must be invalidated.
	Flush string
}

// Member is one instance's place on the roll. It is not safe for concurrent use.
type Member struct {
	link    *redisconn.Conn
	key, id string
	known   []any // the fields of the last view
}

// NewMember returns a member that joins with its first Beat.
func NewMember(l *redisconn.Conn, key string) *Member {
	return &Member{link: l, key: key, id: "m:" + keytext.Random()}
}

// Beat renews the member and its items. Applied is the last view that it has
// acted on in full, flush included. Resumed is true after an outage.
func (m *Member) Beat(declared []catalog.Item, applied View, resumed bool) (View, error) {
	server, err := m.link.Identity()
	if err != nil {
		return View{}, err
	}
	args := []any{m.id, applied.Now, server, applied.Flush, resumed, Timeout.Microseconds(), itemLife.Microseconds(), len(declared)}
	for _, item := range declared {
		text, _ := json.Marshal(item) // strings and booleans always encode
		args = append(args, "i:"+string(text))
	}
	cmd := beatScript.Cmd([]string{m.key}, append(args, m.known...)...)
	if err := m.link.Run(beatScript, cmd); err != nil {
		return View{}, err
	}
	fields, err := cmd.StringSlice()
	return m.read(fields), err
}

func (m *Member) read(fields []string) View {
	v := View{Items: map[catalog.Item]int64{}, Applied: math.MaxInt64}
	m.known = nil
	for pair := range slices.Chunk(fields, 2) {
		_, text, _ := strings.Cut(pair[1], " ")
		at, _ := strconv.ParseInt(text, 10, 64)
		var item catalog.Item
		switch kind, rest, _ := strings.Cut(pair[0], ":"); {
		case kind == "now":
			v.Now = at
		case kind == "flush":
			v.Flush = pair[1]
		case kind == "m":
			v.Members, v.Applied = v.Members+1, min(v.Applied, at)
			m.known = append(m.known, pair[0])
		case kind == "i" && at > 0 && json.Unmarshal([]byte(rest), &item) == nil:
			v.Items[item] = max(v.Items[item], at)
			m.known = append(m.known, pair[0])
		}
	}
	return v
}

// Leave takes a member that owes nothing off the roll.
func (m *Member) Leave() error { return m.link.Do(redisconn.Cmd(1, "hdel", m.key, m.id)) }
