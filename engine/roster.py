"""Which sequences wait, receive and run, and the blocks and rows that they hold. No tensors.

    add ─► to_receive ─► receiving
                           ▲ │
                           │ ▼
    add ───────────────► waiting ◄─► running ─► done

A sequence may hold blocks while it waits: those it received, or those it shares with its fork.
Those whose prompt another worker computes queue apart, so that they never keep a fetch from being
computed here: two workers that wait for each other would otherwise both stand still.
"""

import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from baton.engine.adapter_slots import AdapterSlots
from baton.engine.block_pool import BlockPool
from baton.engine.config import MAX_DRAFT_TOKENS
from baton.engine.fair_share import FairShare
from baton.engine.lanes import Blocks, Lanes, Prefix
from baton.engine.sequence import Sequence

# So that the wait for other workers can never take all the memory from the work that is here.
RESERVED_SHARE = 0.5
# A newcomer must leave this many blocks for each sequence that may still need them.
GROWTH_BLOCKS = 4

_turn = attrgetter("turn")


class Roster:
    def __init__(
        self, pool: BlockPool, rows: int, windows: tuple[int, ...] = (0,), adapters: int = 0
    ) -> None:
        self.pool, self.lanes, self._rows = pool, Lanes(pool, windows), rows
        self.slots = AdapterSlots(adapters)
        # The two queues are in the order of turns.
        self.to_receive: deque[Sequence] = deque()
        self.receiving: dict[Sequence, None] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.preemptions = self.device_hit_tokens = self.host_hit_tokens = 0
        self.changed = False  # set whenever a sequence comes or goes
        self._free_rows = list(reversed(range(rows)))
        self._fair_share, self._has_arrivals = FairShare(rows), False
        self._stuck: Sequence | None = None  # the first that last found no row or no blocks

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self.to_receive, self.receiving, self.waiting, self.running)

    @property
    def queued(self) -> int:
        return len(self.to_receive) + len(self.receiving) + len(self.waiting)

    @property
    def next_row(self) -> int:
        return self._free_rows[-1]

    def add(self, seq: Sequence) -> None:
        insort(self._queue_of(seq), seq, key=_turn)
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
        if not seq.fed:
            self._strip(seq)

    def fork(self, seq: Sequence, next_tokens: dict[int, int], ends: bool = False) -> None:
        """Queues a sequence for each choice, sharing the KV that `seq` has so far."""
        for count, (choice, token) in enumerate(next_tokens.items(), 1):
            is_heir = ends and count == len(next_tokens)
            fork = seq.fork(choice, token, is_heir)
            fork.stages, seq.stages = seq.stages, {}
            if is_heir:  # quicker than to hold and release each block
                fork.blocks, seq.blocks = self.lanes.keep(seq.blocks, seq.computed), Blocks()
            else:
                fork.blocks = self.lanes.share(seq.blocks, seq.computed)
            self.add(fork)

    def stop_receiving(
        self, seq: Sequence, arrived: int, next_tokens: dict[int, int] | None
    ) -> None:
        """Goes on from the KV that has arrived, and from any tokens that the source drew."""
        self.lanes.note_transfer(seq.blocks, seq.computed, arrived)
        if next_tokens is None:  # the last token must be fed here, to draw from its logits
            arrived = 0 if seq.needs_all_states else min(arrived, len(seq.tokens) - 1)
        # Only a worker that computes a prompt vouches for the draft's part of what it sends.
        if _computed_elsewhere(seq) and seq.settled == seq.computed:
            seq.settled = arrived
        seq.computed, seq.settled = arrived, min(seq.settled, arrived)
        seq.end_stage("transfer")
        if next_tokens is not None:  # the forks publish the blocks, once they run
            self.fork(seq, next_tokens, ends=True)
            self.finish(seq)
            return
        self.publish(seq, seq.settled)
        seq.blocks = self.lanes.keep(seq.blocks, arrived)
        seq.source = None
        del self.receiving[seq]
        self.add(seq)

    def publish(self, seq: Sequence, settled: int) -> None:
        """Offers its full blocks for reuse. One that a draft is about to finish waits for that."""
        # Received blocks are noted only here, which is after their first step has been launched.
        noted = min(seq.settled, seq.blocks.published * self.pool.block_size)
        seq.settled = max(seq.settled, settled)
        self.lanes.note_drafted(seq.blocks, noted, seq.settled)
        close = seq.computed - seq.settled <= MAX_DRAFT_TOKENS
        valid_tokens = seq.settled if close else seq.computed
        self.offer(seq, valid_tokens)
        self.lanes.slide(seq.blocks, valid_tokens)

    def offer(self, seq: Sequence, tokens: int) -> None:
        if (end := tokens // self.pool.block_size) > seq.blocks.published:
            self.lanes.publish(seq.blocks, seq.update_hashes(), end)

    def bring_back(self, hashes: list[bytes], most: int) -> None:
        """Returns a prefix from host memory to the cache, as far as there are blocks to spare."""
        pool, lanes = self.pool, self.lanes
        room, prefix = pool.free - self._headroom(), lanes.find(hashes, most, pool.has)
        if sum(not pool.holders(pool.block_of(k)) for keys in prefix.keys for k in keys) > room:
            if (fitting := min(most, room // lanes.count)) <= lanes.cached(hashes, most).length:
                return
            prefix = lanes.find(hashes, fitting, pool.has)
        pool.release(lanes.take(prefix).held())

    def lacking(self, seq: Sequence, more_tokens: int) -> int:
        """The blocks it needs before `more_tokens` can be fed."""
        more = self.pool.blocks_for(seq.reach(more_tokens)) - seq.blocks.length
        return max(more, 0) * self.lanes.count

    def make_room(self) -> bool:
        """Frees the blocks that cost least to lose. False: wait for them. Nothing is in flight."""
        if self._revoke():
            return False
        if not self._reclaim():
            self.preempt(max(reversed(self.running), key=_turn))
        return True

    def in_the_way(self) -> Sequence | None:
        """A running sequence that should give way to a more urgent one, which could not start."""
        outranked = self._outranked_by(self._stuck) if self._stuck and not self._stuck.done else []
        return max(outranked, key=_turn, default=None)

    def give_way(self, seq: Sequence) -> None:
        """Preempts the sequence that `in_the_way` named, and queues it behind the stuck one."""
        assert self._stuck is not None
        seq.turn = max(seq.turn, math.nextafter(self._stuck.turn, math.inf))
        self.preempt(seq)

    def preempt(self, seq: Sequence) -> None:
        """It will be computed again from its tokens. It has no step in flight."""
        if seq in self.running:
            del self.running[seq]
            self.add(seq)
        self.preemptions += 1
        self._strip(seq)
        self._stuck, seq.computed, seq.settled, seq.prompt_logprobs = None, 0, 0, []

    def admit(self, tokens: int) -> tuple[list[Sequence], list[tuple[int, int]]]:
        """Starts sequences in order, while memory lasts and fewer than `tokens` are owed to them.

        Also returns the blocks to copy first. The caller then releases both of each pair.
        """
        admitted: list[Sequence] = []
        copies: list[tuple[int, int]] = []
        self._stuck = None
        if self._has_arrivals:
            self._defer_surplus()
        if self.waiting:
            self._reserve(before=self.waiting[0].turn)
        for seq in self.slots.startable(self.waiting, self.running):
            if not self._free_rows:
                self._stuck = self._stuck or seq
                break
            if self._stuck and self.running and not (seq.blocks or seq.hands_over):
                break  # the blocks that come free are for an earlier one, which is to receive
            if self._over_share(seq) if seq.source else tokens <= 0 and not _only_decodes(seq):
                break
            if not self._take_blocks(seq, copies):
                # With nothing running, no blocks would ever come free unless they are taken back.
                if len(self._free_rows) == self._rows and not self._revoke() and self._reclaim():
                    continue
                self._stuck = self._stuck or seq
                return admitted, copies
            if not seq.started:
                seq.end_stage("queue")
            self.waiting.remove(seq)
            if seq.source:
                self.receiving[seq] = None
                seq.source.begin()
                continue
            self.running[seq] = None
            self.slots.seat(seq)
            seq.row, seq.blocks.mapped = self._free_rows.pop(), 0
            seq.draft_lag = len(seq.tokens) - seq.settled
            seq.prefill_end = 0 if _only_decodes(seq) else len(seq.tokens)
            tokens -= len(seq.tokens) - seq.computed
            admitted.append(seq)
        self._reserve(before=math.inf)
        return admitted, copies

    def _defer_surplus(self) -> None:
        self._has_arrivals = False
        if any(seq.request_id for seq in chain(self.to_receive, self.waiting)):
            queued = sorted(chain(self.to_receive, self.waiting), key=_turn)
            if self._fair_share.defer_surplus(queued, chain(self.receiving, self.running)):
                self.to_receive = deque(sorted(self.to_receive, key=_turn))
                self.waiting = deque(sorted(self.waiting, key=_turn))

    def _reserve(self, before: float) -> None:
        while self.to_receive and (seq := self.to_receive[0]).turn < before:
            # Its first token goes out at once, so there must be a row for it to go on in.
            ahead = len(self.receiving) + bisect_right(self.waiting, seq.turn, key=_turn)
            if ahead >= len(self._free_rows) + len(self._outranked_by(seq)) or self._over_share(
                seq
            ):
                return
            if not self._take_blocks(seq, []):
                self._stuck = self._stuck or seq
                return
            seq.end_stage("blocks")
            self.receiving[self.to_receive.popleft()] = None
            assert seq.source is not None
            seq.source.begin()

    def _outranked_by(self, seq: Sequence) -> list[Sequence]:
        priority = seq.params.priority
        less_urgent = [
            s for s in self.running if s.params.priority > priority and s.turn > seq.turn
        ]
        return less_urgent or self._fair_share.surplus_for(seq, self.running)

    def _queue_of(self, seq: Sequence) -> deque[Sequence]:
        return self.to_receive if _computed_elsewhere(seq) else self.waiting

    def _over_share(self, seq: Sequence) -> bool:
        """Borrowing a prefix is over at once, so it waits only for others that borrow."""
        rivals = [
            each for each in self.receiving if _computed_elsewhere(seq) >= _computed_elsewhere(each)
        ]
        reserved = (sum(self._lacking(s, s.blocks.published)) for s in (seq, *rivals))
        return bool(rivals) and sum(reserved) > RESERVED_SHARE * self.pool.size

    def _lacking(self, seq: Sequence, length: int) -> list[int]:
        return self.lanes.lacking(length, len(seq.tokens), _computed_elsewhere(seq))

    def _take_blocks(self, seq: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Gives it blocks for all its tokens, or nothing."""
        pool, lanes, prefix = self.pool, self.lanes, Prefix()
        # A cold prompt is not hashed beyond its first block until its step has been launched.
        may_reuse = not seq.blocks and (seq.source or not seq.needs_all_states)
        if may_reuse and lanes.may_know(seq.update_hashes(pool.block_size)):
            reusable = (len(seq.tokens) - 1) // pool.block_size
            prefix = lanes.find(seq.update_hashes(), reusable, pool.has)
        hits = [pool.block_of(key) for keys in prefix.keys for key in keys]  # 0: in host memory
        shared = lanes.shared_at(seq.blocks, seq.computed)
        wanted = sum(self._lacking(seq, seq.blocks.length + prefix.length)) + len(shared)
        wanted += sum(not pool.holders(block) for block in hits)
        if wanted + (0 if seq.blocks else self._headroom()) > pool.free:
            return False

        if not seq.blocks:
            seq.blocks = lanes.take(prefix)
            seq.computed, seq.settled = prefix.length * pool.block_size, lanes.drafted(seq.blocks)
            if seq.cached_tokens is None:
                seq.cached_tokens = seq.computed
                if hits and not _computed_elsewhere(seq):
                    from_host = seq.computed * hits.count(0) // len(hits)
                    self.host_hit_tokens += from_host
                    self.device_hit_tokens += seq.computed - from_host
        tail = seq.computed // pool.block_size
        for lane in shared:
            original, lane[tail] = lane[tail], pool.allocate(1)[0]
            pool.hold([lane[tail]])
            copies.append((original, lane[tail]))
        lanes.grow(seq.blocks, len(seq.tokens), window_only=_computed_elsewhere(seq))
        return True

    def _headroom(self) -> int:
        return self.lanes.count * sum(
            min(self.pool.blocks_for(seq.limit - 1) - seq.blocks.length, GROWTH_BLOCKS)
            for seq in chain(self.running, self.receiving)
        )

    def _revoke(self) -> bool:
        """Ends the newest reservation, if any. Its blocks come back when nobody may write them."""
        if not self.receiving:
            return False
        source = next(reversed(self.receiving)).source
        assert source is not None
        self.preemptions += 1
        source.give_up()
        return True

    def _reclaim(self) -> bool:
        """Takes the blocks of one waiting sequence. False if none has any."""
        seq = next((seq for seq in reversed(self.waiting) if seq.blocks), None)
        if seq is not None:
            self.preempt(seq)
        return seq is not None

    def _strip(self, seq: Sequence) -> None:
        seq.blocks = self.lanes.keep(seq.blocks, 0)
        if seq.row is not None:
            self._free_rows.append(seq.row)
            seq.row = None


def _computed_elsewhere(seq: Sequence) -> bool:
    return seq.source is not None and seq.source.computes


def _only_decodes(seq: Sequence) -> bool:
    """Whether all it lacks is the KV of a token that was just drawn."""
    return seq.prompt_length <= seq.computed == len(seq.tokens) - 1 and not (
        seq.forks or seq.hands_over
    )
