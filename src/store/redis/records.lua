-- One operation on an idempotency record. `records.rs` names the arguments and reads the reply.
--
-- A record is a hash. Its field `state` packs the version, the phase, the token, the fingerprint,
-- the ends of its lease and of its life in microseconds, and its size. A response is in `head` and
-- `body`.
--
-- A caller's share is a sorted set of its records (id and size) by the end of their life. The empty
-- member holds the sum of the sizes, negated so that it sorts first.

local call = redis.call
local record, share = KEYS[1], KEYS[2]
local operation, id = ARGV[1], ARGV[2]

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local VERSION, STATE, STATE_SIZE = 1, '>BBc8c16ddd', 50
local LEASED, COMMITTED, DONE, SAVED = 0, 1, 2, 3

-- Read from INFO, as hosted servers often have no CONFIG. It is asked for each time, so that a
-- changed setting or a promoted replica is noticed.
local function memory()
  local info = call('INFO', 'memory')
  local function field(name)
    local _, ends = info:find(name, 1, true)
    return ends and info:match('^%S+', ends + 1)
  end
  local max = tonumber(field('\nmaxmemory:')) or 0
  return tonumber(field('used_memory:')) or 0, max > 0 and max or math.huge, field('maxmemory_policy:') or 'noeviction'
end

local function member(size)
  return id .. struct.pack('>d', size)
end

local function uncount(entry)
  if call('ZREM', share, entry) == 1 then
    call('ZINCRBY', share, (struct.unpack('>d', entry, 17)), '')
    if call('ZCARD', share) == 1 then
      call('DEL', share)
    end
  end
end

-- Drops a few expired records from the share, and more for as long as it has no room.
local function has_room(size, max)
  repeat
    local expired = call('ZRANGEBYSCORE', share, '(0', now, 'LIMIT', '0', '16')
    for _, entry in ipairs(expired) do
      uncount(entry)
    end
    if size - (call('ZSCORE', share, '') or 0) <= max then
      return true
    end
  until #expired == 0
end

local function write(phase, token, fingerprint, lease_ends, ends, size, ...)
  -- A server that is out of memory refuses only a script's first write, and never this one. So
  -- requests that are running can still renew and finish.
  call('PERSIST', record)
  call('HSET', record, 'state', struct.pack(STATE, VERSION, phase, token, fingerprint, lease_ends, ends, size), ...)
  call('PEXPIREAT', record, math.ceil(ends / 1000))
  if call('ZADD', share, ends, member(size)) == 1 then
    call('ZINCRBY', share, -size, '')
  end
  call('PEXPIREAT', share, math.ceil(call('ZRANGE', share, '-1', '-1', 'WITHSCORES')[2] / 1000))
end

if operation == 'check' then
  local _, _, policy = memory()
  return policy == 'noeviction' and { 'yes' } or { 'evicts', policy }
end

local _, phase, token, fingerprint, lease_ends, ends, size
local state = redis.pcall('HGET', record, 'state')
if state and #state == STATE_SIZE and state:byte() == VERSION and state:byte(2) <= SAVED then
  _, phase, token, fingerprint, lease_ends, ends, size = struct.unpack(STATE, state)
elseif call('EXISTS', record) == 1 then
  return operation == 'forget' and call('DEL', record) and { 'yes' } or { 'unreadable' }
end

local function remove()
  call('DEL', record)
  uncount(member(size))
  phase = nil
end

local function describe()
  if not phase then
    return { 'free' }
  elseif phase <= COMMITTED then
    return { lease_ends > now and 'running' or 'unknown', fingerprint }
  elseif phase == DONE then
    return { 'done', fingerprint }
  end
  local response = call('HMGET', record, 'head', 'body')
  return response[1] and response[2] and { 'done', fingerprint, response[1], response[2] } or { 'unreadable' }
end

if phase and ends <= now then
  remove()
end
if operation == 'inspect' then
  return describe()
elseif operation == 'forget' then
  return phase and (remove() or { 'yes' }) or { 'no' }
end

local is_owner, lease, ttl = phase and token == ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])

local function hold(until_time)
  write(phase, token, fingerprint, until_time, phase == COMMITTED and until_time + ttl or until_time, size)
end

if operation == 'claim' then
  if phase then
    return is_owner and phase <= COMMITTED and lease_ends > now and { 'free' } or describe()
  end
  local used, max, policy = memory()
  if policy ~= 'noeviction' then
    return { 'evicts', policy }
  end
  token, fingerprint, phase, size = ARGV[3], ARGV[6], tonumber(ARGV[7]), tonumber(ARGV[8])
  local max_share = tonumber(ARGV[9]) or (max < math.huge and max / 4 or 2 ^ 28)
  -- The last eighth is for rate limits, and for the responses of requests that are running.
  if used > max / 8 * 7 or not has_room(size, max_share) then
    return { 'full' }
  end
  hold(now + lease)
  return { used > max * 0.6 and 'filling' or 'free' }
end

if not is_owner then
  return { 'no' }
elseif phase >= DONE then
  return { operation == 'finish' and 'yes' or 'no' }
elseif operation == 'release' or (operation == 'abandon' and phase == LEASED) then
  remove()
elseif operation == 'finish' then
  local head, body = ARGV[6], ARGV[7]
  uncount(member(size))
  local used, max = memory()
  if head and used + #head + #body <= max then
    write(SAVED, token, fingerprint, now, now + ttl, size + #head + #body, 'head', head, 'body', body)
  else
    write(DONE, token, fingerprint, now, now + ttl, size)
  end
else
  phase = operation == 'commit' and COMMITTED or phase
  hold(operation == 'abandon' and now or now + lease)
end
return { 'yes' }
