-- Decides a batch of requests, exactly as `Window` does. `windows.rs` packs ARGV[1] and reads the
-- reply. KEYS has the window of each charge, in order.
--
-- Numbers are doubles, exact to 2^53, and only ever packed: as text they would keep 14 digits.

local call, pack, unpack = redis.call, struct.pack, struct.unpack
local floor, fmod = math.floor, math.fmod

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local VERSION = 1
local SLIDING, FIXED, SMOOTH = 0, 1, 2
local TAKE, TAKE_ALWAYS, SHADOW, SPEND, REFUND = 0, 1, 2, 3, 4

-- Expiries are rounded up to this many microseconds, so that most writes need not move one.
local GRID = 4000000

local function keep(key, old, new)
  new = new - new % GRID
  if new ~= old - old % GRID then
    call('PEXPIREAT', key, (new + GRID) / 1000)
  end
end

local function write(w, state, expires)
  if w.write == 'push' then
    call('RPUSH', w.key, state)
  else
    call('LSET', w.key, '-1', state)
  end
  keep(w.key, w.expires, expires)
  w.write, w.expires = false, expires
end

local function clear(w)
  if w.length > 0 then
    call('DEL', w.key)
  end
  w.length, w.used, w.write, w.expires = 0, 0, false, 0
end

-- Sliding and fixed windows -----------------------------------------------------------------------
--
-- A list of entries in the order in which they leave; a fixed window has one. Each begins with the
-- version, when it leaves, and its units. The newest also sums up the list, so that most decisions
-- read nothing else: the units used, when the oldest leaves, the length, and a bookmark (so many
-- entries hold so many units) from which the next search for a wait sets out.

local log = { size = 49 }
local ENTRY = '>BddddI4I4d'
local EXACT = 1024

local function entry(w, index)
  if index == w.length - 1 then
    return w.leaves, w.units
  end
  local packed = call('LINDEX', w.key, index)
  local _, leaves, units = unpack('>Bdd', packed)
  return leaves, units, packed
end

-- Drops the oldest entry and any more that have left. The newest must not have.
local function expire(key, used, length, mark, marked)
  while true do
    local _, _, units = unpack('>Bdd', call('LPOP', key))
    used, length = used - units, length - 1
    if mark > 0 then
      mark, marked = mark - 1, marked - units
    end
    local _, oldest = unpack('>Bd', call('LINDEX', key, '0'))
    if oldest > now then
      return used, oldest, length, mark, marked
    end
  end
end

function log.save(w)
  write(w, pack(ENTRY, VERSION, w.leaves, w.units, w.used, w.oldest, w.length, w.mark, w.marked), w.leaves)
end

function log.open(w, state)
  local _, leaves
  _, leaves, w.units, w.used, w.oldest, w.length, w.mark, w.marked = unpack(ENTRY, state)
  w.leaves, w.expires = leaves, leaves
  if leaves <= now then
    return clear(w)
  end
  if w.oldest <= now then
    w.used, w.oldest, w.length, w.mark, w.marked = expire(w.key, w.used, w.length, w.mark, w.marked)
    w.write = 'set'
  end
  if leaves <= now + w.span then
    return
  end
  -- The newest entry is a coarse one, or the window was shortened, or the clock stepped back.
  local latest = now + w.span + floor(w.span / EXACT)
  while leaves > latest and w.length > 1 do
    local before, units = entry(w, w.length - 2)
    if before < latest then
      break
    end
    call('RPOP', w.key)
    w.length, w.units, w.mark, w.marked = w.length - 1, w.units + units, 0, 0
  end
  if w.length == 1 then
    latest = now + w.span
    w.oldest = latest
  end
  if leaves > latest then
    w.leaves = latest
    log.save(w)
  end
end

function log.add(w, units)
  local leaves, length = now + w.span, w.length
  w.used = w.used + units
  if length > 0 and (w.leaves >= leaves or w.algorithm == FIXED) then
    w.units, w.write = w.units + units, 'set'
    return w.leaves
  elseif length == 0 then
    w.oldest, w.mark, w.marked = leaves, 0, 0
  elseif length >= EXACT then
    leaves = leaves + floor(w.span / EXACT)
  end
  w.leaves, w.units, w.length, w.write = leaves, units, length + 1, 'push'
  return leaves
end

function log.refund(w, cost, stamp)
  local low, high = 0, w.length - 1
  local index, leaves, units, packed = high, entry(w, high)
  while leaves ~= stamp do
    if leaves < stamp then low = index + 1 else high = index - 1 end
    if low > high then
      return
    end
    index = floor((low + high) / 2)
    leaves, units, packed = entry(w, index)
  end
  cost = math.min(cost, units)
  if cost == w.used then
    return clear(w)
  end
  w.used, w.write = w.used - cost, 'set'
  if index < w.mark then
    w.mark, w.marked = cost == units and w.mark - 1 or w.mark, w.marked - cost
  end
  if cost < units and packed then
    call('LSET', w.key, index, pack(ENTRY, VERSION, leaves, units - cost, 0, 0, 0, 0, 0))
  elseif cost < units then
    w.units = units - cost
  elseif packed then
    call('LREM', w.key, '-1', packed)
    w.length = w.length - 1
    w.oldest = index == 0 and entry(w, 0) or w.oldest
  else
    w.leaves, w.units = entry(w, index - 1)
    call('RPOP', w.key)
    w.length = index
    if w.mark == index then
      w.mark, w.marked = index - 1, w.used - w.units
    end
  end
end

function log.until_freed(w, wanted)
  if wanted == 1 then
    return w.oldest - now
  end
  local leaves, units = entry(w, w.mark)
  while w.marked >= wanted do
    leaves, units = entry(w, w.mark - 1)
    w.mark, w.marked, w.write = w.mark - 1, w.marked - units, 'set'
  end
  while w.marked + units < wanted do
    w.mark, w.marked, w.write = w.mark + 1, w.marked + units, 'set'
    leaves, units = entry(w, w.mark)
  end
  return leaves - now
end

-- Smooth windows ----------------------------------------------------------------------------------
--
-- A list of one: the version, when it was written, the units used, and in nanoseconds the time
-- until the first is back and between two. The whole debt in nanoseconds would not fit a double.

local smooth = { size = 33 }
local DEBT = '>Bdddd'
local MAX_DEBT = 2 ^ 61

local function owe(w, nanos)
  local first = fmod(w.first + nanos, w.span)
  first = first > 0 and first or first + w.span
  w.used, w.first = w.used + floor((w.first + nanos - first) / w.span + 0.5), first
  if w.used <= 0 then
    clear(w)
  end
end

local function cap(w)
  if (w.used - 1) * w.span + w.first > MAX_DEBT then
    w.used, w.first = 1, 0
    owe(w, MAX_DEBT)
  end
end

function smooth.until_freed(w, wanted)
  local nanos = (wanted - 1) * w.span + w.first
  local odd = fmod(nanos, 1000)
  return floor((nanos - odd) / 1000 + 0.5) + (odd > 0 and 1 or 0)
end

function smooth.save(w)
  write(w, pack(DEBT, VERSION, now, w.used, w.first, w.span), now + smooth.until_freed(w, w.used))
end

function smooth.open(w, state)
  local span, _, written = w.span
  _, written, w.used, w.first, w.span = unpack(DEBT, state)
  w.length, w.expires = 1, written + smooth.until_freed(w, w.used)
  owe(w, (written - now) * 1000)
  if w.span ~= span then
    w.span, w.first, w.write = span, span, w.length > 0 and 'set'
    cap(w)
  end
end

function smooth.add(w, units)
  if w.length == 0 then
    w.length, w.first, w.write = 1, w.span, 'push'
  end
  w.used, w.write = w.used + units, w.write or 'set'
  cap(w)
  return now
end

function smooth.refund(w, cost, stamp)
  -- Time has given part of it back already.
  local paid = math.max(now - stamp, 0) * 1000
  if stamp ~= 0 and cost * w.span > paid then
    w.used, w.write = w.used - cost, 'set'
    owe(w, paid)
  end
end

-- Decisions ---------------------------------------------------------------------------------------

local input, reply, parts = ARGV[1], {}, 0
local windows = {}
local CHARGE, CHARGE_SIZE, STANDING = '>BBI4I4dd', 26, '>i4BI4ddd'

-- Reads a request's windows, and changes nothing. False if one of them is not of this version.
local function read(count, key, at)
  for i = 1, count do
    local w = windows[i] or {}
    windows[i] = w
    w.algorithm, w.action, w.cost, w.capacity, w.span, w.stamp, at = unpack(CHARGE, input, at)
    local kind, state = w.algorithm == SMOOTH and smooth or log, redis.pcall('LINDEX', KEYS[key + i], '-1')
    if state and (#state ~= kind.size or state:byte() ~= VERSION) then
      return false
    end
    w.key, w.kind, w.state = KEYS[key + i], kind, state
    w.length, w.used, w.write, w.expires = 0, 0, false, 0
  end
  return true
end

-- Admits as many of `times` equal requests as fit, and replies with that number and the standings
-- of the last. If it is zero, the standings are those of a refusal.
local function decide(count, times)
  for i = 1, count do
    local w = windows[i]
    if w.state then
      w.kind.open(w, w.state)
    end
    if w.action <= TAKE_ALWAYS and w.cost > 0 and w.used + w.cost * times > w.capacity then
      times = math.max(floor((w.capacity - w.used) / w.cost), 0)
    end
  end
  for i = 1, count do
    local w = windows[i]
    local kind, action, cost, capacity = w.kind, w.action, w.cost, w.capacity
    local asked = action <= SHADOW and cost or 0
    local fits = asked == 0 or w.used + asked <= capacity
    local admitted, stamp, wait = fits and times > 0, 0, 0
    if action <= SPEND then
      if cost > 0 and (admitted or action == TAKE_ALWAYS or action == SPEND) then
        stamp = kind.add(w, times > 1 and cost * times or cost)
      end
    elseif action ~= REFUND then
      clear(w)
    elseif w.length > 0 then
      kind.refund(w, cost, w.stamp)
    end
    local used = w.used
    if not admitted and asked > 0 and used + asked > capacity then
      -- A new entry must be in the list before the search reads it.
      if w.write == 'push' then
        kind.save(w)
      end
      wait = asked > capacity and -1 or kind.until_freed(w, used + asked - capacity)
    end
    if w.write then
      kind.save(w)
    end
    parts = parts + 1
    reply[parts] = pack(STANDING, times, fits and 1 or 0, used < capacity and capacity - used or 0,
      used > 0 and kind.until_freed(w, 1) or 0, wait, stamp)
  end
  return times
end

-- What `decide` does for the commonest request, at much less cost: it has one sliding limit, plainly
-- fits, and adds an entry to an exact log. For any other this changes nothing and returns false.
local function take(key, at, times)
  local algorithm, action, cost, capacity, span = unpack(CHARGE, input, at)
  local state = algorithm == SLIDING and action == TAKE and redis.pcall('LINDEX', key, '-1')
  if not state or #state ~= log.size then
    return false
  end
  local version, newest, _, used, oldest, length, mark, marked = unpack(ENTRY, state)
  local leaves, units = now + span, cost * times
  if version ~= VERSION or units == 0 or used + units > capacity
    or newest <= now or newest >= leaves or length >= EXACT then
    return false
  end
  if oldest <= now then
    used, oldest, length, mark, marked = expire(key, used, length, mark, marked)
  end
  call('RPUSH', key, pack(ENTRY, VERSION, leaves, units, used + units, oldest, length + 1, mark, marked))
  keep(key, newest, leaves)
  parts = parts + 1
  reply[parts] = pack(STANDING, times, 1, capacity - used - units, oldest - now, 0, leaves)
  return true
end

local key, at = 0, 1
while at <= #input do
  local count, times
  count, times, at = unpack('>I4I4', input, at)
  local is_done = count == 1 and take(KEYS[key + 1], at, times)
  while not is_done do
    local admitted = 0
    if read(count, key, at) then
      admitted = decide(count, times)
    else
      parts = parts + 1
      reply[parts] = pack(STANDING, -1, 0, 0, 0, 0, 0)
    end
    times = times - admitted
    is_done = admitted == 0 or times == 0
  end
  key, at = key + count, at + count * CHARGE_SIZE
end
return table.concat(reply)
