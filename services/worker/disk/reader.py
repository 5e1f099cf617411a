"""Reads a sequence's prefix from the disk tier, if that is quicker than to compute it."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from baton.engine.cache.block_pool import Key
from baton.engine.cache.group import CacheGroup
from baton.engine.engine import Engine
from baton.engine.scheduling.rate import Rate
from baton.engine.scheduling.sequence import Sequence
from baton.kv_transfer.disk.folder import Catalog, Folder
from baton.proto.disk import Abandon, Abandoned, Entry, Fill, Filled, Restore
from baton.proto.hashing import HASH_TOKENS, chain_root
from baton.services.common.link import new_job_id
from baton.services.worker.transfer.local import LocalKv

# A disk that is too slow is never read, so its measured speed is forgotten after this long.
REMEASURE_SECONDS = 120.0
SLACK_SECONDS = 0.25  # by which a read may outlast the time to compute

_log = logging.getLogger(__name__)


class _Span(NamedTuple):
    """Tokens that one entry has."""

    entry: Entry
    start: int
    end: int


@dataclass
class _Abandoned:
    """Blocks that a rank may still be copying into."""

    blocks: list[tuple[CacheGroup, list[int]]]
    ranks_left: int


class DiskReader:
    """A worker's reads from disk, and the measured speed that decides on them."""

    def __init__(
        self, local: LocalKv, engine: Engine, folder: Folder, catalog: Catalog, timeout: float
    ) -> None:
        self.local, self.engine, self.folder, self.catalog = local, engine, folder, catalog
        self.timeout = timeout
        self.running: dict[int, DiskRead] = {}
        self.abandoned: dict[int, _Abandoned] = {}
        self.hit_tokens = 0
        self._bytes, self._tokens, self._measured = Rate(), Rate(), -math.inf

    @property
    def token_rate(self) -> float:
        """Prompt tokens a second, as lately read. 0 if that is not known."""
        return self._tokens.value if self._is_measured else 0

    def source_for(self, seq: Sequence) -> "DiskRead | None":
        """A source for a new sequence, if the disk has more of it than memory does."""
        cache, first = self.local.cache, seq.update_hashes(self.local.cache.block_size)
        if not first or not (first[0] in self.catalog.by_hash[0] or cache.may_have_prefix(first)):
            return None
        known = cache.find_prefix(seq.update_hashes(), _most_blocks(seq, cache.block_size)).length
        return DiskRead(self, seq) if self.plan(seq, known * cache.block_size) else None

    def plan(self, seq: Sequence, known: int) -> list[_Span]:
        """What to read for a sequence that has `known` tokens. Empty if that would not pay."""
        cache, hashes, size = self.local.cache, seq.update_hashes(), self.local.cache.block_size
        if seq.hash_root != chain_root(self.engine.model.fingerprint, seq.params.scope):
            return []  # the weights have changed since it arrived
        own = set(hashes[: known // HASH_TOKENS])
        tests = [_test(g, self.catalog.by_hash[g.index], own) for g in cache.groups]
        end = cache.find_prefix_in(hashes, _most_blocks(seq, size), tests).length * size
        spans = []
        for group, start in zip(cache.groups, cache.transfers.starts(known, end), strict=True):
            start -= start % size if group.grows else 0
            runs = range(start // HASH_TOKENS, end // HASH_TOKENS if end > known else 0)
            found = [self.catalog.by_hash[group.index].get(hashes[run]) for run in runs]
            for entry, same in groupby(found):
                if entry is None:  # the folder's thread has just removed it
                    return []
                stop = min(start + len(list(same)) * HASH_TOKENS, end)
                spans.append(_Span(entry, start, stop))
                start = stop
        size = sum(span.entry.size for span in spans)
        ahead = sum(read.bytes_left for read in self.running.values())
        reading = (size + ahead) / self._bytes.value if self._is_measured else 0
        return spans if spans and reading < self.seconds_to_compute(end - known) else []

    def seconds_to_compute(self, tokens: int) -> float:
        """Estimates the time to compute `tokens`, from past prompts or else start-up's timing."""
        if rate := self.engine.scheduler.prefill_rate.value:
            return tokens / rate
        return float(costs.forward(tokens)) if (costs := self.engine.model.costs) else math.inf

    def note_speed(self, size: int, tokens: int, seconds: float) -> None:
        if not self._is_measured:
            self._bytes, self._tokens = Rate(), Rate()
        self._bytes.add(max(size, 1), seconds)
        self._tokens.add(max(tokens, 1), seconds)
        self._measured = time.monotonic()

    def handle(self, event: Filled | Abandoned) -> None:
        if isinstance(event, Abandoned):
            abandoned = self.abandoned[event.id]
            abandoned.ranks_left -= 1
            for group, blocks in (
                () if abandoned.ranks_left else self.abandoned.pop(event.id).blocks
            ):
                group.pool.release(blocks)
        elif read := self.running.get(event.id):
            read.on_filled(event)

    @property
    def _is_measured(self) -> bool:
        return time.monotonic() - self._measured < REMEASURE_SECONDS


class DiskRead:
    """The `Source` of one sequence. Whatever goes wrong, it computes what has not been read."""

    computes = False
    intact = None

    def __init__(self, reader: DiskReader, seq: Sequence) -> None:
        self._reader, self._seq, self._cache = reader, seq, reader.local.cache
        self.begun, self._id = False, new_job_id()

    @property
    def bytes_left(self) -> int:
        return sum(self._fills[index].entry.size for index in self._ranks_left)

    def begin(self) -> None:
        reader, seq = self._reader, self._seq
        self.begun, self._catalog, self._known = True, reader.catalog, seq.num_computed_tokens
        self._fills = []
        for entry, start, end in reader.plan(seq, self._known):  # it may have queued for long
            blocks = self._cache.groups[entry.group].blocks_between(seq.block_table, start, end)
            self._fills.append(Fill(entry, start, end, blocks))
        self._end = max((fill.end for fill in self._fills), default=self._known)
        # For each fill that is not complete: the ranks that have yet to report it.
        self._ranks_left = dict.fromkeys(range(len(self._fills)), len(reader.local.endpoints))
        self._failed: set[int] = set()
        if not self._fills:
            self.give_up()
            return
        self._began = self._last_progress = time.monotonic()
        self._deadline = self._began + reader.seconds_to_compute(self._end - self._known)
        for fill in self._fills:
            self._cache.groups[fill.entry.group].pool.hold(fill.blocks)
        reader.running[self._id] = self
        reader.folder.touch([fill.entry for fill in self._fills], time.time_ns())
        reader.local.execute(Restore(self._id, self._fills))

    def on_filled(self, filled: Filled) -> None:
        self._last_progress = time.monotonic()
        if filled.error and filled.index not in self._failed:
            _log.warning("computing what the disk cache could not give: %s", filled.error)
            self._failed.add(filled.index)
            self._reader.folder.delete(self._fills[filled.index].entry)
        if left := self._ranks_left.pop(filled.index) - 1:
            self._ranks_left[filled.index] = left
        if not self._ranks_left:
            if not self._failed:
                self._note_speed(filled.seconds)
            self.give_up()

    def check_deadline(self) -> None:
        now = time.monotonic()
        if now > min(self._deadline + SLACK_SECONDS, self._last_progress + self._reader.timeout):
            _log.warning("computing a prompt, because the disk cache is too slow")
            self._note_speed(now - self._began)
            self.give_up()

    def give_up(self) -> None:
        """Ends the read, complete or not, and lets the sequence run."""
        self.close()
        reader, seq = self._reader, self._seq
        arrived = self._arrived if self._catalog is reader.catalog else self._known
        reader.hit_tokens += arrived - self._known
        if not seq.done:
            drafted = all(fill.entry.drafted for fill in self._fills if fill.entry.group == 0)
            reader.engine.queues.stop_reading(seq, arrived, drafted)

    def close(self) -> None:
        """Stops the read at any stage. Blocks that a rank may still write stay held a moment."""
        reader, groups = self._reader, self._cache.groups
        if reader.running.pop(self._id, None) is None:
            return
        unsafe = []
        for index, fill in enumerate(self._fills):
            if index in self._ranks_left:
                unsafe.append((groups[fill.entry.group], fill.blocks))
            else:
                groups[fill.entry.group].pool.release(fill.blocks)
        if unsafe:
            reader.abandoned[self._id] = _Abandoned(unsafe, len(reader.local.endpoints))
            reader.local.execute(Abandon(self._id))

    @property
    def _arrived(self) -> int:
        """The position from which the sequence could go on now."""
        lacking = [self._fills[index].start for index in (*self._ranks_left, *self._failed)]
        if not lacking:
            return self._end
        if self._cache.transfers.is_all_or_nothing(self._known, self._end):
            return self._known
        return min(lacking) - min(lacking) % self._cache.block_size

    def _note_speed(self, seconds: float) -> None:
        whole = sum(fill.entry.size for fill in self._fills)
        size = whole - self.bytes_left
        self._reader.note_speed(size, (self._end - self._known) * size // whole, seconds)


def _most_blocks(seq: Sequence, block_size: int) -> int:
    return (len(seq.tokens) - 1) // block_size  # the last token must run, for its logits


def _test(group: CacheGroup, stored: dict[bytes, Entry], own: set[bytes]) -> Callable[[Key], bool]:
    """Tells whether the sequence has a block already, or the disk has all of it."""
    first = 0 if group.grows else -1
    return lambda key: key[-1] in own or all(map(stored.__contains__, key[first:]))
