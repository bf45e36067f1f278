package store

import (
	"strconv"

	"github.com/redis/go-redis/v9"

	"github.com/ginshield/ginshield/internal/redisconn"
)

// opScript is Op.applyTo in Lua. A key of another type counts as missing. An
// invalidation starts by making the key expire, after which Redis lets the script write
// even when its memory is full: it must not depend on free memory. For why that is not
// a DEL, see stream.Lua.
var opScript = redisconn.NewScript(`
local verb, value, ttl = ARGV[1], ARGV[2], tonumber(ARGV[3])
local current = redis.pcall('GET', KEYS[1])
if type(current) ~= 'string' then current = '' end
local function replace(with, ...)
  if not with then return redis.call('DEL', KEYS[1]) end
  redis.call('PEXPIRE', KEYS[1], 1)
  redis.call('SET', KEYS[1], with, ...)
end

if verb == 'set' or verb == 'add' and current == '' then
  if ttl > 0 then redis.call('SET', KEYS[1], value, 'PX', ARGV[3]) else redis.call('SET', KEYS[1], value) end
  return verb == 'add' and value or ''
elseif verb == 'swap' then
  local function head(text) return string.sub(text, 1, ` + strconv.Itoa(headLen) + `) end
  if current ~= '' and head(current) ~= ARGV[4] then return head(current) end
  redis.call('SET', KEYS[1], value, 'PX', ARGV[3])
  return head(value)
elseif verb == 'extend' and current == value then
  local left = redis.call('PTTL', KEYS[1])
  if left >= 0 and left < ttl then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
elseif verb == 'remove' then
  if value == '' or value == current then redis.call('DEL', KEYS[1]) end
  return ''
elseif verb == 'append' then
  if current ~= '' and string.sub(current, 1, 8) ~= 'pending:' then
    replace(#current + #value <= ` + strconv.Itoa(MaxAppended) + ` and current .. value)
  end
  return ''
elseif verb == 'add-intent' or verb == 'remove-intent' then
  local clock = redis.call('TIME')
  local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  local intents, last = '', 0
  local function keep(name, deadline)
    if deadline > now then
      intents, last = intents .. string.format('%s:%.0f;', name, deadline), math.max(last, deadline)
    end
  end
  if string.sub(current, 1, 8) == 'pending:' then
    for name, deadline in string.gmatch(string.sub(current, 9), '(%w+):(%d+);') do
      if name ~= value then keep(name, tonumber(deadline)) end
    end
  end
  if verb == 'add-intent' then keep(value, now + ttl) end
  replace(intents ~= '' and 'pending:' .. intents, 'PX', string.format('%.0f', last - now))
  return ''
end
return current
`)

// Redis is a Store on Redis.
type Redis struct{ Conn *redisconn.Conn }

// Read implements Store.
func (r Redis) Read(keys, values []string) error {
	const part = 2000 // keeps one MGET well inside the budget
	for len(keys) > part {
		if err := r.Conn.Get(keys[:part], values); err != nil {
			return err
		}
		keys, values = keys[part:], values[part:]
	}
	return r.Conn.Get(keys, values)
}

// Apply implements Store.
func (r Redis) Apply(ops []Op) error {
	calls := r.Calls(ops)
	if err := r.Conn.RunTogether(calls); err != nil {
		return err
	}
	for i, cmd := range calls.Cmds {
		ops[i].Current, _ = cmd.Text()
	}
	return nil
}

// Calls returns the ops as commands, for a caller who has more to send in the same round trip. Every
// op goes through the script, so that they keep their order when all must be sent again with its source.
func (Redis) Calls(ops []Op) redisconn.Calls {
	cmds := make([]*redis.Cmd, len(ops))
	for i, op := range ops {
		ttl := op.TTL.Milliseconds()
		if op.TTL > 0 {
			ttl = max(ttl, 1)
		}
		cmds[i] = opScript.Cmd([]string{op.Key}, string(op.Verb), op.Value, ttl, op.Old)
	}
	return redisconn.Calls{Script: opScript, Cmds: cmds}
}
