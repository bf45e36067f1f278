package cluster

import (
	"encoding/json"
	"math"
	"slices"
	"strconv"
	"strings"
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
)

// The membership is one hash, with these fields. Times are Redis's, in microseconds.
//
//	m:<member>  "<deadline> <time of the last view that the member applied>"
//	i:<item>    "<deadline> <time it was added>", or 0 for that time once it is retired
//	server      the identity of the Redis that holds the hash
//	beat        "<time of the last heartbeat of any member> 0"
//	flush       present while the whole cache must be invalidated
//
// heartbeatScript renews one member and its items, removes the members that have
// gone silent, retires the items that nobody renews, and returns the hash.
var heartbeatScript = redisconn.NewScript(`
local hash, me, applied, server, flushed, resumed = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'
local timeout, life, declared = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function pair(deadline, time) return string.format('%.0f %.0f', deadline, time) end
local function split(value)
  local deadline, time = string.match(value or '', '^(%d+) (%d+)$')
  return tonumber(deadline), tonumber(time)
end

-- A write comes first, so that the script may go on when memory is full.
if type(redis.pcall('HDEL', hash, '')) ~= 'number' then redis.call('DEL', hash) end
if redis.call('HGET', hash, 'flush') == flushed then redis.call('HDEL', hash, 'flush') end

-- Another server, lost data, or this member was taken for gone: put back what it knew.
local flush = redis.call('HGET', hash, 'server') ~= server or resumed and server == ''
  or applied ~= '0' and redis.call('HEXISTS', hash, me) == 0
if flush then
  redis.call('HSET', hash, 'server', server)
  for i = 9 + declared, #ARGV do
    redis.call('HSETNX', hash, ARGV[i], string.sub(ARGV[i], 1, 1) == 'm' and pair(now + timeout, 0) or pair(now + life, now))
  end
end

redis.call('HSET', hash, me, pair(now + timeout, tonumber(applied)))
for i = 9, 8 + declared do
  local _, added = split(redis.call('HGET', hash, ARGV[i]))
  -- A retired item can come back only after a member has cleaned up and removed it.
  if added ~= 0 then redis.call('HSET', hash, ARGV[i], pair(now + life, added or now)) end
end

-- If no member has been heard lately, Redis was away, and their silence is not theirs.
local allPeersSilent = resumed and now - (split(redis.call('HGET', hash, 'beat')) or 0) > timeout / 4
redis.call('HSET', hash, 'beat', pair(now, 0))

local fields = redis.call('HGETALL', hash)
for i = 1, #fields, 2 do
  local field, deadline, time = fields[i], split(fields[i + 1])
  local member = string.sub(field, 1, 2) == 'm:'
  if member and allPeersSilent and deadline then
    redis.call('HSET', hash, field, pair(math.max(deadline, now + timeout / 2), time))
  elseif member and (deadline or 0) < now then
    redis.call('HDEL', hash, field)
    flush = true
  elseif string.sub(field, 1, 2) == 'i:' and deadline and deadline < now and time ~= 0 then
    redis.call('HSET', hash, field, pair(deadline, 0))
  end
end
if flush then redis.call('HSET', hash, 'flush', string.format('%.0f', now)) end

local view = redis.call('HGETALL', hash)
table.insert(view, 'now')
table.insert(view, pair(0, now))
return view
`)

// removeScript deletes each field that still has the value that follows it in ARGV.
var removeScript = redisconn.NewScript(`
for i = 1, #ARGV, 2 do
  if redis.call('HGET', KEYS[1], ARGV[i]) == ARGV[i + 1] then redis.call('HDEL', KEYS[1], ARGV[i]) end
end
return 0
`)

// view is the membership at one moment. Times are Redis's, in microseconds.
type view struct {
	now     int64
	members int
	// applied is a time whose view, or a later one, every member has applied.
	applied int64
	// items gives the time at which each item in force was added.
	items   map[Item]int64
	retired []retiredItem
	// flush is set while the whole cache must be invalidated.
	flush string
	// fields names the members and items, to put them back if Redis loses them.
	fields []any
}

// retiredItem is an item that writers have stopped following.
type retiredItem struct {
	Item
	deadline     int64 // it was followed until then
	field, value string
}

func parseView(fields []string) view {
	v := view{items: map[Item]int64{}, applied: math.MaxInt64}
	for pair := range slices.Chunk(fields, 2) {
		field, value := pair[0], pair[1]
		first, second, _ := strings.Cut(value, " ")
		deadline, _ := strconv.ParseInt(first, 10, 64)
		at, _ := strconv.ParseInt(second, 10, 64)
		var item Item
		switch kind, rest, _ := strings.Cut(field, ":"); {
		case kind == "now":
			v.now = at
		case kind == "flush":
			v.flush = value
		case kind == "m":
			v.members, v.applied = v.members+1, min(v.applied, at)
			v.fields = append(v.fields, field)
		case kind != "i" || json.Unmarshal([]byte(rest), &item) != nil:
		case at == 0:
			v.retired = append(v.retired, retiredItem{item, deadline, field, value})
		default:
			v.items[item] = max(v.items[item], at)
			v.fields = append(v.fields, field)
		}
	}
	return v
}

// abandoned returns what writers stopped following when the retired items
// ended. What another item has kept them following all along is left out.
func (v view) abandoned() *Catalog {
	var items []Item
	for _, retired := range v.retired {
		item := retired.Item
		item.Watch = Watch{} // its entries end with its stamp
		for other, added := range v.items {
			if added <= retired.deadline {
				item = item.without(other)
			}
		}
		items = append(items, item)
	}
	return NewCatalog(items)
}

// member is one instance's place in the membership. It joins with its first heartbeat.
type member struct {
	conn    *redisconn.Conn
	key, id string
}

func newMember(conn *redisconn.Conn) *member {
	return &member{conn: conn, key: conn.Prefix + ":{cache}:roll", id: "m:" + keytext.Random()}
}

// heartbeat renews the member and its items. Applied is the last view that it
// has acted on in full, flush included. Resumed is true after an outage.
func (m *member) heartbeat(declared []Item, applied view, resumed bool) (view, error) {
	server, err := m.conn.Identity()
	if err != nil {
		return view{}, err
	}
	args := []any{m.id, applied.now, server, applied.flush, resumed, Timeout.Microseconds(), itemLife.Microseconds(), len(declared)}
	for _, item := range declared {
		text, _ := json.Marshal(item) // strings and booleans always encode
		args = append(args, "i:"+string(text))
	}
	cmd := heartbeatScript.Cmd([]string{m.key}, append(args, applied.fields...)...)
	if err := m.conn.Run(heartbeatScript, cmd); err != nil {
		return view{}, err
	}
	fields, err := cmd.StringSlice()
	return parseView(fields), err
}

// remove deletes retired items.
func (m *member) remove(retired []retiredItem) error {
	var args []any
	for _, item := range retired {
		args = append(args, item.field, item.value)
	}
	return m.conn.Run(removeScript, removeScript.Cmd([]string{m.key}, args...))
}

func (m *member) leave() error { return m.conn.Do(redisconn.Cmd(1, "hdel", m.key, m.id)) }
