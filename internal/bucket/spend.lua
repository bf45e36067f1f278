-- Does a batch of steps on buckets and records, as local.go and record.go do in process.
--
-- ARGV[1] is a JSON array with four numbers for each step: which of the parts it is for, the verb, the
-- tokens, and the number of callers who ask. The other arguments are the parts; see script.go.
-- KEYS has each step's bucket, or its record and the key beside that.
-- The reply has, for each step, the number of callers who were allowed, and each limit's time to full.

local TICKS = 2 ^ 24 -- in a second
local LONGEST = 10 * 365 * 86400 * TICKS
local TAKE, RAISE = 0, 2
local THOSE_ALLOWED = -1 -- as the number of callers: those whom the step before has allowed
local NEEDS_INHERITED = -1 -- as the number that were allowed; see inherit.go
local MAX_ENTRIES = 16
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

local clock = redis.call('TIME')
local now = ((clock[1] - 1483228800) + clock[2] / 1000000) * TICKS -- since the start of 2017, as in redis_rate
local stored, written = redis.call('MGET', unpack(KEYS)), {}
local reply, length = {}, 0

local function answer(number)
  length = length + 1
  reply[length] = number
end

local function read(k)
  return written[KEYS[k]] or stored[k] or ''
end

local function write(k, value, toFull)
  written[KEYS[k]] = value
  if toFull > 0 then
    redis.call('SET', KEYS[k], value, 'EX', ceil(toFull / TICKS))
  else
    redis.call('DEL', KEYS[k])
  end
end

-- A bucket is redis_rate's: the time at which it is full, in seconds.
local function readBucket(k)
  return max((tonumber(read(k)) or 0) * TICKS - now, 0)
end

local function writeBucket(k, toFull)
  write(k, (now + toFull) / TICKS, toFull)
end

-- Returns how many of the callers a bucket allows.
local function fitting(limit, toFull, verb, tokens, callers)
  if verb ~= TAKE then return callers end
  return max(min(floor((limit.window - toFull) / (tokens * limit.interval)), callers), 0)
end

-- Returns the time to full after an action.
local function after(limit, toFull, verb, tokens)
  local ticks = tokens * limit.interval
  if verb == TAKE then return toFull + ticks end
  if verb == RAISE then return max(toFull, min(floor(ticks), LONGEST)) end
  return max(min(toFull + ticks, LONGEST), 0)
end

local function applyToBucket(k, limit, verb, tokens, callers)
  local before = readBucket(k)
  local allowed = fitting(limit, before, verb, tokens, callers)
  local toFull = after(limit, before, verb, tokens * allowed)
  if toFull ~= before then writeBucket(k, toFull) end
  answer(allowed)
  answer(toFull)
  return allowed
end

-- A record is the format's version, and then "<name>=<full at>" for each limit. A star marks the current ones.
local function readRecord(k)
  local text, toFull, current = read(k), {}, {}
  if string.sub(text, 1, 2) == '1 ' then
    for name, fullAt, star in string.gmatch(text, ' ([%d/]+)=(%d+)(%*?)') do
      toFull[name] = max(fullAt - now, 0)
      current[name] = star == '*' or nil
    end
  end
  return toFull, current
end

local function writeRecord(k, part, toFull, current)
  local text, longest, others = '1', 1, 0
  for name, ticks in pairs(toFull) do
    local isOwn = part.has[name] or part.fixed and part.fixed.name == name
    if isOwn or (current[name] or ticks > 0) and others < MAX_ENTRIES then
      text = string.format('%s %s=%d%s', text, name, now + ticks, current[name] and '*' or '')
      longest = max(longest, ticks)
      others = isOwn and others or others + 1
    end
  end
  write(k, text, longest)
end

-- A limit's name is its rate, period, burst and interval.
local function carried(fromName, to, toFull)
  if fromName == to.name then return toFull end
  local period, interval = string.match(fromName, '/(%d+)/%d+/(%d+)')
  local spent = toFull / interval * min(1, to.period / period)
  return min(ceil(spent * to.interval), to.window + toFull)
end

local function hasOtherLimits(part, current)
  for _, limit in ipairs(part.limits) do
    if not current[limit.name] then return true end
  end
  for name in pairs(current) do
    if not part.has[name] and not part.unrelated[name] then return true end
  end
  return false
end

local function changeLimits(part, toFull, current)
  local carry = {}
  for name, ticks in pairs(toFull) do
    if not part.unrelated[name] then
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
  local toFull, current = readRecord(k)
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

  local changed = hasOtherLimits(part, current)
  if changed then changeLimits(part, toFull, current) end
  local allowed = callers
  for _, limit in ipairs(part.limits) do
    allowed = fitting(limit, toFull[limit.name], verb, tokens, allowed)
  end
  answer(allowed)
  for _, limit in ipairs(part.limits) do
    toFull[limit.name] = after(limit, toFull[limit.name], verb, tokens * allowed)
    answer(toFull[limit.name])
  end

  if tokens ~= 0 and (changed or allowed > 0) then
    if part.fixed then writeBucketBeside(k + 1, part, toFull, verb, tokens) end
    writeRecord(k, part, toFull, current)
  end
  return allowed
end

local steps, parts = cjson.decode(ARGV[1]), {}
for i = 2, #ARGV do parts[i - 1] = cjson.decode(ARGV[i]) end
local k, allowed = 1, 0
for i = 1, #steps, 4 do
  local part, verb, tokens, callers = parts[steps[i]], steps[i + 1], steps[i + 2], steps[i + 3]
  if callers == THOSE_ALLOWED then callers = allowed end
  if part.limits then
    allowed = applyToRecord(k, part, verb, tokens, callers)
    k = k + 2
  else
    allowed = applyToBucket(k, part.fixed, verb, tokens, callers)
    k = k + 1
  end
end
return reply
