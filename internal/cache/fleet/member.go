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

// keys names the fleet's two hashes in Redis. They are in the same Cluster slot as the feed.
//
// The roll lists the members. It has these fields, in which times are Redis's, in microseconds:
//
//	m:<member>  "<deadline> <time of the last view that it has applied>", in every protocol
//	a:<member>  the member's status, as JSON
//	s:server    the identity of the Redis that holds the hash, or "" if no member may ask for it
//	s:joins     View.Joins
//
// The state belongs to package feed, except for the members' marks.
type keys struct{ roll, state string }

// Base returns the common start of the names of the roll, the state and the feed's keys.
func Base(prefix string) string { return prefix + ":{cache}" }

// Fields of the state.
const (
	IncarnationField = "incarnation"
	markField        = "mark:" // followed by a member's ID
)

// heartbeatScript renews one member's place in the roll, and raises its mark. It returns the time, what it found
// before it changed anything (see found), and then the whole roll.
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
local found = {whole(now), whole(storedMark), redis.call('HEXISTS', roll, 'm:' .. id) .. '', ` +
	`intact .. '', formerServer or ''}

redis.call('HSET', state, '` + markField + `' .. id, whole(math.max(storedMark, tonumber(mark)) + 1))
redis.call('HSET', roll, 'm:' .. id, whole(now + timeout) .. ' ' .. applied, 'a:' .. id, standing,
  's:server', server == '' and formerServer or server)
if tonumber(joins) > (tonumber(redis.call('HGET', roll, 's:joins')) or 0) then ` +
	`redis.call('HSET', roll, 's:joins', joins) end
for _, word in ipairs(redis.call('HGETALL', roll)) do table.insert(found, word) end
return found
`)

// dropScript removes a member, unless its deadline is later than the given time.
var dropScript = redisconn.NewScript(`
local roll, state, id, time = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
if (tonumber(string.match(redis.call('HGET', roll, 'm:' .. id) or '', '^%d+')) or 0) > time then return 0 end
redis.call('HDEL', roll, 'm:' .. id, 'a:' .. id)
return redis.call('HDEL', state, '` + markField + `' .. id)
`)

// Member is one instance's place in the roll. It joins with its first heartbeat.
//
// A member's mark is a counter in Redis that goes up with each of its heartbeats and publications. A Redis that
// holds a lower mark than it once confirmed has gone back in time, and may have lost an invalidation.
type Member struct {
	ID   string
	conn *redisconn.Conn
	keys keys
	mark atomic.Int64 // the highest value that Redis has confirmed
}

func newMember(conn *redisconn.Conn) *Member {
	base := Base(conn.Prefix)
	return &Member{ID: Protocol + keytext.Random(), conn: conn, keys: keys{base + ":roll", base + ":state"}}
}

// StateKey returns the key of the state hash, which holds the marks.
func (m *Member) StateKey() string { return m.keys.state }

// Mark returns the field of the state hash that holds the member's mark, and the highest value that Redis has
// confirmed for the mark. The value is 0 before the member has joined.
func (m *Member) Mark() (field string, confirmed int64) { return markField + m.ID, m.mark.Load() }

// Confirm records a value that Redis has given the mark, unless a higher value is already recorded.
func (m *Member) Confirm(mark int64) {
	for old := m.mark.Load(); old < mark; old = m.mark.Load() {
		m.mark.CompareAndSwap(old, mark)
	}
}

// status is what a member says of itself in each heartbeat. heartbeatScript has it as "standing".
type status struct {
	// Applied is the time of the last view that the member has acted on in full.
	Applied int64 `json:"-"`
	// Catalog is how far the member's catalog has followed the feed.
	Catalog Progress `json:"catalog"`
	// JournaledOn is the identity of the Redis that holds the member's commit records. It is set only if the
	// member also has a journal, for the commits that it cannot record in Redis.
	JournaledOn string `json:"journaled_on,omitempty"`
	// EstablishedOn names the member's database, once the member is established; see join.go.
	EstablishedOn string `json:"established_on,omitempty"`
}

// heartbeat renews the member's place in the roll, and returns the view that Redis answers with.
func (m *Member) heartbeat(s status, server string, joins int64) (View, error) {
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

// drop removes a member from the roll, unless its deadline is later than the given time.
func (m *Member) drop(id string, time int64) error {
	return m.conn.Run(dropScript, dropScript.Cmd([]string{m.keys.roll, m.keys.state}, id, time))
}

// putBack adds to the roll the members that Redis may have lost, so that the others wait for them or find them gone.
func (m *Member) putBack(ids []string, now int64) error {
	var cmds []*redis.Cmd
	times := fmt.Sprint(now+Timeout.Microseconds(), " 0") // a fresh deadline, and no view applied
	for _, id := range ids {
		cmds = append(cmds, redisconn.Cmd(1, "hsetnx", m.keys.roll, "m:"+id, times))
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
