package fleet

import (
	"encoding/json"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/keytext"
	"github.com/ginshield/ginshield/internal/redisconn"
)

const (
	// HeartbeatEvery is how often a member renews its place.
	HeartbeatEvery = time.Second
	// Timeout is the silence after which a member counts as gone.
	Timeout = 8 * time.Second
)

// keys share one slot with the feed.
//
// The roll is a hash with these fields. Times are Redis's, in microseconds.
//
//	m:<member>  "<deadline> <time of the last view that it has applied>", in every protocol
//	a:<member>  its standing, as JSON
//	s:server    the identity of the Redis that holds the hash, or "" if no member may ask for it
//	s:joins     View.Joins
//
// The state is a hash that belongs to package feed, but for the members' marks.
type keys struct{ roll, state string }

// Base returns the start of those keys' names.
func Base(prefix string) string { return prefix + ":{cache}" }

// Fields of the state.
const (
	IncarnationField = "incarnation"
	markField        = "mark:" // and a member
)

// heartbeatScript renews one member. It returns what it has found before that, and then the roll.
var heartbeatScript = redisconn.NewScript(`
local roll, state, clock = KEYS[1], KEYS[2], redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local function whole(number) return string.format('%.0f', number) end
local id, timeout, applied, standing, mark, server, joins = unpack(ARGV)
-- A write comes first, so that the script may go on when memory is full. A key of another type counts as lost.
for _, key in ipairs(KEYS) do
  if type(redis.pcall('HDEL', key, 'none')) ~= 'number' then redis.call('DEL', key) end
end
local formerServer = redis.call('HGET', roll, 's:server')
local storedMark = tonumber(redis.call('HGET', state, '` + markField + `' .. id)) or 0
local intact = formerServer and redis.call('HEXISTS', state, '` + IncarnationField + `') or 0
local found = {whole(now), whole(storedMark), redis.call('HEXISTS', roll, 'm:' .. id) .. '', intact .. '', formerServer or ''}

redis.call('HSET', state, '` + markField + `' .. id, whole(math.max(storedMark, tonumber(mark)) + 1))
redis.call('HSET', roll, 'm:' .. id, whole(now + timeout) .. ' ' .. applied, 'a:' .. id, standing,
  's:server', server == '' and formerServer or server)
if tonumber(joins) > (tonumber(redis.call('HGET', roll, 's:joins')) or 0) then redis.call('HSET', roll, 's:joins', joins) end
for _, word in ipairs(redis.call('HGETALL', roll)) do table.insert(found, word) end
return found
`)

// dropScript removes a member whose deadline is no later than some time.
var dropScript = redisconn.NewScript(`
local roll, state, id, time = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
if (tonumber(string.match(redis.call('HGET', roll, 'm:' .. id) or '', '^%d+')) or 0) > time then return 0 end
redis.call('HDEL', roll, 'm:' .. id, 'a:' .. id)
return redis.call('HDEL', state, '` + markField + `' .. id)
`)

// Member is one instance's place in the roll. It joins with its first heartbeat.
//
// Its mark is a counter in Redis that goes up with each of its heartbeats and publications. A Redis
// that has a lower mark than it once confirmed has gone back in time, and may have lost an invalidation.
type Member struct {
	ID   string
	conn *redisconn.Conn
	keys keys
	mark atomic.Int64 // the highest that Redis has confirmed
}

func newMember(conn *redisconn.Conn) *Member {
	base := Base(conn.Prefix)
	return &Member{ID: Protocol + keytext.Random(), conn: conn, keys: keys{base + ":roll", base + ":state"}}
}

// StateKey names the hash that holds the marks.
func (m *Member) StateKey() string { return m.keys.state }

// Mark returns the mark's field in that, and the highest value that Redis has confirmed. That is 0 before the
// member has joined.
func (m *Member) Mark() (field string, confirmed int64) { return markField + m.ID, m.mark.Load() }

// Confirm takes a value that Redis has given the mark.
func (m *Member) Confirm(mark int64) {
	for old := m.mark.Load(); old < mark; old = m.mark.Load() {
		m.mark.CompareAndSwap(old, mark)
	}
}

// standing is what a member says of itself.
type standing struct {
	// Applied is the time of the last view that it has acted on in full.
	Applied int64    `json:"-"`
	Catalog Progress `json:"catalog"`
	// JournaledOn is the server that holds its commit records, if it has a journal for the rest.
	JournaledOn string `json:"journaled_on,omitempty"`
	// EstablishedOn names its database, once it is established; see join.go.
	EstablishedOn string `json:"established_on,omitempty"`
}

func (m *Member) heartbeat(s standing, server string, joins int64) (View, error) {
	text, _ := json.Marshal(s) // strings and numbers always encode
	confirmed := m.mark.Load()
	names := []string{m.keys.roll, m.keys.state}
	cmd := heartbeatScript.Cmd(names, m.ID, Timeout.Microseconds(), s.Applied, text, confirmed, server, joins)
	if err := m.conn.Run(heartbeatScript, cmd); err != nil {
		return View{}, err
	}
	reply, err := cmd.StringSlice()
	if err != nil {
		return View{}, err
	}
	v := parseView(reply)
	v.found.confirmedMark = confirmed
	m.Confirm(max(v.found.mark, confirmed) + 1)
	return v, nil
}

// drop removes a member, unless it has been renewed past some time.
func (m *Member) drop(id string, time int64) error {
	return m.conn.Run(dropScript, dropScript.Cmd([]string{m.keys.roll, m.keys.state}, id, time))
}

// putBack lists members that Redis may have lost, so that the others wait for them or find them gone.
func (m *Member) putBack(ids []string, now int64) error {
	var cmds []*redis.Cmd
	for _, id := range ids {
		cmds = append(cmds, redisconn.Cmd(1, "hsetnx", m.keys.roll, "m:"+id, fmt.Sprint(now+Timeout.Microseconds(), " 0")))
	}
	return m.conn.Do(cmds...)
}

func (m *Member) deleteFields(fields []string) error {
	var cmds []*redis.Cmd
	for _, field := range fields {
		cmds = append(cmds, redisconn.Cmd(1, "hdel", m.keys.roll, field))
	}
	return m.conn.Do(cmds...)
}
