"""Keeps a request with many sequences (`n`, a list of prompts, beams) from holding up the others.

A request's first `share` sequences keep their place in the queue and their rows. The rest are
surplus: they use whatever is idle, and give way to other requests.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from baton.engine.scheduling.sequence import Sequence

_SHARES = 8  # a request is sure of this fraction of the rows


class FairShare:
    """Finds the sequences by which a request exceeds its share of the rows."""

    def __init__(self, rows: int) -> None:
        self._share = max(rows // _SHARES, 1)

    def defer_surplus(self, queued: list[Sequence], started: Iterable[Sequence]) -> bool:
        """Moves surplus sequences behind all others that are as urgent. True if any moved.

        `queued` is in queue order. The caller sorts its queues again.
        """
        counts = Counter(seq.request_id for seq in started)
        surplus, last_by_priority = [], {}
        for seq in queued:
            counts[seq.request_id] += 1
            if seq.request_id and counts[seq.request_id] > self._share:
                surplus.append(seq)
            else:
                last_by_priority[seq.params.priority] = seq.queue_order
        moved = False
        for seq in surplus:
            for priority, last in last_by_priority.items():
                if priority <= seq.params.priority and seq.queue_order <= last:
                    seq.queue_order, moved = math.nextafter(last, math.inf), True
        return moved

    def surplus_for(self, seq: Sequence, running: Collection[Sequence]) -> list[Sequence]:
        """The running sequences that must give way if `seq` cannot start."""
        counts: Counter[int] = Counter()
        surplus = []
        for other in running:
            if other.request_id:
                counts[other.request_id] += 1
                is_surplus = counts[other.request_id] > self._share
                if is_surplus and other.params.priority >= seq.params.priority:
                    surplus.append(other)
        return surplus if counts[seq.request_id] < self._share else []
