"""The format of the keys in Redis, and the Lua scripts that are its only readers and writers.

    leases          sorted set  worker id -> when its lease ends, in ms on Redis's clock
    workers         hash        worker id -> its WorkerInfo as JSON
    updates         hash        worker id -> the number of its last update
    held:ID         set         a worker's entries
    holders:ENTRY   set         the workers that have an entry
    weights:CONFIG  string      the weights that the gateways of one config.json serve

An entry is a mark and a prefix hash. A block in memory has one marked `IN_MEMORY`, and while it is
only in host memory a second one marked `ON_HOST`. A block in the disk tier has one marked
`ON_DISK`, whether it is in memory or not. A gateway of 0.1.0 never looks those up, but reaps them.

Every script leaves `held` and `holders` in agreement. Entries travel joined into one string,
because the client spends more time on an argument than Redis does on a command.
"""

from baton.proto.hashing import HASH_BYTES

FORMAT_VERSION = 1
KEY_PREFIX = f"baton:{FORMAT_VERSION}:"
IN_MEMORY, ON_HOST, ON_DISK = b"a", b"h", b"d"
ENTRY_BYTES = 1 + HASH_BYTES
# The most entries that one script writes, since Redis answers nobody else meanwhile.
BATCH_ENTRIES = 256
# A lookup tells this many of the longest matches apart. Shorter ones may be rounded down.
EXACT_LENGTHS = 16
# If a prefix has more holders than this, a lookup that names workers lists only those and a few at
# random. Such a lookup also tells only half as many lengths apart, and no further ones once it has
# listed this many workers.
CROWD = 16

_PRELUDE = f"""
local width, batch, exact, crowd = {ENTRY_BYTES}, {BATCH_ENTRIES}, {EXACT_LENGTHS}, {CROWD}
local in_memory, on_host = '{IN_MEMORY.decode()}', '{ON_HOST.decode()}'
local on_disk = '{ON_DISK.decode()}'
local leases, workers, updates = prefix .. 'leases', prefix .. 'workers', prefix .. 'updates'
local function held(id) return prefix .. 'held:' .. id end
local function holders(entry) return prefix .. 'holders:' .. entry end
local function nth(joined, n, size) return string.sub(joined, (n - 1) * size + 1, n * size) end
local function now()
    local time = redis.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end
"""


def preamble(namespace: str) -> bytes:
    """The Lua that goes before each script. `ClusterSettings` has validated `namespace`."""
    return f"local prefix = '{KEY_PREFIX}{namespace and namespace + '/'}'".encode()


def _script(body: str) -> bytes:
    return (_PRELUDE + body).encode()


JOIN = _script("""
local id, number, lease, info = unpack(ARGV)
redis.call('ZADD', leases, now() + lease, id)
redis.call('HSET', workers, id, info)
redis.call('HSET', updates, id, number)
""")

# One page of what Redis believes a worker holds: {next cursor, entries}.
SCAN = _script("""
local id, cursor = unpack(ARGV)
local page = redis.call('SSCAN', held(id), cursor, 'COUNT', batch)
return {tonumber(page[1]), table.concat(page[2])}
""")

# Applies a batch of changes and renews the lease. Returns 0 unless the batch follows the last one
# that Redis knows, so a worker notices that it was reaped, or that Redis came back empty or from an
# older snapshot.
UPDATE = _script("""
local id, number, lease, stored, evicted = unpack(ARGV)
if tonumber(redis.call('HGET', updates, id) or -1) ~= number - 1 then return 0 end
redis.call('ZADD', leases, now() + lease, id)
redis.call('HSET', updates, id, number)
for command, entries in pairs({SADD = stored, SREM = evicted}) do
    local list = {}
    for n = 1, #entries / width do
        list[n] = nth(entries, n, width)
        redis.call(command, holders(list[n]), id)
    end
    if #list > 0 then redis.call(command, held(id), unpack(list)) end
end
return 1
""")

LEAVE = _script("""
redis.call('ZADD', leases, 0, ARGV[1])
redis.call('HDEL', updates, ARGV[1])
""")

# Returns {the number of expired leases, the info of each live worker}. The ZREM changes nothing,
# but a replica refuses it, so no reader keeps the stale list of a demoted primary.
WORKERS = _script("""
redis.call('ZREM', leases, '')
local time, infos = now(), {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', leases, time + 1, '+inf')) do
    infos[#infos + 1] = redis.call('HGET', workers, id) or nil
end
return {redis.call('ZCOUNT', leases, '-inf', time), infos}
""")

# Compare-and-set of the weights in service. The key outlasts its last gateway by a minute.
AGREE_ON_WEIGHTS = _script("""
local config, expected, proposal = unpack(ARGV)
local key = prefix .. 'weights:' .. config
local weights = redis.call('GET', key)
if not weights or weights == expected then weights = proposal end
redis.call('SET', key, weights, 'PX', 60000)
return weights
""")

# Removes one batch of one departed worker's entries, and its lease last. 0 if there was none.
REAP = _script("""
local id = redis.call('ZRANGEBYSCORE', leases, '-inf', now(), 'LIMIT', 0, 1)[1]
if not id then return 0 end
redis.call('HDEL', workers, id)
redis.call('HDEL', updates, id)
local entries = redis.call('SPOP', held(id), batch)
for _, entry in ipairs(entries) do redis.call('SREM', holders(entry), id) end
if #entries < batch then redis.call('ZREM', leases, id) end
return 1
""")

# Takes pairs of a hash chain and a JSON list of named workers. Returns for each two JSON lists,
# for memory and for disk, of [length, how much of it is not in host memory, [workers]], longest
# first. Workers evict a prefix from its end, so the number of holders only falls along a chain, and
# the search skips any stretch with as many holders at its end as at its start. The part in host
# memory is always at the end.
LOOKUP = _script("""
local answers, size = {}, width - 1
local function search(chain, named, tier)
    local length, ends, lengths, listed, total = #chain / size, {}, 0, {}, 0
    local exact = #named > 0 and exact / 2 or exact
    -- One past the end is the empty hash, which nobody holds.
    local function key(n, mark) return holders((mark or tier) .. nth(chain, n, size)) end
    local function on_device(id, high)
        local low = 0
        while high > low + 1 do
            local middle = math.floor((low + high) / 2)
            local hosted = redis.call('SISMEMBER', key(middle, on_host), id) == 1
            if hosted then high = middle else low = middle end
        end
        return low
    end
    local function some_holders(n)
        local ids = lengths < exact and redis.call('SRANDMEMBER', key(n), crowd / 2) or {}
        for at, holds in ipairs(redis.call('SMISMEMBER', key(n), unpack(named))) do
            if holds == 1 then ids[#ids + 1] = named[at] end
        end
        return ids
    end
    local function note_end(n, count, beyond)
        local crowded, ids = #named > 0 and count > crowd, {}
        local found = crowded and some_holders(n) or redis.call('SDIFF', key(n), key(beyond))
        for _, id in ipairs(found) do
            if not (crowded and listed[id]) then ids[#ids + 1], listed[id] = id, true end
        end
        lengths, total = lengths + 1, total + #ids
        if #named > 0 and total >= crowd then lengths = exact end
        if #ids == 0 then return end
        local any_hosted = tier == in_memory and redis.call('EXISTS', key(n, on_host)) == 1
        if not any_hosted then ends[#ends + 1] = {n, n, ids} return end
        for _, id in ipairs(ids) do
            local hosted = redis.call('SISMEMBER', key(n, on_host), id) == 1
            ends[#ends + 1] = {n, hosted and on_device(id, n) or n, {id}}
        end
    end
    local function bisect(low, at_low, high, at_high)
        if at_low <= at_high then return end
        if high == low + 1 or lengths >= exact then return note_end(low, at_low, high) end
        local middle = math.floor((low + high) / 2)
        local at_middle = redis.call('SCARD', key(middle))
        bisect(middle, at_middle, high, at_high)
        bisect(low, at_low, middle, at_middle)
    end
    bisect(1, redis.call('SCARD', key(1)), length + 1, 0)
    return #ends > 0 and cjson.encode(ends) or '[]'
end
for index = 1, #ARGV / 2 do
    local chain, named = ARGV[2 * index - 1], cjson.decode(ARGV[2 * index])
    local memory, disk = search(chain, named, in_memory), search(chain, named, on_disk)
    answers[index] = '[' .. memory .. ',' .. disk .. ']'
end
return answers
""")
