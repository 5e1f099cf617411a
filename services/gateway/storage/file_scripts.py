"""The format of files and batches in Redis, and the Lua scripts that alone read and write it.

Keys start with `files:VERSION:`. Times are seconds on Redis's clock. An id starts with its kind and
its time of creation, so ids sort by age.

    item:ID       hash    `owner`, and the sealed `info`. Once it is listed, `created` and `expires`
                          A file: `bytes`, `chunks`, and `readers`, the batches that still need it
                          A batch: `status`, the time of each status, `deadline`, `total`,
                          `completed`, `failed`, the sealed `errors`, and its `runner`
    data:ID       list    a file's sealed chunks
                  string  a batch's bit for each line that is in its output or error file
    owned:OWNER   zset    the owner's listed ids, in their order as text
    active:OWNER  zset    the owner's unfinished batches -> their deadlines
    queue:MODEL   zset    unfinished batches -> when the lease of their runner ends
    expiry        zset    id -> when its keys go
    sizes         hash    id -> its owner and the bytes that it takes
    usage         hash    owner -> the bytes of its items, and `total` -> those of all

A batch's rows and their bits are written by one script, and only for the runner that holds the
lease. So each line is in the files once, however often it was computed.
"""

FORMAT_VERSION = 1
OVERHEAD_BYTES = 8192  # counted for each item, to cover its indexes and a batch's bits
CHUNK_OVERHEAD_BYTES = 64

_PRELUDE = f"""
local base = prefix .. 'files:{FORMAT_VERSION}:'
local overhead, chunk_overhead = {OVERHEAD_BYTES}, {CHUNK_OVERHEAD_BYTES}
local id, owner, capacity, share = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local expiry, sizes, usage = base .. 'expiry', base .. 'sizes', base .. 'usage'
local owned, active = base .. 'owned:' .. owner, base .. 'active:' .. owner
local now = tonumber(redis.call('TIME')[1])
local function item(id) return base .. 'item:' .. id end
local function data(id) return base .. 'data:' .. id end
local function number(key, field) return tonumber(redis.call('HGET', key, field) or 0) end
local function entry(id)
    local who, size = string.match(redis.call('HGET', sizes, id) or '', '^(%w+) (%d+)$')
    return who, tonumber(size or 0)
end
local function count(who, size)
    for _, name in ipairs({{who, 'total'}}) do
        if redis.call('HINCRBY', usage, name, size) <= 0 then redis.call('HDEL', usage, name) end
    end
end
local function charge(id, size)
    local _, before = entry(id)
    redis.call('HSET', sizes, id, string.format('%s %d', owner, before + size))
    count(owner, size)
end
local function remove(id)
    local who, size = entry(id)
    if who then
        count(who, -size)
        redis.call('ZREM', base .. 'owned:' .. who, id)
    end
    redis.call('HDEL', sizes, id)
    redis.call('ZREM', expiry, id)
    redis.call('UNLINK', item(id), data(id))
end
local function sweep()
    for _, old in ipairs(redis.call('ZRANGEBYSCORE', expiry, 0, now, 'LIMIT', 0, 64)) do
        remove(old)
    end
end
local function fits(size)
    sweep()
    -- A Redis with a `maxmemory` keeps three quarters of it for the prefix index.
    local known, info = pcall(redis.call, 'INFO', 'memory')
    local most = tonumber(known and string.match(info, 'maxmemory:(%d+)') or 0) / 4
    if most == 0 or most > capacity then most = capacity end
    return number(usage, 'total') + size <= most and number(usage, owner) + size <= most * share
end
local function keep(id, time)
    redis.call('ZADD', expiry, time, id)
    redis.call('EXPIREAT', item(id), time)
    redis.call('EXPIREAT', data(id), time)
end
local function keep_data(id) keep(id, redis.call('ZSCORE', expiry, id) or now) end
local function create(id, time)
    redis.call('HSET', item(id), 'owner', owner, 'bytes', 0, 'chunks', 0)
    charge(id, overhead)
    keep(id, time)
end
local function append(id, chunk, bytes)
    redis.call('RPUSH', data(id), chunk)
    redis.call('HINCRBY', item(id), 'chunks', 1)
    redis.call('HINCRBY', item(id), 'bytes', bytes)
    charge(id, #chunk + chunk_overhead)
    keep_data(id)
end
-- False if a Redis that evicts keys has dropped part of the file.
local function is_whole(id)
    return tonumber(redis.call('HGET', item(id), 'chunks') or -1) == redis.call('LLEN', data(id))
end
local function publish(id, info, lifetime)
    redis.call('HSET', item(id), 'info', info, 'created', now, 'expires', now + lifetime)
    redis.call('ZADD', owned, 0, id)
    charge(id, #info)
    keep(id, now + lifetime)
end
local function is_visible(id)
    return redis.call('HGET', item(id), 'owner') == owner and number(item(id), 'expires') > now
end
-- A file that is deleted or has expired stays, unseen, while a batch reads it.
local function settle(id)
    if number(item(id), 'readers') > 0 then return end
    local expires = number(item(id), 'expires')
    if expires > now then keep(id, expires) else remove(id) end
end
"""


def _script(body: str) -> bytes:
    return (_PRELUDE + body).encode()


GET = _script("return is_visible(id) and redis.call('HGETALL', item(id)) or {}")

# One page of {id, fields}. The fields are empty for an item that is no longer visible.
LIST = _script("""
local command, first, last, limit = unpack(ARGV, 5)
local page = {}
for n, each in ipairs(redis.call(command, owned, first, last, 'LIMIT', 0, limit)) do
    page[n] = {each, is_visible(each) and redis.call('HGETALL', item(each)) or {}}
end
return page
""")

# Adds the chunk `index` to an upload. The first one creates it, unlisted.
WRITE = _script("""
local index, chunk, bytes, seconds = tonumber(ARGV[5]), ARGV[6], ARGV[7], tonumber(ARGV[8])
if number(item(id), 'chunks') > index then return 'ok' end
if not fits(#chunk + (index == 0 and overhead or 0)) then return 'full' end
if index == 0 then create(id, now + seconds) end
if number(item(id), 'chunks') ~= index or not is_whole(id) then return 'damaged' end
append(id, chunk, bytes)
return 'ok'
""")

PUBLISH = _script("""
if not is_whole(id) then return {} end
if not is_visible(id) then publish(id, ARGV[5], tonumber(ARGV[6])) end
return redis.call('HGETALL', item(id))
""")

READ = _script("return is_whole(id) and redis.call('LINDEX', data(id), ARGV[5]) or ''")

DELETE = _script("""
if redis.call('HGET', item(id), 'owner') ~= owner then return end
redis.call('HSET', item(id), 'expires', 0)
redis.call('ZREM', owned, id)
settle(id)
""")

CREATE_BATCH = _script("""
local queue, info, input, output, errors = base .. 'queue:' .. ARGV[5], unpack(ARGV, 6, 9)
local window, lifetime, most_active = tonumber(ARGV[10]), tonumber(ARGV[11]), tonumber(ARGV[12])
if is_visible(id) then return 'ok' end
if not is_visible(input) then return 'absent' end
redis.call('ZREMRANGEBYSCORE', active, 0, now)
if redis.call('ZCARD', active) >= most_active then return 'busy' end
if not fits(3 * overhead + #info) then return 'full' end
for _, each in ipairs({id, output, errors}) do create(each, now + lifetime) end
publish(id, info, lifetime)
redis.call('HSET', item(id), 'status', 'validating', 'deadline', now + window)
redis.call('HINCRBY', item(input), 'readers', 1)
keep(input, now + lifetime)
redis.call('ZADD', active, now + window, id)
redis.call('ZADD', queue, now, id)
redis.call('EXPIRE', active, window)
redis.call('EXPIRE', queue, lifetime)
return 'ok'
""")

CANCEL = _script("""
local status = is_visible(id) and redis.call('HGET', item(id), 'status')
if status == 'validating' or status == 'in_progress' then
    redis.call('HSET', item(id), 'status', 'cancelling', 'cancelling_at', now)
end
""")

# Takes the lease of a batch that has no runner. Returns {id, fields, bits}, or {}.
CLAIM = _script("""
local queue, runner, lease = base .. 'queue:' .. ARGV[5], ARGV[6], tonumber(ARGV[7])
sweep()
local id = redis.call('ZRANGEBYSCORE', queue, 0, now, 'LIMIT', 0, 1)[1]
if not id then return {} end
if redis.call('EXISTS', item(id)) == 0 then
    redis.call('ZREM', queue, id)
    return {}
end
redis.call('ZADD', queue, now + lease, id)
redis.call('HSET', item(id), 'runner', runner)
return {id, redis.call('HGETALL', item(id)), redis.call('GET', data(id)) or ''}
""")

_AS_RUNNER = """
local queue, runner, output, errors = base .. 'queue:' .. ARGV[5], unpack(ARGV, 6, 8)
if redis.call('HGET', item(id), 'runner') ~= runner then return 'lost' end
local status = redis.call('HGET', item(id), 'status')
local answered = number(item(id), 'completed') + number(item(id), 'failed')
local is_intact = is_whole(output) and is_whole(errors)
    and redis.call('BITCOUNT', data(id)) == answered
"""

# Renews the lease, and adds rows to both files. Returns what the runner is to do next.
SAVE = _script(
    _AS_RUNNER
    + """
local lease, total = tonumber(ARGV[9]), tonumber(ARGV[10])
redis.call('ZADD', queue, now + lease, id)
if not is_intact then return 'damaged' end
if total > 0 then redis.call('HSET', item(id), 'total', total) end
if total > 0 and status == 'validating' then
    redis.call('HSET', item(id), 'status', 'in_progress', 'in_progress_at', now)
end
for at, file in pairs({[11] = output, [14] = errors}) do
    local lines, chunk, bytes = cjson.decode(ARGV[at]), ARGV[at + 1], ARGV[at + 2]
    if #lines > 0 and redis.call('GETBIT', data(id), lines[1]) == 0 then
        if not fits(#chunk) then return 'full' end
        append(file, chunk, bytes)
        for _, line in ipairs(lines) do redis.call('SETBIT', data(id), line, 1) end
        redis.call('HINCRBY', item(id), file == output and 'completed' or 'failed', #lines)
        keep_data(id)
    end
end
if status == 'cancelling' then return 'cancelled' end
return now >= number(item(id), 'deadline') and 'expired' or 'ok'
"""
)

# Ends a batch and lists its files. A Redis that has gone back to an older state may lack rows that
# the runner saved. The batch then waits for its next runner.
FINISH = _script(
    _AS_RUNNER
    + """
local ending, problems, input, lifetime = ARGV[9], ARGV[10], ARGV[11], tonumber(ARGV[12])
local total = number(item(id), 'total')
if ending ~= 'failed' and not (is_intact and total > 0 and answered == total) then return 'lost' end
if ending ~= 'failed' and status == 'cancelling' then ending = 'cancelled' end
for at, file in pairs({[13] = output, [14] = errors}) do
    if is_intact and number(item(file), 'chunks') > 0 then
        publish(file, ARGV[at], lifetime)
        redis.call('HSET', item(id), file == output and 'has_output' or 'has_errors', 1)
    else
        remove(file)
    end
end
redis.call('HSET', item(id), 'status', ending, ending .. '_at', now, 'errors', problems)
charge(id, #problems)
redis.call('HDEL', item(id), 'runner')
redis.call('UNLINK', data(id))
redis.call('ZREM', queue, id)
redis.call('ZREM', active, id)
redis.call('HINCRBY', item(input), 'readers', -1)
settle(input)
return 'ok'
"""
)
