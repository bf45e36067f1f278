package store

import (
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn"
)

// lockLua is the start of both scripts. In both, a key of another type than string counts as missing.
var lockLua = `
local lock, entry, owner, seen = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local function get(key)
  local value = redis.pcall('GET', key)
  return type(value) == 'string' and value or ''
end
local function unseenEntry()
  local value = entry and get(entry) or ''
  return value ~= '' and string.sub(value, 1, ` + strconv.Itoa(HeadLen) + `) ~= seen and value
end
`

// acquireScript takes or renews a lock, and returns its holder. If it finds an entry that the caller has not seen,
// it returns that entry in a list instead.
var acquireScript = redisconn.NewScript(lockLua + `
local found = unseenEntry()
if found then return {found} end
local holder = get(lock)
if holder ~= '' and holder ~= owner then return holder end
redis.call('SET', lock, owner, 'PX', ARGV[3])
return owner
`)

// releaseScript stores the fill and frees the lock. It frees the lock even if Redis refuses the fill for lack of
// memory.
var releaseScript = redisconn.NewScript(lockLua + `
local fill, ttl, yields = ARGV[3], ARGV[4], ARGV[5] == '1'
local reply = 0
if fill ~= '' and not (yields and unseenEntry()) then reply = redis.pcall('SET', entry, fill, 'PX', ttl) end
if get(lock) == owner then redis.call('DEL', lock) end
return reply
`)

// Redis is a Store on Redis.
type Redis struct{ Conn *redisconn.Conn }

// Read implements Store.
func (r Redis) Read(keys, values []string) error { return r.Conn.Get(keys, values) }

// Write implements Store.
func (r Redis) Write(items ...Item) error {
	cmds := make([]*redis.Cmd, len(items))
	for i, item := range items {
		switch {
		case item.Value == "":
			cmds[i] = redisconn.Cmd(1, "del", item.Key)
		case item.TTL == 0:
			cmds[i] = redisconn.Cmd(1, "set", item.Key, item.Value)
		default:
			cmds[i] = redisconn.Cmd(1, "set", item.Key, item.Value, "px", milliseconds(item.TTL))
		}
	}
	return r.Conn.Do(cmds...)
}

// Acquire implements Store.
func (r Redis) Acquire(locks []Lock) error {
	cmds := make([]*redis.Cmd, len(locks))
	for i := range locks {
		l := &locks[i]
		cmds[i] = acquireScript.Cmd(l.keys(), l.Owner, l.Seen, milliseconds(l.TTL))
	}
	if err := r.Conn.Run(acquireScript, cmds...); err != nil {
		return err
	}
	for i, cmd := range cmds {
		locks[i].Holder, _ = cmd.Val().(string)
		if found, isList := cmd.Val().([]any); isList {
			locks[i].Found, _ = found[0].(string)
		}
	}
	return nil
}

// Release implements Store.
func (r Redis) Release(locks []Lock) error {
	cmds := make([]*redis.Cmd, len(locks))
	for i := range locks {
		l := &locks[i]
		cmds[i] = releaseScript.Cmd(l.keys(), l.Owner, l.Seen, l.Fill, milliseconds(l.FillTTL), l.Yields)
	}
	return r.Conn.Run(releaseScript, cmds...)
}

func (l *Lock) keys() []string {
	if l.Entry == "" {
		return []string{l.Key}
	}
	return []string{l.Key, l.Entry}
}

func milliseconds(d time.Duration) int64 { return max(d.Milliseconds(), 1) }
