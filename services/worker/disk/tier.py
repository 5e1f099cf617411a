"""The one door from a worker's loop to its disk tier."""

from collections.abc import Callable

import msgspec

from baton.engine.cache.conversations import Turn
from baton.engine.engine import Engine
from baton.engine.scheduling.sequence import Sequence
from baton.kv_transfer.disk.folder import Catalog, Folder
from baton.proto.control import Load
from baton.proto.disk import Abandoned, DiskEvent, Filled
from baton.proto.errors import SetupError
from baton.proto.hashing import chain_root, tagged_digest
from baton.services.worker.disk.reader import DiskRead, DiskReader
from baton.services.worker.disk.writer import DiskWriter, Finished
from baton.services.worker.ranks.setup import RankSetup
from baton.services.worker.transfer.local import LocalKv

_FIRST_SCAN_SECONDS = 10.0  # after this long the worker starts, and learns the rest as it serves

TierEvent = DiskEvent | Finished


def open_folder(setup: RankSetup) -> Folder | None:
    """The folder that the flags name, if any. Raises SetupError if it cannot be used."""
    settings, engine = setup.settings, setup.engine
    if not settings.disk_cache_dir:
        return None
    if not engine.enable_prefix_caching:
        raise SetupError("--disk-cache-dir needs prefix caching")
    if setup.placement.per_host % engine.ranks:  # they write each file together
        raise SetupError("--disk-cache-dir needs all TP and PP ranks of a replica on one host")
    return Folder(settings.disk_cache_dir, int(settings.disk_cache_gb * 10**9))


class DiskTier:
    """A worker's disk tier: its reader and its writer.

    Use it from the engine thread. The ranks' events and those of `notify` go to `handle`.
    """

    def __init__(
        self,
        local: LocalKv,
        engine: Engine,
        folder: Folder,
        notify: Callable[[TierEvent], None],
        timeout: float,
    ) -> None:
        self._local, self._engine, self._folder = local, engine, folder
        catalog = self._new_catalog()
        folder.open(catalog).wait(_FIRST_SCAN_SECONDS)
        self._reader = DiskReader(local, engine, folder, catalog, timeout)
        self._writer = DiskWriter(local, engine.queues, folder, catalog, notify)
        engine.on_turn, self._has_begun = self._add, False

    @property
    def uses_pool(self) -> bool:
        """True if some rank's thread may be reading or writing a block."""
        return self._writer.uses_pool or bool(self._reader.running or self._reader.abandoned)

    @property
    def is_busy(self) -> bool:
        return self._writer.is_busy

    def source_for(self, seq: Sequence) -> DiskRead | None:
        self._follow_weights()
        return None if seq.needs_all_states else self._reader.source_for(seq)

    def advance(self) -> bool:
        """Starts the next writes. Call it after each step, and at once again if it returns True."""
        self._follow_weights()
        self._has_begun = False
        return self._writer.advance()

    def handle(self, event: TierEvent) -> None:
        if isinstance(event, Filled | Abandoned):
            self._reader.handle(event)
        else:
            self._writer.handle(event)

    def check_deadlines(self) -> None:
        for read in list(self._reader.running.values()):
            read.check_deadline()

    def clear(self) -> None:
        """Deletes the entries of the present weights."""
        self._start_again(empty=True)

    def report(self, load: Load) -> None:
        load.disk_hit_tokens, load.disk_rate = self._reader.hit_tokens, self._reader.token_rate
        load.disk_bytes, load.disk_bytes_written = self._folder.size, self._writer.bytes_written

    def _add(self, seq: Sequence, turn: Turn) -> None:
        self._follow_weights()
        if seq.hash_root == chain_root(self._fingerprint, seq.params.scope):
            self._writer.add(turn)
            if not self._has_begun:  # before the step is scheduled, which may evict the blocks
                self._has_begun = True
                self._writer.advance()

    def _follow_weights(self) -> None:
        if self._engine.model.fingerprint != self._fingerprint:
            self._start_again(empty=False)

    def _start_again(self, empty: bool) -> None:
        self._reader.catalog = catalog = self._new_catalog()
        self._writer.start_again(catalog)
        self._folder.open(catalog, empty=empty)

    def _new_catalog(self) -> Catalog:
        self._fingerprint = self._engine.model.fingerprint
        layout = msgspec.json.encode(self._local.layout).decode()
        identity = tagged_digest(fingerprint=self._fingerprint, layout=layout)
        return Catalog(identity, len(self._local.cache.groups))
