"""Reads from Redis which workers exist, and which of them have a prompt's prefix cached."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from baton.proto.directory import WorkerInfo
from baton.proto.hashing import HASH_TOKENS
from baton.services.directory import scripts
from baton.services.directory.store import RedisUnavailableError, Store

LOOKUP_SECONDS = 0.2
REAP_BATCHES = 32  # of departed workers' entries, removed in each call of `workers`

_log = logging.getLogger(__name__)
_info_decoder = msgspec.json.Decoder(WorkerInfo)
# Lua cannot tell an empty list from an empty map, but no list of workers here is empty.
_Ends = list[tuple[int, int, list[str]]]
_matches_decoder = msgspec.json.Decoder(tuple[_Ends, _Ends])


class Match(NamedTuple):
    """The leading tokens of a prompt that one worker has cached."""

    tokens: int = 0  # in memory
    on_device: int = 0  # how many of them are on the device; the rest are in host memory
    on_disk: int = 0  # the leading tokens in its disk tier, which may be more or fewer


_Chain = tuple[bytes, bytes]  # a prompt's hashes joined, and the JSON list of named workers
_Lookup = tuple[list[_Chain], asyncio.Future[list[bytes]]]


class Directory:
    """A gateway's reader of the directory. Use it on one event loop, and poll `workers`."""

    def __init__(self, redis_url: str, namespace: str = "") -> None:
        self._store = Store(redis_url, namespace)
        self._unreadable: set[bytes] = set()
        self._waiting: list[_Lookup] | None = None  # None while no lookup is under way
        self._sender: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        while self._waiting is not None:  # an empty lookup queues behind those under way
            self._waiting.append(([], last := asyncio.get_running_loop().create_future()))
            await last
        await self._store.aclose()

    async def workers(self) -> list[WorkerInfo] | None:
        """The workers with a live lease, or None without Redis. Also reaps some expired ones."""
        try:
            departed, entries = await self._store.run(scripts.WORKERS)
            for _ in range(REAP_BATCHES if departed else 0):
                if not await self._store.run(scripts.REAP):
                    break
        except RedisUnavailableError:
            return None
        infos = []
        self._unreadable.intersection_update(entries)
        for entry in entries:
            try:
                infos.append(_info_decoder.decode(entry))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if entry not in self._unreadable:
                    _log.warning("ignoring a worker whose entry cannot be read: %s", error)
                self._unreadable.add(entry)
        return infos

    async def agree_on_weights(self, config_digest: str, expected: str, proposal: str) -> str:
        """Returns the digest of the weights in service, after a compare-and-set.

        `proposal` replaces it if it is `expected` or unset. Without Redis, returns `proposal`.
        """
        if not self._store.unavailable:
            with contextlib.suppress(RedisUnavailableError):
                script = scripts.AGREE_ON_WEIGHTS
                agreed: bytes = await self._store.run(script, config_digest, expected, proposal)
                return agreed.decode(errors="replace")
        return proposal

    async def matches(
        self, chains: Sequence[Sequence[bytes]], named: Sequence[str] = (), runs: Sequence[int] = ()
    ) -> dict[str, Match]:
        """Maps worker ids to how much of one of these hash chains they hold, longest first.

        Where many workers hold the same prefix, only the `named` ones and a few others are listed.
        For chains with gaps, `runs` gives each hash's position, in units of `HASH_TOKENS`. After a
        failure the result is empty and immediate, until `workers` reaches Redis again.
        """
        names = msgspec.json.encode(named)
        joined = [(b"".join(chain), names) for chain in chains if chain]
        if self._store.unavailable or not joined:
            return {}
        covered = [0, *runs] if runs else range(1 + max(map(len, chains)))
        if self._waiting is not None:
            self._waiting.append((joined, answer := asyncio.get_running_loop().create_future()))
            return _by_worker(await answer, covered)
        # Lookups that arrive during a call share the next, so a burst needs one connection.
        self._waiting = []
        try:
            return _by_worker(await self._look_up(joined), covered)
        finally:
            self._send_waiting()

    def _send_waiting(self) -> None:
        lookups, self._waiting = self._waiting, [] if self._waiting else None
        if lookups:
            self._sender = asyncio.create_task(self._answer(lookups))

    async def _answer(self, lookups: list[_Lookup]) -> None:
        try:
            replies = iter(await self._look_up([each for joined, _ in lookups for each in joined]))
            for joined, answer in lookups:
                own = [next(replies) for _ in joined]
                if not answer.cancelled():
                    answer.set_result(own)
        finally:
            self._send_waiting()

    async def _look_up(self, chains: list[_Chain]) -> list[bytes]:
        if not self._store.unavailable:
            with contextlib.suppress(RedisUnavailableError):
                words = [word for pair in chains for word in pair]
                return list(await self._store.run(scripts.LOOKUP, *words, seconds=LOOKUP_SECONDS))
        return [b"[[],[]]"] * len(chains)


def _by_worker(replies: list[bytes], runs: Sequence[int]) -> dict[str, Match]:
    matches: dict[str, Match] = {}
    stored: dict[str, int] = {}
    for in_memory, on_disk in map(_matches_decoder.decode, replies):
        # A worker with a hole in the chain may be named twice. The shorter match counts.
        for length, on_device, workers in in_memory:
            match = Match(runs[length] * HASH_TOKENS, runs[on_device] * HASH_TOKENS)
            matches |= dict.fromkeys(workers, match)
        for length, _, workers in on_disk:
            stored |= dict.fromkeys(workers, runs[length] * HASH_TOKENS)
    if not stored:
        return matches
    for worker, tokens in stored.items():
        matches[worker] = matches.get(worker, Match())._replace(on_disk=tokens)
    # Memory counts for more, or all who share a folder would crowd out the one that has it loaded.
    return dict(sorted(matches.items(), key=lambda each: -each[1].tokens - max(each[1])))
