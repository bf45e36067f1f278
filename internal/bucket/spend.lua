-- Does a batch of calls on buckets and records, as local.go and record.go do in process.
--
-- ARGV[1] is JSON: a list of groups, in each of which all calls have the same parts and the same verb; see script.go.
-- KEYS and the reply go by group, then by part, and then by call. KEYS has a bucket, or else a record and the
-- key beside it. The reply has the number of callers who were allowed, and then each limit's time to full.

local TICKS = 2 ^ 24 -- in a second
local LONGEST = 10 * 365 * 86400 * TICKS
local TAKE, RAISE = 0, 2
local NEEDS_INHERITED = -1 -- as the number that were allowed; see inherit.go
local MAX_ENTRIES = 16
local floor, ceil, min, max, format = math.floor, math.ceil, math.min, math.max, string.format
local KEYS, redis, tonumber = KEYS, redis, tonumber -- a local is quicker to find

local clock = redis.call('TIME')
local now = ((clock[1] - 1483228800) + clock[2] / 1000000) * TICKS -- since the start of 2017, as in redis_rate
local stored, written = redis.call('MGET', unpack(KEYS)), {}
local reply, length = {}, 0

local function answer(number)
  length = length + 1
  reply[length] = number
end

-- Redis takes several times as long to format a number as Lua takes for an integer, so it gets text.
local function write(key, text, toFull)
  written[key] = text
  if toFull > 0 then
    redis.call('SET', key, text, 'EX', toFull <= TICKS and '1' or format('%d', ceil(toFull / TICKS)))
  else
    redis.call('DEL', key)
  end
end

-- A bucket is redis_rate's: the time at which it is full, in seconds. Nine decimals give that to the tick.
local function readBucket(k)
  local text = written[KEYS[k]] or stored[k]
  return text and max((tonumber(text) or 0) * TICKS - now, 0) or 0
end

local lastToFull, lastText -- most buckets of a batch were full, and so end alike
local function writeBucket(k, toFull)
  if toFull ~= lastToFull then
    local fullAt = (now + toFull) / TICKS
    lastToFull, lastText = toFull, format('%d.%09d', floor(fullAt), floor(fullAt % 1 * 1e9))
  end
  write(KEYS[k], lastText, toFull)
end

-- Returns how many of the callers a bucket allows.
local function fitting(limit, toFull, verb, tokens, callers)
  local room, each = limit.window - toFull, tokens * limit.interval
  if verb ~= TAKE or callers * each <= room then return callers end
  return max(floor(room / each), 0)
end

-- Returns the time to full after an action.
local function after(limit, toFull, verb, tokens)
  local ticks = tokens * limit.interval
  if verb == TAKE then return toFull + ticks end
  if verb == RAISE then return max(toFull, min(floor(ticks), LONGEST)) end
  return max(min(toFull + ticks, LONGEST), 0)
end

local function applyToBucket(k, part, verb, tokens, callers)
  local before = readBucket(k)
  local allowed = fitting(part.fixed, before, verb, tokens, callers)
  local toFull = after(part.fixed, before, verb, tokens * allowed)
  if toFull ~= before then writeBucket(k, toFull) end
  reply[length + 1], reply[length + 2], length = allowed, toFull, length + 2
  return allowed
end

-- A record is the format's version, and then "<name>=<full at>,<kinds>" for each limit. A star marks the current ones.
local function readRecord(k)
  local text, toFull, current, kinds = written[KEYS[k]] or stored[k] or '', {}, {}, {}
  if string.sub(text, 1, 2) == '1 ' then
    for name, fullAt, bits, star in string.gmatch(text, ' (%d+/%d+/%d+/%d+)=(%d+),(%d+)(%*?)') do
      toFull[name] = max(fullAt - now, 0)
      kinds[name] = tonumber(bits)
      current[name] = star == '*' or nil
    end
  end
  return toFull, current, kinds
end

local function writeRecord(k, part, toFull, current, kinds)
  local text, longest, others = '1', 1, 0
  for name, ticks in pairs(toFull) do
    local isOwn = part.has[name] or part.fixed and part.fixed.name == name
    if isOwn or (current[name] or ticks > 0) and others < MAX_ENTRIES then
      text = format('%s %s=%d,%d%s', text, name, now + ticks, kinds[name] or 0, current[name] and '*' or '')
      longest = max(longest, ticks)
      others = isOwn and others or others + 1
    end
  end
  write(KEYS[k], text, longest)
end

-- Reports whether two sets of bits have one in common. Not every server's Lua has the library for that.
local function overlap(a, b)
  return a > 0 and b > 0 and (a % 2 + b % 2 == 2 or overlap(floor(a / 2), floor(b / 2)))
end

local function isRelated(part, name, kinds)
  if not part.kind or part.has[name] or overlap(kinds, part.kind) then return true end
  return (kinds == 0 or overlap(kinds, part.givenTo or 0)) and not part.unrelated[name]
end

-- A limit's name is its rate, period, burst and interval.
local function carried(fromName, to, toFull)
  if fromName == to.name then return toFull end
  local period, interval = string.match(fromName, '/(%d+)/%d+/(%d+)')
  local spent = toFull / interval * min(1, to.period / period)
  return min(ceil(spent * to.interval), to.window + toFull)
end

local function hasOtherLimits(part, current, kinds)
  for _, limit in ipairs(part.limits) do
    if not current[limit.name] then return true end
  end
  for name in pairs(current) do
    if not part.has[name] and isRelated(part, name, kinds[name]) then return true end
  end
  return false
end

local function changeLimits(part, toFull, current, kinds)
  local carry = {}
  for name, ticks in pairs(toFull) do
    if isRelated(part, name, kinds[name] or 0) then
      current[name] = nil
      for i, limit in ipairs(part.limits) do
        carry[i] = max(carry[i] or 0, carried(name, limit, ticks))
      end
    end
  end
  for i, limit in ipairs(part.limits) do
    toFull[limit.name] = carry[i] or 0
    current[limit.name] = true
  end
end

local function lacksALimit(part, toFull)
  for _, limit in ipairs(part.limits) do
    if not toFull[limit.name] then return true end
  end
  return false
end

-- Carries a record's usage to the bucket beside it.
local function writeBucketBeside(k, part, toFull, verb, tokens)
  local fixed = part.fixed
  local ticks = toFull[fixed.name]
  if not part.has[fixed.name] then
    if tokens < 0 then ticks = after(fixed, ticks, verb, tokens) end
    for _, limit in ipairs(part.limits) do
      ticks = max(ticks, carried(limit.name, fixed, toFull[limit.name]))
    end
  end
  toFull[fixed.name] = ticks
  writeBucket(k, ticks)
end

local function applyToRecord(k, part, verb, tokens, callers)
  local toFull, current, kinds = readRecord(k)
  if part.fixed then
    local ticks = readBucket(k + 1)
    if ticks ~= (toFull[part.fixed.name] or 0) then current = {} end
    toFull[part.fixed.name] = ticks
  elseif part.inherited and lacksALimit(part, toFull) then
    for name, ticks in pairs(part.inherited) do toFull[name] = max(toFull[name] or 0, ticks) end
  elseif part.mayInherit and stored[k + 1] and lacksALimit(part, toFull) then
    answer(NEEDS_INHERITED)
    for _ = 1, #part.limits do answer(0) end
    return 0
  end

  local changed = hasOtherLimits(part, current, kinds)
  if changed then changeLimits(part, toFull, current, kinds) end
  local allowed = callers
  for _, limit in ipairs(part.limits) do
    allowed = fitting(limit, toFull[limit.name], verb, tokens, allowed)
  end
  answer(allowed)
  for _, limit in ipairs(part.limits) do
    toFull[limit.name] = after(limit, toFull[limit.name], verb, tokens * allowed)
    answer(toFull[limit.name])
    local met = kinds[limit.name] or 0
    kinds[limit.name] = part.kind and not overlap(met, part.kind) and met + part.kind or met
  end

  if tokens ~= 0 and (changed or allowed > 0) then
    if part.fixed then writeBucketBeside(k + 1, part, toFull, verb, tokens) end
    writeRecord(k, part, toFull, current, kinds)
  end
  return allowed
end

local k = 1
for _, group in ipairs(cjson.decode(ARGV[1])) do
  local verb, tokens, callers = group.verb, group.tokens, group.callers
  for _, part in ipairs(group.parts) do
    local apply, keys = applyToBucket, 1
    if part.limits then apply, keys = applyToRecord, 2 end
    for i = 1, #callers do
      callers[i] = apply(k, part, verb, tokens[i], callers[i]) -- the next part is for those whom this one allows
      k = k + keys
    end
  end
end
return reply
