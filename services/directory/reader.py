"""A gateway's side of the directory."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from baton.proto.directory import WorkerInfo
from baton.proto.hashing import HASH_TOKENS
from baton.services.directory import scripts
from baton.services.directory.store import RedisAwayError, Store

LOOKUP_SECONDS = 0.2
REAP_BATCHES = 32  # for each reading of the members

_log = logging.getLogger(__name__)
_info_decoder = msgspec.json.Decoder(WorkerInfo)
# Lua cannot tell an empty list from an empty map, but no list of workers here is empty.
_matches_decoder = msgspec.json.Decoder(list[tuple[int, int, list[str]]])


class Match(NamedTuple):
    """The leading tokens of a prompt that one worker has cached."""

    tokens: int = 0
    on_device: int = 0  # the rest are in its host memory


class Directory:
    """Reads members and cached prefixes. Use it on one event loop, and poll `members`."""

    def __init__(self, redis_url: str, namespace: str = "") -> None:
        self._store = Store(redis_url, namespace)
        self._unreadable: set[bytes] = set()
        self._lookups: list[tuple[list[tuple[bytes, bytes]], asyncio.Future[dict[str, Match]]]] = []
        self._sender: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        if self._sender is not None:
            await self._sender
        await self._store.aclose()

    async def members(self) -> list[WorkerInfo] | None:
        """The workers whose lease runs, or None if Redis is away. Reaps some of the others."""
        try:
            departed, entries = await self._store.run(scripts.MEMBERS)
            for _ in range(REAP_BATCHES if departed else 0):
                if not await self._store.run(scripts.REAP):
                    break
        except RedisAwayError:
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

    async def matches(
        self, chains: Sequence[Sequence[bytes]], named: Sequence[str] = ()
    ) -> dict[str, Match]:
        """For each worker id, what it holds of one of these hash chains, longest first.

        If any are `named`, most others are left out where many hold the same.
        After a failure the answer is empty and immediate, until `members` reaches Redis again.
        """
        names = msgspec.json.encode(named)
        joined = [(b"".join(chain), names) for chain in chains if chain]
        if self._store.away or not joined:
            return {}
        answer: asyncio.Future[dict[str, Match]] = asyncio.get_running_loop().create_future()
        self._lookups.append((joined, answer))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_lookups())
        return await answer

    async def _send_lookups(self) -> None:
        """Lookups that arrive during a call share the next, so a burst needs one connection."""
        while self._lookups:
            lookups, self._lookups = self._lookups, []
            chains = [chain for joined, _ in lookups for chain in joined]
            replies = [b"[]"] * len(chains)
            if not self._store.away:
                with contextlib.suppress(RedisAwayError):
                    words = (word for pair in chains for word in pair)
                    replies = await self._store.run(scripts.LOOKUP, *words, seconds=LOOKUP_SECONDS)
            remaining = iter(replies)
            for joined, answer in lookups:
                matches = _by_worker([next(remaining) for _ in joined])
                if not answer.cancelled():
                    answer.set_result(matches)


def _by_worker(replies: list[bytes]) -> dict[str, Match]:
    matches: dict[str, Match] = {}
    for reply in replies:
        # A worker with a hole in the chain may be named twice. The shorter match counts.
        for length, on_device, workers in _matches_decoder.decode(reply):
            matches |= dict.fromkeys(workers, Match(length * HASH_TOKENS, on_device * HASH_TOKENS))
    return matches
