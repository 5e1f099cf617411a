"""Publishes one worker and its cached prefixes to Redis."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Self

import msgspec

from baton.proto.directory import Tier, WorkerInfo
from baton.services.directory import scripts
from baton.services.directory.store import RedisUnavailableError, Store

LEASE_MILLISECONDS = 5000
HEARTBEAT_SECONDS = 1.0
BATCH_SECONDS = 0.02  # the least time between two rounds of updates
LEAVE_SECONDS = 0.5


class Publisher:
    """Keeps one worker listed, with the prefixes it holds. Use it on one event loop.

    It keeps its own copy of what the worker holds. After any doubt about what Redis has, it
    compares the two and sends the difference.
    """

    def __init__(self, redis_url: str, info: WorkerInfo, namespace: str = "") -> None:
        self._store = Store(redis_url, namespace)
        self._info = self._listed = info
        # Ordered, so that a prefix's first blocks are republished first.
        self._held: dict[bytes, None] = {}
        self._unsent: dict[bytes, bool] = {}
        self._in_sync = False  # True if Redis's entries plus `_unsent` are known to equal `_held`
        self._update_number = 0
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._publish()
        self._task = asyncio.create_task(self._keep_publishing())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        with contextlib.suppress(RedisUnavailableError):  # then the lease runs out
            await self._store.run(scripts.LEAVE, self._info.id, seconds=LEAVE_SECONDS)
        await self._store.aclose()

    def relist(self, **changes: str) -> None:
        """Changes fields of the worker's entry."""
        if (info := msgspec.structs.replace(self._info, **changes)) != self._info:
            self._info = info
            self._changed.set()

    def record(self, changes: Mapping[bytes, Tier | None]) -> None:
        """Notes the tier that each block hash is now in. None means that it was evicted."""
        for digest, tier in changes.items():
            self._note(scripts.IN_MEMORY + digest, tier is not None)
            self._note(scripts.ON_HOST + digest, tier == "host")

    def record_disk(self, changes: Mapping[bytes, bool]) -> None:
        """Notes whether each block hash is now in the disk tier."""
        for digest, held in changes.items():
            self._note(scripts.ON_DISK + digest, held)

    def _note(self, entry: bytes, held: bool) -> None:
        if held == (entry in self._held):
            return
        if held:
            self._held[entry] = None
        else:
            del self._held[entry]
        if self._in_sync:
            self._unsent[entry] = held
            self._changed.set()

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(BATCH_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._changed.wait()
            await self._publish()

    async def _publish(self) -> None:
        self._changed.clear()
        try:
            if not (self._in_sync and self._listed is self._info and await self._send_changes()):
                await self._join()
                self._in_sync = await self._send_changes()
        except RedisUnavailableError:
            self._in_sync = False

    async def _join(self) -> None:
        """Lists the worker, and fills `_unsent` with the corrections that Redis needs."""
        self._update_number, self._listed = self._update_number + 1, self._info
        await self._write(scripts.JOIN, msgspec.json.encode(self._info))
        listed: set[bytes] = set()
        cursor, width = 0, scripts.ENTRY_BYTES
        while True:
            cursor, page = await self._store.run(scripts.SCAN, self._info.id, cursor)
            listed.update(page[at : at + width] for at in range(0, len(page), width))
            if cursor == 0:
                break
        self._unsent = dict.fromkeys(listed - self._held.keys(), False)
        self._unsent |= {entry: True for entry in self._held if entry not in listed}
        self._in_sync = True

    async def _send_changes(self) -> bool:
        """Renews the lease and sends `_unsent`. False if Redis has lost track of this worker."""
        changes, self._unsent = list(self._unsent.items()), {}
        for start in range(0, max(len(changes), 1), scripts.BATCH_ENTRIES):
            batch = changes[start : start + scripts.BATCH_ENTRIES]
            stored = b"".join(entry for entry, held in batch if held)
            evicted = b"".join(entry for entry, held in batch if not held)
            self._update_number += 1
            if not await self._write(scripts.UPDATE, stored, evicted):
                return False
        return True

    async def _write(self, script: bytes, *args: bytes) -> bool:
        head = (self._info.id, self._update_number, LEASE_MILLISECONDS)
        return bool(await self._store.run(script, *head, *args))
