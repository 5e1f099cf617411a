"""Gets the items that a worker lacks: their inputs from a gateway, or their rows from an encoder.

The worker only says what it wants, and the gateway chooses which of the two comes. Any message may
be lost, so a want is repeated until it is met.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.engine.media.cache import Entry, MediaCache
from baton.proto.control import Provide, Wanted
from baton.proto.kv import Destination
from baton.proto.ranks import Arrived, Expect, Forget, Released, TransferCommand
from baton.services.common.link import new_job_id

_REPEAT_SECONDS = 1.0
_GIVE_UP_SECONDS = 600.0  # far more than a queue at a slow encoder takes


@dataclass(eq=False)
class _Fetch:
    entry: Entry
    began: float = field(default_factory=time.monotonic)
    asked: float = field(default_factory=time.monotonic)  # or last got a piece
    inputs: bytearray = field(default_factory=bytearray)
    transfer: int = 0  # its id, while the ranks expect the rows
    arrived: dict[int, int] = field(default_factory=dict)  # rows, by each rank that has confirmed


class MediaFetcher:
    """Gets the media items that a worker lacks. Use it from the engine's thread.

    `ask` sends a message to the named clients. `destination` describes this worker's pools of rows,
    and `execute` runs a command on them. Without those, only inputs are asked for.
    """

    def __init__(
        self,
        cache: MediaCache,
        ask: Callable[[Collection[bytes], Wanted], None],
        destination: Destination | None = None,
        execute: Callable[[TransferCommand], None] = lambda _: None,
    ) -> None:
        self._cache, self._send = cache, ask
        self._destination, self._execute = destination, execute
        self._num_ranks = len(destination.ranks) if destination else 0
        self._fetches: dict[bytes, _Fetch] = {}  # by hash
        self._transfers: dict[int, _Fetch] = {}
        # Abandoned transfers: each one's entry, and the ranks at which a sender may still write.
        self._quarantines: dict[int, tuple[Entry, set[int]]] = {}
        self.items_received = 0  # as rows

    def note_tower(self, fingerprint: str) -> None:
        """Records the tower's fingerprint after new weights. Only rows that match it are wanted."""
        if self._destination:
            self._destination = replace(self._destination, fingerprint=fingerprint)

    def ask_for_new(self) -> None:
        for entry in self._cache.take_wanted():
            old = self._fetches.get(entry.item.hash)
            if not entry.users or (old and old.entry is entry):
                continue
            if old:  # the cache has forgotten its entry
                self._abandon_transfer(old)
            fetch = self._fetches[entry.item.hash] = _Fetch(entry)
            if self._destination and entry.users[0].has_encoders:
                fetch.transfer, entry.pins = -1 - new_job_id(), entry.pins + 1
                self._transfers[fetch.transfer] = fetch
                self._execute(Expect(fetch.transfer, 0, entry.item.num_rows, entry.blocks))
            else:
                self._ask(fetch)

    def on_provide(self, piece: Provide) -> None:
        fetch = self._fetches.get(piece.hash)
        if fetch is None or piece.offset != len(fetch.inputs):
            return
        self._abandon_transfer(fetch)  # a sender that goes on would only write the same rows
        fetch.inputs += piece.data
        fetch.asked = time.monotonic()
        if piece.is_last:
            del self._fetches[piece.hash]
            if fetch.entry.users:
                self._cache.provide(fetch.entry, bytes(fetch.inputs))

    def on_arrived(self, arrived: Arrived) -> bool:
        """Handles a rank's report of rows that have arrived. True if an item is now ready."""
        if (fetch := self._transfers.get(arrived.job)) is None:
            return False
        is_confirmation, entry = arrived.rank not in fetch.arrived, fetch.entry
        fetch.arrived[arrived.rank] = arrived.end
        if len(fetch.arrived) < self._num_ranks:
            return False
        if is_confirmation:
            self._ask(fetch)
        elif min(fetch.arrived.values()) == entry.item.num_rows:
            del self._transfers[arrived.job], self._fetches[entry.item.hash]
            entry.is_ready, entry.pins = True, entry.pins - 1
            self.items_received += 1
        return entry.is_ready

    def on_released(self, released: Released) -> None:
        if not released.unsafe and released.job in self._quarantines:
            entry, ranks = self._quarantines[released.job]
            ranks.discard(released.rank)
            if not ranks:
                del self._quarantines[released.job]
                entry.pins -= 1

    def check_deadlines(self) -> set[int]:
        """Repeats wants, and drops those that nobody has now. Returns the jobs that must end."""
        now, overdue = time.monotonic(), set[int]()
        for key, fetch in list(self._fetches.items()):
            if not fetch.entry.users:
                self._abandon_transfer(self._fetches.pop(key))
            elif now - fetch.began > _GIVE_UP_SECONDS:
                overdue.update(use.job for use in fetch.entry.users)
            elif now - fetch.asked > _REPEAT_SECONDS:
                self._ask(fetch)
        return overdue

    def _ask(self, fetch: _Fetch) -> None:
        if not fetch.entry.users or (fetch.transfer and len(fetch.arrived) < self._num_ranks):
            return
        destination = self._destination if fetch.transfer else None
        wanted = Wanted(fetch.entry.item.hash, len(fetch.inputs), fetch.transfer, destination)
        fetch.asked = time.monotonic()
        self._send(fetch.entry.users[0].suppliers, wanted)

    def _abandon_transfer(self, fetch: _Fetch) -> None:
        if transfer := fetch.transfer:
            self._quarantines[transfer] = fetch.entry, set(range(self._num_ranks))
            self._transfers.pop(transfer).transfer = 0
            self._execute(Forget(transfer))
