"""Runs the balancer in a gateway. All gateways share their traffic, and one of them decides."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable

import msgspec

from baton.proto.control import Role
from baton.services.common.settings import ClusterSettings
from baton.services.directory.store import RedisUnavailableError, Store
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.policy import TICK_SECONDS, Balancer, Change
from baton.services.router.balance.traffic import Tally, Targets, Traffic
from baton.services.router.balance.window import WorkerState
from baton.services.router.errors import ServingError
from baton.services.router.fleet import Fleet

# Longer than a tick and a change of roles together. It is also the policy's least hold, which a
# gateway that has only just started thus keeps after another's change.
LEASE_SECONDS = 10
_NEEDED_TICKS = 5  # between two searches for the number of workers needed

# `traffic:` is a sorted set of the last tallies, by their time on Redis's clock. `balancer:` names
# the gateway that decides. Returns {that name, the time read up to, the tallies since `since`}.
_EXCHANGE = b"""
local config, name, lease, since, entry = unpack(ARGV)
local tallies, leader = prefix .. 'traffic:' .. config, prefix .. 'balancer:' .. config
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', tallies, '-inf', now - lease)
redis.call('ZADD', tallies, 'NX', now, entry)
redis.call('PEXPIRE', tallies, lease)
local holder = redis.call('GET', leader) or name
if holder == name then redis.call('SET', leader, name, 'PX', lease) end
return {holder, now - 1, redis.call('ZRANGEBYSCORE', tallies, '(' .. since, now - 1)}
"""

_log = logging.getLogger(__name__)
_entry_decoder = msgspec.json.Decoder(tuple[str, int, Tally])  # a gateway, its tick, its tally


class RoleKeeper:
    """Runs the balancer in a gateway. Each follows the load, so that any can take over."""

    def __init__(
        self,
        cluster: ClusterSettings,
        config_digest: str,
        fleet: Fleet,
        set_role: Callable[[str, Role], Awaitable[None]],
        targets: Targets,
        least: Layout,
    ) -> None:
        self.traffic, self._balancer = Traffic(targets), Balancer(targets, least)
        self.workers_needed: int | None = None  # until a worker has joined
        self._store, self._model = Store(cluster.redis_url, cluster.namespace), config_digest
        self._fleet, self._set_role = fleet, set_role
        self._name, self._read_to, self._decides = secrets.token_hex(8), 0, False

    async def run(self) -> None:
        try:
            for tick in itertools.count():
                await asyncio.sleep(TICK_SECONDS)
                try:
                    await self._tick(tick)
                except Exception:  # roles that stay as they are must not end the gateway
                    _log.exception("cannot balance roles")
        finally:
            await self._store.aclose()

    async def _tick(self, tick: int) -> None:
        now = time.monotonic()
        tally = await self._exchange(tick, self.traffic.take(now))
        workers = [each for each in self._fleet.live() if not each.leaving]
        members = [
            WorkerState(each.id, role, status.load, each.info.block_size, status.queue)
            for each in workers
            if (status := each.status) and (role := each.info.role) != "encode"
        ]
        if not members:
            return
        # On another thread, so that streams go on during the search of a large fleet.
        change = await asyncio.to_thread(self._balancer.decide, now, tally, members)
        if tick % _NEEDED_TICKS == 0 or self.workers_needed is None:
            self.workers_needed = await asyncio.to_thread(self._balancer.workers_needed)
        # Other fingerprints exchange no KV, and replicas that share experts step together.
        can_split = len({each.info.fingerprint for each in workers}) == 1
        can_split &= not any(each.load.expert_tokens for each in members)
        has_lease = self._decides and time.monotonic() - now < LEASE_SECONDS / 2
        if change and can_split and has_lease:
            await self._apply(change)

    async def _exchange(self, tick: int, own: Tally) -> Tally:
        """Renews or takes the lease, and returns all gateways' traffic since the last tick."""
        entry = msgspec.json.encode((self._name, tick, own))
        words = self._model, self._name, 1000 * LEASE_SECONDS, self._read_to, entry
        try:
            holder, read_to, entries = await self._store.run(_EXCHANGE, *words)
        except RedisUnavailableError:
            self._decides = False
            return own
        if (decides := holder == self._name.encode()) and not self._decides:
            _log.info("this gateway now decides the workers' roles")
        tallies = [own]
        for each in entries if self._read_to else ():
            with contextlib.suppress(msgspec.DecodeError):
                name, _, tally = _entry_decoder.decode(each)
                tallies += [tally] if name != self._name else []
        self._decides, self._read_to = decides, read_to
        return Tally.of(tallies)

    async def _apply(self, change: Change) -> None:
        moves = ", ".join(f"{name} to {role}" for name, role in change.roles.items())
        _log.info("changing to %s (%s): %s", change.layout, moves, change.reason)

        async def move(name: str, role: Role) -> None:
            try:
                await self._set_role(name, role)
            except (KeyError, ServingError):  # the next ticks see what the fleet has become
                _log.warning("worker %s did not take the %s role", name, role)

        await asyncio.gather(*itertools.starmap(move, change.roles.items()))
