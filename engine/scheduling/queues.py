"""Which sequences wait, receive and run, and the rows and blocks that they hold.

    add ─► to_receive ─► receiving
                           ▲ │
                           │ ▼
    add ───────────────► waiting ◄─► running ─► done

A waiting sequence may hold blocks: those it received, or those it shares with its fork. Sequences
whose prompt another worker computes queue apart, so that they never block a prompt that is to be
computed here. Two workers that wait for each other would otherwise deadlock.
"""

import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter

from baton.engine.adapters.slots import AdapterSlots
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.manager import CacheManager, Filling, Prefix
from baton.engine.config import MAX_DRAFT_TOKENS
from baton.engine.scheduling.fair_share import FairShare
from baton.engine.scheduling.sequence import Sequence
from baton.proto.steps import BlockCopy

# Transfers reserve at most this share of the pool, so that local work always has memory.
RESERVED_SHARE = 0.5
# A new sequence must leave this many blocks free for each sequence that may still grow.
GROWTH_BLOCKS = 4
# The newest prompt's weight in the moving average of the share that the prefix cache supplies.
_LATEST_HIT_WEIGHT = 0.25

_queue_order = attrgetter("queue_order")


class RequestQueues:
    """Admits, preempts and finishes sequences. The cache manager supplies their blocks."""

    def __init__(self, cache: CacheManager, rows: int, adapters: int = 0) -> None:
        self.cache, self._rows = cache, rows
        self.slots = AdapterSlots(adapters)
        # The two deques are sorted by `queue_order`.
        self.to_receive: deque[Sequence] = deque()
        self.receiving: dict[Sequence, None] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.preemptions = self.device_hit_tokens = self.host_hit_tokens = 0
        self._hit_share = 0.0  # of a prompt, as a moving average
        self.changed = False  # set whenever a sequence comes or goes
        # It is told of each sequence that has ended, once its blocks are in the prefix cache.
        self.on_finished: Callable[[Sequence], None] = lambda seq: None
        self._free_rows = list(reversed(range(rows)))
        self._fair_share, self._has_arrivals = FairShare(rows), False
        self._stuck: Sequence | None = None  # the first that `admit` found no row or blocks for

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self.to_receive, self.receiving, self.waiting, self.running)

    @property
    def queued(self) -> int:
        return len(self.to_receive) + len(self.receiving) + len(self.waiting)

    def tokens_to_compute(self, seq: Sequence) -> int:
        """For a waiting sequence. If it has no blocks yet, it is taken to hit as others did."""
        if seq.block_table:
            return len(seq.tokens) - seq.num_computed_tokens
        return round(len(seq.tokens) * (1 - self._hit_share))

    def headroom(self) -> int:
        """Number of whole blocks to keep free for the growth of sequences that have started."""
        return sum(
            min(self.cache.blocks_for(seq.limit - 1) - seq.block_table.length, GROWTH_BLOCKS)
            for seq in chain(self.running, self.receiving)
        )

    def add(self, seq: Sequence) -> None:
        insort(self._queue_of(seq), seq, key=_queue_order)
        self.changed = self._has_arrivals = True

    def finish(self, seq: Sequence) -> None:
        """Ends a sequence in any state. Call it again after each of its steps still in flight."""
        if not seq.done:
            seq.done = self.changed = True
            if seq.row is not None:
                del self.running[seq]
            elif seq in self.receiving:
                del self.receiving[seq]
            else:
                self._queue_of(seq).remove(seq)
        if not seq.num_in_flight_tokens:
            has_blocks = bool(seq.block_table)
            self._release(seq)
            if has_blocks:
                self.on_finished(seq)

    def fork(self, seq: Sequence, next_tokens: dict[int, int], ends: bool = False) -> None:
        """Queues a sequence for each choice, which shares the blocks that `seq` has so far."""
        for count, (choice, token) in enumerate(next_tokens.items(), 1):
            is_heir = ends and count == len(next_tokens)
            fork = seq.fork(choice, token, is_heir)
            fork.stages, seq.stages = seq.stages, {}
            if is_heir:  # quicker than to hold and release each block
                fork.block_table = self.cache.truncate(seq.block_table, seq.num_computed_tokens)
                seq.block_table = BlockTable()
            else:
                fork.block_table = self.cache.share(seq.block_table, seq.num_computed_tokens)
            self.add(fork)

    def requeue(self, seq: Sequence) -> None:
        """Takes the row of a running sequence with no step in flight. It keeps its blocks."""
        del self.running[seq]
        self._release_row(seq)
        self.add(seq)

    def stop_receiving(
        self, seq: Sequence, arrived: int, next_tokens: dict[int, int] | None
    ) -> None:
        """Resumes `seq` from the KV that has arrived, and from any tokens that the source drew."""
        known, most = seq.num_computed_tokens, len(seq.tokens)
        if next_tokens is None:  # the last token must be fed here, to sample from its logits
            most = 0 if seq.needs_all_states else most - 1
        arrived = self.cache.transfers.end(seq.block_table, known, arrived, most)
        # Only a worker that computes a prompt vouches for the draft's part of what it sends.
        is_read = _filling(seq) == "hand-over" and seq.num_draft_computed_tokens == known
        read = arrived if is_read else min(seq.num_draft_computed_tokens, arrived)
        seq.num_computed_tokens, seq.num_draft_computed_tokens = arrived, read
        seq.end_stage("transfer")
        if next_tokens is not None:  # the forks publish the blocks, once they run
            self.fork(seq, next_tokens, ends=True)
            self.finish(seq)
            return
        self._resume(seq)

    def stop_reading(self, seq: Sequence, arrived: int, is_drafted: bool) -> None:
        """Resumes `seq` from whole blocks that have come from disk, perhaps with a draft's KV."""
        known = seq.num_computed_tokens
        self.cache.transfers.end_read(seq.block_table, known, arrived)
        if is_drafted and seq.num_draft_computed_tokens == known:
            seq.num_draft_computed_tokens = arrived
        seq.num_computed_tokens = seq.cached_tokens = arrived
        seq.end_stage("transfer")
        self._resume(seq)

    def _resume(self, seq: Sequence) -> None:
        self.note_computed(seq, seq.num_draft_computed_tokens)
        seq.block_table = self.cache.truncate(seq.block_table, seq.num_computed_tokens)
        seq.source = None
        del self.receiving[seq]
        self.add(seq)

    def note_computed(self, seq: Sequence, num_read_by_draft: int) -> None:
        """Publishes the sequence's full blocks, and releases those that it no longer needs."""
        cache, table = self.cache, seq.block_table
        # Received blocks are noted only here, which is after their first step has been launched.
        noted = min(seq.num_draft_computed_tokens, table.num_published * cache.block_size)
        read = seq.num_draft_computed_tokens = max(seq.num_draft_computed_tokens, num_read_by_draft)
        cache.draft.note_read(table, noted, read)
        # A block that the draft is about to finish waits for that.
        is_close = seq.num_computed_tokens - read <= MAX_DRAFT_TOKENS
        num_tokens = read if is_close else seq.num_computed_tokens
        self.publish(seq, num_tokens)
        cache.release_behind(table, num_tokens)

    def publish(self, seq: Sequence, num_tokens: int) -> None:
        """Offers the full blocks of the first `num_tokens` tokens for reuse."""
        if (end := num_tokens // self.cache.block_size) > seq.block_table.num_published:
            self.cache.publish(seq.block_table, seq.update_hashes(), end)

    def make_room(self) -> bool:
        """Frees the blocks that cost least to lose. False if they only come free later.

        No step may be in flight.
        """
        if self._revoke_reservation():
            return False
        if not self._reclaim_waiting():
            self.preempt(max(reversed(self.running), key=_queue_order))
        return True

    def in_the_way(self) -> Sequence | None:
        """A running sequence that should give way to one that `admit` could not start."""
        outranked = self._outranked_by(self._stuck) if self._stuck and not self._stuck.done else []
        return max(outranked, key=_queue_order, default=None)

    def give_way(self, seq: Sequence) -> None:
        """Preempts the sequence that `in_the_way` named, and queues it behind the stuck one."""
        assert self._stuck is not None
        seq.queue_order = max(seq.queue_order, math.nextafter(self._stuck.queue_order, math.inf))
        self.preempt(seq)

    def preempt(self, seq: Sequence) -> None:
        """Frees the blocks of a sequence with no step in flight. It is computed again later."""
        if seq in self.running:
            self.requeue(seq)
        self.preemptions += 1
        self._release(seq)
        seq.num_computed_tokens = seq.num_draft_computed_tokens = 0
        self._stuck, seq.prompt_logprobs = None, []

    def admit(self, tokens: int) -> tuple[list[Sequence], list[BlockCopy]]:
        """Starts sequences in order, while memory lasts and they lack fewer than `tokens` in all.

        Also returns the blocks that the next step must copy first.
        """
        admitted: list[Sequence] = []
        copies: list[BlockCopy] = []
        self._stuck = None
        if self._has_arrivals:
            self._defer_surplus()
        if self.waiting:
            self._reserve(before=self.waiting[0].queue_order)
        for seq in self.slots.startable(self.waiting, self.running):
            if not self._free_rows:
                self._stuck = self._stuck or seq
                break
            if self._stuck and self.running and not (seq.block_table or seq.hands_over):
                break  # the blocks that come free are for an earlier hand-over
            if self._exceeds_share(seq) if seq.source else tokens <= 0 and not seq.only_decodes:
                break
            if not self._allocate(seq, copies):
                # With nothing running, no blocks would ever come free unless they are taken back.
                is_idle = len(self._free_rows) == self._rows
                if is_idle and not self._revoke_reservation() and self._reclaim_waiting():
                    continue
                self._stuck = self._stuck or seq
                return admitted, copies
            if not seq.started:
                seq.end_stage("queue")
            self.waiting.remove(seq)
            if seq.source:
                self.receiving[seq] = None
                seq.source.begin()
            else:
                self._start(seq)
                tokens -= len(seq.tokens) - seq.num_computed_tokens
                admitted.append(seq)
        self._reserve(before=math.inf)
        return admitted, copies

    def _start(self, seq: Sequence) -> None:
        self.running[seq] = None
        self.slots.assign(seq)
        seq.row, length = self._free_rows.pop(), len(seq.tokens)
        seq.draft_lag = length - seq.num_draft_computed_tokens
        seq.prefill_end = 0 if seq.only_decodes else length
        if self.cache.writes_in_place:
            extent = seq.num_computed_tokens, length, length if seq.forks else seq.limit - 1
            self.cache.plan_snapshots(seq.block_table, seq.update_hashes(), *extent)

    def _defer_surplus(self) -> None:
        self._has_arrivals = False
        if any(seq.request_id for seq in chain(self.to_receive, self.waiting)):
            queued = sorted(chain(self.to_receive, self.waiting), key=_queue_order)
            if self._fair_share.defer_surplus(queued, chain(self.receiving, self.running)):
                self.to_receive = deque(sorted(self.to_receive, key=_queue_order))
                self.waiting = deque(sorted(self.waiting, key=_queue_order))

    def _reserve(self, before: float) -> None:
        """Reserves blocks for hand-overs whose `queue_order` is below `before`, and starts them."""
        while self.to_receive and (seq := self.to_receive[0]).queue_order < before:
            # The first token goes out at once, so there must be a row for the sequence to go on in.
            earlier = bisect_right(self.waiting, seq.queue_order, key=_queue_order)
            missing_rows = len(self.receiving) + earlier + 1 - len(self._free_rows)
            if missing_rows > 0 and missing_rows > len(self._outranked_by(seq)):
                return
            if self._exceeds_share(seq):
                return
            while not self._allocate(seq, []):
                # A less urgent sequence would start, and be preempted for this one again and again.
                outranks = any(s.params.priority > seq.params.priority for s in self.waiting)
                if self.running or not outranks or not self._reclaim_waiting():
                    self._stuck = self._stuck or seq
                    return
            seq.end_stage("blocks")
            self.receiving[self.to_receive.popleft()] = None
            assert seq.source is not None
            seq.source.begin()

    def _outranked_by(self, seq: Sequence) -> list[Sequence]:
        """The running sequences that `seq` may preempt."""
        priority, order = seq.params.priority, seq.queue_order
        later = [s for s in self.running if s.params.priority > priority and s.queue_order > order]
        return later or self._fair_share.surplus_for(seq, self.running)

    def _queue_of(self, seq: Sequence) -> deque[Sequence]:
        return self.to_receive if _filling(seq) == "hand-over" else self.waiting

    def _exceeds_share(self, seq: Sequence) -> bool:
        """True if reserving for `seq` would give transfers more than their share of the pool.

        Borrowing a prefix is over at once, so it waits only for others that borrow.
        """
        rivals = [s for s in self.receiving if _filling(seq) in ("hand-over", _filling(s))]
        shares = (
            self.cache.share_of_pool(s.block_table.num_published, len(s.tokens), _filling(s))
            for s in (seq, *rivals)
        )
        return bool(rivals) and sum(shares) > RESERVED_SHARE

    def _allocate(self, seq: Sequence, copies: list[BlockCopy]) -> bool:
        """Gives `seq` blocks for all its tokens, or nothing."""
        cache, table, is_new = self.cache, seq.block_table, not seq.block_table
        prefix = self._find_prefix(seq) if is_new else Prefix()
        from_host = cache.num_host_tokens(prefix)
        wanted = seq.num_computed_tokens, len(seq.tokens), _filling(seq)
        new_copies = cache.allocate(table, prefix, *wanted, self.headroom() if is_new else 0)
        if new_copies is None and prefix.length and not any(cache.num_held):
            # The hit's blocks are so scattered that the rest does not fit beside them.
            prefix, from_host, new_copies = Prefix(), 0, cache.allocate(table, Prefix(), *wanted)
        if new_copies is None:
            return False
        copies += new_copies
        if is_new:
            hit = seq.num_computed_tokens = prefix.length * cache.block_size
            seq.num_draft_computed_tokens = cache.draft.num_read(table, hit)
            if seq.cached_tokens is None:
                seq.cached_tokens = hit
                self._hit_share += (hit / len(seq.tokens) - self._hit_share) * _LATEST_HIT_WEIGHT
                if _filling(seq) != "hand-over":
                    self.host_hit_tokens += from_host
                    self.device_hit_tokens += hit - from_host
        return True

    def _find_prefix(self, seq: Sequence) -> Prefix:
        size, may_reuse = self.cache.block_size, seq.source or not seq.needs_all_states
        # A cold prompt is not hashed beyond its first block until its step has been launched.
        if not (may_reuse and self.cache.may_have_prefix(seq.update_hashes(size))):
            return Prefix()
        return self.cache.find_prefix(seq.update_hashes(), (len(seq.tokens) - 1) // size)

    def _revoke_reservation(self) -> bool:
        """Ends the newest transfer, if any. Its blocks come back when nobody may write them."""
        if not self.receiving:
            return False
        source = next(reversed(self.receiving)).source
        assert source is not None
        self.preemptions += 1
        source.give_up()
        return True

    def _reclaim_waiting(self) -> bool:
        """Takes the blocks of one waiting sequence. False if none has any."""
        seq = next((seq for seq in reversed(self.waiting) if seq.block_table), None)
        if seq is not None:
            self.preempt(seq)
        return seq is not None

    def _release(self, seq: Sequence) -> None:
        if self.cache.writes_in_place:
            if seq.block_table.reply_snapshot:  # it is of no use without the blocks before it
                self.publish(seq, min(seq.num_computed_tokens, len(seq.tokens)))
            in_state, seq.num_recorded_tokens = seq.num_computed_tokens - seq.num_recorded_tokens, 0
            self.cache.publish_reply(seq.block_table, seq.update_hashes(), in_state)
        seq.block_table = self.cache.truncate(seq.block_table, 0)
        self._release_row(seq)

    def _release_row(self, seq: Sequence) -> None:
        if seq.row is not None:
            if seq.media:
                seq.media.release()
            self._free_rows.append(seq.row)
            seq.row = None


def _filling(seq: Sequence) -> Filling:
    if seq.source is None:
        return "compute"
    return "hand-over" if seq.source.computes else "borrow"
