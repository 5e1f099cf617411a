"""Writes the state of finished sequences to the disk tier, as fast as the disk takes it.

What waits to be written holds no blocks, so on a slow disk it may be evicted first, and is lost.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

from baton.engine.cache.block_pool import Key
from baton.engine.cache.conversations import Turn
from baton.engine.cache.group import CacheGroup
from baton.engine.scheduling.queues import RequestQueues
from baton.kernels.state.pool_layout import StateShard
from baton.kv_transfer.disk.folder import Catalog, Folder
from baton.kv_transfer.plan import plan_transfer
from baton.proto.disk import Copied, Entry, Piece, Save, Written
from baton.proto.hashing import HASH_TOKENS
from baton.proto.kv import Endpoint, Part
from baton.services.common.link import new_job_id
from baton.services.worker.transfer.local import LocalKv

ENTRY_TOKENS = 256  # at most; every block size divides it
STAGED_BYTES = 256 * 10**6  # of host memory, for entries that wait for the disk
RETRY_SECONDS = 10.0
_MOST_WAITING_TURNS = 1024
_STUCK_SECONDS = 5.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finished:
    """The folder has dealt with the file of a `Save`."""

    id: int


class _Run(NamedTuple):
    """Consecutive blocks of one cache group, which become one entry."""

    group: CacheGroup
    end: int  # in tokens
    keys: list[Key]
    is_last: bool  # True if the block after it is not to be written


@dataclass
class _Saving:
    command: Save
    catalog: Catalog
    used: int
    copying: int  # the number of ranks that have yet to send `Copied`
    writing: int  # the same for `Written`
    failure: Written | None = None


class DiskWriter:
    """Writes the state of finished sequences to the disk tier.

    Use it from the engine thread. `notify` must bring `Finished` back to `handle`.
    """

    def __init__(
        self,
        local: LocalKv,
        queues: RequestQueues,
        folder: Folder,
        catalog: Catalog,
        notify: Callable[[Finished], None],
    ) -> None:
        self._local, self._queues, self._folder, self._notify = local, queues, folder, notify
        self._catalog = catalog
        # Where several ranks hold the same state, only one of them writes it.
        whole = tuple(Part.of(range(each.layers), range(each.heads)) for each in local.layout)
        self._shares = plan_transfer(local.endpoints, [Endpoint("", whole)])
        self._waiting: deque[Turn] = deque(maxlen=_MOST_WAITING_TURNS)
        # The turn that is being written: its blocks, what is left of them, and its time in ns.
        self._turn, self._blocks = Turn([], 0, 0), list[dict[int, Key]]()
        self._runs, self._used = deque[_Run](), 0
        self._saving: dict[int, _Saving] = {}
        self._staged = self._num_copying = self.bytes_written = 0
        self._retry_at = self._last_progress = 0.0

    @property
    def uses_pool(self) -> bool:
        return self._num_copying > 0

    @property
    def is_busy(self) -> bool:
        """True if there is more to write, and the disk is taking it."""
        is_moving = time.monotonic() - self._last_progress < _STUCK_SECONDS
        return is_moving if self._saving else bool(self._waiting)

    def add(self, turn: Turn) -> None:
        if time.monotonic() > self._retry_at:
            self._waiting.append(turn)

    def start_again(self, catalog: Catalog) -> None:
        """Drops all that is on its way to the last catalog."""
        self._catalog = catalog
        self._waiting.clear()
        self._runs.clear()

    def advance(self) -> bool:
        """Starts the next writes, of one turn at most. True if it could go on at once."""
        if not (self._runs or self._waiting) or self._staged > STAGED_BYTES // 2:
            return False
        if not self._runs:
            self._plan(self._waiting.popleft())
        while self._runs and self._staged < STAGED_BYTES:
            if not self._has_room_for(self._runs[0]):
                return False
            self._save(self._runs.popleft())
        return bool(self._waiting) and not self._runs

    def handle(self, event: Copied | Written | Finished) -> None:
        saving = self._saving[event.id]
        if isinstance(event, Copied):
            saving.copying -= 1
            if not saving.copying:
                self._release(saving.command)
        elif isinstance(event, Written):
            saving.writing -= 1
            saving.failure = event if event.error else saving.failure
            if not saving.writing:
                self._finish(saving)
        else:
            self._staged -= self._saving.pop(event.id).command.entry.size
            self._last_progress = time.monotonic()

    def _plan(self, turn: Turn) -> None:
        """Finds the turn's blocks that the disk lacks, and notes a use of those that it has."""
        self._turn, self._blocks, self._used = (
            turn,
            turn.blocks_in(self._local.cache),
            time.time_ns(),
        )
        under_way = [each.command.entry for each in self._saving.values()]
        found: dict[int, Entry] = {}
        for group, blocks in zip(self._local.cache.groups, self._blocks, strict=True):
            stored = self._catalog.by_hash[group.index]
            coming = {*chain(*(e.own_hashes for e in under_way if e.group == group.index))}
            missing = {}
            for at, key in blocks.items():
                entries = list(map(stored.get, key if group.grows else key[-1:]))
                found |= {id(entry): entry for entry in entries if entry}
                if not (all(entries) or key[-1] in coming):
                    missing[at] = key
            self._runs += _runs_of(group, missing)
        if found:
            self._folder.touch(found.values(), self._used)

    def _has_room_for(self, run: _Run) -> bool:
        """False if holding the run's blocks could leave a running sequence without one."""
        counts = [len(run.keys) * (group is run.group) for group in self._local.cache.groups]
        return not self._queues.running or self._local.cache.fits(counts, self._queues.headroom())

    def _save(self, run: _Run) -> None:
        group, cache = run.group, self._local.cache
        blocks = [group.pool.block_of(key) or -group.host_pool.block_of(key) for key in run.keys]
        start = run.end - (len(blocks) * cache.block_size if group.grows else 1)
        # The index looks a prefix up from its start, even if only its end is needed.
        lists_prefix = run.is_last and group.index == 0 and not group.needs_whole_prefix
        hashes = self._turn.hashes[
            0 if lists_prefix else start // HASH_TOKENS : run.end // HASH_TOKENS
        ]
        pieces, writers = [], []
        for sender, _, (tensor, layers, heads) in self._shares:
            if (layout := self._local.layout[tensor]).group == group.index:
                size = StateShard(layout, heads, layers).slot_bytes * (run.end - start)
                pieces.append(Piece(tensor, Part.of(layers, heads), size))
                writers.append(sender)
        drafted = group.index == 0 and cache.draft.has_read(blocks)
        place = self._catalog.identity, group.index, start, run.end
        entry = Entry(*place, b"".join(hashes), drafted, tuple(pieces))
        if not all(blocks) or entry.size > self._folder.limit:  # what follows is of no use either
            self._runs.clear()
            return
        group.pool.hold([block for block in blocks if block > 0])
        group.host_pool.hold([-block for block in blocks if block < 0])
        command, ranks = Save(new_job_id(), entry, writers, blocks), len(self._local.endpoints)
        if not self._saving:
            self._last_progress = time.monotonic()
        self._saving[command.id] = _Saving(command, self._catalog, self._used, ranks, ranks)
        self._staged += entry.size
        self._num_copying += 1
        self._local.execute(command)

    def _release(self, save: Save) -> None:
        groups = self._local.cache.groups
        groups[save.entry.group].pool.release([block for block in save.blocks if block > 0])
        groups[save.entry.group].host_pool.release([-block for block in save.blocks if block < 0])
        self._num_copying -= 1
        if not self._num_copying:  # releasing run by run would have a prefix evicted from its start
            for group, blocks in zip(groups, self._blocks, strict=True):
                group.pool.touch(blocks.values())
                group.host_pool.touch(blocks.values())

    def _finish(self, saving: _Saving) -> None:
        number, entry = saving.command.id, saving.command.entry
        is_good = saving.failure is None and saving.catalog is self._catalog
        self.bytes_written += entry.size * is_good
        then = partial(self._notify, Finished(number))
        self._folder.finish(number, entry if is_good else None, saving.used, then)
        if saving.failure and (now := time.monotonic()) > self._retry_at:
            why = saving.failure.error
            _log.warning("the disk cache takes nothing for %g s: %s", RETRY_SECONDS, why)
            self._retry_at = now + RETRY_SECONDS
            self.start_again(self._catalog)
            if saving.failure.is_full:
                self._folder.shrink()


def _runs_of(group: CacheGroup, blocks: dict[int, Key]) -> Iterator[_Run]:
    """Cuts blocks, given by their entry in a table, at gaps and at multiples of `ENTRY_TOKENS`."""
    size = group.block_size
    most = ENTRY_TOKENS // size if group.grows else 1
    for _, pairs in groupby(enumerate(sorted(blocks)), lambda p: (p[1] - p[0], p[1] // most)):
        run = [at for _, at in pairs]
        is_last = not group.grows or run[-1] + 1 not in blocks
        yield _Run(group, (run[-1] + 1) * size, [blocks[at] for at in run], is_last)
