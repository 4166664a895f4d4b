-- A batch of operations on idempotency records, exactly as `RecordState` does them. `records.rs`
-- packs ARGV[1], which the small responses follow, and reads the reply. KEYS has the batch's
-- records, then their shares, and then the keys of large responses. Here a `record` or a `share` is
-- a number among its kind.
--
-- A record is a string: `RecordState::to_bytes`, and then nothing, or a 1 with the length of the
-- head, the head and the body, or a 2 with the size of a response that has a key of its own.
--
-- A share is a string of doubles: the bytes that its caller holds, and then for each period, the
-- latest first, when it ends and the bytes that expire in it. A period is a 32nd of its records'
-- life. A record counts once its request has ended.
--
-- Lua hashes every byte of every string that it makes. So a response comes with room for its state,
-- which is written into it once it is stored.

local KEYS, ARGV, spread = KEYS, ARGV, unpack
local call, pack, unpack, byte = redis.call, struct.pack, struct.unpack, string.byte

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- The token and the fingerprint are read as one string, the `owner`.
local VERSION, STATE, STATE_SIZE, OVERHEAD = 2, '>BBc24I8I8', 42, 512
local LEASED, COMMITTED, DONE = 0, 1, 2
local APART = 2
local CLAIM, CLAIM_COMMITTED, INSPECT, FORGET, RENEW, COMMIT, ABANDON, RELEASE, FINISH = 0, 1, 2, 3, 4, 5, 6, 7, 8
local TRUSTS_NOTHING, TRUSTS_LAST_READING = 0, 2
local NO, DAMAGED = -1, { 'damaged' }

-- A negative share is a default, which a quarter of `maxmemory` replaces if there is one.
local input = ARGV[1]
local count, record_count, share_count, max_share, trust, at = unpack('>BBBdB', input)

-- Times -------------------------------------------------------------------------------------------

local function millis(micros)
  return string.format('%d', math.max(math.ceil(micros / 1000), 1))
end

local function period_of(ends, ttl)
  local step = ttl > 32000 and (ttl - ttl % 32) / 32 or 1000
  return ends - ends % step + step
end

-- A state but for its owner, who goes between `before` and `after`.
local function life(phase, lease_ends, ttl)
  local ends = phase == LEASED and lease_ends or lease_ends + ttl
  local before, after = pack('>BB', VERSION, phase), pack('>I8I8', lease_ends, ends)
  return { before = before, after = after, ends = ends, millis = millis(ends - now) }
end

-- All that follows from a claim's lease and TTL, by their bytes. A batch has few that differ.
local all_terms = setmetatable({}, { __index = function(known, text)
  local lease, ttl = unpack('>dd', text)
  known[text] = {
    ttl = ttl,
    period = period_of(now + ttl, ttl),
    [LEASED] = life(LEASED, now + lease, ttl),
    [COMMITTED] = life(COMMITTED, now + lease, ttl),
    [DONE] = life(DONE, now, ttl),
  }
  return known[text]
end })

-- Memory ------------------------------------------------------------------------------------------

-- Read from INFO, as hosted servers often have no CONFIG. It is asked again and again, so that a
-- changed setting or a promoted replica is noticed.
local used_memory, max_memory, policy
local function read_memory()
  local info = trust ~= TRUSTS_LAST_READING and redis.pcall('INFO', 'memory')
  local function field(name)
    local _, ends = string.find(type(info) == 'string' and info or '', name, 1, true)
    return ends and info:match('^%S+', ends + 1)
  end
  local max = tonumber(field('\nmaxmemory:')) or 0
  used_memory, max_memory = tonumber(field('used_memory:')) or 0, max > 0 and max or math.huge
  policy = field('maxmemory_policy:') or (trust ~= TRUSTS_NOTHING and 'noeviction' or '')
  if max_share < 0 then
    max_share = max > 0 and max / 4 or -max_share
  end
end

-- A server that is out of memory refuses only a script's first write, and never a deletion. After
-- these two, which change nothing, requests that are running can still renew and finish.
local is_out_of_memory = false
local function allow_writes(share)
  local answer = redis.pcall('SETRANGE', KEYS[record_count + share], '0', '')
  is_out_of_memory = type(answer) == 'table' and answer.err:find('OOM', 1, true) ~= nil
  if is_out_of_memory then
    redis.pcall('HDEL', KEYS[record_count + share], '')
  end
end

-- Shares ------------------------------------------------------------------------------------------

-- Each share as it was last written whole, and its first bytes if they have changed since.
local shares, heads
local HEAD, HEAD_SIZE, EMPTY = '>ddd', 24, pack('>ddd', 0, 0, 0)

local function read_shares()
  shares, heads = call('MGET', spread(KEYS, record_count + 1, record_count + share_count)), {}
  for i = 1, share_count do
    local text = shares[i]
    if text and (#text < HEAD_SIZE or #text % 16 ~= 8) then
      shares[i] = false
    end
  end
end

-- Adds `change` to the period that ends at `period`, and drops those that are over. Returns the
-- bytes that are left, and the time until they are fewer than `max_share`.
local function rewrite(share, period, change)
  local text, bytes, periods = shares[share] or '', { [period] = change }, {}
  text = heads[share] and heads[share] .. text:sub(HEAD_SIZE + 1) or text
  for at = 9, #text, 16 do
    local ends, size = unpack('>dd', text, at)
    if ends > now then
      bytes[ends] = (bytes[ends] or 0) + size
    end
  end
  for ends, size in pairs(bytes) do
    periods[#periods + 1] = ends > now and ends < 2 ^ 60 and size > 0 and ends or nil
  end
  table.sort(periods, function(one, other) return one > other end)
  local parts, total, wait = {}, 0, 0
  for i, ends in ipairs(periods) do
    parts[i], total = pack('>dd', ends, bytes[ends]), total + bytes[ends]
    wait = wait == 0 and total >= max_share and ends - now or wait
  end
  shares[share] = #periods > 0 and pack('>d', total) .. table.concat(parts)
  heads[share] = nil
  if shares[share] then
    call('SET', KEYS[record_count + share], shares[share], 'PX', millis(periods[1] - now))
  else
    call('DEL', KEYS[record_count + share])
  end
  return total, wait
end

-- Counts a record that expires in `period`, with a response of `size` if there is room for that.
-- Returns what the caller held before, and whether there was.
local function add(share, period, size)
  -- The eighth beyond the share is for requests that were running when it filled.
  local most = max_share * 1.125
  local held, latest, bytes = unpack(HEAD, heads[share] or shares[share] or EMPTY)
  if held > most then
    rewrite(share, 0, 0)
    held, latest, bytes = unpack(HEAD, shares[share] or EMPTY)
  end
  local fits = held <= most and used_memory + size <= max_memory and not is_out_of_memory
  size = OVERHEAD + (fits and size or 0)
  if latest == period then
    heads[share] = pack(HEAD, held + size, latest, bytes + size)
    call('SETRANGE', KEYS[record_count + share], '0', heads[share])
  else
    rewrite(share, period, size)
  end
  return held, fits
end

-- Records -----------------------------------------------------------------------------------------

-- What each record holds, or `true` if that must be read again.
local values = count > 0 and call('MGET', spread(KEYS, 1, record_count))

local function remove(record)
  values[record] = false
  call('DEL', KEYS[record])
end

local function write(record, owner, new, response)
  if new.ends <= now then
    return remove(record)
  end
  values[record] = new.before .. owner .. new.after .. response
  call('SET', KEYS[record], values[record], 'PX', new.millis)
end

-- What is at a key that holds no string. Version 1 kept a record in a hash, which its servers may
-- still write. They in turn refuse a string, so a key never runs on both.
local function read_version_1(record)
  local state = redis.pcall('HGET', KEYS[record], 'state')
  if not state or #state ~= 50 or byte(state) ~= 1 or byte(state, 2) > 3 then
    return call('EXISTS', KEYS[record]) == 1 and DAMAGED
  end
  local _, phase, owner, lease_ends, ends, size = unpack('>BBc24ddd', state)
  if ends <= now then
    return false
  end
  local response = phase > DONE and pack('>BI4', APART, size - OVERHEAD) or ''
  return pack(STATE, VERSION, math.min(phase, DONE), owner, lease_ends, ends) .. response
end

local function claim(record, share, owner, new)
  local held, wait = (unpack('>d', heads[share] or shares[share] or EMPTY)), 0
  -- The last eighth is for rate limits, and for the responses of requests that are running.
  local is_full = used_memory > max_memory / 8 * 7 or is_out_of_memory
  if held >= max_share then
    held, wait = rewrite(share, 0, 0)
  end
  if policy == 'noeviction' and not is_full and held < max_share then
    local value = new.before .. owner .. new.after
    while not call('SET', KEYS[record], value, 'NX', 'PX', new.millis) do
      local old = read_version_1(record)
      if old then
        return old
      end
      remove(record)
    end
    values[record] = value
    return held
  end
  return read_version_1(record) or policy ~= 'noeviction' and { 'evicts' } or { 'full', wait }
end

-- `response` is a string to store, or the size of one that waits at the key `staged`.
local function finish(record, share, owner, old_ends, terms, response, staged, apart)
  if staged and call('EXISTS', staged) == 0 then
    return { 'unstaged' }
  end
  local size = staged and response or #response > STATE_SIZE and #response - STATE_SIZE - 5 or 0
  local new, held, fits = terms[DONE], add(share, terms.period, size)
  if not fits or terms.ttl == 0 then
    write(record, owner, new, '')
  elseif staged then
    call('RENAME', staged, apart)
    call('PEXPIRE', apart, millis(terms.ttl + 60000000))
    write(record, owner, new, pack('>BI4', APART, response))
  else
    -- A key that already lasts a little longer than its record need not be timed again.
    if new.ends <= old_ends and old_ends - new.ends <= terms.ttl / 32 then
      call('SET', KEYS[record], response, 'KEEPTTL')
    else
      call('SET', KEYS[record], response, 'PX', new.millis)
    end
    call('SETRANGE', KEYS[record], '0', new.before .. owner .. new.after)
    values[record] = true
  end
  return held
end

local function forget(record, share, value, apart)
  if #value >= STATE_SIZE and byte(value, 2) == DONE and values[record] then
    local _, _, _, finished, ends = unpack(STATE, value)
    local size = OVERHEAD + math.max(#value - STATE_SIZE - 5, 0)
    if #value == STATE_SIZE + 5 and byte(value, STATE_SIZE + 1) == APART then
      size = OVERHEAD + unpack('>I4', value, STATE_SIZE + 2)
    end
    rewrite(share, period_of(ends, ends - finished), -size)
  end
  remove(record)
  call('DEL', apart)
  return 0
end

-- Answers with NO, with the record that a claim or an inspection found, with a word for what went
-- wrong, or else with the bytes that the caller held.
local function run(record, share, operation, asker, terms, response, staged, apart)
  local value = values[record]
  if value == true then
    value = call('GET', KEYS[record])
  end
  local version, phase, owner, lease_ends, ends
  if value and #value >= STATE_SIZE then
    version, phase, owner, lease_ends, ends = unpack(STATE, value)
  end
  if value and (version ~= VERSION or phase > DONE) then
    value = DAMAGED
  elseif value and ends <= now then
    value = remove(record)
  end

  if operation == INSPECT then
    return value or read_version_1(record) or NO
  elseif operation <= CLAIM_COMMITTED and value then
    return value
  elseif not shares then
    read_memory()
    read_shares()
    allow_writes(share)
  end
  terms = all_terms[terms]
  if operation <= CLAIM_COMMITTED then
    return claim(record, share, asker, terms[operation == CLAIM and LEASED or COMMITTED])
  elseif operation == FORGET then
    value = value or read_version_1(record)
    return value and forget(record, share, value, apart) or NO
  elseif not value or value == DAMAGED or owner ~= asker and owner:sub(1, 8) ~= asker:sub(1, 8) then
    return NO
  elseif phase == DONE then
    return operation == FINISH and 0 or NO
  elseif operation == FINISH then
    return finish(record, share, owner, ends, terms, response, staged, apart)
  end

  if operation == ABANDON and phase == COMMITTED and lease_ends > now then
    add(share, terms.period, 0)
  end
  phase = operation == COMMIT and COMMITTED or operation == RELEASE and LEASED or phase
  write(record, owner, operation <= COMMIT and terms[phase] or life(phase, now, terms.ttl), '')
  return 0
end

local reply, next_argument, next_key = { false }, 2, record_count + share_count + 1
for i = 1, count do
  local record, share, operation, asker, terms, size, response, staged, apart
  record, share, operation, asker, terms, size, at = unpack('>BBBc24c16I4', input, at)
  if size > 0 then
    response, staged, apart, next_key = size, KEYS[next_key], KEYS[next_key + 1], next_key + 2
  elseif operation == FINISH then
    response, next_argument = ARGV[next_argument], next_argument + 1
  elseif operation == FORGET then
    apart, next_key = KEYS[next_key], next_key + 1
  end
  reply[i + 1] = run(record, share, operation, asker, terms, response, staged, apart)
  if staged then
    call('DEL', staged)
  end
end

if count == 0 then
  read_memory()
end
reply[1] = { now, policy and used_memory / max_memory * 100 or 0, max_share, policy or '' }
return reply
